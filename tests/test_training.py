import math
import platform
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    BRISK,
    EXTRAS,
    ROOT,
    TEXT,
    TINY,
    flags,
    interrupt_at,
    posix_only,
    python,
    records,
    same_weights,
    train,
    weights,
)
from torch.nn.modules.module import register_module_forward_pre_hook

import chargpt
from chargpt import GPT, defect
from chargpt.errors import Interrupted
from chargpt.storage.checkpoint import saved_step
from chargpt.storage.metrics import ROUGH
from chargpt.training.train_state import token_loss


@pytest.mark.plots
def test_a_run_shows_its_progress_and_fills_its_folder(cli):
    result = cli("train", "--config", "quick", *flags(eval_interval=3))
    assert result.status == 0
    folder = Path("checkpoints/quick")
    log, parameters = records(folder), cli("runs", "--json").json[0]["parameters"]
    losses = (f"{record['val_loss']:.4f}" for record in log)
    summary = f"{log[-1]['best_bits_per_char']:.3f}", f"{math.exp(log[-1]['best_val_loss']):.2f}"
    for fact in ("6,000", f"{parameters:,}", TINY["device"], "float32", *losses, *summary):
        assert fact in result.out
    assert "sample.py" in result.out and f"report {folder}" in result.out
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("run.json", "corpus.json", "code"),
        *("config.toml", "metrics.jsonl", "samples.txt", "loss.png"),
        *("best.safetensors", "last.safetensors"),
    }
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert [record["step"] for record in log] == [0, 1, 2, 3, 6]
    assert log[0]["val_loss"] == pytest.approx(math.log(len(set(TEXT))), abs=1e-4)


def test_a_runs_config_repeats_it_in_a_new_folder_which_is_then_the_default(cli):
    folder = train(name="quick", **BRISK)
    assert cli("train", "--config", folder / "config.toml").status == 0
    assert same_weights(folder, "checkpoints/quick-2")
    assert "quick-2" in cli("sample", "--max-new-tokens", 1).err


def test_a_folder_that_holds_a_run_is_kept_unless_overwritten(cli):
    folder = train(out_dir="run")
    (folder / "notes.txt").write_text("mine")
    cli("train", *flags(out_dir="run")).refused("--resume", "--overwrite")
    cli("train", *flags(out_dir="run", data="absent.txt"), "--overwrite").refused("absent.txt")
    assert records(folder)[-1]["step"] == 6
    assert cli("train", *flags(out_dir="run", max_iters=2), "--overwrite").status == 0
    assert [record["step"] for record in records(folder)] == [0, 2]
    assert (folder / "notes.txt").exists()


def test_a_refused_run_leaves_no_folder(cli):
    cli("train", *flags(data="absent.txt")).refused("absent.txt")
    assert not list(Path("checkpoints").iterdir())


def test_only_the_seed_decides_the_weights():
    values = BRISK | {"dropout": 0.2, "max_iters": 3}
    watched = {"eval_interval": 1, "log_interval": 1, "eval_tokens": 64, "sample_tokens": 2}
    first = train(**values)
    assert same_weights(first, train(**values | watched))
    assert not same_weights(first, train(seed=1, **values))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_tiny_model_overfits_a_tiny_text(optimizer):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 12)
    lm = chargpt.load(train(optimizer=optimizer, max_iters=60, learning_rate=0.03, **BRISK))
    assert lm.generate("the quick", 32, temperature=0) == " brown fox jumps over the lazy d"


def test_val_loss_is_the_mean_over_windows_of_the_last_tenth(cli):
    folder = train(eval_tokens=64, eval_interval=250, **BRISK)
    lm, total = chargpt.load(folder), 0
    ids = torch.tensor(lm.tokenizer.encode(TEXT[5400:]))
    for inputs, targets in zip(ids[:-1].split(16), ids[1:].split(16), strict=True):
        total += F.cross_entropy(lm.model(inputs[None])[0], targets, reduction="sum").item()
    assert [record["val_scope"] for record in records(folder)] == ["subset", *3 * [ROUGH], "whole"]
    assert records(folder)[-1]["val_loss"] == pytest.approx(total / 599, abs=1e-5)
    assert cli("eval", "--json").json["loss"] == pytest.approx(total / 599, abs=1e-5)


