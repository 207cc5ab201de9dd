"""Programs written against a release keep working."""

import bz2
import inspect
import json
import re
import shlex
import shutil
import time
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, TEXT, flags, records, same_weights, tiny, train

import chargpt
from chargpt.monitor.progress import Display
from chargpt.storage import checkpoint
from chargpt.tasks import load_task

RELEASED = {
    (path.stem, module): names
    for path in sorted((ROOT / "tests" / "fixtures" / "released-names").iterdir())
    for module, *names in map(str.split, path.read_text().splitlines()[1:])
}


@pytest.mark.parametrize(("release", "module"), RELEASED)
def test_every_released_name_is_at_its_old_path_and_takes_its_old_arguments(release, module):
    for entry in RELEASED[release, module]:
        name, is_function, listed = entry.removesuffix(")").partition("(")
        found = reduce(getattr, name.split("."), import_module(module))
        if is_function:
            positional, _, keywords = (
                part.replace(",", " ").split() for part in listed.partition("*")
            )
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(positional)] == positional, entry
            signature.bind(*positional, **dict.fromkeys(keywords))  # any new one is optional


def test_a_run_put_together_from_the_released_parts_trains_as_ours_does():
    from chargpt.storage.conclusion import conclude
    from chargpt.storage.continuation import checkpoint_to_resume, restore_trainer
    from chargpt.storage.recorder import Recorder
    from chargpt.training.state import RunState

    from chargpt.train import Loop

    settings, folder = tiny(dropout=0.1), Path("by hand")
    task = load_task(settings)
    state = RunState(task.fingerprint)
    torch.manual_seed(settings.seed)
    model = task.build_model(settings, task.vocabulary)
    options = {"optimizer": "muon", "learning_rate": 0.004, "weight_decay": 0.1}
    trainer = chargpt.Trainer(model, task.loss, lambda n: task.batch(n, state.progress), **options)
    with Recorder(folder, task, trainer, None) as recorder:
        Loop(recorder, state, Display(), time.monotonic()).train()
        conclude(recorder, state, Display())
    ours = train(dropout=0.1)
    assert same_weights(folder, ours)
    assert records(folder)[-1]["best_val_loss"] == records(ours)[-1]["best_val_loss"]

    trainer.steps_taken = 0
    restore_trainer(trainer, checkpoint_to_resume(settings, folder))
    assert trainer.steps_taken == 6


def test_the_retired_attention_kernel_still_attends():
    from chargpt.training.cpu_kernels import attention

    inputs = torch.randn(3, 2, 2, 9, 8).bfloat16()
    expected = F.scaled_dot_product_attention(*inputs.float(), is_causal=True)
    assert chargpt.defect(attention(*inputs, is_causal=True).float(), expected) < 0.05


def test_a_language_model_made_by_name_still_knows_a_list():
    loaded = chargpt.load(train(task="lines", block_size=90))
    by_name = chargpt.loaded.LanguageModel(loaded.path, loaded.checkpoint)
    assert by_name.score("one\ntwo").loss == loaded.score("\n one\n\ntwo").loss


def test_a_comparison_planned_before_a_setting_existed_continues(cli):
    command = ["compare", "--vary=dropout=0,0.1", "--seeds=1", "--out-dir=out", *flags(max_iters=1)]
    Path("text.txt").write_text(f"*** START OF THE PROJECT GUTENBERG EBOOK A ***\n{TEXT}")
    assert cli(*command, "--legacy-reading").status == 0
    plan = json.loads(Path("out/plan.json").read_text())
    for arm in plan.values():
        del arm["causal"], arm["legacy_reading"]
    Path("out/plan.json").write_text(json.dumps(plan))
    assert "0 runs to train" in cli(*command).out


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


@pytest.fixture
def in_format_2(monkeypatch):
    """Trains as bee0a10 did, as far as files go, and leaves no trace of today's settings."""

    def trained(**values):
        folder = train(out_dir="run", legacy_folders=True, max_iters=1, **values)
        for path in folder.glob("*.safetensors"):
            stored = checkpoint.load_checkpoint(path)
            stored.settings = replace(stored.settings, legacy_folders=False)
            with monkeypatch.context() as patch:
                patch.setattr(checkpoint, "VERSION", 2)
                checkpoint.save_checkpoint(stored, path)

    return trained


def test_a_format_2_run_keeps_its_files_when_more_kinds_are_read(cli, in_format_2):
    Path("all").mkdir()
    Path("text.txt").rename("all/a.txt")
    in_format_2(data=["all", "all/a.txt"])
    Path("all/b.txt.bz2").write_bytes(bz2.compress(b"more"))
    Path("all/c.html").write_text("<p>and more</p>")
    for steps in (2, 3):  # the second time, from a checkpoint in today's format
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert result.status == 0 and f"{2 * len(TEXT) + 1:,} characters" in result.out
    assert cli("eval", "--checkpoint=run").status == 0
    assert cli("data", "all", "--text").out.endswith("more\nand more\n")


def test_a_format_2_run_goes_on_without_json_that_it_could_not_read(cli, in_format_2):
    Path("all").mkdir()
    Path("all/a.json").write_text(json.dumps([{"text": TEXT}]))
    in_format_2(data="all")
    Path("all/b.json").write_text(json.dumps({"train": [{"q": "abc"}], "test": [{"q": "def"}]}))
    for steps in (2, 3):
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert result.status == 0 and re.search(r"began without \S*b.json,", result.err)
    assert cli("eval", "--checkpoint=run").status == 0
    Path("all/a.json").write_text(json.dumps([{"text": TEXT[1:]}]))
    cli("train", "--resume", "--out-dir=run").refused("has changed")


def test_a_format_2_list_keeps_the_items_that_it_began_with(cli, in_format_2):
    Path("a.txt").write_text("\n".join([*map(str, range(20)), "x" * 40]))
    in_format_2(data="a.txt", task="lines")
    for steps in (2, 3):
        result = cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}")
        assert "20 items (18 to train on" in result.out and "They are left out" in result.err
    assert "21 items" in cli("train", *flags(data="a.txt", task="lines")).out


def test_a_format_2_run_on_a_misread_file_is_told_what_changed_and_how_to_go_on(cli, in_format_2):
    Path("a.html").write_text(TEXT)
    in_format_2(data="a.html")
    Path("a.html").write_text(f"{TEXT}<p>the")  # as if the reading had changed
    (refusal := cli("train", "--resume", "--out-dir=run")).refused("a web page gives its text")
    assert cli("train", *shlex.split(refusal.err.splitlines()[-1])[2:]).status == 0
    assert cli("report", "run").status == cli("sample", "--checkpoint=run").status == 0
