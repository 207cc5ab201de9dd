"""A line changed in one of the three files takes effect, and what it breaks is said.

Each test edits a copy of the checkout, and runs commands there as a reader would.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from checkouts import CONVOLUTION, LEARNS, training
from conftest import ROOT, flags, page_of, records, same_weights, train, weights
from safetensors.torch import load_file

import chargpt
from chargpt.training.optimizers import from_torch

LONG = {"block_size": 520, "batch_size": 1, "sample_tokens": 0}  # so that attention is fused


def report_data(folder):
    return page_of(f"{folder}/report.html")["runs"][0]


def failures(checked):
    assert checked.status == 1
    return [check["name"] for check in json.loads(checked.out)["checks"] if not check["passed"]]


@pytest.mark.always
def test_an_unedited_copy_is_the_control(checkout):
    trained, sampled = checkout.run(training("copy"), ["sample", "--checkpoint=copy"])
    assert same_weights("copy", train(**LEARNS))
    assert sampled.status == 0 and "Warning" not in trained.out and trained.err == ""
    assert "Warning" not in sampled.err


@pytest.mark.always
def test_the_scores_are_those_of_training_sampling_and_the_report(checkout, cli):
    original = train(out_dir="original", **LEARNS)
    checkout.edit("model.py", "scores.softmax(", "0 * scores.softmax(")
    sample = ["sample", "--checkpoint=original", "--seed=1", "--current-code"]
    _, sampled, _ = checkout.run(training("edited"), sample, ["report", "edited"])
    assert not weights("edited")["blocks.0.attention.out.weight"].any()
    assert weights(original)["blocks.0.attention.out.weight"].any()
    assert sampled.status == 0 and sampled.out != cli(*sample).out
    assert not np.any(report_data("edited")["attention"][0]["heads"])


def test_without_the_mask_the_run_and_check_say_so_and_the_report_shows_it(checkout):
    checkout.edit("model.py", "attention_mask(query, key, context))", "None)")
    trained, checked, _ = checkout.run(
        training("run"), ["check", "--checkpoint=run", "--json"], ["report", "run"]
    )
    assert "cheated" in trained.out and "model.py" in trained.out
    assert any("future" in name for name in failures(checked))
    assert np.triu(report_data("run")["attention"][0]["heads"][0], 1).any()


def test_an_edit_to_token_shift_is_not_hidden_by_its_fast_kernel(checkout):
    checkout.edit("model.py", "self.weight.T", "self.weight.detach().T")
    checkout.run(training("run"))
    assert not weights("run")["blocks.0.attention.shift.weight"][:2].any()
    assert weights(train(**LEARNS))["blocks.0.attention.shift.weight"][:2].all()


def test_a_new_activation_is_one_line(checkout, cli):
    checkout.edit("model.py", '"relu":', '"geglu": F.gelu, "relu":')
    trained, sampled = checkout.run(
        training("run", activation="geglu"), ["sample", "--checkpoint=run"]
    )
    assert trained.status == sampled.status == 0
    assert records("run")[-1]["val_loss"] < records("run")[0]["val_loss"] - 0.5
    cli("sample", "--checkpoint=run").refused("model.py", "geglu")


def test_a_layer_that_the_cache_knows_nothing_of_is_caught(checkout, cli):
    checkout.edit("model.py", *CONVOLUTION)
    sample = ["sample", "--checkpoint=run", "--seed=1", "--max-new-tokens=60"]
    trained, checked, cached, uncached, resumed = checkout.run(
        training("run"),
        ["check", "--checkpoint=run", "--json"],
        sample,
        [*sample, "--cache", "false"],
        ["train", "--resume", "--out-dir=run", "--max-iters=31"],
    )
    assert "--cache false" in trained.out
    assert ["cached" in name for name in failures(checked)] == [True]
    assert "--cache false" in cached.err and "--cache false" not in uncached.err
    assert cached.out == uncached.out and resumed.status == 0
    cli(*sample).refused("--code", "conv.weight")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("optimizer.zero_grad()", "pass"),
        ("if state.grad_clip:", "if False:"),
        ("min(warmed_up,", "0.5 * min(warmed_up,"),
    ],
    ids=["zero_grad", "clipping", "schedule"],
)
def test_each_line_of_the_step_does_its_part(checkout, old, new):
    checkout.edit("train.py", old, new)
    assert checkout.run(training("run", grad_clip=0.1))[0].status == 0
    assert not same_weights("run", train(**LEARNS, grad_clip=0.1))


def test_a_loop_that_never_evaluates_learns_the_same(checkout):
    checkout.edit("train.py", "if training.evaluation_due():", "if False:")
    checkout.run(training("run", eval_interval=10))
    original = train(**LEARNS, eval_interval=10)
    edited, unedited = ({r["step"] for r in records(f) if "sample" in r} for f in ("run", original))
    assert unedited - edited == {10, 20} and same_weights("run", original)


def test_every_validation_loss_comes_from_train_py(checkout):
    values = {"eval_interval": 10, "eval_tokens": 64}  # rough ones, a subset and the whole split
    checkout.edit("train.py", "return total / count", "return 1 + total / count")
    checkout.run(training("run", **values))
    edited, unedited = (
        [record["val_loss"] for record in records(folder) if "val_loss" in record]
        for folder in ("run", train(**LEARNS | values))
    )
    assert edited == pytest.approx([1 + loss for loss in unedited]) and len(edited) > 4


@pytest.mark.parametrize("line", ["total.backward()", "optimizer.step(lr_factor)"])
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
    checkout.run(code)
    assert chargpt.load("run").settings.n_embd == 16


def test_an_edit_that_the_fused_kernel_would_skip_takes_the_plain_form(checkout, cli):
    long = LONG | {"max_iters": 3}
    checkout.edit("model.py", "scores.softmax(", "0 * scores.softmax(")
    unedited = cli(*training("unedited", **long))
    score = "import chargpt; lm = chargpt.load('unedited', current_code=True);"
    score += "print(lm.score(open('text.txt').read()[:521]).loss)"
    edited, short, whole, _ = checkout.run(
        training("edited", **long),
        training("short", max_iters=1),
        score,
        ["export", "--checkpoint=unedited", "--format=hf", "--out=hf", "--current-code"],
    )
    assert "fused" in edited.err and short.err == unedited.err == ""
    assert not weights("edited")["blocks.0.attention.out.weight"].any()
    assert weights("unedited")["blocks.0.attention.out.weight"].any()
    assert (
        float(whole.out) != chargpt.load("unedited").score(Path("text.txt").read_text()[:521]).loss
    )
    assert not json.loads(Path("hf/config.json").read_text())["may_fuse"]


def test_an_auxiliary_loss_inside_attention_keeps_a_run_from_fusing(checkout):
    """The logits are those of the fused kernel, which would leave the loss out."""
    long, fetch = LONG | {"max_iters": 10}, "return weights @ value"
    reward = "add_loss(-10 * weights.diagonal(dim1=-2, dim2=-1).mean())"
    checkout.edit("model.py", fetch, f"{reward}; {fetch}")
    (trained,) = checkout.run(training("run", **long))
    assert trained.status == 0 and "fused" in trained.err
    text = Path("text.txt").read_text()[:500]
    with_it, without = (
        chargpt.load(Path(run, "last.safetensors")).attention(text).diagonal(0, -2, -1).mean()
        for run in ("run", train(**LEARNS | long))
    )
    assert with_it > 2 * without


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("windows[:, 1:]", "windows[:, :-1]"),
        ("targets.flatten())", "targets.flatten(), label_smoothing=0.5)"),
    ],
    ids=["batch", "loss"],
)
def test_the_batch_and_the_loss_of_train_py_run_and_validation_stays_plain(checkout, cli, old, new):
    checkout.edit("train.py", old, new)
    tasks = {"text": {}, "lines": {"task": "lines", "block_size": 90}}
    checkout.run(*(training(name, **values) for name, values in tasks.items()))
    for name, values in tasks.items():
        assert not same_weights(name, train(**LEARNS | values))
        plain = cli("eval", f"--checkpoint={name}/last.safetensors", "--json").json["loss"]
        assert records(name)[-1]["val_loss"] == pytest.approx(plain, abs=1e-4)


def test_the_loop_of_sample_py_writes_every_sample(checkout):
    checkout.edit("sample.py", "ids = torch.cat(", "token[:] = 20; ids = torch.cat(")
    _, sampled, generated, exported = checkout.run(
        training("run"),
        ["sample", "--checkpoint=run", "--max-new-tokens=8"],
        "import chargpt; print(chargpt.load('run').generate('', 8))",
        ["export", "--checkpoint=run", "--format=html", "--out=page.html"],
    )
    text = 8 * chargpt.load("run").tokenizer.tokens[20]
    assert sampled.out == generated.out == f"{text}\n" and records("run")[-1]["sample"] == text
    assert "sample.py" in exported.err
    (checkout.folder / "sample.py").rename("mine.py")
    (checkout.folder / "sample.py").write_text("raise SystemExit(1)")
    assert checkout.python("mine.py", "--checkpoint=run", "--max-new-tokens=8") == sampled.out


def test_an_auxiliary_loss_is_lowered_and_not_logged(checkout):
    z_loss = "add_loss(5 + 0.1 * logits.logsumexp(-1).square().mean())"
    checkout.edit("model.py", "return logits\n", f"{z_loss}; return logits\n")
    values = {"gradient_accumulation_steps": 2, "log_interval": 1}
    _, long = checkout.run(training("run", **values), training("long", **LONG, max_iters=1))
    assert (long.status, long.err) == (0, "")  # outside attention, it is no bar to fusing
    plain = train(**LEARNS | values)
    assert records("run")[1]["train_loss"] == records(plain)[1]["train_loss"]
    with_it, without = (
        chargpt.load(run).model(torch.arange(16)[None]).logsumexp(-1).mean()
        for run in ("run", plain)
    )
    assert with_it < without - 0.3


def test_another_optimizer_is_one_line_and_its_run_opens_without_it(checkout, cli):
    line = '"rmsprop": from_torch(torch.optim.RMSprop),'
    assert line in (ROOT / "docs/judging-an-edit.md").read_text("utf-8")
    checkout.edit("train.py", '"adamw":', f'{line} "adamw":')
    trained, planned = checkout.run(
        training("run", optimizer="rmsprop"),
        ["train", "--config=auto", "--data=text.txt", "--optimizer=rmsprop", "--max-iters=2"],
    )
    assert trained.status == planned.status == 0
    assert records("run")[-1]["val_loss"] < records("run")[0]["val_loss"] - 0.5
    assert "optimizer/head.weight/square_avg" in load_file("run/last.safetensors")
    assert cli("sample", "--checkpoint=run").status == 0
    cli("train", "--resume", "--out-dir=run").refused("rmsprop", "OPTIMIZERS")
    cli("train", *flags(optimizer="nope", out_dir="new")).refused("nope", "muon", "sgd")
    cli("compare", "--vary=optimizer=muon,nope", *flags(out_dir="new")).refused("nope")
    assert not Path("new").exists()


def test_a_setting_that_no_flag_can_hold_is_refused_by_name(checkout):
    checkout.edit("model.py", "    n_head: int", "    window: int | None = None\n    n_head: int")
    checkout.run(training("run"))[0].refused("window", "model.py")


def test_a_new_setting_and_a_mask_of_minus_infinity_reach_every_task(checkout):
    Path("pairs.tsv").write_text("".join(f"{n}\t{hex(n)}\n" for n in range(90)))
    mask = "self.register_buffer('mask', torch.tensor([0, -math.inf] + [0] * config.extra))"
    checkout.edit("model.py", "    n_head: int", "    extra: int = 0\n    n_head: int")
    checkout.edit("model.py", "self.qkv = ", f"{mask}; self.qkv = ")
    tasks = {"text": {}, "pairs": {"data": "pairs.tsv"}, "points": {}}
    checkout.run(
        *(training(name, task=name, extra=3, max_iters=1, **more) for name, more in tasks.items())
    )
    for name in tasks:
        saved = load_file(f"{name}/last.safetensors")
        assert {len(w) for key, w in saved.items() if key.endswith(".mask")} == {5}


def test_a_loop_that_is_left_early_or_skips_its_bookkeeping_ends_properly(checkout):
    checkout.edit("train.py", "training.end_step(loss)", "if step == 6: break")
    trained, scored = checkout.run(training("run"), ["eval", "--checkpoint=run", "--json"])
    last = records("run")[-1]
    assert trained.status == 0 and last["step"] == 6
    assert last["best_val_loss"] == pytest.approx(scored.json["loss"], abs=1e-5)


def test_other_usual_edits_train_and_save(checkout):
    checkout.edit("model.py", "vocab_size, bias=False", "vocab_size, bias=True")
    checkout.edit("model.py", '"relu":', '"prelu": nn.PReLU(), "relu":')
    checkout.edit("model.py", "    n_head: int", "    slope: float = 2.0\n    n_head: int")
    checkout.edit("model.py", "self.up = ", "self.widen = ")
    checkout.edit("model.py", "self.up(x)", "self.widen(x)")
    outcomes = checkout.run(training("run", activation="prelu", slope=3), ["report", "run"])
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert load_file("run/last.safetensors")["model/head.bias"].any()
    assert "slope = 3.0" in Path("run/config.toml").read_text()


def test_a_model_that_is_random_outside_training_is_told_so_and_not_accused(checkout):
    checkout.edit("model.py", "self.out(hidden)", "self.out(F.dropout(hidden))")
    trained, sampled = checkout.run(training("run"), ["sample", "--checkpoint=run"])
    assert trained.status == sampled.status == 0
    for said in (trained.out, sampled.err):
        assert "F.dropout" in said and "future" not in said and "--code" not in said


def test_the_temperature_of_sample_py_is_the_default_and_a_late_edit_is_seen(checkout, cli):
    train(out_dir="run", **LEARNS)
    checkout.edit("sample.py", "TEMPERATURE = 0.8", "TEMPERATURE = 5.0")
    words = ["sample", "--checkpoint=run", "--seed=1", "--max-new-tokens=2", "--num-samples=20"]
    checkout.edit("sample.py", "F.softmax(logits", "F.softmax(logits * (1 + 9 * (_ == 2))")
    sampled, exported = checkout.run(
        words, ["export", "--checkpoint=run", "--format=html", "--out=a.html"]
    )
    assert sampled.out == cli(*words, "--temperature=5").out != cli(*words).out
    assert "sample.py" in exported.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (from_torch(torch.optim.AdamW, weight_decay=5.0), "--weight-decay"),
        (from_torch(torch.optim.AdamW, lr=0.1), "--learning-rate"),
        (torch.optim.RMSprop, None),
    ],
)
def test_a_line_of_the_optimizers_does_what_it_says_or_is_refused(cli, monkeypatch, line, words):
    monkeypatch.setitem(chargpt.train.OPTIMIZERS, "mine", line)
    result = cli("train", *flags(optimizer="mine", out_dir="run"))
    if words:
        result.refused(words)
    else:
        assert "optimizer/head.weight/square_avg" in load_file("run/last.safetensors")


def test_a_line_of_the_optimizers_is_known_by_its_class_and_not_by_its_name(monkeypatch):
    monkeypatch.setitem(chargpt.train.OPTIMIZERS, "mine", chargpt.train.OPTIMIZERS["muon"])
    mine, muon, adamw = (train(optimizer=name) for name in ("mine", "muon", "adamw"))
    assert same_weights(mine, muon) and not same_weights(mine, adamw)
