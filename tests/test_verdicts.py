"""A run is judged once, and whatever shows it says the same."""

import html
import json
import os
import re
import signal
import webbrowser
from pathlib import Path
from typing import get_args

import pytest
import tomlkit
import torch
from conftest import (
    BRISK,
    ROOT,
    TEXT,
    AtStep,
    flags,
    interrupt_at,
    page_of,
    random_checkpoint,
    records,
    same_weights,
    train,
)
from torch.nn.modules.module import register_module_forward_pre_hook

import chargpt
from chargpt.errors import Interrupted
from chargpt.monitor.display import Display
from chargpt.monitor.verdict import Kind
from chargpt.storage.checkpoint import load_checkpoint, save_checkpoint
from chargpt.storage.metrics import ROUGH

WORDS = BRISK | {"data": "note.txt", "separator": " "}  # a list: its page takes less drawing
BY_HEART = {"n_embd": 32, "batch_size": 16, "learning_rate": 0.02, "data": "note.txt"}
RUNS = {  # by the verdict that each deserves
    "cheated": {"causal": False},
    "overfitted": BY_HEART | {"max_iters": 30, "eval_interval": 6},
    "blew up": {"learning_rate": 1000, "max_iters": 10},
    "learnt nothing": {"learning_rate": 1e-9, "max_iters": 4},
    "still improving": {"max_iters": 12, "eval_interval": 3},
    "learnt": {},
}


@pytest.fixture(autouse=True)
def note(sandbox):
    Path("note.txt").write_text(TEXT[:500])


def training(**values):
    return "train", "--config=quick", *flags(**BRISK | {"eval_passes": 0} | values)


@pytest.mark.parametrize("kind", RUNS)
def test_the_terminal_the_list_and_a_notebook_give_one_verdict(cli, kind):
    trained = cli(*training(**RUNS[kind]))
    run = chargpt.Run("checkpoints/quick")
    verdict = run.verdict
    assert verdict.kind == kind and verdict.reason and verdict.advice
    assert str(verdict) in trained.out and str(verdict) in cli("runs").out and kind in repr(run)
    assert cli("runs", "--json").json[0]["verdict"] == verdict._asdict()


@pytest.mark.parametrize("kind", ["cheated", "blew up"])
def test_so_do_the_page_and_an_export(cli, kind):
    cli(*training(**RUNS[kind]))
    verdict = chargpt.Run("checkpoints/quick").verdict
    assert str(verdict) in cli("export", "--format=html", "--out=a.html", "--text-is-public").out
    assert (shown := cli("report")).status == 0 and "model.py" not in shown.err
    assert page_of("checkpoints/quick/report.html")["runs"][0]["verdict"] == verdict._asdict()


def test_a_loss_that_is_not_finite_has_blown_up(cli):
    result = cli("train", *flags(learning_rate=1e30, **BRISK), "--out-dir=run")
    verdict = chargpt.Run("run").verdict
    assert result.status == 1 and verdict.kind == "blew up" and str(verdict) in result.out
    assert "--learning-rate 0.01" in verdict.advice


def log_of(*losses, bigram=2.5):
    log = [{"step": 10 * at, "val_loss": x, "train_loss": x} for at, x in enumerate(losses)]
    log[0]["baselines"] = {"bigram": bigram} if bigram else {}
    log[-1] |= {"best_val_loss": min(losses), "best_step": 10 * losses.index(min(losses))}
    return log


def run_of(log, **settings):
    """A run that has left this log."""
    Path("logged").mkdir(exist_ok=True)
    lines = (json.dumps({"step": 0, "elapsed": 0} | record) + "\n" for record in log)
    Path("logged/metrics.jsonl").write_text("".join(lines))
    Path("logged/config.toml").write_text(tomlkit.dumps(settings))
    return chargpt.Run("logged")


def verdict_of(log, **settings):
    return run_of(log, **settings).verdict


@pytest.mark.parametrize(("last", "status"), [(4.1, "diverged"), (3.9, "finished")])
def test_a_run_that_blew_up_has_diverged_unless_it_came_back(last, status):
    run = run_of(log_of(4.0, 8.1, last))
    assert run.status == status and run.verdict.kind == "blew up"
    assert ("3.90" in run.verdict.reason) == (status == "finished")


