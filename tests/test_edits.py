"""A line changed in model.py or train.py takes effect, and what it breaks is said.

Each test edits a copy of the checkout, and runs commands there as a reader would.
"""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, Outcome, flags, python, records, same_weights, train, weights
from safetensors.torch import load_file

import chargpt

# Several commands in one process: importing torch takes longer than any of them.
RUNNER = """
import contextlib, io, json, sys
from chargpt.__main__ import dispatch
from chargpt.cli import run_command
from chargpt.run import recorder
recorder.plot_losses = lambda *_: None
outcomes = []
for words in json.loads(sys.argv[1]):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        outcomes.append((run_command(dispatch, words), out.getvalue(), err.getvalue()))
print(json.dumps(outcomes))
"""
LEARNS = {"max_iters": 30, "learning_rate": 0.01}


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        for name in ("chargpt", "configs"):
            shutil.copytree(ROOT / name, folder / name)
        for name in ("model.py", "train.py", "sample.py"):
            shutil.copy(ROOT / name, folder)

    def edit(self, name, old, new):
        source = (self.folder / name).read_text("utf-8")
        assert source.count(old) == 1
        (self.folder / name).write_text(source.replace(old, new), "utf-8")

    def python(self, *words):
        environment = os.environ | {"PYTHONPATH": str(self.folder)}
        process = python(*words, env=environment, text=True)
        out, err = process.communicate(timeout=200)
        assert process.returncode == 0, err
        return out

    def run(self, *commands):
        outcomes = json.loads(self.python("-c", RUNNER, json.dumps(commands)))
        return [Outcome(*outcome) for outcome in outcomes]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


def training(out_dir, **values):
    return ["train", "--config=empty.toml", *flags(out_dir=out_dir, **LEARNS | values)]


@pytest.fixture(autouse=True)
def empty_config(sandbox):
    """So that a command has the defaults that `train` has."""
    Path("empty.toml").touch()


def report_data(folder):
    page = Path(folder, "report.html").read_text("utf-8")
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.S)[1])["runs"][0]


def test_an_unedited_copy_is_the_control(checkout):
    trained, sampled = checkout.run(training("copy"), ["sample", "--checkpoint=copy"])
    assert same_weights("copy", train(**LEARNS))
    assert "Warning" not in trained.out + trained.err + sampled.err


def test_the_scores_are_those_of_training_sampling_and_the_report(checkout, cli):
    original = train(out_dir="original", **LEARNS)
    checkout.edit("model.py", "scores.softmax(dim=-1)", "scores.sign().softmax(dim=-1) * 0")
    greedy = ["sample", "--checkpoint=original", "--seed=1"]
    _, sampled, _ = checkout.run(training("edited"), greedy, ["report", "edited"])
    assert not weights("edited")["blocks.0.attention.layer.out.weight"].any()
    assert weights(original)["blocks.0.attention.layer.out.weight"].any()
    assert sampled.out != cli(*greedy).out
    assert not np.any(report_data("edited")["attention"][0]["heads"])


def test_without_the_mask_the_run_and_check_say_so_and_the_report_shows_it(checkout):
    checkout.edit("model.py", "attention_mask(query, key, context))", "None)")
    trained, checked, _ = checkout.run(
        training("run"), ["check", "--checkpoint=run"], ["report", "run"]
    )
    assert "an edit to model.py lets it see the future" in trained.out.splitlines()[-1]
    assert checked.status == 1 and re.search("see the future .* FAILS", checked.out)
    assert np.triu(report_data("run")["attention"][0]["heads"][0], 1).any()


def test_an_edit_to_token_shift_is_not_hidden_by_its_fast_kernel(checkout):
    checkout.edit("model.py", "shares.T[:, None]", "shares.detach().T[:, None]")
    checkout.run(training("run"))
    assert not weights("run")["blocks.0.attention.shift"][:2].any()
    assert weights(train(**LEARNS))["blocks.0.attention.shift"][:2].all()


def test_a_new_activation_is_one_line(checkout, cli):
    checkout.edit("model.py", '    "relu": F.relu,\n', '    "relu": F.relu, "geglu": F.gelu,\n')
    trained, sampled = checkout.run(
        training("run", activation="geglu"), ["sample", "--checkpoint=run"]
    )
    assert trained.status == sampled.status == 0
    assert records("run")[-1]["val_loss"] < records("run")[0]["val_loss"] - 0.5
    cli("sample", "--checkpoint=run").refused("edited model.py", "geglu")


def test_a_layer_that_the_cache_knows_nothing_of_is_caught(checkout, cli):
    made = "        self.feed_forward = Residual("
    added = "        self.conv = nn.Conv1d(config.n_embd, config.n_embd, 3)\n"
    added += "        self.gain = nn.Parameter(torch.tensor(1.0))\n"
    checkout.edit("model.py", made, added + made)
    used = "        return self.feed_forward(x, context)"
    checkout.edit(
        "model.py", used, f"        x = x + self.gain * self.conv(F.pad(x.mT, (2, 0))).mT\n{used}"
    )
    sample = ["sample", "--checkpoint=run", "--seed=1", "--max-new-tokens=60"]
    trained, checked, cached, uncached, resumed = checkout.run(
        training("run"),
        ["check", "--checkpoint=run"],
        sample,
        [*sample, "--cache", "false"],
        ["train", "--resume", "--out-dir=run", "--max-iters=31"],
    )
    assert "--cache false" in trained.out.splitlines()[-1]
    assert checked.status == 1 and checked.out.count("FAILS") == 1
    assert re.search("cached and uncached .* FAILS", checked.out)
    assert "--cache false" in cached.err and "Warning" not in uncached.err
    assert cached.out != uncached.out and resumed.status == 0
    cli(*sample).refused("put that version back", "conv.weight")


