import math
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, TEXT, flags, python, records, same_weights, tiny, train, weights
from torch import nn

import chargpt
from chargpt import Trainer, defect
from chargpt.corpus.batches import next_token_batch
from chargpt.experiments.check import randomised
from chargpt.model import GPT, GPTConfig
from chargpt.training.evaluation import token_loss
from chargpt.training.hardware import Hardware, choose_hardware
from chargpt.training.optimizers import orthogonalise
from chargpt.training.schedule import Schedule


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
        *("config.toml", "metrics.jsonl", "samples.txt", "loss.png"),
        *("best.safetensors", "last.safetensors"),
    }
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert [record["step"] for record in records(folder)] == [0, 3, 6]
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
    assert [record["step"] for record in records(folder)] == [0, 2]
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
    assert [record["val_scope"] for record in records(folder)] == ["subset", "whole"]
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


def test_adamw_matches_torchs():
    ours, theirs, batch = (
        nn.Linear(4, 3, False),
        nn.Linear(4, 3, False),
        (torch.randn(8, 4), torch.randn(8, 3)),
    )
    theirs.load_state_dict(ours.state_dict())
    trainer = Trainer(
        ours, F.mse_loss, lambda _: batch, learning_rate=0.1, weight_decay=0.2, grad_clip=0.1
    )
    reference = torch.optim.AdamW(theirs.parameters(), 0.1, (0.9, 0.95), weight_decay=0.2)
    for _ in range(5):
        trainer.step()
        reference.zero_grad()
        F.mse_loss(theirs(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        reference.step()
    assert defect(ours.weight, theirs.weight) < 1e-6


def test_muon_evens_out_singular_values():
    values = torch.linalg.svdvals(
        orthogonalise(torch.randn(3, 8, 20) * torch.logspace(0, 1, 8)[:, None])
    )
    assert 0.6 < values.min() < values.max() < 1.25


def small_gpt():
    torch.manual_seed(0)
    return randomised(GPT(GPTConfig(vocab_size=9, n_layer=1, n_embd=16, block_size=8)))


def test_accumulation_over_padded_pieces_gives_the_whole_batchs_gradient():
    batch = next_token_batch([[1, 2], [3, 4, 5], [1, 2, 3, 4, 5, 6, 7, 8], [8, 7, 6, 5], [2, 2]])
    whole, pieces = (
        Trainer(small_gpt(), token_loss, lambda _: batch, accumulation=n) for n in (1, 3)
    )
    assert defect(whole.step(), pieces.step()) < 1e-6
    for a, b in zip(whole.model.parameters(), pieces.model.parameters(), strict=True):
        assert defect(a.grad, b.grad) < 1e-6


def test_float16_skips_a_step_that_overflows_and_lowers_its_scale():
    batch, model = next_token_batch([[1, 2, 3, 4]]), small_gpt()
    hardware = Hardware(dtype=torch.float16)
    trainer = Trainer(
        model, token_loss, lambda _: batch, hardware=hardware, optimizer="muon", weight_decay=0.1
    )
    trainer.scaler = torch.GradScaler("cpu", init_scale=2.0**30)
    first = trainer.step()
    assert all(map(torch.equal, model.parameters(), small_gpt().parameters()))
    assert trainer.scaler.get_scale() == 2.0**29
    assert [trainer.step() for _ in range(40)][-1] < first - 0.1
    assert trainer.all_finite


def test_precision_follows_the_hardware(monkeypatch, cli):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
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


def test_the_model_compiles_into_one_graph():
    model, ids = small_gpt(), torch.randint(9, (2, 8))
    assert defect(torch.compile(model, backend="eager", fullgraph=True)(ids), model(ids)) < 1e-6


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


def test_the_documented_trainer_example_learns():
    page = (ROOT / "docs" / "pointwise.md").read_text()
    (example,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Trainer(" in code
    ]
    scope = {}
    exec(example, scope)
    assert scope["loss"] < 0.02


@pytest.mark.parametrize("task", ["text", "pairs"])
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
    assert [record["step"] for record in records("two")] == [0, 6, 9]
