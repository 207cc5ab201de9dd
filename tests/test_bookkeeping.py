"""Small sums that a run rests on, each against a value worked out another way."""

import math
import time

import numpy as np
import pytest
import torch
from conftest import records, tiny, train

import chargpt
from chargpt.corpus.batches import Epochs
from chargpt.corpus.copies import CopyFinder
from chargpt.run.progress import Schedule, StepTimer
from chargpt.run.validation import gradient_norms
from chargpt.storage.status import status_of
from chargpt.tasks import load_task
from chargpt.tasks.base import ngram_losses
from chargpt.training.optimizers import Optimizer, OptimizerConfig


@pytest.mark.parametrize(("wanted", "given"), [(99, 99), (100, 10), (500, 10)])
def test_a_warm_up_that_would_fill_the_run_is_cut(wanted, given):
    assert Schedule(tiny(max_iters=100, warmup_iters=wanted)).warmup == given


def test_weight_decay_spares_gains_and_biases():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    before = [weight.clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    Optimizer(model, OptimizerConfig(learning_rate=0.5, weight_decay=1.0)).step()
    for weight, old, kept in zip(model.parameters(), before, (0.5, 1, 1, 1), strict=True):
        assert torch.allclose(weight, kept * old)


def test_a_line_of_the_log_has_the_mean_loss_and_the_speed_since_the_line_before(monkeypatch):
    quiet = {"eval_interval": 0, "max_iters": 9}
    each = [record["train_loss"] for record in records(train(log_interval=1, **quiet))[1:]]
    now, step = [0.0], Optimizer.step

    def half_a_second(self, lr_factor):
        now[0] += 0.5
        step(self, lr_factor)

    monkeypatch.setattr(Optimizer, "step", half_a_second)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    lines = records(train(log_interval=3, **quiet))[1:]
    assert [line["train_loss"] for line in lines] == pytest.approx(np.reshape(each, (3, 3)).mean(1))
    assert [line["chars_per_second"] for line in lines] == [4 * 16 / 0.5] * 3


def test_a_slow_first_step_is_not_taken_for_the_speed():
    timer = StepTimer()
    for seconds in (2.0, 0.1, 0.3):
        assert not timer.has_timed(2, 0.2)
        timer.add(seconds)
    assert timer.has_timed(2, 0.2) and timer.take() == pytest.approx(0.2)
    timer.add(0.7)
    assert timer.take() == 0.7


def test_auto_times_the_loop_of_train_py(cli, monkeypatch):
    now, get_loss = [0.0], chargpt.train.get_loss

    def slow_loss(*arguments):
        now[0] += 1
        return get_loss(*arguments)

    monkeypatch.setattr(chargpt.train, "get_loss", slow_loss)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    out = cli("train", "--config=auto", "--data=text.txt", "--max-minutes=0.3", "--n-embd=8").out
    assert 10 <= int(out.split("About ")[1].split()[0]) <= 17


def test_each_epoch_has_every_example_in_an_order_of_its_own():
    first, second = Epochs(50, seed=1).take(0, 100).reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_the_baselines_are_counts_with_one_more():
    losses = ngram_losses(np.array([0, 0, 0, 1]), np.array([0, 1]), vocab_size=2)
    assert losses["unigram"] == pytest.approx(-math.log(2 / 6))
    assert losses["bigram"] == pytest.approx(-math.log((1 + 2 / 6) / (3 + 1)))


def test_what_counts_as_copied():
    corpus = "The quick brown fox jumps over the lazy dog, and then it sleeps."
    finder = CopyFinder(corpus, items=["anna", "la la\nlo lo"])
    texts = ["anna", "annabel", "lo lo\nla la", "la la\nnew", "", f"#{corpus[:30]}#"]
    assert finder.wholly_copied(texts) == [True, False, True, False, False, False]
    assert finder.share(texts[3:4]) == 5 / 8 and finder.share(texts[5:]) == 30 / 32
    assert finder.share([corpus[: finder.span - 1], corpus[finder.span - 1 :][:9]]) == 0


def test_val_items_caps_the_items_that_are_held_out():
    task = load_task(tiny(task="lines", block_size=90, val_items=3))
    assert len(set(task.val_items)) == 3


@pytest.mark.parametrize(("last", "status"), [(4.1, "diverged"), (3.9, "finished")])
def test_a_run_that_blew_up_has_diverged_unless_it_came_back(last, status):
    log = [{"val_loss": 4.0}, {"val_loss": 8.1}, {"val_loss": last, "best_val_loss": 3.9}]
    assert status_of(log) == status


def test_a_layers_gradient_norm_is_that_from_before_clipping():
    model = chargpt.GPT(chargpt.GPTConfig(vocab_size=5, n_layer=1, n_embd=8))
    model.blocks[0].feed_forward.up.weight.grad = torch.full((32, 8), 1 / 16)
    assert gradient_norms(model, total_norm=6, clip=2) == {"blocks.0": pytest.approx(3)}
