"""The runs of earlier releases keep the text and the split that they began with."""

import bz2
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import chardet
import pytest
import safetensors.torch
from conftest import ROOT, TEXT
from test_records import flags, train

import chargpt
from chargpt.storage.checkpoint import checksum
from chargpt.tasks import load_task


def test_a_comparison_planned_before_a_setting_existed_continues(cli):
    command = [
        "compare",
        "--vary=dropout=0,0.1",
        "--seeds=1",
        "--out-dir=out",
        *flags(max_iters=1, task="lines"),
    ]
    Path("text.txt").write_text(f"*** START OF THE PROJECT GUTENBERG EBOOK A ***\n{TEXT}")
    assert cli(*command, "--legacy-reading").status == 0
    plan = json.loads(Path("out/plan.json").read_text())
    for arm in plan.values():
        del arm["causal"], arm["legacy_reading"]
    Path("out/plan.json").write_text(json.dumps(plan))
    logs = {path: path.read_bytes() for path in Path("out").glob("*/metrics.jsonl")}
    assert cli(*command).status == 0
    assert len(logs) == 2 and all(path.read_bytes() == log for path, log in logs.items())


@pytest.mark.parametrize("name", ["folder", "list", "pairs"])
def test_a_released_run_keeps_the_text_and_split_that_it_began_with(cli, name):
    """Each was trained by 2024fe1, on files that are read differently today."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1-reading", ".", dirs_exist_ok=True)
    folder, lm = f"runs/{name}", chargpt.load(f"runs/{name}")
    assert cli("eval", f"--checkpoint={folder}", "--json").json["loss"] == pytest.approx(
        lm.checkpoint.state["val_loss"], abs=1e-5
    )
    today = load_task(replace(lm.settings, legacy_reading=False))
    assert today.fingerprint != lm.checkpoint.state["fingerprint"]
    for steps in (4, 6):  # the second time, from a checkpoint in today's format
        result = cli("train", "--resume", f"--out-dir={folder}", f"--max-iters={steps}")
        assert result.status == 0 and lm.training_task().summary in result.out
    words = [f"--config={folder}/config.toml", "--data", *lm.settings.data, "--out-dir=new"]
    assert (
        cli("train", *words).status == 0
        and today.summary == chargpt.load("new").training_task().summary
    )
    assert not chargpt.load("new").settings.legacy_reading


def in_format_2(**values):
    """Trains as bee0a10 did, as far as files go, and leaves no trace of today's settings."""
    folder = train(out_dir="run", legacy_folders=True, max_iters=1, **values)
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        tensors = safetensors.torch.load(path.read_bytes())
        settings = json.loads(metadata["settings"]) | {"legacy_folders": False}
        metadata |= {"format_version": "2", "settings": json.dumps(settings)}
        metadata["checksum"] = checksum(metadata, tensors)
        path.write_bytes(safetensors.torch.save(tensors, metadata))


def test_a_format_2_run_keeps_its_files_when_more_kinds_are_read(cli):
    Path("all").mkdir()
    Path("text.txt").rename("all/a.txt")
    in_format_2(data=["all", "all/a.txt"], val_fraction=0.6)
    Path("all/b.txt.bz2").write_bytes(bz2.compress(b"more"))
    Path("all/c.html").write_text("<p>and more</p>")
    for steps in (2, 3):  # the second time, from a checkpoint in today's format
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert result.status == 0 and f"{2 * len(TEXT) + 1:,} characters" in result.out
    assert cli("eval", "--checkpoint=run").status == 0
    assert cli("data", "all", "--text").out.endswith("more\nand more\n")


def test_a_format_2_run_goes_on_without_json_that_it_could_not_read(cli):
    Path("all").mkdir()
    Path("all/a.json").write_text(json.dumps([{"text": TEXT}]))
    in_format_2(data="all")
    Path("all/b.json").write_text(json.dumps({"train": [{"q": "abc"}], "test": [{"q": "def"}]}))
    for steps in (2, 3):
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert result.status == 0 and "b.json" in result.err
    assert cli("eval", "--checkpoint=run").status == 0
    Path("all/a.json").write_text(json.dumps([{"text": TEXT[1:]}]))
    cli("train", "--resume", "--out-dir=run").refused("changed")


def test_a_format_2_list_keeps_the_items_that_it_began_with(cli):
    Path("a.txt").write_text("\n".join([*map(str, range(20)), "x" * 40]))
    in_format_2(data="a.txt", task="lines")
    for steps in (2, 3):
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert "20 items (18 " in result.out and "left out" in result.err
    assert "21 items" in cli("train", *flags(data="a.txt", task="lines")).out


def test_a_format_2_run_on_a_misread_file_is_told_what_changed_and_how_to_go_on(cli):
    Path("a.html").write_text(TEXT)
    in_format_2(data="a.html")
    Path("a.html").write_text(f"{TEXT}<p>the")  # as if the reading had changed
    (refusal := cli("train", "--resume", "--out-dir=run")).refused("web page")
    assert cli("train", *shlex.split(refusal.err.splitlines()[-1])[2:]).status == 0
    assert cli("report", "run").status == cli("sample", "--checkpoint=run").status == 0


@pytest.mark.parametrize("data", ["all", "all/b.txt"])
def test_a_run_that_began_on_a_doubtful_guess_resumes(cli, monkeypatch, data):
    Path("all").mkdir()
    Path("all/a.txt").write_text(TEXT)
    Path("all/b.txt").write_bytes(f"Café. {TEXT[::-1]}".encode("cp1252"))
    began = train(data=data, out_dir="began on it", max_iters=1)
    detect = chardet.detect  # a later chardet, which is less sure
    monkeypatch.setattr(chardet, "detect", lambda *a, **k: detect(*a, **k) | {"confidence": 0.01})
    cli("data", "all/b.txt").refused("--encoding")
    for folder in (began, train(data="all", out_dir="skipped it", max_iters=1)):
        assert cli("train", "--resume", f"--out-dir={folder}", "--max-iters=2").status == 0
        assert cli("eval", f"--checkpoint={folder}").status == 0
