"""The optimizers and the Trainer, each against a reference."""

import copy
import importlib
import re

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, tiny, train, weights
from torch import nn

import chargpt
from chargpt import GPT, GPTConfig, Trainer, UserError, defect
from chargpt.corpus.batches import next_token_batch
from chargpt.parity import randomised
from chargpt.tasks import load_task
from chargpt.train import get_batch, get_loss
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import from_torch, orthogonalise


@pytest.mark.parametrize(
    "values",
    [
        {"dropout": 0.2, "grad_clip": 0.1},
        {"optimizer": "adamw", "gradient_accumulation_steps": 2},
        {"dtype": "float16", "task": "lines", "block_size": 90, "gradient_accumulation_steps": 2},
        {"task": "points", "dropout": 0.1},
    ],
    ids=str,
)
def test_the_trainer_and_the_loop_give_identical_weights(values):
    values = values | {"max_iters": 4, "n_layer": 1, "sample_tokens": 0}
    task = load_task(settings := tiny(**values))
    torch.manual_seed(settings.seed)
    trainer = Trainer(
        task.build_model(settings, task.vocabulary),
        task.loss,
        task.batch if settings.task == "points" else lambda step: get_batch(task, step, 0),
        grad_clip=settings.grad_clip,
        accumulation=settings.gradient_accumulation_steps,
        hardware=Hardware(dtype=getattr(torch, settings.dtype)),
        **{
            name: getattr(settings, name) for name in ("optimizer", "learning_rate", "weight_decay")
        },
    )
    looped = weights(train(**values, device="cpu"))
    for step in range(settings.max_iters):
        assert not all(torch.equal(w, looped[n]) for n, w in trainer.model.state_dict().items())
        torch.manual_seed(hash((settings.seed, step, 0)))
        trainer.step(1 - step / settings.max_iters)
    assert all(torch.equal(w, looped[n]) for n, w in trainer.model.state_dict().items())


def test_a_torch_optimizer_that_is_given_is_used():
    model, batch = nn.Linear(4, 3), (torch.randn(8, 4), torch.randn(8, 3))
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    (gradient,) = torch.autograd.grad(F.mse_loss(model(batch[0]), batch[1]), model.weight)
    expected = model.weight - 0.5 * 0.1 * gradient
    Trainer(model, F.mse_loss, lambda _: batch, optimizer=sgd, grad_clip=0).step(0.5)
    assert defect(model.weight, expected) < 1e-7 and sgd.param_groups[0]["lr"] == 0.1

    with pytest.raises(UserError, match="learning_rate"):
        Trainer(model, F.mse_loss, lambda _: batch, optimizer=sgd, learning_rate=1)
    with pytest.raises(UserError, match="parameters"):
        Trainer(nn.Linear(4, 3), F.mse_loss, lambda _: batch, optimizer=sgd)


@pytest.mark.parametrize("name", ["sgd", "banana", torch.optim.SGD])
def test_an_unknown_optimizer_is_refused_and_the_known_ones_are_named(name):
    with pytest.raises(UserError, match="muon.*adamw"):
        Trainer(nn.Linear(1, 1), F.mse_loss, print, optimizer=name)


def test_an_optimizers_name_may_have_capitals():
    batch = next_token_batch([[1, 2, 3, 4]])
    moved = []
    for name in ("muon", "Muon", "AdamW"):
        Trainer(model := small_gpt(), get_loss, lambda _: batch, optimizer=name).step()
        moved.append(model.blocks[0].attention.qkv.weight)
    assert torch.equal(moved[0], moved[1]) and not torch.equal(moved[0], moved[2])


