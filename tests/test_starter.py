import math
import random
import re
import shutil
import signal
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ROOT, AtStep, page_of, records, same_weights

import chargpt
from chargpt.corpus.tokenizers import MULTILINE_EOS
from chargpt.errors import Interrupted
from chargpt.monitor.display import Display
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
BRIEF = {"max_iters": 1, "sample_tokens": 0, "block_size": 32, "batch_size": 2}
BRIEFLY = [f"--{name}={value}" for name, value in BRIEF.items()]


@pytest.fixture(autouse=True)
def slow_steps(clock):
    """So that auto times few of them."""
    clock.step = lambda now: 2


@pytest.fixture(scope="module")
def starter():
    return chargpt.load(STARTER)


class UntilTheStart(Display):
    """Ends a run that has been planned and has written its config, before its first step."""

    said = ""

    def say(self, text):
        self.said += text

    def begin(self, folder, baselines):
        raise SystemExit


def planned(text, **values):
    """The settings that auto chooses for a text, and what it says of them."""
    Path("mine.txt").write_text(text)
    given = BRIEF | {"data": "mine.txt", "device": "cpu", "dtype": "float32"} | values
    given = {name: value for name, value in given.items() if value is not None}
    with pytest.raises(SystemExit):
        run(
            chargpt.load_settings("auto", **given, out_dir="plan"),
            display=(seen := UntilTheStart()),
        )
    return chargpt.Run("plan").settings, seen.said


def test_it_is_small_and_holds_no_path(starter):
    assert STARTER_FILE.stat().st_size < 10_000_000
    settings = starter.settings
    assert not (settings.data or settings.val_data or settings.out_dir or settings.init_from)


def test_it_writes_english_with_no_training(cli):
    outcome = cli("sample", f"--checkpoint={STARTER}", "--max-new-tokens=220", "--seed=1")
    words, known = re.findall("[a-z]+", outcome.out.lower()), set(re.findall("[a-z]+", PLAYS))
    assert sum(word in known for word in words) > 0.8 * len(words) > 30
    assert "model.py" not in outcome.err


def test_it_meets_text_as_people_type_it(starter):
    curly = LETTER.replace(' "', " “").replace('"', "”")
    dashes = [LETTER.replace("--", dash) for dash in ("—", " – ", " - ")]
    wrapped = "".join(textwrap.fill(part, 70) + "\n\n" for part in LETTER.split("\n\n"))
    plain = starter.score(LETTER).loss
    assert plain < 1.4
    assert max(starter.score(text).loss for text in (curly, wrapped, *dashes)) < plain + 0.1


def test_another_built_in_name_is_refused(cli):
    cli("sample", "--checkpoint=builtin:shakespeare").refused(STARTER)
    cli("eval", f"--checkpoint={STARTER}").refused("--data")


def test_auto_takes_it_for_english_and_unseen_characters_are_added_at_little_cost(cli, starter):
    Path("prose.txt").write_text(PROSE + "Žofia " + "".join(map(chr, range(0x1F600, 0x1F650))))
    Path("letter.txt").write_text(LETTER)
    flags = ("--data=prose.txt", "--val-data=letter.txt", "--max-iters=1", "--sample-tokens=0")
    out = cli(*AUTO, *flags, "--batch-size=1", f"--block-size={len(LETTER)}").out
    for words in (STARTER, "--init-from none", "--config finetune"):
        assert words in out
    assert chargpt.Run("run").settings.init_from == STARTER
    assert {"Ž", "😀"} <= set(chargpt.load("run").tokenizer.tokens)
    assert records("run")[0]["val_loss"] == pytest.approx(starter.score(LETTER).loss, abs=0.02)


def test_a_gentle_rate_keeps_it_and_naming_it_gives_the_same_plan():
    values = {"learning_rate": 0.0005, "block_size": None, "batch_size": None}
    chosen, _ = planned(PROSE[:250], **values)
    shutil.rmtree("plan")
    named, _ = planned(PROSE[:250], init_from=STARTER, **values)
    assert chosen.init_from == STARTER and chosen == replace(named, name=chosen.name)


def test_a_short_text_is_learnt_in_small_gentle_steps_and_mostly_in_short_windows():
    chosen = {"max_iters": None, "block_size": None, "batch_size": None, "init_from": STARTER}
    short, _ = planned(PLAYS[:30_000], **chosen)
    shutil.rmtree("plan")
    longer, _ = planned(PLAYS[:150_000], **chosen)
    assert (short.batch_tokens, short.learning_rate) == (256, 0.0002)
    assert (longer.batch_tokens, longer.learning_rate) == (1024, 0.0004)
    assert short.short_context_fraction > 0.5 and short.block_size == 2048


