import itertools
import json
import math
import os
import signal
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TEXT, flags, page_of, posix_only, records, same_weights, train, weights

import chargpt
from benchmarks.error_rate import false_verdicts
from chargpt.experiments.ranking import paired_difference, t_critical, verdict
from chargpt.monitor.verdict import new_warnings

COMPARE = ["compare", "--config=quick", "--out-dir=out"]


def summary():
    return json.loads(Path("out/summary.json").read_text())


def before_each_step(monkeypatch, action):
    """`action` takes the model and the batch."""
    real = chargpt.train.train_step

    def train_step(state, batch, *rest):
        action(state.model, batch)
        return real(state, batch, *rest)

    monkeypatch.setattr(chargpt.train, "train_step", train_step)


def at_step(monkeypatch, step, action):
    """Steps are counted from 0, through all the runs."""
    steps = itertools.count()
    before_each_step(monkeypatch, lambda *_: next(steps) == step and action())


def test_a_grid_is_trained_summarised_and_reported(cli):
    grid = ["--vary=activation=relu,swiglu", "--vary", "n-layer=1,2", "--seeds=2"]
    grid += flags(n_layer=None, ffn_ratio=3, max_iters=2, tuned_size=10**9)
    result = cli(*COMPARE, *grid, "--target-loss=0.1")
    assert result.err.count("1,000,000,000") == 1  # a notice is not repeated for each run
    arms = summary()["arms"]
    assert {arm["steps_to_target"]["mean"] for arm in arms} == {None}
    assert "not reached" in result.out and f"{arms[0]['parameters']:,}" in result.out
    assert [(arm["settings"]["activation"], arm["settings"]["n_layer"]) for arm in arms] == [
        ("relu", 1), ("relu", 2), ("swiglu", 1), ("swiglu", 2),
    ]  # fmt: skip
    for arm in arms:
        assert arm["val_losses"] == [
            records(f"out/{run}")[-1]["best_val_loss"] for run in arm["runs"]
        ]
    losses = arms[3]["val_losses"], arms[0]["val_losses"]
    assert arms[3]["difference"] == paired_difference(*losses, comparisons=3)
    assert arms[0]["parameters"] == arms[2]["parameters"]
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    page, verdicts = Path("out/report.html").read_text(), summary()["verdicts"]
    best_first = [arm["name"] for arm in sorted(arms, key=lambda arm: sum(arm["val_losses"]))]
    table = result.out.split("\n\n")[1].splitlines()
    assert [line.split()[0] for line in table[1:]] == best_first and max(map(len, table)) <= 100
    assert summary()["winner"].startswith(best_first[0]) and summary()["winner"] in result.out
    assert len(verdicts) == 3 and all(sentence in page for sentence in verdicts)
    cli(*COMPARE, *grid, "--max-iters=3").refused("different", "--out-dir")
    Path("text.txt").write_text("another corpus " * 99)
    cli(*COMPARE, *grid).refused("different", "--out-dir")


@pytest.mark.parametrize("preset", ["quick", "classic", "seq2seq"])
def test_arms_match_in_size_and_share_weights_and_batches(cli, monkeypatch, preset):
    Path("pairs").write_text("".join(f"{n}\t{hex(n)}\n" for n in range(50)))
    data, built = "pairs" if preset == "seq2seq" else "text.txt", []
    sizes = {"n_layer": 1, "n_head": None, "n_embd": None}  # the preset's widths
    command = ["compare", f"--config={preset}", "--vary=activation=relu,swiglu", "--seeds=1"]
    command += flags(data=data, max_iters=1, eval_tokens=16, sample_tokens=0, **sizes)
    before_each_step(
        monkeypatch, lambda model, batch: built.append((deepcopy(model.state_dict()), batch[1]))
    )
    assert cli(*command).status == 0
    (relu, relu_batch), (swiglu, swiglu_batch) = built
    assert sum(map(torch.numel, swiglu.values())) == pytest.approx(
        sum(map(torch.numel, relu.values())), rel=0.01
    )
    assert all(
        torch.equal(w, swiglu[name]) for name, w in relu.items() if w.shape == swiglu[name].shape
    )
    assert torch.equal(relu_batch, swiglu_batch)


def test_equal_width_leaves_a_gated_arm_its_third_matrix(cli):
    vary = "--vary=activation=relu,swiglu", "--equal-width", "--seeds=1"
    cli(*COMPARE, *vary, *flags(max_iters=1))
    relu, swiglu = (weights(f"out/{arm['runs'][0]}") for arm in summary()["arms"])
    assert len(swiglu) > len(relu) and all(w.shape == swiglu[n].shape for n, w in relu.items())


