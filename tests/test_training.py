import math
import platform
import signal
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import (
    ROOT,
    TEXT,
    AtStep,
    flags,
    posix_only,
    python,
    records,
    same_weights,
    tiny,
    train,
    weights,
)

import chargpt
from chargpt import defect
from chargpt.errors import Interrupted
from chargpt.model import GPT
from chargpt.monitor.verdict import new_warnings
from chargpt.run.progress import Schedule
from chargpt.training.hardware import choose_hardware


@pytest.mark.plots
def test_a_run_shows_its_progress_and_fills_its_folder(cli):
    result = cli("train", "--config", "quick", *flags(eval_interval=3))
    assert result.status == 0
    for words in ("6,000 characters", "parameters", "ln(vocab)", "cpu", "float32", "step 0: val"):
        assert words in result.out
    for words in ("nats", "bits per character", "perplexity", "sample.py", "report"):
        assert words in result.out
    folder = Path("checkpoints/quick")
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("run.json", "corpus.json", "code"),
        *("config.toml", "metrics.jsonl", "samples.txt", "loss.png"),
        *("best.safetensors", "last.safetensors"),
    }
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert [record["step"] for record in records(folder)] == [0, 1, 2, 3, 6]
    assert records(folder)[0]["val_loss"] == pytest.approx(math.log(len(set(TEXT))), abs=1e-4)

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
    assert [record["step"] for record in records(folder)] == [0, 1, 2]
    assert (folder / "notes.txt").exists()


def test_a_refused_run_leaves_no_folder(cli):
    cli("train", *flags(data="absent.txt")).refused("does not exist")
    assert not list(Path("checkpoints").iterdir())


def test_only_the_seed_decides_the_weights():
    first = train(dropout=0.2, eval_interval=0, sample_tokens=0)
    assert same_weights(first, train(dropout=0.2, eval_interval=1, log_interval=1, eval_tokens=64))
    assert not same_weights(first, train(dropout=0.2, seed=1))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_tiny_model_overfits_a_tiny_text(optimizer):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 12)
    lm = chargpt.load(train(optimizer=optimizer, max_iters=120, learning_rate=0.02))
    assert lm.generate("the quick", 32, temperature=0) == " brown fox jumps over the lazy d"


def test_val_loss_is_the_mean_over_windows_of_the_last_tenth(cli):
    folder = train(eval_tokens=64)
    lm, total = chargpt.load(folder), 0
    ids = torch.tensor(lm.tokenizer.encode(TEXT[5400:]))
    for inputs, targets in zip(ids[:-1].split(16), ids[1:].split(16), strict=True):
        total += F.cross_entropy(lm.model(inputs[None])[0], targets, reduction="sum").item()
    assert [record["val_scope"] for record in records(folder)] == [
        "subset",
        *3 * ["glimpse"],
        "whole",
    ]
    assert records(folder)[-1]["val_loss"] == pytest.approx(total / 599, abs=1e-5)
    assert cli("eval", "--json").json["loss"] == pytest.approx(total / 599, abs=1e-5)


@pytest.mark.parametrize(
    "values", [{"max_iters": 0}, {"warmup_iters": 6}, {"warmup_iters": 99}, {"batch_size": 900}]
)
def test_odd_budgets_behave(values):
    folder = train(**values)
    first, last = records(folder)[0], records(folder)[-1]
    assert last["val_loss"] < first["val_loss"] - 0.01 or last["step"] == values["max_iters"]
    assert len(chargpt.load(folder).generate("", 5)) == 5


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_the_rate_warms_up_and_then_decays(shape):
    schedule = Schedule(tiny(max_iters=110, warmup_iters=10, schedule=shape, min_lr_ratio=0.1))
    rates = [schedule.lr_factor(step, schedule.progress(step, 0)) for step in range(111)]
    assert all(a < b for a, b in pairwise(rates[:11]))
    assert all(a > b for a, b in pairwise(rates[10:]))
    quarter = {"linear": 0.75, "cosine": (1 + math.cos(math.pi / 4)) / 2}[shape]
    assert [rates[10], rates[35], rates[110]] == pytest.approx([1, 0.1 + 0.9 * quarter, 0.1])


def test_the_rate_holds_until_its_share_of_decay():
    log = records(train(max_iters=10, decay_fraction=0.4, learning_rate=0.01, log_interval=1))
    expected = [0.01] * 7 + [0.0075, 0.005, 0.0025]
    assert [record["learning_rate"] for record in log[1:]] == pytest.approx(expected)


def test_a_run_starts_on_the_same_text_in_windows_a_quarter_as_long(monkeypatch):
    seen, forward = [], GPT.forward

    def spy(model, ids, cache=None):
        if model.training:
            seen.append(ids)
        return forward(model, ids, cache)

    monkeypatch.setattr(GPT, "forward", spy)
    train(max_iters=5, short_context_fraction=0.5)
    train(max_iters=5)
    assert [tuple(ids.shape) for ids in seen[:5]] == 3 * [(16, 4)] + 2 * [(4, 16)]
    assert torch.equal(*(torch.cat([x.flatten() for x in run]) for run in (seen[:5], seen[5:])))


