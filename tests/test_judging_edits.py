"""A run keeps its code, and `compare` tells whether an edit helped."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
from checkouts import THREE_FILES, training
from conftest import ROOT, flags, posix_only, records, train
from safetensors.torch import load_file

from chargpt.experiments.ranking import judge_edit, paired_difference

COMPARE = ["compare", "--config=quick", "--out-dir=out", *flags(max_iters=40)]
NO_LEARNING = ("train.py", "optimizer.step(lr_factor)", "optimizer.step(lr_factor / 20)")
FAST_SHIFT = "chargpt/training/optimizers.py", "= 12.0"  # how much faster token shift learns


def arms():
    return json.loads(Path("out/summary.json").read_text())["arms"]


def last_line(outcome):
    assert outcome.status == 0, outcome.err
    return outcome.out.splitlines()[-1]


@pytest.mark.always
def test_a_run_keeps_its_code_and_the_list_says_that_it_has_changed(checkout, cli):
    folder, listing = train(out_dir="a run"), ["runs", "a run", "--json"]
    for name in THREE_FILES:
        assert (folder / "code" / name).read_bytes() == (ROOT / name).read_bytes()
    checkout.edit(*NO_LEARNING)
    scored, listed = checkout.run(["eval", "--checkpoint=a run"], listing)
    assert (scored.status, scored.err) == (0, "")
    assert listed.json[0]["changed_since"] == ["train.py"]
    assert not cli(*listing).json[0]["changed_since"]


def test_loading_never_runs_kept_code(cli):
    folder = train(out_dir="run")
    for path in (folder / "code").iterdir():
        path.write_text("import os; os.mkdir('ran')")
    for command in ("sample", "eval", "check"):
        assert cli(command, "--checkpoint=run").status == 0
    assert cli("report", "run").status == cli("train", "--resume", "--out-dir=run").status == 0
    cli(*COMPARE, "--baseline=run").refused("changed", "--baseline")
    assert not Path("ran").exists()


@pytest.mark.always
def test_resuming_with_other_code_keeps_both_and_overwriting_spares_the_users(checkout):
    Path("run/code").mkdir(parents=True)
    shutil.copy(ROOT / "model.py", "run/code")
    train(out_dir="run")
    checkout.edit(*NO_LEARNING)
    assert checkout.run(["train", "--resume", "--out-dir=run", "--max-iters=9"])[0].status == 0
    for kept, source in (("code-2", ROOT), ("code-3", checkout.folder)):
        assert Path("run", kept, "train.py").read_bytes() == (source / "train.py").read_bytes()
    starts = json.loads(Path("run/run.json").read_text())["chargpt_starts"]
    assert {s["step"]: s["code"]["folder"] for s in starts} == {0: "code-2", 6: "code-3"}
    assert not checkout.run(["runs", "run", "--json"])[0].json[0]["changed_since"]
    Path("run/code-2/sample.py").write_text("# my notes")
    assert checkout.run(["train", *flags(out_dir="run"), "--overwrite"])[0].status == 0
    assert sorted(path.as_posix() for path in Path("run").glob("code*/*")) == [
        "run/code-2/sample.py",
        *(f"run/code-3/{name}" for name in THREE_FILES),
        "run/code/model.py",
    ]


def test_kept_code_is_no_part_of_a_corpus_that_holds_its_run(cli):
    Path("books").mkdir()
    shutil.copy("text.txt", "books")
    before = cli("data", "books", "--text").out
    assert cli("train", *flags(data="books", out_dir="books/run")).status == 0
    assert cli("data", "books", "--text").out == before != ""


@pytest.mark.always
def test_at_a_prompt_an_edit_that_has_not_been_imported_is_refused(checkout):
    edit = f"with open({str(checkout.folder / 'train.py')!r}, 'a') as file: file.write('# edited')"
    command = ["train", *flags()]
    _, before, _, after = checkout.run("import sys; sys.ps1 = '>>> '", command, edit, command)
    assert before.status == 0
    after.refused("train.py", "Restart")


@pytest.mark.parametrize("edit", [NO_LEARNING, (*FAST_SHIFT, "= 1.0")], ids=lambda edit: edit[0])
def test_runs_from_before_an_edit_are_not_used_again(checkout, cli, edit):
    command = ["compare", "--config=empty.toml", "--vary=dropout=0", "--seeds=1", *flags()]
    assert "1 run" in cli(*command).out and "0 runs" in cli(*command).out
    checkout.edit(*edit)
    folder = "checkpoints/compare-empty-dropout"
    fresh, named = checkout.run(command, [*command, f"--out-dir={folder}"])
    assert f"{folder}-2" in fresh.out.replace("\\", "/")
    before, after = (records(f"{f}/dropout=0-seed1337")[-1] for f in (folder, f"{folder}-2"))
    assert before["val_loss"] != after["val_loss"]
    named.refused("code", "--out-dir")


def test_an_earlier_releases_comparison_goes_on_unless_the_model_has_changed(checkout, cli):
    command = [*COMPARE, "--vary=dropout=0", "--seeds=1"]
    cli(*command)
    plan = json.loads(Path("out/plan.json").read_text())
    del plan["dropout=0-seed1337"]["code"]
    Path("out/plan.json").write_text(json.dumps(plan))
    checkout.edit("model.py", "config.rotary_base **", "2.0 **")
    checkout.run(command)[0].refused("code", "--out-dir")
    log = records("out/dropout=0-seed1337")
    assert cli(*command, "--seeds=2").status == 0
    assert records("out/dropout=0-seed1337") == log and len(arms()[0]["runs"]) == 2


def test_an_edit_is_judged_against_the_last_commit_whose_runs_are_kept(checkout, cli):
    command = [*COMPARE, "--seeds=3"]
    checkout.commit()
    checkout.edit(
        "model.py", "    vocab_size: int\n", "    vocab_size: int\n    cap: float = 0.0\n"
    )
    checkout.edit(
        "model.py",
        "return logits\n",
        "return logits.clamp(max=self.config.cap) if self.config.cap else logits\n",
    )
    checkout.edit("model.py", "vocab_size, bias=False", "vocab_size, bias=config.cap > 0")
    (worse,) = checkout.run([*command, "--cap=0.01"])
    assert "model.py" in worse.out and "cap" in worse.err and "worse" in last_line(worse)
    baseline, edit = arms()
    assert edit["parameters"] - baseline["parameters"] == 57 and "57" in last_line(worse)
    assert "cap" not in baseline["settings"] and edit["settings"]["cap"] == 0.01
    cli("train", "--config=quick", *flags(max_iters=40, seed=1338, out_dir="plain"))
    assert baseline["val_losses"][1] == records("plain")[-1]["best_val_loss"]

    runs = set(Path("out").glob("code-*"))
    (same,) = checkout.run([*COMPARE, "--seeds=1"])
    assert "identical" in last_line(same) and arms()[0]["runs"] == baseline["runs"][:1]
    assert len(set(Path("out").glob("code-*")) - runs) == 1 and "1 run" in same.out


def test_a_baseline_has_its_own_defaults_presets_and_package(checkout):
    checkout.commit()
    checkout.edit("model.py", "qk_norm: bool = setting(True", "qk_norm: bool = setting(False")
    checkout.edit("configs/quick.toml", "beta1 = 0.85", "beta1 = 0.5")
    checkout.edit(*FAST_SHIFT, "= 0.0")
    (result,) = checkout.run(["compare", "--out-dir=out", "--seeds=1", *flags()])
    assert [(arm["settings"]["qk_norm"], arm["settings"]["beta1"]) for arm in arms()] == [
        (True, 0.85), (False, 0.5),
    ]  # fmt: skip
    assert "noise" in last_line(result)
    shifts = [
        load_file(f"out/{arm['runs'][0]}/last.safetensors")["model/blocks.1.attention.shift.weight"]
        for arm in arms()
    ]
    assert [bool(each[0].any()) for each in shifts] == [True, False]


def test_a_runs_code_is_a_baseline_only_when_named_and_that_is_said(checkout, cli):
    checkout.edit(*NO_LEARNING)
    _, without_git = checkout.run(training("earlier", max_iters=1), COMPARE)
    without_git.refused("--baseline RUN_FOLDER", "--baseline FOLDER")
    result = cli(*COMPARE, "--baseline=earlier", "--seeds=3")
    assert str(Path("earlier/code")) in result.out.splitlines()[0]
    assert "better" in last_line(result)


def test_a_baseline_that_is_missing_broken_or_the_same_is_refused(cli):
    cli(*COMPARE, "--baseline=--no-such").refused("--no-such", "commit")
    cli(*COMPARE, "--baseline=text.txt").refused("text.txt", "three files")
    shutil.copytree(ROOT / "tests/fixtures/format-2", "old")
    cli(*COMPARE, "--baseline=old").refused("no code")
    Path("copy").mkdir()
    shutil.copy(ROOT / "model.py", "copy")
    cli(*COMPARE, "--baseline=copy").refused("identical")
    Path("copy/model.py").write_text("def broken(:\n")
    result = cli(*COMPARE, "--baseline=copy/model.py")
    assert result.status == 1 and "SyntaxError" in result.err and not Path("out").exists()


def test_an_edit_that_reads_the_answer_is_not_called_better(checkout):
    shutil.copy(ROOT / "model.py", ".")
    checkout.edit("model.py", "attention_mask(query, key, context))", "None)")
    (result,) = checkout.run([*COMPARE, "--baseline=model.py", "--seeds=1"])
    assert "future" in result.out and "better" not in last_line(result)
    assert [arm["ranked"] for arm in arms()] == [True, False]
    shutil.copy(checkout.folder / "model.py", ".")
    checkout.undo()
    (mended,) = checkout.run([*COMPARE, "--baseline=model.py", "--seeds=1"])
    assert "future" in mended.out and "worse" not in last_line(mended)
    assert [arm["ranked"] for arm in arms()] == [False, True]


@posix_only
def test_a_signal_saves_the_arm_that_is_training(checkout):
    shutil.copy(ROOT / "train.py", ".")
    checkout.edit(*NO_LEARNING)
    process = checkout.start(
        "-P", "-m", "chargpt", *COMPARE, "--baseline=train.py", "--max-iters=999999"
    )
    while process.poll() is None and not list(Path("out").glob("*/last.safetensors")):
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert "saved" in process.communicate()[1] and process.returncode == 143
    (run,) = Path("out").glob("code-*")
    assert records(run)[-1]["ended"] == "interrupted"


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([1.9, 2.09, 2.2], ["better", "HEAD", "2.0633", "2.1667"]),
        ([2.1, 2.31, 2.4], ["worse"]),
        ([2.1, 2.1, 2.3], ["noise"]),
        ([2.0, None, 2.3], ["worse", "diverged", "1 of 3"]),
    ],
)
def test_the_sentence_on_an_edit(losses, words):
    def arm(losses, seconds, parameters):
        mean = sum(filter(None, losses)) / 3
        return {"best_val_loss": {"mean": mean}, "parameters": parameters, "cheats": False} | {
            "diverged": [loss is None for loss in losses],
            "train_seconds": seconds,
            "runs": "abc",
        }

    old, new = arm([2.0, 2.2, 2.3], [4, 8, 4], 1000), arm(losses, [5, 10, 5.01], 900)
    new["difference"] = paired_difference(losses, [2.0, 2.2, 2.3])
    summary = {"arms": [old, new], "measure": "best_val_loss", "unranked": []}
    sentence = judge_edit(summary, "HEAD", True)
    costs = [] if None in losses else ["100 fewer", "-10.0%", "1.25 times"]
    assert all(word in sentence for word in words + costs)
    assert "times" not in judge_edit(summary, "HEAD", False)
    new["train_seconds"] = [5, 7, 6]  # slower on average, but within noise
    assert "times" not in judge_edit(summary, "HEAD", True)
