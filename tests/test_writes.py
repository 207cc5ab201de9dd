"""Every write is finished or undone, and a run resumes after any of them."""

import errno
import itertools
import os
import shlex
import shutil
import stat
import time
from pathlib import Path

import pytest
from conftest import TEXTBOOK, AtStep, posix_only, records, same_weights
from test_records import flags, train

import chargpt
from chargpt.__main__ import dispatch
from chargpt.cli import run_command
from chargpt.storage.checkpoint import load_checkpoint

BRIEF = {"max_iters": 2, "sample_tokens": 1}
MLLM = TEXTBOOK | {"activation": "gelu_tanh"}


def at_each_write(patch, before, before_a_sync=lambda: None):
    """Calls `before` at each rename, and at each sync but that of a file about to be renamed."""

    def fsync(descriptor):
        before_a_sync()
        status = os.fstat(descriptor)
        if not any(os.path.samestat(status, path.stat()) for path in Path().rglob(".*.tmp")):
            before(stat.S_ISDIR(status.st_mode))

    before_replacing(patch, lambda *_: before(False))
    patch.setattr(os, "fsync", fsync)


def put_back(copy, folder):
    shutil.rmtree(folder, ignore_errors=True)
    if copy.exists():
        shutil.copytree(copy, folder)


def after_each_kill(words, folder):
    """A kill leaves what is on disk at that moment, so one process can copy every such state."""
    if not (child := os.fork()):
        moments, status = itertools.count(), 99
        try:
            at_each_write(
                pytest.MonkeyPatch(), lambda _: put_back(folder, f"killed/{next(moments):03}")
            )
            status = run_command(dispatch, words)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    states = {}
    for copy in sorted(Path("killed").iterdir()):
        files = sorted(path for path in copy.rglob("*") if path.is_file() and path.suffix != ".tmp")
        states[tuple((path.relative_to(copy), path.read_bytes()) for path in files)] = copy
    assert len(states) > 1
    for copy in states.values():
        put_back(copy, folder)
        yield


def fills_the_disk(turn, words):
    """Whether the command came to this write, which fails, as does every sync after it."""
    writes = 0

    def if_full():
        if writes > turn:
            raise OSError(errno.ENOSPC, "No space left on device")

    def write(of_a_folder):
        nonlocal writes
        if not of_a_folder and writes <= turn:  # a full disk can still rename
            writes += 1
            if_full()

    with pytest.MonkeyPatch.context() as patch:
        at_each_write(patch, write, if_full)
        status = run_command(dispatch, words)
    assert status == 0 or (status == 1 and writes > turn)
    return writes > turn


def after_each_failure(how, words, folder):
    """Yields with the folder as it was left, once for each write that the command makes."""
    if how == "kill":
        yield from after_each_kill(words, Path(folder))
        return
    put_back(Path(folder), "before")
    for turn in itertools.count():
        if not fills_the_disk(turn, words):
            assert turn > 0
            return
        yield
        put_back(Path("before"), folder)