def test_a_rough_evaluation_is_no_sign_of_overfitting():
    log = log_of(4.0, 1.0, 2.0)
    log[1]["train_loss"] = 3.0
    assert verdict_of(log).kind == "overfitted"
    log[1]["val_scope"] = ROUGH
    log[2] |= {"best_val_loss": 2.0, "best_step": 20}
    assert verdict_of(log).kind == "learnt"


@pytest.mark.parametrize("bigram", [2.5, None])
def test_a_spike_is_forgiven_only_if_the_model_recovers(bigram):
    assert verdict_of(log_of(4.4, 65, 3.0, bigram=bigram)).kind == "blew up"
    assert verdict_of(log_of(4.4, 65, 1.8, bigram=bigram)).kind == "recovered"


@pytest.mark.parametrize(
    ("losses", "settings", "kind", "figure"),
    [
        ((4.4, 2.0, 9.5), {}, "overfitted", "9.5"),
        ((1.3, 1.2, 2.9), {"init_from": "parent"}, "overfitted", "2.9"),
        ((1.3, 2.0, 2.9), {"init_from": "parent"}, "no gain", "1.3"),
        ((4.4, 8.0, 10.5), {}, "learnt nothing", "10.5"),
    ],
)
def test_sound_steps_are_not_blamed_for_a_soaring_validation_loss(losses, settings, kind, figure):
    log = log_of(*losses)
    for record, loss in zip(log, (losses[0], 0.5, 0.1), strict=True):
        record["train_loss"] = loss
    run = run_of(log, **settings)
    assert run.status == "diverged" and run.verdict.kind == kind and figure in run.verdict.reason


def test_a_baseline_that_it_began_below_is_not_said_to_be_passed():
    assert "2.50" in verdict_of(log_of(4.4, 1.4)).reason
    assert "2.50" not in verdict_of(log_of(1.8, 1.4), init_from="parent").reason


def test_learning_by_heart_between_two_evaluations_is_seen():
    log = log_of(4.0, 2.8)
    assert verdict_of(log).kind == "learnt"
    log[-1]["train_loss"] = 0.4
    assert verdict_of(log).kind == "overfitted"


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
    assert verdict_of(log).kind == kind


def test_a_fall_is_between_two_losses_of_the_same_text():
    log = log_of(3.56, 3.5, bigram=None)
    log[-1] |= {"subset_val_loss": 3.5, "val_loss": 3.55, "best_val_loss": 3.55}
    reason = verdict_of(log, init_from="parent").reason
    assert re.findall(r"\d\.\d+", reason) == ["3.56", "3.5", "3.55"]


def test_a_rise_too_small_to_print_is_no_overfitting():
    log = log_of(4.0, 0.191, 0.194)
    log[-1]["train_loss"] = 0.1
    assert verdict_of(log).kind == "learnt"


def test_the_checkpoint_that_the_verdict_names_is_the_one_that_is_there(cli):
    cli(*training(**RUNS["overfitted"], out_dir="run"))
    os.truncate("run/best.safetensors", 100)
    cli("train", "--resume", "--out-dir=run", "--max-iters=31")
    verdict, step = chargpt.Run("run").verdict, chargpt.load("run").checkpoint.state["step"]
    assert verdict.kind == "overfitted" and step == 31 and "step 31" in verdict.reason


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train.py", "optimizer.zero_grad()", "pass"),
        ("model.py", "x = x + self.attention(self.attention_norm(x), context)", "pass"),
    ],
)
def test_the_verdict_on_edited_code_names_the_edit_and_no_other_cause(checkout, name, old, new):
    checkout.edit(name, old, new)
    checkout.run(training(**RUNS["still improving"], out_dir="run"))
    verdict = chargpt.Run("run").verdict
    assert name in verdict.reason and "compare" in verdict.advice and "--" not in verdict.advice


def reported(cli, folder, *words):
    """The run as its page has it."""
    assert cli("report", folder, *words).status == 0
    return page_of(Path(folder, "report.html"))["runs"][0]


def in_a_notebook(folder):
    """The same, but for what needs the model."""
    Path("cell.html").write_text(html.unescape(chargpt.Run(folder)._repr_html_()))
    return page_of("cell.html")["runs"][0]