def test_a_diverged_arm_is_shown_and_spares_the_rest(cli):
    result = cli(*COMPARE, "--vary=learning_rate=1e20,0.01,0.02", "--seeds=1", *flags(max_iters=4))
    assert result.status == 0 and "diverged" in result.out and "one seed" in result.out
    assert [arm["diverged"] for arm in summary()["arms"]] == [[True], [False], [False]]


def test_an_interrupted_comparison_continues(cli, monkeypatch):
    command = [
        "compare",
        "--config=quick",
        "--vary=dropout=0.1,0.2",
        "--seeds=1",
        *flags(max_iters=5),
    ]
    with monkeypatch.context() as patch:
        at_step(patch, 5 + 2, lambda: signal.raise_signal(signal.SIGINT))
        assert cli(*command).status == 130
    second = "dropout=0.2-seed1337"
    assert chargpt.Run(f"checkpoints/compare-quick-dropout/{second}").status == "interrupted"
    assert "1 run" in cli(*command).out
    assert cli(*command, "--out-dir=whole").status == 0
    assert same_weights(f"checkpoints/compare-quick-dropout/{second}", f"whole/{second}")


def test_bad_grids_are_refused_before_any_training(cli):
    cli(*COMPARE, "--vary=activaton=relu,gelu").refused("activation?")
    cli(*COMPARE, "--vary=activation=relu,nope").refused("nope")
    cli(*COMPARE, "--vary=activation").refused("--vary activation=relu,gelu")
    cli(*COMPARE, "--vary=dropout=0,0.1", "--data=absent").refused("absent")
    assert not Path("out").exists()


def test_students_t_matches_its_closed_forms():
    assert t_critical(0.95, 1) == pytest.approx(math.tan(0.95 * math.pi / 2), rel=1e-4)
    assert t_critical(0.95, 2) == pytest.approx(0.95 * math.sqrt(2 / (1 - 0.95**2)), rel=1e-4)
    assert t_critical(0.95, 10_000) == pytest.approx(1.96, abs=1e-3)


def test_the_verdict_is_paired_by_seed():
    reference = [1.0, 2.0, 3.0]
    assert "better" in verdict("a", "b", paired_difference([0.9, 1.91, 2.9], reference))
    assert "worse" in verdict("a", "b", paired_difference([1.1, 2.11, 3.1], reference))
    assert "noise" in verdict("a", "b", paired_difference([0.9, 2.05, 2.9], reference))


def test_a_wide_gap_on_few_seeds_is_put_down_to_the_seeds():
    difference = paired_difference([3.0, 3.258], [2.39, 2.378])
    sentence = verdict("a", "b", difference)
    assert (
        "noise" not in sentence
        and "worse" in sentence
        and "2 seeds" in sentence
        and difference["seeds_to_settle"] > 2
    )
    assert paired_difference([0.9, 2.1, 3.0], [1, 2, 3])["seeds_to_settle"] is None


@pytest.mark.parametrize(("comparisons", "t"), [(1, 2.999), (4, 4.604)])  # 98% and 99.5%, 4 d.f.
def test_intervals_widen_to_hold_together(comparisons, t):
    interval = paired_difference([1, 2, 3, 4, 5], [0] * 5, comparisons)["interval"]
    assert interval == pytest.approx([3 - t * 0.5**0.5, 3 + t * 0.5**0.5], abs=1e-3)


def test_the_error_rate_holds_for_someone_who_adds_seeds_as_advised():
    assert 0.03 < false_verdicts(trials=4000) <= 0.05
    assert false_verdicts(trials=1000, counting_looks=False) > 0.07


def test_each_new_number_of_seeds_has_a_smaller_share_of_the_error_rate(cli):
    def critical_t(seeds):
        cli(*COMPARE, "--vary=dropout=0,0.1", f"--seeds={seeds}", *flags(max_iters=2))
        difference = summary()["arms"][1]["difference"]
        return (difference["interval"][1] - difference["mean"]) / difference["std"] * seeds**0.5

    expected = t_critical(0.96, 1), t_critical(0.995, 2), t_critical(0.995, 2), t_critical(0.96, 1)
    assert list(map(critical_t, (2, 3, 3, 2))) == pytest.approx(expected)