def test_a_checkpoint_from_other_code_is_never_used_in_silence(checkout, cli):
    checkout.edit("model.py", "ROTARY_BASE = 1000.0", "ROTARY_BASE = 10.0")
    _, scored = checkout.run(training("run"), ["eval", "--checkpoint=run"])
    assert scored.status == 0 and scored.err == ""
    for command in (
        ["eval", "--checkpoint=run"],
        ["sample", "--checkpoint=run/last.safetensors"],
        ["export", "--checkpoint=run", "--format=hf", "--out=hf"],
        ["train", "--init-from=run", "--max-iters=1"],
        ["train", "--resume", "--out-dir=run", "--max-iters=31"],
    ):
        result = cli(*command)
        assert result.status == 0 and result.err.count("saved by other code") == 1


@pytest.mark.parametrize(
    "line", ["optimizer.zero_grad()", "training.clip_gradients()", "training.evaluate()"]
)
def test_each_line_of_the_loop_does_its_part(checkout, line):
    values = {"grad_clip": 0.1, "eval_interval": 10}
    checkout.edit("train.py", line, "pass")
    checkout.run(training("run", **values))
    original = train(**LEARNS | values)
    if "evaluate" in line:
        assert {10, 20} & {
            record["step"] for record in records("run") if "sample" in record
        } == set()
    assert same_weights("run", original) == ("evaluate" in line)


@pytest.mark.parametrize(
    "line", ["(loss * share).backward()", "optimizer.step(training.lr_factor(step))"]
)
def test_without_backward_or_the_step_no_task_learns(checkout, line):
    Path("pairs.tsv").write_text("".join(f"{n}\t{hex(n)}\n" for n in range(90)))
    checkout.edit("train.py", line, "pass")
    variants = {
        "text": {"gradient_accumulation_steps": 2},
        "lines": {"task": "lines", "block_size": 90},
        "pairs": {"task": "pairs", "data": "pairs.tsv"},
        "points": {"task": "points"},
        "float16": {"dtype": "float16"},
    }
    checkout.run(*(training(name, max_iters=3, **values) for name, values in variants.items()))
    for name in variants:
        assert records(name)[-1]["step"] == 3
        assert records(name)[-1]["val_loss"] == records(name)[0]["val_loss"]


def test_the_users_own_model_py_is_not_taken_for_the_checkouts(checkout):
    for name in ("model", "train", "sample"):
        Path(f"{name}.py").write_text("MINE = True\n")
    code = "import chargpt, model, train; assert model.MINE and train.MINE;"
    code += (
        "print(*(m.__file__ for m in (chargpt.model, chargpt.train, chargpt.sample)), sep='\\n')"
    )
    assert checkout.python("-c", code).splitlines() == [
        str(checkout.folder.resolve() / f"{name}.py") for name in ("model", "train", "sample")
    ]


def test_training_from_python_is_as_documented(checkout):
    code = """
import chargpt, pathlib
settings = chargpt.load_settings(
    pathlib.Path("empty.toml"), data=pathlib.Path("text.txt"), out_dir=pathlib.Path("run"),
    n_embd=16, max_iters=2, sample_tokens=0,
)
assert chargpt.train.run(settings) == pathlib.Path("run")
"""
    checkout.python("-c", code)
    assert chargpt.load("run").settings.n_embd == 16


def test_an_edit_that_the_fused_kernel_would_skip_is_pointed_out(checkout, cli):
    long = {"block_size": 520, "batch_size": 1, "max_iters": 1}
    checkout.edit("model.py", "scores.softmax(dim=-1)", "scores.softmax(dim=-1) * 0")
    fused, plain = checkout.run(training("fused", **long), training("plain", max_iters=1))
    assert "fused_attention" in fused.err and plain.err == ""
    assert cli(*training("unedited", **long)).err == ""


def test_a_loop_that_is_left_early_or_skips_its_bookkeeping_ends_properly(checkout):
    checkout.edit("train.py", "        training.end_step()", "        if step == 6: break")
    trained, scored = checkout.run(training("run"), ["eval", "--checkpoint=run", "--json"])
    last = records("run")[-1]
    assert last["step"] == 6 and "after 6 steps" in trained.out
    assert last["best_val_loss"] == pytest.approx(scored.json["loss"], abs=1e-5)


def test_other_usual_edits_train_and_save(checkout):
    checkout.edit("model.py", "config.vocab_size, False)", "config.vocab_size, True)")
    checkout.edit("model.py", '"relu": F.relu,', '"relu": F.relu, "prelu": nn.PReLU(),')
    checkout.edit("model.py", "    n_head: int", "    slope: float = 2.0\n    n_head: int")
    checkout.edit("model.py", "self.up = ", "self.widen = ")
    checkout.edit("model.py", "self.up(x)", "self.widen(x)")
    outcomes = checkout.run(training("run", activation="prelu", slope=3), ["report", "run"])
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert load_file("run/last.safetensors")["model/head.bias"].any()
    assert "slope = 3.0" in Path("run/config.toml").read_text()
