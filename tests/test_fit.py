"""`chargpt.fit`, `chargpt runs`, and what else a notebook needs."""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from conftest import (
    BRISK,
    ROOT,
    TINY,
    AtStep,
    flags,
    python,
    random_checkpoint,
    same_weights,
    train,
)
from torch.nn.modules.module import register_module_forward_pre_hook

import chargpt
from chargpt.errors import Interrupted
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import locked

WORDS = BRISK | {"separator": " "}  # a list, whose page takes less drawing than a text's
SMALL = TINY | BRISK | {"data": "text.txt"}


def signalling(number, when):
    """Inside this block, the signal comes with the first pass of a GPT for which `when` holds."""

    def hook(module, _):
        if isinstance(module, chargpt.GPT) and when(module):
            handle.remove()
            signal.raise_signal(number)

    handle = register_module_forward_pre_hook(hook)
    return handle


def test_fit_trains_as_the_command_does_again_and_again(cli):
    runs = [chargpt.fit("quick", **SMALL | {"data": Path("text.txt")}) for _ in range(2)]
    assert cli("train", "--config=quick", *flags(out_dir="command", **BRISK)).status == 0
    assert runs[0].folder != runs[1].folder and same_weights(runs[1].folder, "command")
    run = chargpt.fit(init_from=runs[0])
    os.chdir("command")
    assert run.settings.n_embd == 16 and run.status == "finished" and "finished" in repr(run)
    loss = run.load().score_validation().loss
    assert loss == pytest.approx(run.metrics[-1]["best_val_loss"], abs=1e-5)
    assert run._repr_html_().count("<") == 2 and "&lt;title&gt;quick-tuned" in run._repr_html_()


def test_ctrl_c_saves_the_run_and_ends_a_loop_of_fits():
    small = SMALL | {"device": "cpu"}  # on a GPU, the signal would come in a trial of attention
    whole = chargpt.fit("quick", **small)
    with (
        signalling(signal.SIGINT, lambda model: model.training),
        pytest.raises(KeyboardInterrupt, match="resume=True"),
    ):
        for name in ("first", "second"):
            chargpt.fit("quick", out_dir=name, **small)
    run = chargpt.Run("first")
    assert run.status == "interrupted" and not Path("second").exists()
    assert chargpt.fit(resume=True, out_dir=run.folder).status == "finished"
    assert same_weights(run.folder, whole.folder)
    with signalling(signal.SIGTERM, lambda model: model.training), pytest.raises(Interrupted):
        chargpt.fit("quick", **small)


def test_so_does_a_stop_during_the_final_scoring():
    def has_saved_its_last_step(_):
        last = Path("run/last.safetensors")
        return last.exists() and load_checkpoint(last).state["step"] == 6

    with signalling(signal.SIGINT, has_saved_its_last_step), pytest.raises(KeyboardInterrupt):
        chargpt.fit("quick", out_dir="run", eval_tokens=64, **SMALL)
    assert chargpt.load("run").checkpoint.state["step"] == 6
    assert chargpt.Run("run").status == "interrupted"


@pytest.mark.parametrize("start", ["none", "builtin:starter"])
def test_settings_that_are_loaded_train_as_fit_does(clock, start):
    given = {"data": "text.txt", "max_iters": 1, "sample_tokens": 0, "batch_size": 2}
    given |= {"block_size": 16}
    folder = chargpt.train.run(chargpt.load_settings("auto", init_from=start, **given))
    assert chargpt.Run(folder).settings.init_from == start.replace("none", "")


def test_fit_refuses_what_the_command_does():
    with pytest.raises(chargpt.UserError, match=r"\bn_layer\b"):
        chargpt.fit("quick", n_layers=3)
    with pytest.raises(chargpt.UserError, match="path"):
        chargpt.fit("quick", data=Path("text.txt").read_text())
    with pytest.raises(chargpt.UserError, match="no run"):
        chargpt.Run(".")


def test_a_notebooks_plotting_backend_does_not_matter_to_a_command():
    process = python(
        ROOT / "train.py", *flags(max_iters=0), env=os.environ | {"MPLBACKEND": "absent"}
    )
    assert process.communicate() and process.returncode == 0
    assert Path("checkpoints/shakespeare/loss.png").exists()