def test_an_arm_that_reads_the_answer_is_not_ranked(cli):
    result = cli(*COMPARE, "--vary=causal=false,true", "--seeds=2", *flags(max_iters=30))
    cheat, honest = summary()["arms"]
    assert cheat["best_val_loss"]["mean"] < honest["best_val_loss"]["mean"]
    assert (cheat["ranked"], honest["ranked"]) == (False, True) and not summary()["verdicts"]
    assert "no winner" in result.out and "better" not in result.out
    assert page_of("out/report.html")["comparison"]["order"] == [1, 0]
    cli("eval", f"--checkpoint=out/{cheat['runs'][0]}").refused("--causal false")


@pytest.mark.parametrize(
    ("vary", "values", "ranked"),
    [
        ("val_fraction=0.1,0.2", {}, False),
        ("data=text.txt,leaky.txt", {"data": None, "val_data": "held.txt"}, False),
        ("data=text.txt,half.txt", {"data": None, "val_data": "held.txt"}, True),
        ("dropout=0,0.1", {"data": "pattern.txt"}, False),
    ],
)
def test_there_is_a_winner_only_on_one_validation_text_that_is_new(cli, vary, values, ranked):
    held = (ROOT / "data/shakespeare.txt").read_text()[:1000]
    texts = {"held": held, "leaky": TEXT + held[:500], "half": TEXT[:3000], "pattern": "abc" * 900}
    for name, text in texts.items():
        Path(f"{name}.txt").write_text(text)
    result = cli(*COMPARE, f"--vary={vary}", "--seeds=1", *flags(max_iters=2, **values))
    assert [arm["ranked"] for arm in summary()["arms"]] == [ranked] * 2
    assert ("no winner" not in result.out) == ranked == (not summary()["unranked"])
    assert all(reason in result.out for reason in summary()["unranked"])


@posix_only
def test_a_comparison_follows_its_folder(cli, monkeypatch):
    at_step(monkeypatch, 2, lambda: Path("out").rename("renamed"))
    assert cli(*COMPARE, "--vary=dropout=0,0.1", "--seeds=2", *flags()).status == 0
    assert not Path("out").exists() and len(list(Path("renamed").glob("*/best.safetensors"))) == 4
    assert Path("renamed/summary.json").exists()


@pytest.mark.parametrize("length", [0, 200, None])
def test_runs_are_not_used_again_without_their_plan(cli, length):
    command = [*COMPARE, "--vary=dropout=0", "--seeds=1", *flags(max_iters=1)]
    cli(*command)
    os.remove("out/plan.json") if length is None else os.truncate("out/plan.json", length)
    cli(*command).refused("plan.json", "damaged")


def test_the_target_is_reached_between_evaluations(cli):
    command = [*COMPARE, "--vary=dropout=0", "--seeds=1", *flags(max_iters=20, eval_interval=10)]
    cli(*command)
    losses = {r["step"]: r.get("val_loss") for r in records("out/dropout=0-seed1337")}
    cli(*command, f"--target-loss={0.75 * losses[10] + 0.25 * losses[20]}")
    assert summary()["arms"][0]["steps_to_target"]["mean"] == pytest.approx(12.5)


@pytest.mark.parametrize("activation", ["relu", "gelu", "swiglu"])
def test_killed_units_are_counted_exactly(monkeypatch, activation):
    def kill(model, _):
        model.blocks[1].feed_forward.up.bias.data[[3, 17, 40]] = -100

    before_each_step(monkeypatch, kill)
    last = records(train(activation=activation, bias=True, max_iters=1))[-1]
    assert last["dead_units"] == {"blocks.0": 0, "blocks.1": 3 / 64}
    assert 0.3 < last["negative_share"]["blocks.0"] < 0.7


def test_padding_is_not_watched():
    items, seen = ["a", "to be or not"], []
    Path("held.txt").write_text("\n".join(items))
    folder = train(task="lines", block_size=64, val_data="held.txt", max_iters=0)
    lm = chargpt.load(folder)
    lm.model.blocks[0].feed_forward.up.register_forward_hook(lambda *call: seen.append(call[2]))
    for item in items:
        lm.model(torch.tensor([[lm.eos_id, *lm.tokenizer.encode(item)]]))
    share = (torch.cat(seen, dim=1) < 0).float().mean().item()
    assert records(folder)[0]["negative_share"]["blocks.0"] == pytest.approx(share)


@pytest.mark.parametrize(
    ("shares", "warnings"), [([0, 0.4, 0.5], [0, 1, 0]), ([0.3, 0.4, 0.6], [0, 0, 1])]
)
def test_units_that_training_kills_are_warned_of_once(shares, warnings):
    log = [{"step": i, "val_loss": 1, "dead_units": {"blocks.0": s}} for i, s in enumerate(shares)]
    assert [len(new_warnings(log[:end])) for end in (1, 2, 3)] == warnings
