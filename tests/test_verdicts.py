"""A run is judged once, and whatever shows it says the same."""

import json
import os
import re
import signal
from pathlib import Path
from typing import get_args

import pytest
from conftest import ROOT, TEXT, AtStep, flags, page_of, records, same_weights, train

import chargpt
from chargpt.errors import Interrupted
from chargpt.inference.stock import StockGPT
from chargpt.monitor.display import Display
from chargpt.monitor.verdict import Kind, judge
from chargpt.page.live import LivePage
from chargpt.page.run_data import outline_run
from chargpt.parity import trial_ids
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import find_checkpoint
from chargpt.storage.status import status_of

SMALL = ["--config=quick", "--data=text.txt", "--dtype=float32", "--sample-tokens=20"]
RUNS = {  # each one's flags, its verdict, and words from its reason
    "no mask": (["--causal=false", "--max-iters=8"], "cheated", "reads the answer"),
    "too long": (["--max-iters=120", "--batch-size=12"], "overfitted", "kept falling"),
    "fast": (["--learning-rate=10", "--max-iters=40"], "blew up", "shot up"),
    "far too fast": (["--learning-rate=1000", "--max-iters=40"], "blew up", "did not recover"),
    "still": (["--learning-rate=1e-9", "--max-iters=4"], "learnt nothing", "never fell"),
    "short": (["--max-iters=12", "--eval-interval=3"], "still improving", "bigram"),
    "enough": (["--max-iters=24"], "learnt", "below the"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_terminal_the_page_the_list_a_notebook_and_export_give_one_verdict(cli, name):
    words, kind, reason = RUNS[name]
    trained = cli("train", *SMALL, *words, "--out-dir=checkpoints/run")
    verdict = chargpt.Run("checkpoints/run").verdict
    assert verdict.kind == kind and reason in verdict.reason and verdict.advice
    assert str(verdict) in trained.out and str(verdict) in cli("runs").out
    assert str(verdict) in cli("export", "--format=html", "--out=a.html", "--text-is-public").out
    assert cli("runs", "--json").json[0]["verdict"] == verdict._asdict()
    assert (shown := cli("report")).status == 0 and "model.py" not in shown.err
    assert page_of("checkpoints/run/report.html")["runs"][0]["verdict"] == verdict._asdict()
    assert kind in repr(chargpt.Run("checkpoints/run"))


def test_a_loss_that_is_not_finite_has_blown_up(cli):
    result = cli("train", *flags(learning_rate=1e30), "--out-dir=run")
    verdict = chargpt.Run("run").verdict
    assert result.status == 1 and verdict.kind == "blew up" and str(verdict) in result.out
    assert "--learning-rate 0.01." in verdict.advice


def log_of(*losses, bigram=2.5):
    log = [{"step": 10 * at, "val_loss": x, "train_loss": x} for at, x in enumerate(losses)]
    log[0]["baselines"] = {"bigram": bigram} if bigram else {}
    log[-1] |= {"best_val_loss": min(losses), "best_step": 10 * losses.index(min(losses))}
    return log


@pytest.mark.parametrize("bigram", [2.5, None])
def test_a_spike_is_forgiven_only_if_the_model_recovers(bigram):
    assert judge(log_of(4.4, 65, 3.0, bigram=bigram), {}, "finished").kind == "blew up"
    assert judge(log_of(4.4, 65, 1.8, bigram=bigram), {}, "finished").kind == "recovered"


@pytest.mark.parametrize(
    ("losses", "settings", "kind", "words"),
    [
        ((4.4, 2.0, 9.5), {}, "overfitted", "rose"),
        ((1.3, 1.2, 2.9), {"init_from": "parent"}, "overfitted", "rose"),
        ((1.3, 2.0, 2.9), {"init_from": "parent"}, "no gain", "gained nothing"),
        ((4.4, 8.0, 10.5), {}, "learnt nothing", "training loss fell"),
    ],
)
def test_sound_steps_are_not_blamed_for_a_soaring_validation_loss(losses, settings, kind, words):
    log = log_of(*losses)
    for record, loss in zip(log, (losses[0], 0.5, 0.1), strict=True):
        record["train_loss"] = loss
    verdict = judge(log, settings, status_of(log))
    assert status_of(log) == "diverged" and verdict.kind == kind and words in verdict.reason


def test_a_baseline_that_it_began_below_is_not_said_to_be_passed():
    assert "2.50" in judge(log_of(4.4, 1.4), {}, "finished").reason
    assert "2.50" not in judge(log_of(1.8, 1.4), {"init_from": "parent"}, "finished").reason


def test_learning_by_heart_between_two_evaluations_is_seen():
    log = log_of(4.0, 2.8)
    assert judge(log, {}, "finished").kind == "learnt"
    log[-1]["train_loss"] = 0.4
    assert judge(log, {}, "finished").kind == "overfitted"


@pytest.mark.parametrize(
    ("losses", "most_steps", "kind"),
    [
        ((4.0, 2.2, 2.0, 1.9, 1.8), 999, "still improving"),
        ((4.0, 2.2, 2.0, 1.9, 1.8), 40, "learnt"),  # all the steps that are worth taking
        ((4.0, 2.0, 1.8, 1.799, 1.801), 999, "learnt"),  # its best is not its last
        ((4.0, 2.0, 1.81, 1.801, 1.8), 999, "learnt"),  # level
        ((4.0, 1.8), 999, "learnt"),  # no telling
    ],
)
def test_a_run_is_still_improving_only_if_its_loss_is_seen_to_fall(losses, most_steps, kind):
    log = log_of(*losses)
    log[-1]["most_steps"] = most_steps
    assert judge(log, {}, "finished").kind == kind


def test_a_fall_is_between_two_losses_of_the_same_text():
    log = log_of(3.56, 3.5, bigram=None)
    log[-1] |= {"subset_val_loss": 3.5, "val_loss": 3.55, "best_val_loss": 3.55}
    assert "from 3.56 to 3.5." in judge(log, {"init_from": "parent"}, "finished").reason


def test_a_rise_too_small_to_print_is_no_overfitting():
    log = log_of(4.0, 0.191, 0.194)
    log[-1]["train_loss"] = 0.1
    assert judge(log, {}, "finished").kind == "learnt"


def test_the_checkpoint_that_the_verdict_names_is_the_one_that_is_there(cli):
    cli("train", *SMALL, "--max-iters=120", "--batch-size=12", "--out-dir=run")
    os.truncate("run/best.safetensors", 100)
    cli("train", "--resume", "--out-dir=run", "--max-iters=121")
    verdict, step = chargpt.Run("run").verdict, chargpt.load("run").checkpoint.state["step"]
    assert verdict.kind == "overfitted" and step == 121 and "of step 121." in verdict.reason


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train.py", "optimizer.zero_grad()", "pass"),
        ("model.py", "x = self.attention(x, context)", "pass"),
    ],
)
def test_the_verdict_on_edited_code_names_the_edit_and_no_other_cause(checkout, name, old, new):
    checkout.edit(name, old, new)
    checkout.run(["train", *SMALL, "--max-iters=12", "--eval-interval=3", "--out-dir=run"])
    verdict = chargpt.Run("run").verdict
    assert name in verdict.reason and "compare" in verdict.advice and "--" not in verdict.advice


