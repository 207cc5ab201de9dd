"""Weights run under the code that gives their logits, and an edit to that code always runs."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from checkouts import LEARNS
from conftest import ROOT, posix_only, same_weights, train

import chargpt
from chargpt import model
from chargpt.parity import randomised

COMMANDS = [
    ["sample", "--checkpoint=run", "--seed=1"],
    ["eval", "--checkpoint=run"],
    ["export", "--checkpoint=run", "--format=hf", "--out=hf"],
    ["train", "--init-from=run", "--max-iters=1", "--out-dir=tuned"],
    ["train", "--resume", "--out-dir=run", "--max-iters=40"],
]


def edit_attention(monkeypatch, edit):
    """`edit` takes the weights [B, heads, T, S] of the plain form."""
    real = model.attention_weights
    monkeypatch.setattr(model, "attention_weights", lambda *given: edit(real(*given)))


def forgetting(distance):
    return lambda weights: weights.triu(weights.size(-1) - weights.size(-2) - distance)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[1][2:8] + words[0])
def test_other_logits_are_refused_unless_they_are_asked_for(cli, monkeypatch, command):
    before = (train(out_dir="run", **LEARNS) / "last.safetensors").read_bytes()
    edit_attention(monkeypatch, torch.square)
    for _ in range(2):
        (refusal := cli(*command)).refused("model.py", "--current-code")
    assert not refusal.out and Path("run/last.safetensors").read_bytes() == before
    assert not Path("hf").exists() and not Path("tuned").exists()
    assert cli(*command, "--current-code").status == 0


def test_python_refuses_them_too(monkeypatch):
    folder = train(**LEARNS)
    edit_attention(monkeypatch, torch.square)
    with pytest.raises(chargpt.UserError, match="model.py"):
        chargpt.load(folder)
    with pytest.raises(chargpt.UserError, match="model.py"):
        chargpt.fit(resume=True, out_dir=folder, max_iters=40)
    assert chargpt.load(folder, current_code=True).generate("the", 5)
    chargpt.fit(resume=True, out_dir=folder, max_iters=40, current_code=True)
    assert chargpt.load(folder).generate("the", 5)  # it is now a model of this code


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_run_of_any_release_is_refused_under_other_code(cli, monkeypatch, version):
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}", "run")
    edit_attention(monkeypatch, torch.square)
    cli("sample", "--checkpoint=run").refused("--current-code")


def test_an_edit_that_leaves_the_logits_alone_passes_in_silence(cli, monkeypatch):
    train(out_dir="run", **LEARNS)
    edit_attention(monkeypatch, lambda weights: weights * 2 / 2)
    assert (result := cli("eval", "--checkpoint=run")).status == 0 and not result.err


@posix_only
def test_the_command_in_the_refusal_runs_the_runs_own_code(checkout, cli):
    shutil.copytree(train(out_dir="run", **LEARNS), "control")
    checkout.edit("model.py", "math.sqrt(query.size(-1))", "0.1")
    commands = [COMMANDS[0], COMMANDS[-1]]
    expected = cli(*commands[0]).out
    cli("train", "--resume", "--out-dir=control", "--max-iters=40")
    outputs = []
    for script, *words in commands:
        refused = checkout.start(checkout.folder / f"{script}.py", *words)
        (line,) = (line for line in refused.communicate()[1].splitlines() if "--code" in line)
        assert refused.returncode == 2
        outputs.append(checkout.python(*shlex.split(line)[1:]))
    assert outputs[0] == expected and same_weights("run", "control")


def test_an_edit_that_acts_only_far_back_takes_effect(monkeypatch):
    """In a model so large that a trial of its whole context is not quick."""
    wide = {"n_embd": 384, "n_layer": 1, "block_size": 600, "batch_size": 1, "max_iters": 3}
    plain = train(**wide)
    edit_attention(monkeypatch, forgetting(560))
    assert not same_weights(plain, train(**wide))


def test_a_gpt_that_is_built_by_hand_runs_an_edit_on_a_long_input(monkeypatch):
    gpt = randomised(
        chargpt.GPT(chargpt.GPTConfig(vocab_size=9, n_layer=1, n_embd=8, block_size=600))
    )
    ids = torch.randint(9, (1, 600))
    before = gpt(ids)
    edit_attention(monkeypatch, forgetting(3))
    assert chargpt.defect(gpt(ids), before) > 0.01
