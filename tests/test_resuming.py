import builtins
import errno
import io
import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TEXT, AtStep, posix_only, python, records, same_weights, weights
from test_records import flags, train

import chargpt
from chargpt.errors import Interrupted, RunError
from chargpt.storage.checkpoint import load_checkpoint

EXACT = {"max_iters": 9, "dropout": 0.2, "log_interval": 1, "eval_interval": 4, "sample_tokens": 8}


def interrupted(step=5, number=signal.SIGINT, **values):
    with pytest.raises(Interrupted) as stop:
        train(AtStep(step, lambda: signal.raise_signal(number)), out_dir="run", **values)
    return stop.value


def losses(folder):
    return [(r["step"], r.get("train_loss"), r.get("val_loss")) for r in records(folder)]


@pytest.mark.parametrize(
    "values",
    [
        {
            "optimizer": "muon",
            "short_context_fraction": 0.7,
        },
        {"optimizer": "sgd"},
        {"optimizer": "adamw", "gradient_accumulation_steps": 2, "log_interval": 5},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"task": "lines", "block_size": 90},
        {"task": "pairs", "data": "pairs.tsv"},
        {"task": "points"},
    ],
    ids=str,
)
def test_an_interrupted_run_continues_bit_for_bit(cli, values):
    Path("pairs.tsv").write_text("".join(f"{n}\t{hex(n)}\n" for n in range(90)))
    whole = train(**EXACT | values)
    stop = interrupted(**EXACT | values)
    assert stop.exit_status == 130 and "--resume --out-dir run" in str(stop)
    assert not same_weights(whole, "run")
    *_, scored_at_stop = losses("run")
    assert cli("train", "--resume", "--out-dir", "run").status == 0
    assert same_weights(whole, "run")
    assert losses(whole) == [logged for logged in losses("run") if logged != scored_at_stop]
    samples = [[r.get("sample") for r in records(f) if r["step"] != 5] for f in (whole, "run")]
    assert samples[0] == samples[1]


def test_resuming_reads_its_checkpoint_once(cli, monkeypatch):
    interrupted(**EXACT)
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    assert cli("train", "--resume", "--out-dir=run").status == 0
    assert read.count("last.safetensors") == 1


def test_a_crash_between_saves_repeats_no_step_in_the_log(cli):
    with pytest.raises(ZeroDivisionError):
        train(AtStep(6, lambda: 1 / 0), **EXACT)
    with open("checkpoints/run/metrics.jsonl", "a") as log:
        log.write('{"step": 7, "elap')
    Path("checkpoints/run/.last.safetensors.1.tmp").write_bytes(b"half")
    assert cli("train", "--resume").status == 0
    assert losses("checkpoints/run") == losses(train(**EXACT))
    assert not list(Path("checkpoints/run").glob(".*.tmp"))


@pytest.mark.parametrize("ending", [pytest.param("terminate", marks=posix_only), "kill"])
@pytest.mark.slow
def test_a_real_process_can_be_stopped_and_resumed(cli, ending):
    settings = flags(max_iters=100_000, checkpoint_interval=1, log_interval=1, out_dir="run")
    process = python(ROOT / "train.py", *settings, text=True)
    try:
        log = Path("run/metrics.jsonl")
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 5):
            time.sleep(0.02)
        cli("train", "--resume", "--out-dir=run").refused("in use")
    finally:
        getattr(process, ending)()
    _, err = process.communicate(timeout=60)
    assert ending == "kill" or (process.returncode == 143 and "--resume" in err)
    end = load_checkpoint(Path("run/last.safetensors")).state["step"] + 3
    assert cli("train", "--resume", "--out-dir=run", "--max-iters", end).status == 0
    trained = [record["step"] for record in records("run") if "train_loss" in record]
    assert trained == list(range(1, end + 1))


def test_a_changed_architecture_or_corpus_is_refused(cli):
    interrupted(**EXACT)
    before, resume = Path("run/metrics.jsonl").read_bytes(), ["train", "--resume", "--out-dir=run"]
    cli(*resume, "--n-layer=3", "--norm=layer").refused("n_layer", "3", "norm", "rms")
    cli(*resume, "--max-iters=3").refused("already")
    Path("text.txt").write_text(TEXT[::-1])
    cli(*resume).refused("changed")
    cli("train", "--resume", "--out-dir=nowhere").refused("nowhere", "no run")
    assert Path("run/metrics.jsonl").read_bytes() == before
    Path("moved.txt").write_text(TEXT, encoding="utf-16")
    assert cli(*resume, "--data=moved.txt").status == 0


def test_a_finished_run_is_extended_with_a_new_warm_up_and_decay(cli):
    folder = train(max_iters=10, warmup_iters=3, log_interval=1, eval_tokens=64)
    before = losses(folder)
    assert "finished" in cli("train", "--resume").err
    assert losses(folder) == before
    assert cli("train", "--resume", "--max-iters=20").status == 0
    rates = [record["learning_rate"] for record in records(folder)[1:]]
    assert len(rates) == 20 and rates[10:] == pytest.approx(rates[:10])


def test_a_timed_run_follows_the_clock_and_resumes_with_the_time_it_had_left(cli, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 10)
    interrupted(15, max_minutes=0.5, log_interval=1)
    assert 5 < records("run")[-1]["elapsed"] < 20
    ticks = itertools.count(10**6)  # a day later
    monkeypatch.setattr(time, "process_time", lambda: 0)
    assert cli("train", "--resume", "--out-dir=run").status == 0
    last = records("run")[-1]
    assert 27 < last["elapsed"] < 32 and last["step"] > 20
    assert last["learning_rate"] < 0.1 * max(r.get("learning_rate", 0) for r in records("run"))