def visible(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def before_replacing(monkeypatch, action):
    """`action(source, target)` comes before each rename, and may fail in its place."""
    replace = os.replace

    def watched(source, target):
        action(Path(source), Path(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", watched)


def at_every_write(test):
    return pytest.mark.slow(posix_only(pytest.mark.parametrize("how", ["kill", "full"])(test)))


@at_every_write
def test_a_new_run_can_always_be_resumed_or_started_again(cli, how):
    whole, words = Path("whole"), ["train", *flags(out_dir="run", **BRIEF)]
    cli(*words, "--out-dir=whole")
    for _ in after_each_failure(how, words, "run"):
        if (resumed := cli("train", "--resume", "--out-dir=run")).status:
            resumed.refused("again")
            assert cli(*words).status == 0
        assert same_weights("run", whole) and chargpt.Run("run").status == "finished"


@at_every_write
def test_overwriting_leaves_the_old_run_or_the_new(cli, how):
    old = records(train(out_dir="run", seed=1, **BRIEF))
    words = ["train", *flags(out_dir="run", seed=2, **BRIEF), "--overwrite"]
    seeds = set()
    for _ in after_each_failure(how, words, "run"):
        seeds.add(seed := chargpt.load("run").settings.seed)
        assert f"seed = {seed}" in Path("run/config.toml").read_text()
        assert load_checkpoint(Path("run/last.safetensors")).settings.seed == seed
        assert seed == 2 or records("run") == old
        assert cli("train", "--resume", "--out-dir=run").status == 0
    assert seeds == {1, 2}


@at_every_write
def test_an_extension_goes_on_after_any_write(cli, how):
    train(out_dir="run", **BRIEF)
    words = ["train", "--resume", "--out-dir=run", "--max-iters=4"]
    shutil.copytree("run", "whole")
    cli(*words, "--out-dir=whole")
    for _ in after_each_failure(how, words, "run"):
        assert cli(*words).status == 0 and same_weights("run", "whole")


@at_every_write
def test_a_comparison_goes_on_after_any_write(cli, how):
    words = [
        "compare",
        "--vary=dropout=0",
        "--seeds=1",
        *flags(out_dir="out", task="lines", **BRIEF),
    ]
    for _ in after_each_failure(how, words, "out"):
        assert cli(*words).status == 0 and Path("out/report.html").exists()


@at_every_write
@pytest.mark.parametrize("kind", ["hf", "mllm", "gguf", "html", "report", "import"])
def test_no_output_is_ever_part_old_and_part_new(cli, how, kind):
    form = (
        {"activation": "swiglu", "qk_norm": False, "token_shift": False} if kind == "gguf" else MLLM
    )
    Path("other.txt").write_text("".join(f"another alphabet {n}\n" for n in range(99)))

    def command(run):
        out = ["--overwrite", "--out=out" if kind == "hf" else "--out=out/a.html"]
        if kind == "import":
            cli("export", f"--checkpoint={run}", "--format=mllm", f"--out={run}.bin")
            return ["import", f"{run}.bin", *out]
        return (
            ["report", run, *out]
            if kind == "report"
            else ["export", f"--checkpoint={run}", f"--format={kind}", *out]
        )

    form = form | {"max_iters": 1, "task": "lines" if kind == "report" else "text"}
    train(out_dir="old", **form), train(out_dir="new", data="other.txt", **form)
    assert cli(*command("old")).status == 0
    old, words, left = visible("out"), command("new"), []
    for _ in after_each_failure(how, words, "out"):
        left.append(visible("out"))
        assert cli(*words).status == 0 and visible("out").keys() == old.keys()
        assert how == "kill" or not list(Path("out").glob(".*"))
    for files_left in left:
        changed = [
            old[name] != content
            for name, content in files_left.items()
            if old[name] != visible("out")[name]
        ]
        assert all(changed) or not any(changed)
        assert "config.json" not in files_left or files_left.keys() == old.keys()


def test_a_full_disk_spares_the_run_that_was_to_be_overwritten(cli, monkeypatch):
    before = visible(train(out_dir="run", **BRIEF))

    def full(_, target):
        if target.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")

    before_replacing(monkeypatch, full)
    result = cli("train", *flags(out_dir="run", seed=2), "--overwrite")
    assert result.status == 1 and "No space left" in result.err
    assert visible("run") == before and not list(Path("run").glob(".chargpt*"))


def test_an_export_that_cannot_replace_its_weights_changes_nothing(cli, monkeypatch):
    export = ["export", "--format=hf", "--out=hf", "--overwrite"]
    train(**BRIEF), cli(*export), train(n_embd=8, **BRIEF)
    before = visible("hf")

    def mapped(source, target):
        if Path("hf/model.safetensors") in (source, target):
            raise PermissionError(13, "Access is denied")

    before_replacing(monkeypatch, mapped)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    result = cli(*export)
    assert result.status == 1 and "Access is denied" in result.err and visible("hf") == before


def test_an_export_spares_a_model_py_that_it_did_not_write(cli):
    train(**TEXTBOOK, **BRIEF)
    export = ["export", "--format=hf", "--out=out", "--overwrite"]
    assert cli(*export).status == 0 and not Path("out/model.py").exists()
    Path("out/model.py").write_text("mine")
    assert cli(*export).status == 0
    train(**BRIEF)
    cli(*export).refused("own", "model.py")
    assert Path("out/model.py").read_text() == "mine"


def test_ctrl_c_while_an_export_is_put_in_place_lets_it_finish(cli, monkeypatch):
    train(**BRIEF)
    export = ["export", "--format=hf", "--out=out", "--overwrite"]
    cli(*export)
    whole, moves = visible("out"), itertools.count()

    def interrupted(source, target):
        if Path("out") in (source.parent, target.parent) and next(moves) == 3:
            raise KeyboardInterrupt

    before_replacing(monkeypatch, interrupted)
    assert cli(*export).status == 130 and visible("out").keys() == whole.keys()


def test_a_report_never_takes_the_place_of_a_shared_page(cli):
    train(out_dir="run", **BRIEF)
    cli("export", "--checkpoint=run", "--format=html", "--out=run/report.html")
    shared = Path("run/report.html").read_bytes()
    cli("report", "run").refused("--overwrite")
    assert cli("train", *flags(out_dir="run", **BRIEF), "--overwrite").status == 0
    assert Path("run/report.html").read_bytes() == shared


def test_a_run_without_its_checkpoints_is_not_started_again_in_silence(cli):
    log = records(folder := train(**BRIEF))
    for path in folder.glob("*.safetensors"):
        path.unlink()
    cli("train", "--resume", f"--out-dir={folder}").refused("gone", "--overwrite")
    assert records(folder) == log


@pytest.mark.parametrize("steps", [6, 10])
def test_a_best_that_was_saved_after_the_last_is_kept(cli, monkeypatch, steps):
    def crash(_, target):
        if target.name == "last.safetensors" and records("run")[-1]["step"] == 10:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_replacing(patch, crash)
        train(out_dir="run", max_iters=20, eval_interval=5)
    saved = (load_checkpoint(Path(f"run/{name}.safetensors")) for name in ("last", "best"))
    assert [checkpoint.state["step"] for checkpoint in saved] == [5, 10]
    best = chargpt.load("run").score_validation().loss
    words = ["--resume", "--out-dir=run", f"--max-iters={steps}", "--learning-rate=0"]
    assert cli("train", *words).status == 0
    assert chargpt.load("run").score_validation().loss == best


def test_a_bare_resume_takes_the_newest_run_even_if_it_never_saved(cli, monkeypatch):
    older = train(**BRIEF)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_replacing(patch, lambda _, target: target.suffix == ".safetensors" and 1 / 0)
        train(name="newer", **BRIEF)
    assert cli("train", "--resume", "--max-iters=3").status == 0
    assert [records(run)[-1]["step"] for run in (older, "checkpoints/newer")] == [2, 3]
    Path("checkpoints/newest").mkdir()
    Path("checkpoints/newest/.lock").touch()
    cli("train", "--resume").refused("newest", "no run")


def test_a_cut_last_checkpoint_gets_advice_that_works(cli):
    os.truncate(train(out_dir="run") / "last.safetensors", 5000)
    (refusal := cli("train", "--resume", "--out-dir=run")).refused("truncated")
    assert cli("train", *shlex.split(refusal.err.splitlines()[-1])[2:]).status == 0


def test_an_extension_that_has_logged_nothing_is_not_called_finished(cli, monkeypatch):
    folder, get_loss, calls = train(**BRIEF), chargpt.train.get_loss, itertools.count()
    monkeypatch.setattr(chargpt.train, "get_loss", lambda *a: get_loss(*a) + 0 / (next(calls) < 2))
    with pytest.raises(ZeroDivisionError):
        cli("train", "--resume", "--max-iters=9", "--checkpoint-interval=1")
    (listed,) = cli("runs", "--json").json
    assert (listed["steps"], listed["status"], records(folder)[-1]["step"]) == (4, "interrupted", 2)


@pytest.mark.parametrize("name", ["samples.txt", "metrics.jsonl", "config.toml"])
def test_a_file_that_a_power_cut_zeroed_does_not_stop_a_resume(cli, name):
    path = train(**BRIEF) / name
    path.write_bytes(bytes(path.stat().st_size))
    assert cli("train", "--resume", "--max-iters=3").status == 0 and b"\0" not in path.read_bytes()


@posix_only
@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_a_run_follows_its_folder(fate):
    act = (
        (lambda: os.rename("run", "renamed")) if fate == "renamed" else lambda: shutil.rmtree("run")
    )
    folder = train(AtStep(4, act), out_dir="run", log_interval=1)
    assert folder.name == ("renamed" if fate == "renamed" else "run")
    assert same_weights(folder, whole := train(log_interval=1)) and len(records(folder)) == len(
        records(whole)
    )
    assert chargpt.Run(folder).status == "finished" and Path("run").exists() == (fate == "deleted")
