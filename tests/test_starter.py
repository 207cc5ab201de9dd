import math
import random
import re
import signal
import textwrap
from pathlib import Path

import pytest
from conftest import ROOT, AtStep, page_of, records, same_weights

import chargpt
from chargpt.errors import Interrupted
from chargpt.options import config_settings
from chargpt.run import auto_rule as rule
from chargpt.storage.folders import STARTER, STARTER_FILE
from chargpt.train import run

LETTER = (
    "My dear Wilhelmina,\n\nIt has been raining here for three days, and we have not been out of "
    'the house. Your brother says that the river is higher than he has ever seen it. "I shall '
    'have to go round by the bridge," he told me this morning--and so he did, which made him late '
    "for dinner. We are all very well, and hope to see you on the 14th of May.\n\n"
)
PLAYS = (ROOT / "data" / "shakespeare.txt").read_text()
PROSE = re.sub(r"\n(?!\n)", " ", PLAYS[100_000:103_000])
AUTO = ("train", "--config=auto", "--device=cpu", "--dtype=float32", "--out-dir=run")
BRIEF = ("--max-iters=2", "--sample-tokens=4", "--block-size=32")


def loss_on(text):
    return chargpt.load(STARTER).score(text).loss


def test_it_is_small_and_holds_no_path():
    assert STARTER_FILE.stat().st_size <= 8_000_000
    settings = chargpt.load(STARTER).settings
    assert not (settings.data or settings.val_data or settings.out_dir or settings.init_from)


def test_it_writes_english_with_no_training(cli):
    outcome = cli("sample", f"--checkpoint={STARTER}", "--max-new-tokens=300", "--seed=1")
    words, known = re.findall("[a-z]+", outcome.out.lower()), set(re.findall("[a-z]+", PLAYS))
    assert sum(word in known for word in words) > 0.8 * len(words) > 30
    assert "Warning" not in outcome.err


def test_it_meets_text_as_people_type_it():
    curly = LETTER.replace(' "', " “").replace('"', "”")
    dashes = [LETTER.replace("--", dash) for dash in ("—", " – ", " - ")]
    wrapped = "".join(textwrap.fill(part, 70) + "\n\n" for part in LETTER.split("\n\n"))
    plain = loss_on(LETTER)
    assert plain < 1.4
    assert max(map(loss_on, [curly, wrapped, *dashes])) < plain + 0.1


def test_another_built_in_name_is_refused(cli):
    cli("sample", "--checkpoint=builtin:shakespeare").refused(STARTER)
    cli("eval", f"--checkpoint={STARTER}").refused("--data")


def test_characters_that_it_has_never_seen_are_added_and_cost_little(cli):
    Path("prose.txt").write_text(PROSE + "Žofia " + "".join(map(chr, range(0x1F600, 0x1F650))))
    Path("letter.txt").write_text(LETTER)
    flags = ("--data=prose.txt", "--val-data=letter.txt", "--max-iters=1", "--sample-tokens=4")
    assert cli(*AUTO, *flags).status == 0
    assert {"Ž", "😀"} <= set(chargpt.load("run").tokenizer.tokens)
    assert records("run")[0]["val_loss"] == pytest.approx(loss_on(LETTER), abs=0.02)


def test_auto_takes_it_for_english_and_says_so(cli):
    Path("prose.txt").write_text(PROSE)
    out = cli(*AUTO, *BRIEF, "--data=prose.txt").out
    for words in (f"starts from {STARTER}", "--init-from none", "not ln(vocab)", "finetune"):
        assert words in out
    assert config_settings("run/config.toml").init_from == STARTER
    assert cli("train", "--config=run/config.toml", "--out-dir=again").status == 0
    assert same_weights("run", "again")


def test_a_gentle_rate_keeps_it_and_naming_it_gives_the_same_plan(cli):
    Path("prose.txt").write_text(PROSE[:400])
    flags = ("--data=prose.txt", "--max-iters=1", "--sample-tokens=4", "--learning-rate=0.0005")
    assert cli(*AUTO, *flags).status == 0
    assert cli(*AUTO, *flags, f"--init-from={STARTER}", "--out-dir=named").status == 0
    assert same_weights("run", "named")


@pytest.mark.parametrize(
    ("text", "rate"),
    [(LETTER * 40, 0.0014), (PLAYS[:14_000].upper(), 0.002)],
    ids=["familiar", "strange"],
)
def test_the_rate_is_lower_for_text_that_it_expects(cli, text, rate):
    Path("mine.txt").write_text(text)
    assert cli(*AUTO, *BRIEF, "--data=mine.txt", f"--init-from={STARTER}").status == 0
    assert config_settings("run/config.toml").learning_rate == rate


def test_long_items_get_no_more_context_than_it_knows(cli):
    Path("letters.txt").write_text("===\n".join(f"{n}. {LETTER * 2}" for n in range(10)))
    flags = ("--data=letters.txt", "--separator====", "--max-iters=1", "--sample-tokens=0")
    out = cli(*AUTO, *flags).out
    assert STARTER in out and "finetune" not in out
    assert (
        config_settings("run/config.toml").block_size == chargpt.load(STARTER).settings.block_size
    )