def test_a_run_that_goes_on_is_not_called_cut_off_and_one_without_a_log_is_not_judged():
    seen = []
    train(AtStep(4, lambda: seen.append(outline_run(Path("run"))["verdict"])), out_dir="run")
    assert seen[0]["kind"] == "under way"
    Path("run/metrics.jsonl").unlink()
    assert chargpt.Run("run").verdict.kind == "unknown"


def test_fine_tuning_that_gained_nothing_says_so():
    tuned = {"init_from": "parent"}
    assert judge(log_of(1.27, 1.28, 1.3), tuned, "finished").kind == "no gain"
    assert judge(log_of(1.27, 1.265, 1.26), tuned, "finished").kind == "learnt"


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_of_any_release_has_a_verdict(version):
    run = chargpt.Run(Path(__file__).parent / "fixtures" / f"format-{version}")
    assert run.verdict.kind == "learnt"


def test_huge_weights_are_not_taken_for_an_edit():
    lm = chargpt.load(train())
    for weight in lm.model.parameters():
        weight.data += 1e19 * weight.data.normal_()
    stock, ids = StockGPT(lm.settings, lm.model.state_dict()), trial_ids(lm.model)
    with pytest.raises(chargpt.UserError, match="blown this model's weights up"):
        stock.require_stable(ids, 1e-3)