@pytest.mark.parametrize("values", [{"max_iters": 0}, {"batch_size": 900, "max_iters": 2}], ids=str)
def test_odd_budgets_behave(values):
    folder = train(**values, **BRISK)
    first, last = records(folder)[0], records(folder)[-1]
    assert last["step"] == values["max_iters"]
    assert (last["val_loss"] < first["val_loss"] - 0.01) == (last["step"] > 0)
    assert len(chargpt.load(folder).generate("", 5)) == 5


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_the_rate_warms_up_and_then_decays(shape):
    values = {"max_iters": 11, "warmup_iters": 3, "schedule": shape, "min_lr_ratio": 0.1}
    log = records(train(learning_rate=0.01, log_interval=1, **values, **BRISK))
    decay = {"linear": lambda x: 1 - x, "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2}[shape]
    expected = [0.25, 0.5, 0.75, *(0.1 + 0.9 * decay(step / 8) for step in range(8))]
    assert [record["learning_rate"] / 0.01 for record in log[1:]] == pytest.approx(expected)


def test_the_rate_holds_until_its_share_of_decay():
    values = {"max_iters": 10, "decay_fraction": 0.4, "learning_rate": 0.01, "log_interval": 1}
    log = records(train(**values, **BRISK))
    expected = [0.01] * 7 + [0.0075, 0.005, 0.0025]
    assert [record["learning_rate"] for record in log[1:]] == pytest.approx(expected)


def test_a_run_starts_on_the_same_text_in_windows_a_quarter_as_long():
    seen = []

    def spy(module, inputs):
        if isinstance(module, GPT) and module.training:
            seen.append(inputs[0])

    with register_module_forward_pre_hook(spy):
        train(max_iters=5, short_context_fraction=0.5, device="cpu", **BRISK)
        train(max_iters=5, device="cpu", **BRISK)
    assert [tuple(ids.shape) for ids in seen[:5]] == 3 * [(16, 4)] + 2 * [(4, 16)]
    assert torch.equal(*(torch.cat([x.flatten() for x in run]) for run in (seen[:5], seen[5:])))


@pytest.mark.parametrize("budget", [{"max_iters": 50}, {"max_minutes": 5}], ids=str)
def test_the_first_steps_are_roughly_evaluated_at_doubling_intervals(budget):
    values = {"eval_interval": 10, "out_dir": "run", "n_layer": 1, "sample_tokens": 1}
    with pytest.raises(Interrupted):
        train(interrupt_at(20), **values, **budget)
    sampled = {
        record["step"]: record["val_scope"] for record in records("run") if "sample" in record
    }
    assert sampled == dict.fromkeys([1, 2, 4], ROUGH) | dict.fromkeys([0, 10, 20], "whole")


@pytest.mark.parametrize(("steps", "left"), [(44, "20 seconds"), (1204, "10 minutes")])
def test_a_run_soon_says_how_long_it_will_take_whatever_its_first_step_took(clock, steps, left):
    clock.step = lambda now: 0.5 if now else 9
    display, said = interrupt_at(10), []
    display.say = said.append
    with pytest.raises(Interrupted):
        train(display, max_iters=steps, **BRISK)
    (forecast,) = (text for text in said if re.search(r"\d (seconds|minutes)", text))
    assert left in forecast and ("--max-minutes" in forecast) == ("minutes" in left)


@pytest.mark.parametrize("preset", ["quick", "shakespeare"])
def test_the_presets_show_text_that_is_half_learnt(preset):
    Path("plays.txt").write_text((ROOT / "data" / "shakespeare.txt").read_text()[100_000:400_000])
    values = {"data": "plays.txt", "eval_passes": 0, "eval_tokens": 1024, "sample_tokens": 1}
    settings = chargpt.load_settings(preset, out_dir="run", **values)
    with pytest.raises(Interrupted):
        chargpt.train.run(settings, display=interrupt_at(8))
    assert any(2.3 < record["val_loss"] < 3.2 for record in records("run") if record.get("sample"))


def test_rough_evaluations_do_not_use_up_patience():
    values = {"learning_rate": 0, "eval_interval": 6, "patience": 2, "max_iters": 99}
    log = records(train(**values, **BRISK))
    assert log[-1]["step"] == 12 and sum(r.get("val_scope") == ROUGH for r in log) == 3


def test_without_the_mask_the_loss_collapses_and_the_run_says_why(cli):
    shape = {"n_embd": 64, "block_size": 16, "batch_size": 16, "max_iters": 70, "n_layer": 1}
    result = cli("train", "--config=quick", "--causal", "false", *flags(out_dir="run", **shape))
    assert records("run")[-1]["val_loss"] < 0.5
    assert chargpt.Run("run").verdict.kind == "cheated" and "--causal" in result.out
    assert "--causal" in cli("sample", "--checkpoint=run").err
    assert cli("check", "--checkpoint=run").status == 1
    cli("train", "--config=pointwise", "--causal=false").refused("causal", "points")


def test_the_first_loss_is_ln_vocab_in_half_precision_too():
    first = records(train(dtype="bfloat16", max_iters=0, **BRISK))[0]["val_loss"]
    assert first == pytest.approx(math.log(len(set(TEXT))), abs=1e-5)
    logits, targets = torch.zeros(1, 4, 65, dtype=torch.bfloat16), torch.zeros(1, 4, dtype=int)
    assert token_loss(logits, targets).item() == pytest.approx(math.log(65), abs=1e-5)


def test_precision_follows_the_hardware(monkeypatch, cli):
    if platform.machine() in ("x86_64", "AMD64"):
        assert "avx512_bf16" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for cap, dtype in (("ALL", "bfloat16"), ("AVX2", "float32")):
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
        assert dtype in cli("train", *flags(dtype="auto", device="cpu", max_iters=0, **BRISK)).out
    cli("train", *flags(device="cuda:99")).refused("cuda:99", "cpu")


def test_a_failed_compilation_falls_back_to_eager(cli, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda model: broken)
    result = cli("train", *flags(compile=True, out_dir="compiled", **BRISK))
    assert "torch.compile" in result.err and "no compiler" in result.err
    assert cli("train", *flags(out_dir="eager", **BRISK)).status == 0
    assert same_weights("compiled", "eager")


def test_overfitting_is_announced_and_patience_stops_it(cli):
    Path("text.txt").write_text(TEXT[:500])
    values = {"max_iters": 900, "eval_interval": 8, "patience": 3, "learning_rate": 0.01}
    values |= {
        "n_embd": 32,
        "batch_size": 16,
        "ngram_rows": 256,
        "out_dir": "run",
        "eval_passes": 0,
    }
    result = cli("train", *flags(**values, **BRISK))
    last = records("run")[-1]
    assert "--patience" in result.out and chargpt.Run("run").verdict.kind == "overfitted"
    assert last["step"] == last["best_step"] + 24
    assert cli("eval", "--checkpoint", "run", "--json").json["loss"] == pytest.approx(
        last["best_val_loss"], abs=1e-4
    )
    assert last["best_val_loss"] < last["val_loss"]


@pytest.mark.parametrize(("name", "value"), [("n_embd", 1_000_000), ("batch_size", 2_000_000_000)])
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(cli, name, value):
    cli("train", *flags(**{name: value})).refused("GB", f"--{name.replace('_', '-')}")


def test_tensorboard_gets_the_losses():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = train(tensorboard=True, eval_interval=3, **BRISK)
    logged = events.EventAccumulator(str(folder)).Reload().Scalars("val_loss")
    assert [e.value for e in logged] == pytest.approx([r["val_loss"] for r in records(folder)])


@pytest.mark.parametrize("task", ["text", "pairs"])
@posix_only  # torchrun's rendezvous needs libuv, which torch for Windows lacks
@pytest.mark.slow
def test_two_processes_train_like_one_and_resume_on_one(cli, task):
    Path("pairs.tsv").write_text("".join(f"{n}\t{hex(n**3)}\n" for n in range(90)))
    values = {"task": task, "data": "text.txt" if task == "text" else "pairs.tsv", "dropout": 0}
    values |= {
        "eval_interval": 250,
        "eval_passes": 0,
        "ngram_rows": 0,
        "word_rows": 0,
    }  # no dropout
    common = ["--config=quick", *flags(gradient_accumulation_steps=2, batch_size=5, **values)]
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    process = python(*torchrun.split(), ROOT / "train.py", *common, "--out-dir=two", text=True)
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    assert out.count("2 processes") == 1

    assert cli("train", *common, "--out-dir=one").status == 0
    one, two = weights("one"), weights("two")
    assert max(defect(one[name], two[name]) for name in one) < 1e-3
    for key in ("train_loss", "val_loss"):
        assert records("one")[-1][key] == pytest.approx(records("two")[-1][key], abs=1e-4)
    assert cli("train", "--resume", "--out-dir=two", "--max-iters=9").status == 0
    assert [record["step"] for record in records("two")] == [0, 1, 2, 4, 6, 8, 9]


def two_nodes(*words):
    """Each works in a folder of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
    nodes = []
    for rank in (0, 1):
        Path(f"node{rank}").mkdir(exist_ok=True)
        command = (*torchrun.split(), f"--node-rank={rank}", ROOT / "train.py", *words)
        nodes.append(python(*command, cwd=f"node{rank}", text=True))
    return nodes


def finish(nodes):
    outputs = [node.communicate(timeout=200) for node in nodes]
    return [node.returncode for node in nodes], "".join(out + err for out, err in outputs)


@posix_only
@pytest.mark.slow
def test_two_nodes_that_share_no_folder_resume_exactly_after_a_kill():
    values = {"data": Path("text.txt").resolve(), "max_iters": 120, "checkpoint_interval": 20}
    values |= {"batch_size": 0, "batch_tokens": 16}  # one window, which two can't share
    common = flags(dropout=0.1, **EXTRAS | values)
    assert finish(two_nodes(*common, "--out-dir=whole"))[0] == [0, 0]

    nodes, last = two_nodes(*common, "--out-dir=killed"), Path("node0/killed/last.safetensors")
    while not saved_step(last) and nodes[0].poll() is None:
        time.sleep(0.01)
    for node in map(psutil.Process, (node.pid for node in nodes)):
        for process in (*node.children(recursive=True), node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    finish(nodes)
    assert 0 < saved_step(last) < 120

    statuses, output = finish(two_nodes("--resume", "--out-dir=killed"))
    assert statuses == [0, 0], output
    whole, resumed = weights("node0/whole"), weights("node0/killed")
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not list(Path("node1").iterdir())


@posix_only
@pytest.mark.slow
def test_two_nodes_with_different_texts_are_refused():
    for rank, text in enumerate((TEXT, TEXT.upper())):
        Path(f"node{rank}").mkdir()
        Path(f"node{rank}/text.txt").write_text(text)
    statuses, output = finish(two_nodes(*flags()))
    assert all(statuses) and "different texts" in output
    assert not list(Path("node0").rglob("*.safetensors"))


def test_piped_output_has_no_carriage_returns(cli, monkeypatch):
    monkeypatch.setattr("chargpt.corpus.stream.CACHE_FROM", 100)  # so that reading has a bar
    for result in (cli("train", *flags(log_interval=1)), cli("eval")):
        assert result.status == 0 and "\r" not in result.out + result.err


def test_the_validation_loss_is_a_mean_over_tokens_however_they_are_batched():
    # The last batch is short, and of a text that is far easier than the rest.
    Path("valid.txt").write_text(TEXT[::-1] * 2 + " the" * 100)
    folder = train(val_data="valid.txt", eval_tokens=0, learning_rate=0.05, **BRISK)
    lm = chargpt.load(folder / "last.safetensors")
    assert records(folder)[-1]["val_loss"] == pytest.approx(lm.score_validation().loss, abs=1e-5)