def test_it_knows_that_a_text_can_end(starter):
    tale = "Tom had a red ball. He lost it in the park. His dog found it. Tom was very happy."
    at_its_end, within = (starter.next_probs(text)["<|endoftext|>"] for text in (tale, tale[:30]))
    assert at_its_end > 0.02 > 100 * within
    samples = starter.samples(12, prompt=tale, max_new_tokens=40, temperature=1.5, seed=0)
    assert not any(MULTILINE_EOS in sample for sample in samples)


@pytest.mark.parametrize(
    ("values", "has_eos"),
    [({}, False), ({"task": "lines"}, False), ({"task": "lines", "separator": "==="}, True)],
    ids=["running text", "lines", "items with line breaks"],
)
def test_a_child_inherits_its_eos_only_to_end_items_with_line_breaks(starter, values, has_eos):
    Path("mine.txt").write_text("\n===\n".join(f"Žofia.\n{PROSE[n::9]}" for n in range(9)))
    given = BRIEF | {"data": "mine.txt", "init_from": STARTER, "max_iters": 0, "device": "cpu"}
    child = chargpt.fit("auto", **given | values).load()
    assert (MULTILINE_EOS in child.tokenizer.ids) == has_eos
    # Ž may have taken the id of the EOS, but must not be expected where that was.
    probs = child.next_probs("And they lived happily ever after.")
    assert probs["Ž"] < 1e-4 and (probs.get("<|endoftext|>", 0) > 0.02) == has_eos


def test_running_text_drops_an_eos_from_among_other_characters_and_keeps_their_weights():
    Path("mine.txt").write_text("\n===\n".join(f"Žofia.\n{PROSE[n::9]}" for n in range(9)))
    given = BRIEF | {"data": "mine.txt", "max_iters": 0, "device": "cpu"}
    parent = chargpt.fit("auto", **given, init_from=STARTER, separator="===")
    child = chargpt.fit("auto", **given, init_from=parent, task="text").load()
    assert MULTILINE_EOS not in child.tokenizer.ids
    ours, theirs = (
        lm.model.embedding.tokens.weight[lm.tokenizer.ids["Ž"]] for lm in (child, parent.load())
    )
    assert ours.tolist() == theirs.tolist()


def test_with_no_prompt_a_child_goes_on_from_its_held_out_text():
    Path("prose.txt").write_text(PROSE), Path("letter.txt").write_text(LETTER)
    given = BRIEF | {"data": "prose.txt", "val_data": "letter.txt", "device": "cpu"}
    lm = chargpt.fit("auto", **given, init_from=STARTER).load()
    assert lm.samples(1, max_new_tokens=20, seed=1) == [lm.generate(LETTER, 20, seed=1)]
    assert lm.next_probs() != lm.next_probs("\n")


def test_a_new_character_needs_every_block_to_learn(cli):
    Path("prose.txt").write_text(f"Žofia {PROSE}")
    tune = "--data=prose.txt", f"--init-from={STARTER}", "--tuned-blocks=2"
    cli(*AUTO, *BRIEFLY, *tune).refused("--tuned-blocks")


def test_long_items_get_no_more_context_than_it_knows(cli, starter):
    Path("letters.txt").write_text("===\n".join(f"{n}. {LETTER * 7}" for n in range(10)))
    flags = ("--data=letters.txt", "--separator====", "--max-iters=1", "--sample-tokens=0")
    result = cli(*AUTO, *flags, "--batch-size=1")
    assert result.status == 0 and "finetune" not in result.out, result.err
    settings = chargpt.Run("run").settings
    assert (settings.init_from, settings.block_size) == (STARTER, starter.settings.block_size)


@pytest.mark.parametrize(("minutes", "taken"), [(0, True), (0.02, False)])
def test_steps_that_the_budget_has_no_time_for_do_not_count(minutes, taken):
    draw, words = random.Random(0), PROSE.split()
    lines = (" ".join(words[at : at + 3]) for at in range(0, len(words), 3))
    log = "".join(f"{draw.randrange(999)} {line}\n" for line in lines)  # half familiar
    settings, said = planned(log, task="text", max_iters=5000, max_minutes=minutes)
    assert bool(settings.init_from) == taken and (taken or "in this time" in said)


def test_a_text_that_is_only_too_large_for_it_is_told_so():
    settings, said = planned(PLAYS[:2_100_000], val_fraction=0.001)
    assert not settings.init_from and "much text" in said