def test_a_run_that_goes_on_is_not_called_cut_off_and_one_without_a_log_is_not_judged():
    seen = []

    def look():
        seen.extend([chargpt.Run("run").verdict.kind, in_a_notebook("run")["verdict"]["kind"]])

    train(AtStep(4, look), out_dir="run", log_interval=1, **BRISK)
    assert seen == ["under way"] * 2
    Path("run/metrics.jsonl").unlink()
    assert chargpt.Run("run").verdict.kind == "unknown"


def test_fine_tuning_that_gained_nothing_says_so():
    assert verdict_of(log_of(1.27, 1.28, 1.3), init_from="parent").kind == "no gain"
    assert verdict_of(log_of(1.27, 1.265, 1.26), init_from="parent").kind == "learnt"


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_of_any_release_has_a_verdict(version):
    run = chargpt.Run(Path(__file__).parent / "fixtures" / f"format-{version}")
    assert run.verdict.kind == "learnt"


def test_huge_weights_are_not_taken_for_an_edit(cli):
    random_checkpoint(path := Path("random.safetensors"))
    checkpoint = load_checkpoint(path)
    for weight in checkpoint.model.values():
        weight += 1e19 * torch.randn_like(weight)
    save_checkpoint(checkpoint, path)
    result = cli(
        "export", f"--checkpoint={path}", "--format=html", "--out=a.html", "--text-is-public"
    )
    assert "--learning-rate" in result.err and "model.py" not in result.err


def test_an_interrupted_run_gives_its_best_weights_so_far():
    values = {"max_iters": 12, "log_interval": 1, "patience": 2, "eval_interval": 10} | BRISK
    with pytest.raises(Interrupted):
        train(interrupt_at(7), out_dir="run", **values)
    lm, shown = chargpt.load("run"), in_a_notebook("run")
    assert lm.path.name == "best.safetensors" and lm.checkpoint.state["step"] == 7
    assert shown["best_step"] == 7 and shown["verdict"]["kind"] == "stopped early"
    assert shown["best"] == pytest.approx(lm.score_validation().loss, abs=1e-5)
    assert shown["best"] < records("run")[0]["val_loss"]
    train(resume=True, out_dir="run", **values)
    assert same_weights("run", train(**values))


def test_a_best_that_was_scored_at_an_interruption_outlasts_the_resume():
    values = BY_HEART | BRISK | {"max_iters": 40, "eval_interval": 250, "out_dir": "run"}
    with pytest.raises(Interrupted):
        train(interrupt_at(10), **values)
    train(resume=True, **values)
    lm, rough = chargpt.load("run"), in_a_notebook("run")["curves"]["rough_val_loss"]
    assert lm.checkpoint.state["step"] == records("run")[-1]["best_step"] == 10
    assert [step for step, _ in rough][-2:] == [16, 32]


def test_an_interrupted_run_that_has_got_worse_keeps_its_earlier_best():
    with pytest.raises(Interrupted):
        train(
            interrupt_at(3), out_dir="run", log_interval=1, learning_rate=3, weight_decay=0, **BRISK
        )
    assert chargpt.load("run").checkpoint.state["step"] == 0


def test_a_run_that_was_killed_before_it_was_scored_gives_its_last_weights():
    def kill():
        raise SystemExit

    with pytest.raises(SystemExit):
        train(AtStep(5, kill), out_dir="run", log_interval=1, checkpoint_interval=2, **BRISK)
    assert chargpt.load("run").checkpoint.state["step"] == 4


def test_rough_evaluations_are_kept_off_the_validation_curve():
    curves = in_a_notebook(train(max_iters=12, eval_interval=6, **BRISK))["curves"]
    assert [step for step, _ in curves["val_loss"]] == [0, 6, 12]
    assert [step for step, _ in curves["rough_val_loss"]] == [1, 2, 4]


class Expecting(Display):
    def __init__(self):
        self.told = []

    def expect(self, progress, seconds_left):
        self.told.append((progress, seconds_left))


def test_the_time_left_is_never_more_than_the_budget_has(clock):
    clock.step = lambda now: 5 if now < 10 else 1  # a cold start
    train(display := Expecting(), max_minutes=0.5, log_interval=1, **BRISK)
    left = [seconds for _, seconds in display.told]
    assert left == sorted(left, reverse=True) and left[0] == 30 and left[-1] < 3