def interrupt_at(step):
    return AtStep(step, lambda: signal.raise_signal(signal.SIGINT))


def test_an_interrupted_run_gives_its_best_weights_so_far(cli):
    values = {"max_iters": 40, "log_interval": 1, "patience": 2, "eval_interval": 30}
    with pytest.raises(Interrupted):
        train(interrupt_at(13), out_dir="run", **values)
    lm, story = chargpt.load("run"), outline_run(Path("run"))
    assert lm.path.name == "best.safetensors" and lm.checkpoint.state["step"] == 13
    assert story["best_step"] == 13 and story["verdict"]["kind"] == "stopped early"
    assert story["best"] == pytest.approx(lm.score_validation().loss, abs=1e-5)
    assert story["best"] < records("run")[0]["val_loss"]
    train(resume=True, out_dir="run", **values)
    assert same_weights("run", train(**values))


def test_a_best_that_was_scored_at_an_interruption_outlasts_the_resume():
    values = {"n_embd": 64, "block_size": 32, "batch_size": 16, "learning_rate": 0.01}
    values |= {"max_iters": 170, "out_dir": "run"}
    with pytest.raises(Interrupted):
        train(interrupt_at(60), **values)
    train(resume=True, **values)
    lm, glimpses = chargpt.load("run"), outline_run(Path("run"))["curves"]["rough_val_loss"]
    assert lm.checkpoint.state["step"] == records("run")[-1]["best_step"] == 60
    assert [step for step, _ in glimpses][-2:] == [64, 128]


def test_an_interrupted_run_that_has_got_worse_keeps_its_earlier_best():
    with pytest.raises(Interrupted):
        train(interrupt_at(3), out_dir="run", log_interval=1, learning_rate=3, weight_decay=0)
    assert chargpt.load("run").checkpoint.state["step"] == 0


def test_a_run_that_was_killed_before_it_was_scored_gives_its_last_weights():
    def kill():
        raise SystemExit

    with pytest.raises(SystemExit):
        train(AtStep(5, kill), out_dir="run", log_interval=1, checkpoint_interval=2)
    assert load_checkpoint(find_checkpoint("run")).state["step"] == 4


def test_glimpses_are_kept_off_the_validation_curve():
    folder = train(max_iters=20, eval_interval=10)
    curves = outline_run(folder)["curves"]
    assert [step for step, _ in curves["val_loss"]] == [0, 10, 20]
    assert [step for step, _ in curves["rough_val_loss"]] == [1, 2, 4]


class Expecting(Display):
    def __init__(self):
        self.told = []

    def expect(self, progress, seconds_left):
        self.told.append((progress, seconds_left))


def test_the_time_left_is_never_more_than_the_budget_has(clock):
    clock.step = lambda now: 5 if now < 10 else 0.5  # a cold start
    train(display := Expecting(), max_minutes=0.5, log_interval=1)
    left = [seconds for _, seconds in display.told]
    assert left == sorted(left, reverse=True) and left[0] == 30 and left[-1] < 3


def test_the_time_left_goes_by_the_steps_and_a_resumed_run_begins_where_it_was(clock):
    with pytest.raises(Interrupted):
        train(interrupt_at(53), out_dir="run", max_iters=100, log_interval=1)
    train(display := Expecting(), resume=True, out_dir="run", max_iters=100, log_interval=1)
    assert display.told[0] == (0.53, None)
    assert dict(display.told)[0.8] == pytest.approx(20 * 0.25)


def test_a_saved_page_follows_a_resume_but_a_page_of_several_runs_is_left(cli):
    for name in ("alone", "first"):
        with pytest.raises(Interrupted):
            train(interrupt_at(2), out_dir=name)
    assert cli("report", "alone").status == 0
    assert cli("report", "first", "alone", "--out=first/report.html").status == 0
    for name in ("alone", "first"):
        train(resume=True, out_dir=name)
    assert page_of("alone/report.html")["status"] == "finished"
    assert len(page_of("first/report.html")["runs"]) == 2