OTHER = {
    "DNA": "".join(random.Random(0).choices("ACGT", k=3000)),
    "Chinese": "".join(random.Random(0).choices("床前明月光，疑是地上霜。", k=3000)),
}


@pytest.mark.parametrize(
    ("text", "values", "cause"),
    [
        (OTHER["DNA"], {}, "little"),
        (OTHER["Chinese"], {}, "little"),
        (PROSE, {"n_layer": 1}, "n_layer"),
        (PROSE, {"learning_rate": 0.01}, "learning_rate"),
        (PROSE, {"tokenizer": "byte"}, "tokenizer"),
    ],
    ids=["DNA", "Chinese", "shape", "rate", "tokenizer"],
)
def test_otherwise_it_starts_from_nothing_and_says_why(text, values, cause):
    settings, said = planned(text, **values)
    assert not settings.init_from and cause in said


def test_it_can_be_refused(cli):
    Path("prose.txt").write_text(PROSE)
    assert STARTER not in cli(*AUTO, *BRIEFLY, "--data=prose.txt", "--init-from=none").out
    assert records("run")[0]["val_loss"] == pytest.approx(math.log(len(set(PROSE))), abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "familiarity", "passes", "taken"),
    [
        (9e5, 0.55, 0.03, True),  # a novel, in seconds
        (1e8, 0.55, 0.5, False),  # a library, for hours
        (3e5, 0.45, 0.1, True),  # a manual, in seconds
        (5e6, 0.45, 1, False),
        (3e4, 0.36, 1, False),  # a table of words
        (3e4, 0.36, 3, True),
        (3e4, 0.13, 3, False),  # French
    ],
)
def test_less_familiar_text_needs_more_time_to_gain_by_it(tokens, familiarity, passes, taken):
    between = rule.passes_for_starter(rule.Text(tokens, 80, 0, familiarity=familiarity))
    assert bool(between and between[0] <= passes <= between[1]) == taken


def test_the_validation_text_has_no_say():
    Path("prose.txt").write_text(PROSE)
    settings, said = planned(OTHER["DNA"], val_data="prose.txt")
    assert not settings.init_from and "little" in said


def test_its_child_resumes_and_is_shared_with_its_samples(cli):
    Path("prose.txt").write_text(PROSE)
    values = BRIEF | {"data": "prose.txt", "max_iters": 2, "sample_tokens": 4, "log_interval": 1}
    values |= {"eval_interval": 0}
    settings = chargpt.load_settings("auto", **values, device="cpu", dtype="float32", out_dir="run")
    with pytest.raises(Interrupted):
        run(settings, display=AtStep(1, lambda: signal.raise_signal(signal.SIGINT)))
    run(replace(settings, sample_tokens=0), resume=True)
    assert (
        cli("train", "--config=run/config.toml", "--out-dir=again", "--sample-tokens=0").status == 0
    )
    assert same_weights("run", "again")

    export = "export", "--checkpoint=run", "--format=html", "--out=page.html", "--text-is-public"
    assert cli(*export).status == 0
    page = page_of("page.html")
    assert Path("page.html").stat().st_size < 14_000_000  # so that it can be mailed
    assert page["model"] and page["runs"][0]["samples"] and page["runs"][0]["fine_tuned"]
    assert page["welcome"]["sample"] and "English" in page["welcome"]["about"]


def test_named_without_a_config_it_is_tuned_by_auto_and_a_presets_rate_is_warned_of(cli):
    Path("prose.txt").write_text(PROSE)
    named = ("train", f"--init-from={STARTER}", "--data=prose.txt", "--device=cpu", *BRIEFLY)
    outcome = cli(*named, "--out-dir=run")
    assert chargpt.Run("run").settings.learning_rate <= 0.002 and "--config auto" not in outcome.err
    warned = cli(*named, "--config=quick", "--max-iters=0").err
    assert "--config auto" in warned and "rate" in warned


@pytest.mark.parametrize(
    "edit",
    [
        ("config.rotary_base **", "2 * config.rotary_base **"),
        ("self.head = None", "self.head, self.x = None, nn.Linear(1, 1)"),
    ],
    ids=["outputs", "weights"],
)
def test_after_an_edit_that_it_does_not_fit_auto_starts_from_nothing(checkout, edit):
    Path("prose.txt").write_text(PROSE)
    checkout.edit("model.py", *edit)
    (outcome,) = checkout.run([*AUTO, *BRIEFLY, "--data=prose.txt"])
    assert outcome.status == 0 and "model.py" in outcome.out
    assert not chargpt.Run("run").settings.init_from