def test_steps_that_the_budget_has_no_time_for_do_not_count(cli):
    Path("plays.txt").write_text(PLAYS[:1_500_000])
    flags = ("--data=plays.txt", "--max-iters=5000", "--max-minutes=0.02", "--sample-tokens=0")
    assert "in this time" in cli(*AUTO, *flags, "--val-fraction=0.001").out


def test_a_text_that_is_only_too_large_for_it_is_told_so(cli):
    Path("plays.txt").write_text(PLAYS[:2_500_000])
    out = cli(*AUTO, *BRIEF, "--data=plays.txt", "--val-fraction=0.001").out
    assert "with this much text" in out and STARTER not in out


OTHER = {
    "DNA": "".join(random.Random(0).choices("ACGT", k=3000)),
    "Chinese": "".join(random.Random(0).choices("床前明月光，疑是地上霜。", k=3000)),
}


@pytest.mark.parametrize(
    ("text", "flag", "reason"),
    [
        (OTHER["DNA"], "--seed=1", "knows too little"),
        (OTHER["Chinese"], "--seed=1", "knows too little"),
        (PROSE, "--n-layer=1", "would need another n_layer"),
        (PROSE, "--learning-rate=0.01", "would need another learning_rate"),
        (PROSE, "--tokenizer=byte", "would need another tokenizer"),
        (PROSE, "--init-from=none", ""),
    ],
    ids=["DNA", "Chinese", "shape", "rate", "tokenizer", "none"],
)
def test_otherwise_it_starts_from_nothing(cli, text, flag, reason):
    Path("mine.txt").write_text(text)
    out = cli(*AUTO, *BRIEF, "--data=mine.txt", flag).out
    assert reason in out and STARTER not in out
    size = chargpt.load("run").tokenizer.vocab_size
    assert records("run")[0]["val_loss"] == pytest.approx(math.log(size), abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "familiarity", "passes", "taken"),
    [
        (9e5, 0.5, 0.03, True),  # a novel, in seconds
        (1e8, 0.5, 0.5, False),  # a library, for hours
        (3e5, 0.38, 0.1, False),  # a manual, in seconds
        (3e5, 0.38, 1, True),
        (5e6, 0.38, 1, False),
        (3e4, 0.26, 1, False),  # code
        (3e4, 0.26, 3, True),
        (3e4, 0.08, 3, False),  # French
    ],
)
def test_less_familiar_text_needs_more_time_to_gain_by_it(tokens, familiarity, passes, taken):
    between = rule.passes_for_starter(rule.Text(tokens, 80, 0, familiarity=familiarity))
    assert bool(between and between[0] <= passes <= between[1]) == taken


def test_the_validation_text_has_no_say(cli):
    Path("dna.txt").write_text(OTHER["DNA"])
    Path("prose.txt").write_text(PROSE)
    assert "from nothing:" in cli(*AUTO, *BRIEF, "--data=dna.txt", "--val-data=prose.txt").out


def test_its_child_resumes_and_is_shared_with_its_samples(cli):
    Path("prose.txt").write_text(PROSE)
    values = {"data": "prose.txt", "max_iters": 4, "block_size": 32, "sample_tokens": 30}
    settings = config_settings("auto", **values, device="cpu", dtype="float32", out_dir="run")
    with pytest.raises(Interrupted):
        run(settings, display=AtStep(1, lambda: signal.raise_signal(signal.SIGINT)))
    run(settings, resume=True)
    assert cli("train", "--config=run/config.toml", "--out-dir=again").status == 0
    assert same_weights("run", "again")

    export = "export", "--checkpoint=run", "--format=html", "--out=page.html", "--text-is-public"
    assert cli(*export).status == 0
    page = page_of("page.html")
    assert Path("page.html").stat().st_size < 12_000_000  # so that it can be mailed
    assert page["model"] and page["runs"][0]["samples"] and page["runs"][0]["fine_tuned"]
    assert page["welcome"]["sample"] and "old English books" in page["welcome"]["about"]


def test_named_without_a_config_it_is_tuned_by_auto_and_a_presets_rate_is_warned_of(cli):
    Path("prose.txt").write_text(PROSE)
    named = ("train", f"--init-from={STARTER}", "--data=prose.txt", "--device=cpu", *BRIEF)
    outcome = cli(*named)
    assert "Plan" in outcome.out and "wreck" not in outcome.err
    assert "Use --config auto" in cli(*named, "--config=quick").err


@pytest.mark.parametrize(
    "edit",
    [
        ("ROTARY_BASE **", "2 * ROTARY_BASE **"),
        ("self.head = ", "self.x = nn.Linear(1, 1); self.head = "),
    ],
    ids=["outputs", "weights"],
)
def test_after_an_edit_that_it_does_not_fit_auto_starts_from_nothing(checkout, edit):
    Path("prose.txt").write_text(PROSE)
    checkout.edit("model.py", *edit)
    (outcome,) = checkout.run([*AUTO, *BRIEF, "--data=prose.txt"])
    assert outcome.status == 0 and "no longer fits model.py" in outcome.out
    assert not config_settings("run/config.toml").init_from