def test_a_watched_run_is_resumed_watched_on_the_same_port(cli, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("chargpt.page.live._open_browser", lambda _: False)
    advance = LivePage.advance

    def interrupt_half_way(page, share, *words, **more):
        advance(page, share, *words, **more)
        if share == 0.5 and not words:
            monkeypatch.setattr(LivePage, "advance", advance)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(LivePage, "advance", interrupt_half_way)
    first = cli("train", *flags(log_interval=1), "--out-dir=run", "--watch")
    assert first.status == 130 and first.err.strip().endswith("--resume --out-dir run --watch")
    second = cli("train", "--resume", "--out-dir=run", "--watch")
    assert re.findall(r"http://\S+/", first.out) == re.findall(r"http://\S+/", second.out) != []


def test_a_moved_corpus_is_found_again_as_the_page_advises(cli):
    folder = train()
    Path("text.txt").rename("moved.txt")
    Path("other.txt").write_text(TEXT[1:])

    def run(*words):
        assert cli("report", *words).status == 0
        return page_of(folder / "report.html")["runs"][0]

    assert "--data" in run()["note"] and "bigram" in run()["baselines"]
    assert "note" not in (found := run("--data", "moved.txt")) and found["surprise"]
    assert "not the text of this run" in run("--data", "other.txt")["note"]
    cli("report", "--data", "absent.txt").refused("absent.txt does not exist")


def test_a_comparisons_folder_gives_its_page_again(cli):
    vary = "--vary=learning_rate=0.0001,0.02", "--seeds=2", "--target-loss=3.9"
    assert cli("compare", *vary, "--out-dir=out", *flags()).status == 0
    first = page_of("out/report.html")
    Path("out/report.html").unlink()
    assert cli("report", "out").status == 0 and page_of("out/report.html") == first
    assert first["comparison"]["order"] == [1, 0]
    assert "steps to target loss 3.9" in first["comparison"]["table"][0]
    assert re.search(
        r"interval \S+ to \S+\).* (beyond|within) noise", first["comparison"]["winner"]
    )
    cli("report", "out", "out/learning_rate=0.02-seed1337").refused("is a comparison")

    summary = json.loads(Path("out/summary.json").read_text())  # as the first release wrote it
    del summary["measure"], summary["winner"], summary["unranked"], summary["looks"]
    for arm in summary["arms"]:
        del arm["scores"], arm["cheats"], arm["bits_per_char"], arm["train_seconds"]
        del arm["ranked"], arm["validation"]
    Path("out/summary.json").write_text(json.dumps(summary, indent=2))
    assert cli("report", "out").status == 0 and page_of("out/report.html") == first

    Path("out/summary.json").unlink()
    assert "unfinished" in cli("report", "out").err and len(page_of("out/report.html")["runs"]) == 4


def test_a_shared_page_has_a_title_and_reads_without_scripts(cli):
    train(max_iters=60, learning_rate=0.02)
    export = "export", "--format=html", "--out=model.html", "--overwrite", "--text-is-public"
    assert cli(*export, "--title", "--<Gran's> $data").status == 0
    page, welcome = Path("model.html").read_text(), page_of("model.html")["welcome"]
    still = re.search(r"(?s)<main>(.*)</main>", page)[1]
    assert (
        "<title>--&lt;Gran&#x27;s&gt; $data</title>" in page and "open it in a web browser" in still
    )
    assert "5,400 characters" in still and len(welcome["sample"]) > 200 and "<pre>" in still
    assert len(welcome["prompts"]) == 3 and all(map(str.strip, welcome["prompts"]))
    cli("report", "--out=model.html").refused("already exists")
    cli(*export, "--title= ").refused("1 to 200")
    cli("export", "--format=hf", "--out=hf", "--title=x").refused("is for --format html")


def test_the_page_is_typed_with_the_same_kinds():
    contract = (ROOT / "chargpt/page/web/contract.js").read_text("utf-8")
    (union,) = re.findall(r"@typedef \{([^}]*)\} Kind", contract)
    assert tuple(re.findall('"(.*?)"', union)) == get_args(Kind)
