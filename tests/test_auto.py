import json
import math
import random
import signal
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, TEXT, AtStep, flags, records, same_weights, tiny, train
from hypothesis import given
from hypothesis import strategies as st

import chargpt
from chargpt import limits
from chargpt.corpus.batches import divided, spread_documents, spread_passages
from chargpt.corpus.lists import is_list
from chargpt.errors import Interrupted
from chargpt.options import config_settings, preset_names
from chargpt.run import auto_rule as rule
from chargpt.run.validation import early_evaluations
from chargpt.tasks import least_parameters, load_task
from chargpt.train import run

PLAYS = (ROOT / "data" / "shakespeare.txt").read_text()[100_000:160_000]
WORDS = sorted({word.lower() for word in PLAYS.split() if word.isalpha()})
AUTO = ("train", "--config=auto", "--device=cpu", "--dtype=float32", "--out-dir=run")
SMALL = ("--n-embd=8", "--n-layer=1", "--ngram-rows=16", "--batch-size=2", "--sample-tokens=0")


def plan():
    return chargpt.Run("run").settings


def phrases(fewest, most, count=200):
    generator = random.Random(0)
    return [
        " ".join(generator.sample(WORDS, generator.randint(fewest, most))) for _ in range(count)
    ]


LISTS = {
    "words": "\n".join(WORDS),
    "titles": "\n".join(phrases(1, 9)).title(),
    "double-spaced": "\n\n".join(phrases(2, 5)),
    "grouped": "\n\n".join("\n".join(WORDS[i : i + 6]) for i in range(0, 300, 6)),
    "companies": "\n".join(f"{name} Inc." for name in phrases(1, 2)),
    "codes": "\n".join(f"{n**9:064x}" for n in range(99)),
    "with commas": ",\n".join(WORDS),
    "films": "\n".join(phrase.replace(" ", ": ", 1) for phrase in phrases(3, 5)).title(),
    "Chinese names": "\n".join(f"{a}{b}" for a in "王李张刘陈" for b in "伟芳娜敏静"),
}
RUNNING = {
    "a play": PLAYS,
    "verse with no blank lines": "\n".join(filter(None, PLAYS.splitlines())),
    "a paragraph a line": "\n".join(part.replace("\n", " ") for part in PLAYS.split("\n\n")),
    "wrapped, with no punctuation": textwrap.fill(" ".join(phrases(9, 9))),
    "lyrics": "\n\n".join("\n".join(phrases(4, 7)[i : i + 4]) for i in range(0, 200, 4)),
    "short verse": "\n\n".join(["so much is\nto be in\na red pot\nby the way"] * 9),
    "chat": "\n".join(f"[9:{n:02} PM] {'AB'[n % 2]}o: {p}" for n, p in enumerate(phrases(1, 6))),
    "code": (ROOT / "model.py").read_text(),
    "Chinese verse": "床前明月光，\n疑是地上霜。\n" * 20,
    "one line": " ".join(WORDS),
    "nothing": "\n\n",
}


@pytest.mark.parametrize("name", [*LISTS, *RUNNING])
def test_a_list_is_told_from_running_text(name):
    assert is_list((LISTS | RUNNING)[name]) == (name in LISTS)


def test_a_list_is_trained_as_one_unless_a_flag_says_otherwise(cli, clock):
    Path("names.txt").write_text(LISTS["words"])
    out = cli(*AUTO, *SMALL, "--data=names.txt", "--max-minutes=0.1", "--sample-tokens=1").out
    assert "--task text" in out and "copied" in out
    settings = plan()
    assert (settings.task, settings.block_size) == ("lines", 1 + max(map(len, WORDS)))
    assert "items" in cli("data", "names.txt", "--config=auto").out
    as_text = "--max-iters=2", "--task=text", "--overwrite"
    assert cli(*AUTO, *SMALL, "--data=names.txt", *as_text).status == 0 and plan().task == "text"


