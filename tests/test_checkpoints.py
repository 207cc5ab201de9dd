import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import ROOT, TEXTBOOK, random_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from test_records import train

import chargpt
from chargpt.errors import UserError
from chargpt.model import FeedForward
from chargpt.storage.checkpoint import VERSION, load_checkpoint, save_checkpoint

FIXTURES = ROOT / "tests" / "fixtures"
PATH = Path("random.safetensors")


@pytest.mark.parametrize("form", [{}, TEXTBOOK | {"tie_head": True, "bias": True}])
def test_save_load_forward_is_bit_identical(form):
    model, ids = random_checkpoint(**form), torch.randint(50, (2, 16))
    loaded = chargpt.load(PATH).model
    assert torch.equal(loaded(ids), model(ids)) and model(ids).std() > 0.1
    assert not loaded.training and loaded.config.block_size == 16


def test_a_checkpoint_moved_alone_samples(cli):
    random_checkpoint()
    Path("text.txt").unlink()
    Path("a földer").mkdir()
    shutil.move(PATH, "a földer/x")
    assert len(cli("sample", "--checkpoint", "a földer/x", "--max-new-tokens=30").out) == 31


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_run_of_every_format_version_still_opens_and_resumes(cli, version, caplog, monkeypatch):
    shutil.copytree(FIXTURES / f"format-{version}", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    lm = chargpt.load("run")
    logits = lm.model(torch.tensor([lm.tokenizer.encode(expected["text"])]))[0, -1]
    assert logits.tolist() == pytest.approx(expected["last_logits"], abs=1e-5)
    assert not caplog.text
    with monkeypatch.context() as edit, pytest.raises(UserError, match="logits"):
        edit.setattr(FeedForward, "forward", lambda self, x, context: -9 * x)
        chargpt.load("run")  # it has reference logits, which tell of an edit to model.py
    assert (
        cli("train", "--resume", "--out-dir=run", "--data=run/text.txt", "--max-iters=40").status
        == 0
    )
    assert (
        cli("train", "--config=run/config.toml", "--data=run/text.txt", "--max-iters=1").status == 0
    )


def test_each_kind_of_bad_file_is_named(cli):
    random_checkpoint()
    good = PATH.read_bytes()
    torch.save({"model": {}}, "pickled")
    for content, words in [
        (b"", "truncated"),
        (good[:100], "truncated"),
        (good[:-1], "truncated"),
        (good[:-9] + bytes([good[-9] ^ 1]) + good[-8:], "checksum"),
        (good.replace(b"relu2", b"relu "), "checksum"),
        (b"\xff" * 8 + good[8:], "absurd"),
        (b"just some text", "not a chargpt checkpoint"),
        (safetensors.torch.save({"x": torch.ones(1)}), "another program"),
        (Path("pickled").read_bytes(), "chargpt import"),
        (re.sub(rb'(?<="format_version":")\d', b"9", good), "newer"),
    ]:
        Path("bad").write_bytes(content)
        cli("sample", "--checkpoint=bad").refused(words)
    cli("sample", "--checkpoint=absent").refused("absent", "exist")
    cli("sample").refused("no run")


def test_the_reference_logits_raise_no_false_alarm(caplog):
    path = train() / "best.safetensors"
    with torch.autocast("cpu", torch.bfloat16):
        checkpoint = chargpt.load(path).checkpoint
    checkpoint.model["head.weight"] *= 2  # as a program that averages checkpoints might
    save_checkpoint(checkpoint, PATH)
    assert torch.equal(chargpt.load(PATH).model.head.weight, checkpoint.model["head.weight"])
    assert not caplog.text
    checkpoint.model["head.weight"] /= 2
    checkpoint.reference["outputs"] *= 1.01
    save_checkpoint(checkpoint, PATH)
    with pytest.raises(UserError, match="model.py.*logits"):
        chargpt.load(PATH)


def test_absurd_settings_are_refused_before_a_model_is_built():
    random_checkpoint()
    checkpoint = load_checkpoint(PATH)
    checkpoint.settings = replace(checkpoint.settings, n_embd=2**30)
    save_checkpoint(checkpoint, PATH)
    with pytest.raises(UserError, match="parameters"):
        chargpt.load(PATH)


@given(st.data())
def test_any_flipped_bit_or_cut_is_refused(data):
    content = bytearray((FIXTURES / "format-1" / "best.safetensors").read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    place = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    PATH.write_bytes(content)
    with pytest.raises(UserError):
        chargpt.load(PATH)