@pytest.mark.parametrize("budget", [{"max_iters": 50}, {"max_minutes": 5}], ids=str)
def test_the_first_steps_are_glimpsed_at_doubling_intervals(budget):
    stop = AtStep(48, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(stop, eval_interval=24, out_dir="run", **budget)
    sampled = {
        record["step"]: record["val_scope"] for record in records("run") if "sample" in record
    }
    glimpses = dict.fromkeys([1, 2, 4, 8, 16], "glimpse")
    assert sampled == glimpses | dict.fromkeys([0, 24, 48], "whole")


@pytest.mark.parametrize(
    ("steps", "words"), [(43, "About 20 seconds to go"), (1203, "About 10 minutes to go")]
)
def test_a_run_soon_says_how_long_it_will_take(monkeypatch, steps, words):
    clock, said, forward = [0.0], [], GPT.forward

    def half_a_second_a_step(model, *arguments):
        clock[0] += 0.5 * model.training
        return forward(model, *arguments)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(GPT, "forward", half_a_second_a_step)
    display = AtStep(10, lambda: signal.raise_signal(signal.SIGINT))
    display.say = said.append
    with pytest.raises(Interrupted):
        train(display, max_iters=steps)
    (forecast,) = (text for text in said if "to go" in text)
    assert words in forecast and ("--max-minutes" in forecast) == ("minutes to go" in words)


@pytest.mark.parametrize("preset", ["quick", "shakespeare"])
def test_the_presets_show_text_that_is_half_learnt(preset):
    settings = chargpt.load_settings(preset, out_dir="run", eval_tokens=2048, sample_tokens=8)
    with pytest.raises(Interrupted):
        chargpt.train.run(settings, display=AtStep(8, lambda: signal.raise_signal(signal.SIGINT)))
    assert any(2.3 < record["val_loss"] < 3.2 for record in records("run") if record.get("sample"))


def test_glimpses_decide_nothing():
    values = {"learning_rate": 0, "eval_interval": 12, "patience": 2, "max_iters": 99}
    assert records(train(**values))[-1]["step"] == 24
    lucky = {"step": 8, "val_loss": 1.0, "train_loss": 3.0, "val_scope": "glimpse"}
    later = {"step": 12, "val_loss": 2.0, "train_loss": 2.0, "val_scope": "subset"}
    assert not new_warnings([lucky, later])
    assert new_warnings([lucky | {"val_scope": "subset"}, later])


def test_without_the_mask_the_loss_collapses_and_the_run_says_why(cli):
    shape = {"n_embd": 64, "block_size": 32, "batch_size": 16, "max_iters": 100}
    result = cli("train", "--config=quick", "--causal", "false", *flags(out_dir="run", **shape))
    assert records("run")[-1]["val_loss"] < 0.5
    assert "Verdict: cheated" in result.out and "without --causal false" in result.out
    assert "can cheat" in cli("sample", "--checkpoint=run").err
    assert cli("check", "--checkpoint=run").status == 1
    cli("train", "--config=pointwise", "--causal=false").refused("no mask")


def test_precision_follows_the_hardware(monkeypatch, cli):
    if platform.machine() in ("x86_64", "AMD64"):
        assert "avx512_bf16" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert choose_hardware("cpu").dtype == torch.bfloat16
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert choose_hardware("cpu").dtype == torch.float32
    cli("train", *flags(device="cuda:99")).refused("cuda:99", "cpu")


def test_a_failed_compilation_falls_back_to_eager(cli, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda model: broken)
    result = cli("train", *flags(compile=True, out_dir="compiled"))
    assert "torch.compile failed" in result.err
    assert cli("train", *flags(out_dir="eager")).status == 0
    assert same_weights("compiled", "eager")


def test_overfitting_is_announced_and_patience_stops_it(cli):
    Path("text.txt").write_text(TEXT[:500])
    result = cli(
        "train", *flags(max_iters=900, eval_interval=15, patience=4, n_embd=32, out_dir="run")
    )
    assert "beginning to overfit" in result.out and "Stopping early" in result.out
    last = records("run")[-1]
    assert last["step"] == last["best_step"] + 60
    assert cli("eval", "--checkpoint", "run", "--json").json["loss"] == pytest.approx(
        last["best_val_loss"], abs=1e-4
    )
    assert last["best_val_loss"] < last["val_loss"]


@pytest.mark.parametrize("values", [{"n_embd": 1_000_000}, {"batch_size": 2_000_000_000}])
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(cli, values):
    cli("train", *flags(**values)).refused("GB of memory", "Lower")


def test_tensorboard_gets_the_losses():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = train(tensorboard=True)
    logged = events.EventAccumulator(str(folder)).Reload().Scalars("val_loss")
    assert [e.value for e in logged] == pytest.approx([r["val_loss"] for r in records(folder)])


@pytest.mark.parametrize("task", ["text", "pairs"])
@posix_only  # torchrun's rendezvous needs libuv, which torch for Windows lacks
@pytest.mark.slow
def test_two_processes_train_like_one_and_resume_on_one(cli, task):
    Path("pairs.tsv").write_text("".join(f"{n}\t{hex(n**3)}\n" for n in range(90)))
    values = {"task": task, "data": "text.txt" if task == "text" else "pairs.tsv", "dropout": 0}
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


def test_piped_output_has_no_carriage_returns(cli, monkeypatch):
    monkeypatch.setattr("chargpt.corpus.stream.CACHE_FROM", 100)  # so that reading has a bar
    for result in (cli("train", *flags()), cli("eval")):
        assert result.status == 0 and "\r" not in result.out + result.err