@pytest.mark.parametrize("speeds", [(1, 1), (1, 2), (2, 1)], ids=["even", "slowing", "quickening"])
def test_it_keeps_to_the_budget(cli, clock, speeds):
    clock.step = lambda now: 0.6 * speeds[now > 15]
    Path("plays.txt").write_text(PLAYS)
    assert (
        cli(*AUTO, *SMALL, "--data=plays.txt", "--max-minutes=0.7", "--warmup-iters=9").status == 0
    )
    assert 0.9 * 42 < clock.now <= 42
    assert (plan().max_minutes, plan().choose) == (0, ())
    assert records("run")[-1]["step"] == plan().max_iters


def test_it_ends_with_a_sample_and_advice_and_the_same_command_can_resume_it(cli, clock):
    Path("plays.txt").write_text(PLAYS)
    command = (*AUTO, *SMALL, "--data=plays.txt", "--max-minutes=0.1", "--sample-tokens=1")
    out, first = cli(*command).out, plan()
    bigram = records("run")[0]["baselines"]["bigram"]
    for fact in ("--task lines", f"{bigram:.2f}", "copied", "--max-minutes", "sample.py"):
        assert fact in out
    assert "finished" in cli(*command, "--resume").err and plan() == first


def test_it_stops_sooner_when_more_time_cannot_help(cli, clock):
    Path("note.txt").write_text(TEXT[:400])
    brisk = "--eval-passes=0", "--optimizer=adamw", "--token-shift=false"
    assert cli(*AUTO, *SMALL, *brisk, "--data=note.txt", "--max-minutes=60").status == 0
    assert clock.now < 60 and "--max-minutes" not in chargpt.Run("run").verdict.advice
    assert records("run")[-1]["step"] == records("run")[-1]["most_steps"]


def test_an_interrupted_run_resumes_with_the_time_that_it_had_left_and_its_config_repeats_it(
    cli, clock
):
    Path("plays.txt").write_text(PLAYS)
    values = {"data": "plays.txt", "n_embd": 8, "n_layer": 1, "max_minutes": 0.5, "out_dir": "run"}
    values |= {"ngram_rows": 16, "batch_size": 2}
    settings = chargpt.load_settings(
        "auto", **values, device="cpu", sample_tokens=0, warmup_iters=9
    )
    clock.step = lambda now: 0.5
    with pytest.raises(Interrupted):
        run(settings, display=AtStep(20, lambda: signal.raise_signal(signal.SIGINT)))
    clock.step = lambda now: 1
    run(settings, resume=True)
    assert 27 < clock.now <= 30
    clock.step = lambda now: 7
    assert cli("train", "--config=run/config.toml", "--out-dir=again").status == 0
    assert same_weights("run", "again")
    steps = records("run")[-1]["step"] + 5
    assert cli("train", "--resume", "--out-dir=run", f"--max-iters={steps}").status == 0
    assert records("run")[-1]["step"] == steps


GIVEN = {"n_layer": 1, "n_head": 3, "n_embd": 18, "block_size": 12, "batch_size": 3, "max_iters": 4}
GIVEN |= {"dropout": 0.05, "weight_decay": 0.5, "learning_rate": 0.001, "ngram_rows": 5}
GIVEN |= {"val_fraction": 0.3, "eval_interval": 3, "val_split": "end"}


@pytest.mark.parametrize("names", [GIVEN, ["n_head"], ["n_embd"]], ids=["all", "heads", "width"])
def test_any_flag_wins(cli, clock, names):
    values = {name: GIVEN[name] for name in (*names, "max_iters")}
    given = (f"--{name}={value}" for name, value in values.items())
    assert cli(*AUTO, "--data=text.txt", "--sample-tokens=0", *given).status == 0
    settings = plan()
    assert {name: getattr(settings, name) for name in values} == values