@pytest.mark.plots
def test_a_plot_that_fails_fails_no_run(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = cli("compare", "--vary=dropout=0,0.1", "--seeds=1", *flags(max_iters=1, **WORDS))
    assert result.status == 0
    assert "loss curve" in result.err and "curves.png" in result.err


@pytest.mark.parametrize("length", [16, 520], ids=["plain", "fused"])
def test_attention_gives_the_weights_of_the_layers_that_attend(length):
    model = random_checkpoint(n_layer=4, attention_every=2, block_size=length)
    lm, text = chargpt.load("random.safetensors"), Path("text.txt").read_text()[:length]
    weights = lm.attention(text)
    assert weights.shape == (2, 2, length, length) and not weights.triu(1).any()
    assert chargpt.defect(weights.sum(-1), torch.ones(2, 2, length)) < 1e-5
    layer, seen = model.blocks[3].attention, []
    layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(torch.tensor([lm.tokenizer.encode(text[:5])]))
    query, key, _ = layer.project(layer.shift(*seen), seen[1])
    scores = (query @ key.mT)[0] / 8**0.5 + torch.full((5, 5), -torch.inf).triu(1)
    assert chargpt.defect(weights[1, :, :5, :5], scores.softmax(-1)) < 1e-5
    assert chargpt.defect(weights[0, :, :5, :5], scores.softmax(-1)) > 0.01
    for unfit in ("", "a" * (length + 1)):
        with pytest.raises(chargpt.UserError, match=f"1 to {length}"):
            lm.attention(unfit)


def test_runs_are_listed_with_how_they_stand(cli, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--resume"])
    assert "no runs" in cli("runs").out and cli("runs", "--json").json == []
    done, busy = train(name="done", **BRISK), Path("checkpoints/busy")
    shutil.copytree(done, busy)
    with pytest.raises(Interrupted):
        train(AtStep(0, lambda: signal.raise_signal(signal.SIGINT)), name="stopped", **BRISK)
    with pytest.raises(ZeroDivisionError):
        train(AtStep(2, lambda: 1 / 0), name="crashed", log_interval=1, **BRISK)
    cli("train", *flags(name="wild", learning_rate=1e20, **BRISK))
    cli("compare", "--vary=dropout=0", "--seeds=1", "--out-dir=checkpoints/study", *flags(**WORDS))
    shutil.copytree(ROOT / "tests/fixtures/format-1", "checkpoints/old")
    Path("checkpoints/crashed/best.safetensors").write_text("damaged")

    with locked(busy):
        runs = {Path(run["folder"]).name: run for run in cli("runs", "--json").json}
    statuses = {"done": "finished", "busy": "running", "wild": "diverged"}
    statuses |= dict.fromkeys(("stopped", "crashed"), "interrupted")
    assert {name: runs[name]["status"] for name in statuses} == statuses
    assert len(runs) == 7 and runs["crashed"]["parameters"] == runs["done"]["parameters"]
    assert runs["old"]["parameters"] == sum(
        map(torch.numel, chargpt.load("checkpoints/old").model.parameters())
    )
    lm, run = chargpt.load(done), runs["done"]
    assert run["parameters"] == sum(weight.numel() for weight in lm.model.parameters())
    assert (run["steps"], run["best_val_loss"]) == (6, lm.checkpoint.state["val_loss"])
    assert run["versions"]["torch"] == torch.__version__
    assert run["command"] == "python train.py --resume"
    assert cli("runs").out.count("text.txt") >= 6
    cli("runs", "absent").refused("absent", "folder")


def test_each_start_is_recorded_and_a_users_own_file_is_left(cli):
    folder = train(**BRISK)
    cli("train", "--resume", "--max-iters=8")
    starts = json.loads((folder / "run.json").read_text())["chargpt_starts"]
    assert [start["step"] for start in starts] == [0, 6]
    (folder / "run.json").write_text('{"mine": 1}')
    assert cli("train", "--resume", "--max-iters=9").status == 0
    assert (folder / "run.json").read_text() == '{"mine": 1}' and cli("runs").status == 0


def test_resuming_a_named_run_with_its_preset_keeps_its_own_settings(cli):
    cli("train", "--config=quick", *flags(name="mine", learning_rate=0.001, **BRISK))
    result = cli("train", "--resume", "--config=quick", "--name=mine", "--max-iters=8")
    assert result.status == 0 and "quick" in result.err
    assert chargpt.Run("checkpoints/mine").settings.learning_rate == 0.001


@pytest.mark.external
def test_a_real_kernel_redraws_the_cell_and_survives_its_stop_button():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(ROOT)})
    shown, stopped = [], threading.Event()

    def watch(message):
        shown.append((message["msg_type"], message["content"]))
        if message["msg_type"] == "update_display_data" and not stopped.is_set():
            stopped.set()
            manager.interrupt_kernel()

    try:
        endless = SMALL | {"max_iters": 10**6, "eval_interval": 250}
        code = f"import chargpt; chargpt.fit('quick', **{endless})"
        reply = client.execute_interactive(code, output_hook=watch, timeout=120)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert client.execute_interactive("chargpt.Run('checkpoints/quick')", output_hook=watch)
        code = f"assert chargpt.fit('quick', **{SMALL}).status == 'finished'"
        assert client.execute_interactive(code, timeout=120)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    drawings = [content["data"]["text/html"] for kind, content in shown if "display" in kind]
    assert len(set(drawings)) > 1 and "<img" in drawings[-1]
    assert any("checkpoints" in each for each in drawings) and "checkpoints" not in drawings[-1]
    (result,) = (content["data"] for kind, content in shown if kind == "execute_result")
    assert "interrupted" in result["text/plain"] and "<iframe" in result["text/html"]


def test_attention_that_is_no_weighted_sum_has_no_map():
    random_checkpoint()
    lm = chargpt.load("random.safetensors")
    layer = lm.model.blocks[0].attention
    layer.attend = lambda *inputs: type(layer).attend(layer, *inputs).tanh()
    with pytest.raises(chargpt.UserError, match="attend"):
        lm.attention("To be")
