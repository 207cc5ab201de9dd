"""Small sums that a run rests on, each against a value worked out another way."""

import math
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BRISK, records, train

import chargpt
from chargpt.corpus.batches import Epochs
from chargpt.inference.copying import CopyFinder


@pytest.mark.parametrize(("wanted", "given"), [(9, 9), (10, 1), (500, 1)])
def test_a_warm_up_that_would_fill_the_run_is_cut_to_a_tenth(wanted, given):
    log = records(train(max_iters=10, warmup_iters=wanted, log_interval=1, **BRISK))
    rates = [record["learning_rate"] for record in log[1:]]
    assert rates.index(max(rates)) == given


def test_weight_decay_spares_gains_and_biases():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    before = [weight.clone() for weight in model.parameters()]
    batch, rates = (torch.ones(1, 2), torch.ones(1)), {"learning_rate": 0.5, "weight_decay": 1.0}
    chargpt.Trainer(model, lambda outputs, _: 0 * outputs.sum(), lambda _: batch, **rates).step()
    for weight, old, kept in zip(model.parameters(), before, (0.5, 1, 1, 1), strict=True):
        assert torch.allclose(weight, kept * old)


def test_a_line_of_the_log_has_the_mean_loss_and_the_speed_since_the_line_before(clock):
    each = [record["train_loss"] for record in records(train(log_interval=1, **BRISK))[1:]]
    clock.now, clock.step = 0.0, lambda now: 0.5 if now < 1.5 else 0.25
    lines = records(train(log_interval=3, **BRISK))[1:]
    assert [line["train_loss"] for line in lines] == pytest.approx(np.reshape(each, (2, 3)).mean(1))
    assert [line["chars_per_second"] for line in lines] == [4 * 16 / 0.5, 4 * 16 / 0.25]


def test_auto_times_the_loop_of_train_py(cli, monkeypatch):
    now, get_loss = [0.0], chargpt.train.get_loss

    def slow_loss(*arguments):
        now[0] += 1
        return get_loss(*arguments)

    monkeypatch.setattr(chargpt.train, "get_loss", slow_loss)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    small = "--n-embd=8", "--sample-tokens=0", "--dtype=float32"
    out = cli("train", "--config=auto", "--data=text.txt", "--max-minutes=0.3", *small).out
    assert 10 <= int(re.search(r"(\d+) steps", out)[1]) <= 17  # as planned, before the first step


def test_each_epoch_has_every_example_in_an_order_of_its_own():
    first, second = Epochs(50, seed=1).take(0, 100).reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_the_baselines_are_counts_with_one_more():
    Path("text.txt").write_text("aaab")
    Path("other.txt").write_text("ab")
    log = records(train(val_data="other.txt", block_size=1, max_iters=0, **BRISK))
    assert log[0]["baselines"]["unigram"] == pytest.approx(-math.log(2 / 6))
    assert log[0]["baselines"]["bigram"] == pytest.approx(-math.log((1 + 2 / 6) / (3 + 1)))


def test_what_counts_as_copied():
    corpus = "The quick brown fox jumps over the lazy dog, and then it sleeps."
    finder = CopyFinder(corpus, items=["anna", "la la\nlo lo"])
    texts = ["anna", "annabel", "lo lo\nla la", "la la\nnew", "", f"#{corpus[:30]}#"]
    assert finder.wholly_copied(texts) == [True, False, True, False, False, False]
    assert finder.share(texts[3:4]) == 5 / 8 and finder.share(texts[5:]) == 30 / 32
    assert finder.share([corpus[: finder.span - 1], corpus[finder.span - 1 :][:9]]) == 0


def test_val_items_caps_the_items_that_are_held_out():
    log = records(train(task="lines", block_size=90, val_items=3, max_iters=0, **BRISK))
    assert log[0]["validation"]["of"] == 3


def test_a_layers_gradient_norm_is_that_from_before_clipping():
    values = {"init": "gpt2", "tie_head": True, "max_iters": 1} | BRISK
    free, clipped = (records(train(grad_clip=clip, **values))[-1] for clip in (0, 0.01))
    assert 0.01 < free["grad_norms"]["blocks.0"] < free["grad_norm"]
    assert clipped["grad_norms"] == pytest.approx(free["grad_norms"], rel=1e-4)