def test_one_freak_line_does_not_set_a_lists_context(cli, clock):
    Path("names.txt").write_text(LISTS["words"] + "\n" + "x" * 1500)
    assert "1 too long" in cli(*AUTO, *SMALL, "--data=names.txt", "--max-iters=1").out
    assert plan().block_size == 1 + max(map(len, WORDS))


def test_fine_tuning_is_gentle_and_takes_a_list_shorter_than_the_context(cli, clock):
    parent = train(block_size=256, n_layer=1, max_iters=1, sample_tokens=0)
    Path("names.txt").write_text("\n".join(WORDS[:20]))
    tune = (
        *AUTO,
        "--data=names.txt",
        f"--init-from={parent}",
        "--sample-tokens=0",
        "--eval-passes=0",
    )
    assert cli(*tune).status == 0 and plan().task == "lines"
    assert (plan().learning_rate, plan().muon_lr_scale, plan().max_iters) == (0.001, 4, 40)
    assert cli(*tune, "--max-iters=50", "--out-dir=longer").status == 0
    assert chargpt.Run("longer").settings.learning_rate == 0.0008


def test_what_auto_cannot_do_is_refused(cli):
    cli(*AUTO, "--data=text.txt", "--task=pairs").refused("auto", "pairs")
    cli(*AUTO, "--data=text.txt", "--n-embd=7").refused("n_embd", "even")
    cli(*AUTO, "--data=text.txt", "--max-minutes=0").refused("--max-minutes")
    cli("compare", "--config=auto", "--vary=dropout=0,0.1").refused("config.toml")
    cli("train", "--choose", "seed").refused("choose", "seed")
    cli("train", "--pace", "5", "3").refused("pace", "rising")
    Path("empty.txt").write_text("")
    cli(*AUTO, "--data=empty.txt").refused("empty.txt")


def test_the_rule_grows_with_text_and_time_and_holds_back_a_model_that_repeats():
    def width(tokens, work):
        return rule.largest_size(rule.Text(tokens, 70, 0), work).n_embd

    assert width(3e4, 1e15) < width(3e5, 1e15) < width(5e6, 1e15) > width(5e6, 1e12) > width(5e6, 1)
    text, auto = rule.Text(30_000, 70, 0), chargpt.load_settings("auto")
    once, often = (rule.with_training(auto, text, 1000, 1000 / passes) for passes in (1, 40))
    assert once.dropout == 0 < often.dropout and once.weight_decay < often.weight_decay


def test_a_long_text_gets_larger_tables_and_context_and_tables_fade_with_the_passes():
    def plan(tokens, passes):
        text = rule.Text(tokens, 70, 0)
        auto = rule.with_size(chargpt.load_settings("auto"), rule.largest_size(text, 1e13), text)
        each = tokens / auto.block_size / auto.batch_size
        return rule.with_training(auto, text, round(passes * each), each)

    short, long, huge = plan(3e4, 4), plan(5e6, 4), plan(5e8, 1)
    assert short.copying and short.word_rows < long.word_rows and short.block_size < long.block_size
    assert plan(3e4, 7).ngram_weight_decay > short.ngram_weight_decay > long.ngram_weight_decay
    assert least_parameters(huge, 70) < limits.PAGE_PARAMETERS


@pytest.mark.parametrize("init_from", ["", "builtin:starter"])
def test_a_text_that_repeats_itself_gets_fewer_passes(init_from):
    def passes(content, task):
        Path("all.txt").write_text(content)
        text = rule.text_of(load_task(tiny(data="all.txt", task=task)))
        return rule.most_steps(tiny(init_from=init_from), text, 1000) / 1000

    sayings = "\n".join(phrases(5, 9)) + "\n"
    assert passes(4 * sayings, "lines") == pytest.approx(passes(sayings, "lines") / 4, rel=0.01)
    assert passes(4 * PLAYS, "text") == pytest.approx(passes(PLAYS, "text") / 3.6, rel=0.02)