def test_the_time_left_goes_by_the_steps_and_a_resumed_run_begins_where_it_was(clock):
    values = {"out_dir": "run", "max_iters": 20, "log_interval": 1} | BRISK
    with pytest.raises(Interrupted):
        train(interrupt_at(5), **values)
    train(display := Expecting(), resume=True, **values)
    assert display.told[0] == (0.25, None)
    assert dict(display.told)[0.8] == pytest.approx(4 * 0.25)


def test_a_saved_page_follows_a_resume_but_a_page_of_several_runs_is_left(cli):
    for name in ("alone", "first"):
        with pytest.raises(Interrupted):
            train(interrupt_at(2), out_dir=name, log_interval=2, **WORDS)
    assert cli("report", "alone").status == 0
    assert cli("report", "first", "alone", "--out=first/report.html").status == 0
    for name in ("alone", "first"):
        train(resume=True, out_dir=name, **WORDS)
    assert page_of("alone/report.html")["status"] == "finished"
    assert len(page_of("first/report.html")["runs"]) == 2


def test_a_watched_run_is_resumed_watched_on_the_same_port(cli, monkeypatch):
    def no_browser():
        raise webbrowser.Error

    def interrupt(module, _):
        if isinstance(module, chargpt.GPT) and module.training:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(webbrowser, "get", no_browser)
    with register_module_forward_pre_hook(interrupt):
        first = cli("train", *flags(**WORDS, device="cpu"), "--out-dir=run", "--watch")
    assert first.status == 130 and first.err.strip().endswith("--resume --out-dir run --watch")
    second = cli("train", "--resume", "--out-dir=run", "--watch")
    assert re.findall(r"http://\S+/", first.out) == re.findall(r"http://\S+/", second.out) != []


def test_a_moved_corpus_is_found_again_as_the_page_advises(cli):
    folder = train(**BRISK)
    Path("text.txt").rename("moved.txt")
    Path("other.txt").write_text(TEXT[1:])
    lost, found = reported(cli, folder), reported(cli, folder, "--data=moved.txt")
    assert "--data" in lost["note"] and "bigram" in lost["baselines"]
    assert "note" not in found and found["surprise"]
    other = reported(cli, folder, "--data=other.txt")
    assert other["note"] != lost["note"] and not other.get("surprise")
    cli("report", "--data", "absent.txt").refused("absent.txt")


def test_a_comparisons_folder_gives_its_page_again(cli):
    vary = "--vary=learning_rate=0.0001,0.02", "--seeds=2", "--target-loss=3.9"
    assert cli("compare", *vary, "--out-dir=out", *flags(**WORDS)).status == 0
    first = page_of("out/report.html")
    Path("out/report.html").unlink()
    assert cli("report", "out").status == 0 and page_of("out/report.html") == first
    assert first["comparison"]["order"] == [1, 0]
    assert any("3.9" in heading for heading in first["comparison"]["table"][0])
    assert re.search("interval.*noise", first["comparison"]["winner"])
    cli("report", "out", "out/learning_rate=0.02-seed1337").refused("comparison")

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
    train(max_iters=20, learning_rate=0.02, **BRISK)
    export = "export", "--format=html", "--out=model.html", "--overwrite", "--text-is-public"
    assert cli(*export, "--title", "--<Gran's> $data").status == 0
    page, welcome = Path("model.html").read_text(), page_of("model.html")["welcome"]
    still = re.search(r"(?s)<main>(.*)</main>", page)[1]
    assert "<title>--&lt;Gran&#x27;s&gt; $data</title>" in page and "browser" in still
    assert "5,400" in still and len(welcome["sample"]) > 200 and "<pre>" in still
    assert len(welcome["prompts"]) == 3 and all(map(str.strip, welcome["prompts"]))
    cli("report", "--out=model.html").refused("model.html", "exists")
    cli(*export, "--title= ").refused("--title", "200")
    cli("export", "--format=hf", "--out=hf", "--title=x").refused("--title", "html")


def test_the_page_is_typed_with_the_same_kinds():
    contract = (ROOT / "chargpt/page/web/contract.js").read_text("utf-8")
    (union,) = re.findall(r"@typedef \{([^}]*)\} Kind", contract)
    assert tuple(re.findall('"(.*?)"', union)) == get_args(Kind)