@pytest.mark.parametrize("module", ["chargpt.model", "model"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_auxiliary_loss_is_trained_on_but_not_reported(module, accumulation):
    """In a checkout, `import model` gives a second copy of the file, with its own add_loss."""
    source, batch = importlib.import_module(module), next_token_batch([[1, 2, 3], [4, 5, 6]])
    config = source.GPTConfig(vocab_size=9, n_layer=1, n_embd=16)
    plain = randomised(source.GPT(config))
    penalised = copy.deepcopy(plain)
    penalised.head.register_forward_hook(lambda head, *_: source.add_loss(3 * head.weight.sum()))
    losses = [
        Trainer(model, get_loss, lambda _: batch, accumulation=accumulation, grad_clip=0).step()
        for model in (plain, penalised)
    ]
    assert defect(penalised.head.weight.grad, plain.head.weight.grad + 3) < 1e-5
    assert losses[0] == losses[1]


def test_someone_elses_model_keeps_torchs_dropout():
    model = nn.Sequential(nn.Linear(4, 50), nn.Dropout(0.5))
    batch = torch.randn(8, 4), torch.randn(8, 50)
    torch.manual_seed(1)
    expected = F.mse_loss(model(batch[0]), batch[1])
    torch.manual_seed(1)
    assert Trainer(model, F.mse_loss, lambda _: batch).step() == expected


def test_muon_matches_torchs():
    stack = nn.Sequential(nn.Linear(12, 30, False), nn.Tanh(), nn.Linear(30, 12, False))
    ours, batch = nn.Sequential(stack), (torch.randn(64, 12), torch.randn(64, 12))
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    options = {"learning_rate": 0.01, "muon_lr_scale": 3, "weight_decay": 0.5, "beta1": 0.8}
    trainer = Trainer(ours, F.mse_loss, lambda _: batch, optimizer="muon", grad_clip=0, **options)
    reference = torch.optim.Muon(theirs.parameters(), lr=0.03, weight_decay=0.5, momentum=0.8)
    for _ in range(8):
        trainer.step()
        reference.zero_grad()
        F.mse_loss(theirs(batch[0]), batch[1]).backward()
        reference.step()
    for a, b, before in zip(*(m.parameters() for m in (ours, theirs, start)), strict=True):
        assert (a - b).norm() < 0.03 * (b - before).norm()  # torch's works in bfloat16


def test_each_kind_of_weight_moves_at_its_own_rate():
    model = small_gpt()
    before = copy.deepcopy(model).state_dict()
    rates = {"learning_rate": 0.001, "embedding_lr_scale": 7, "muon_lr_scale": 3}
    signs = {weight: torch.randn_like(weight).sign() for weight in model.parameters()}

    def loss(*_):  # whose gradient is those signs
        return sum((weight * sign).sum() for weight, sign in signs.items())

    batch = next_token_batch([[1, 2]])
    Trainer(model, loss, lambda _: batch, optimizer="muon", grad_clip=0, **rates).step(0.5)
    moved = {name: before[name] - weight for name, weight in model.state_dict().items()}
    # AdamW's first step is the rate itself, in every element.
    for name, scale in (("head.weight", 1), ("tokens.weight", 7), ("attention.shift.weight", 12)):
        (change,) = (change for key, change in moved.items() if key.endswith(name))
        assert change.abs().mean().item() == pytest.approx(0.0005 * scale, rel=1e-3)
    gradient = model.blocks[0].attention.qkv.weight.grad  # three times as tall as wide
    expected = 0.0005 * 3 * 3**0.5 * orthogonalise(gradient[None])[0]
    assert defect(moved["blocks.0.attention.qkv.weight"], expected) < 1e-6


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


def test_accumulation_over_padded_micro_batches_gives_the_whole_batchs_gradient():
    batch = next_token_batch([[1, 2], [3, 4, 5], [1, 2, 3, 4, 5, 6, 7, 8], [8, 7, 6, 5], [2, 2]])
    whole, accumulated = (
        Trainer(small_gpt(), get_loss, lambda _: batch, accumulation=n) for n in (1, 3)
    )
    assert defect(whole.step(), accumulated.step()) < 1e-6
    for a, b in zip(whole.model.parameters(), accumulated.model.parameters(), strict=True):
        assert defect(a.grad, b.grad) < 1e-6


def test_float16_skips_a_step_that_overflows_and_lowers_its_scale():
    batch, model = next_token_batch([[1, 2, 3, 4]]), small_gpt()
    hardware = Hardware(dtype=torch.float16)
    trainer = Trainer(
        model, get_loss, lambda _: batch, hardware=hardware, optimizer="muon", weight_decay=0.1
    )
    trainer.scaler = torch.GradScaler("cpu", init_scale=2.0**22)
    first = trainer.step()
    assert all(map(torch.equal, model.parameters(), small_gpt().parameters()))
    assert trainer.scaler.get_scale() == 2.0**21
    assert [trainer.step() for _ in range(20)][-1] < first - 0.1
    assert trainer.all_finite


def test_the_model_compiles_into_one_graph():
    model, ids = small_gpt(), torch.randint(9, (2, 8))
    assert defect(torch.compile(model, backend="eager", fullgraph=True)(ids), model(ids)) < 1e-6


def test_the_documented_trainer_example_learns():
    page = (ROOT / "docs" / "python.md").read_text()
    (example,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Trainer(" in code
    ]
    scope = {}
    exec(example, scope)
    assert scope["loss"] < 0.02


def test_a_torch_optimizer_in_the_table_has_the_runs_rates_and_decay(monkeypatch):
    theirs = from_torch(torch.optim.AdamW, betas=(0.9, 0.95))
    monkeypatch.setitem(chargpt.train.OPTIMIZERS, "theirs", theirs)
    values = {"ngram_rows": 20, "embedding_lr_scale": 3, "weight_decay": 2, "sample_tokens": 0}
    ours, borrowed = (weights(train(optimizer=name, **values)) for name in ("adamw", "theirs"))
    assert max(map(defect, ours.values(), map(borrowed.get, ours))) < 1e-5


def test_an_optimizer_of_ones_own_has_its_plain_numbers_again_on_resuming(monkeypatch):
    found = []

    class Counting(torch.optim.SGD):
        def step(self):
            first = self.param_groups[0]["params"][0]
            found.append(self.state[first])
            self.state[first] = {"steps": 3, "mean": 0.1, "unset": None}

    monkeypatch.setitem(chargpt.train.OPTIMIZERS, "counting", from_torch(Counting))
    values = {"optimizer": "counting", "out_dir": "run", "sample_tokens": 0}
    train(max_iters=1, **values)
    train(max_iters=2, resume=True, **values)
    assert found == [{}, {"steps": 3, "mean": 0.1}] and type(found[1]["steps"]) is int


def test_weights_that_join_a_torch_optimizer_later_are_clipped_too():
    model, batch = nn.Linear(4, 3), (torch.randn(8, 4), 1000 * torch.ones(8, 3))
    sgd, before = torch.optim.SGD([model.weight], lr=1), model.bias.detach().clone()
    trainer = Trainer(model, F.mse_loss, lambda _: batch, optimizer=sgd, grad_clip=1)
    sgd.add_param_group({"params": [model.bias]})
    trainer.step()
    assert 0.1 < (model.bias - before).norm() <= 1