def held_out(**values):
    task = load_task(tiny(val_split="spread", **values))
    return [task.tokenizer.decode(ids.tolist()) for ids in task.target_ids(10**9)]


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
@pytest.mark.parametrize("as_records", [False, True])
def test_validation_takes_whole_documents_from_all_through(as_records, tokenizer):
    documents = [f"<{n}é\n{phrase}>" for n, phrase in enumerate(phrases(3, 12, 60))]
    Path("all").mkdir()
    if as_records:
        Path("all/a.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    for number, document in enumerate([] if as_records else documents):
        Path(f"all/{number:02}.txt").write_text(document)
    training, validation = held_out(data="all", tokenizer=tokenizer)
    held = [n for n, document in enumerate(documents) if document in validation]
    assert validation.rstrip() == "\n".join(documents[n] for n in held)
    assert training.rstrip() == "\n".join(d for n, d in enumerate(documents) if n not in held)
    assert held[0] < 15 and held[-1] > 45 and len(held) == 6


def test_one_long_document_gives_whole_lines_from_all_through():
    Path("book.txt").write_text("".join(f"line {n}\n" for n in range(5000)))
    training, validation = (
        [int(line[5:]) for line in side.splitlines()] for side in held_out(data="book.txt")
    )
    assert sorted(training + validation) == list(range(5000))
    assert {n // 500 for n in validation} == set(range(10)) and 450 < len(validation) < 550


@given(st.lists(st.integers(0, 300), min_size=1, max_size=60), st.floats(0.001, 0.9))
def test_a_spread_split_puts_every_token_on_one_side(lengths, fraction):
    ends = np.cumsum(lengths)
    ids = np.arange(ends[-1])
    for held in (spread_documents(ends, fraction), spread_passages(ids % 7, 0, fraction)):
        training, validation = (side[:] for side in divided(ids, held))
        assert sorted([*training, *validation]) == list(ids)
        assert list(validation) == [i for start, end in held for i in range(start, end)]


def test_a_spread_run_scores_on_the_same_split_later():
    folder = train(val_split="spread", max_iters=2, sample_tokens=0)
    loss = chargpt.load(folder).score_validation().loss
    assert loss == pytest.approx(records(folder)[-1]["best_val_loss"], abs=1e-5)
    assert loss != pytest.approx(
        records(train(max_iters=2, sample_tokens=0))[-1]["best_val_loss"], abs=1e-5
    )


@pytest.mark.slow
def test_on_a_small_text_the_best_point_is_not_missed(cli):
    Path("note.txt").write_text(TEXT[:700])
    values = {"data": "note.txt", "n_embd": 32, "batch_size": 16}
    values |= {"eval_interval": 250, "max_iters": 150}
    common = ("train", "--config=shakespeare", *flags(**values, sample_tokens=0))
    outcome = cli(*common, "--out-dir=preset")
    assert chargpt.Run("preset").verdict.kind == "overfitted" and "--config auto" in outcome.err
    cli(*common, "--out-dir=always", "--eval-interval=1", "--patience=25")
    cli(*common, "--out-dir=seldom", "--eval-passes=0")
    preset, always, seldom = (
        records(f)[-1]["best_val_loss"] for f in ("preset", "always", "seldom")
    )
    assert preset < always + 0.05 < seldom - 0.2
    assert same_weights("preset", "seldom")


def test_early_evaluations_are_few_and_none_on_a_large_text():
    settings = chargpt.load_settings("shakespeare")
    assert 10 < len(early_evaluations(settings, 0.1)) < 40
    assert not early_evaluations(settings, 490) and not early_evaluations(settings, math.inf)
    presets = [config_settings(name) for name in preset_names()]
    assert all(preset.eval_passes for preset in presets if preset.task != "points")


def test_a_preset_on_its_own_amount_of_text_suggests_nothing(cli):
    result = cli("train", "--config=quick", *flags(data=None, val_fraction=0.0001, max_iters=0))
    assert result.status == 0 and "auto" not in result.err