class FullFile:
    def __init__(self, path, mode):
        self.file = io.FileIO(path, mode)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()

    def write(self, content):
        self.file.write(content[: len(content) // 2])
        full()


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def writing_with(opener):
    def opened(path, mode="r", *arguments, **options):
        return (opener if mode == "wb" else io.open)(path, mode, *arguments, **options)

    return builtins, "open", opened


@pytest.mark.parametrize(
    "stage",
    [writing_with(full), writing_with(FullFile), (os, "fsync", full), (os, "replace", full)],
    ids=["open", "write", "fsync", "replace"],
)
def test_a_failure_at_any_stage_of_a_save_spares_the_last_checkpoint(cli, monkeypatch, stage):
    values = {"checkpoint_interval": 2, "log_interval": 1, "max_iters": 5}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        train(AtStep(3, lambda: patch.setattr(*stage)), out_dir="run", **values)
    assert load_checkpoint(Path("run/last.safetensors")).state["step"] == 2
    assert not list(Path("run").glob(".*.tmp"))
    assert cli("train", "--resume", "--out-dir=run").status == 0
    assert same_weights("run", train(**values))


def test_an_unusable_folder_is_found_before_training(cli, monkeypatch):
    cli("train", *flags(out_dir="text.txt/run")).refused("text.txt", "write")
    second = []
    intrude = AtStep(0, lambda: second.append(cli("train", *flags(out_dir="busy"), "--overwrite")))
    train(intrude, out_dir="busy", max_iters=1)
    second[0].refused("busy", "in use")

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", read_only)
    cli("train", *flags(out_dir="run")).refused("Read-only")


@pytest.mark.parametrize(
    "spoil", [lambda loss: loss * torch.nan, lambda loss: loss + (loss - loss).sqrt()]
)
def test_a_loss_or_gradient_that_is_not_finite_never_reaches_the_disk(cli, monkeypatch, spoil):
    calls, loss = itertools.count(1), chargpt.train.get_loss

    def spoiled(*arguments):
        return spoil(loss(*arguments)) if next(calls) == 4 else loss(*arguments)

    monkeypatch.setattr(chargpt.train, "get_loss", spoiled)
    result = cli("train", *flags(out_dir="run", checkpoint_interval=1))
    assert result.status == 1 and "--learning-rate" in result.out
    assert load_checkpoint(Path("run/last.safetensors")).state["step"] == 3
    assert all(weight.isfinite().all() for weight in weights("run").values())


@pytest.mark.parametrize("form", [{}, {"position": "learned", "tie_head": True}])
def test_fine_tuning_keeps_old_ids_and_adds_new_characters(cli, form):
    old = chargpt.load(train(out_dir="old", max_iters=10, **form))
    Path("new.txt").write_text("\t红 and the 楼 " * 40)
    tune = ["train", "--init-from=old", "--data=new.txt"]
    assert (
        cli(*tune, "--config=quick", "--max-iters=0", "--block-size=8", "--out-dir=new").status == 0
    )
    new, ids = chargpt.load("new"), torch.tensor([old.tokenizer.encode("and the")])
    assert new.tokenizer.tokens == [*old.tokenizer.tokens, "\t", "楼", "红"]
    assert chargpt.defect(new.model(ids)[..., :-3], old.model(ids)) < 1e-5
    assert cli(*tune, "--out-dir=tuned").status == 0
    assert records("tuned")[-1]["val_loss"] < records("tuned")[0]["val_loss"]
    assert cli("eval", "--checkpoint=tuned", "--json").json["loss"] == pytest.approx(
        records("tuned")[-1]["val_loss"], abs=1e-4
    )
    cli(*tune, "--n-embd=32").refused("n_embd", "16")
    cli(*tune, "--out-dir=old", "--overwrite").refused("old", "destroy")


def test_resume_finds_the_run_that_is_meant(cli):
    named, first, newest = train(name="named"), train(), train()
    assert cli("train", "--resume", "--config", first / "config.toml", "--max-iters=7").status == 0
    assert "max_iters" in cli("train", "--resume", "--name=named", "--max-iters=8").err
    assert [records(folder)[-1]["step"] for folder in (named, first, newest)] == [8, 7, 6]


def test_an_extension_outlives_a_crash_before_its_first_evaluation(cli):
    folder = train(log_interval=1)
    with pytest.raises(ZeroDivisionError):
        train(
            AtStep(7, lambda: 1 / 0), resume=True, out_dir=str(folder), max_iters=9, log_interval=1
        )
    assert cli("train", "--resume").status == 0
    assert records(folder)[-1]["step"] == 9


def test_the_last_checkpoint_alone_is_enough_to_resume(cli):
    Path("copy").mkdir()
    (train(learning_rate=0) / "last.safetensors").rename("copy/last.safetensors")
    cli("train", "--resume", "--out-dir=copy").refused("--data")
    assert cli("train", "--resume", "--out-dir=copy", "--data=text.txt").status == 0
    assert cli("sample", "--checkpoint=copy/best.safetensors", "--max-new-tokens=1").status == 0


def test_overwriting_spares_a_corpus_with_a_run_files_name(cli):
    Path("text.txt").rename("samples.txt")
    cli("train", *flags(data="samples.txt", out_dir="."), "--overwrite").refused(
        "own", "samples.txt"
    )
    assert Path("samples.txt").read_text() == TEXT
    cli("train", *flags(data="x" * 300)).refused("too long")
