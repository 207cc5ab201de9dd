"""What makes an item: a template, a list of turns, a whole file; long ones, and subwords."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import TEXT
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import flags, items, train

import chargpt
from chargpt.corpus.items import EncodedItems, Parts
from chargpt.corpus.tokenizers import Tokenizer

TURNS = [{"role": "user", "content": "Where?"}, {"role": "bot", "content": "By the mill."}]


def write_table(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_template_makes_one_item_of_each_record(cli):
    write_table("a.csv", [("Text", "mood"), ("It rained.", "sad"), ("", ""), ("{mood}", "odd")])
    assert items("a.csv", template="{mood}: {text}") == ["sad: It rained.", "odd: {mood}"]
    assert items("a.csv", template="{{{2}}}") == ["{sad}", "{odd}"]
    shown = cli("data", "a.csv", "--text", "--template", r"{mood}\n> {text}")
    assert shown.out == "sad\n> It rained.\nodd\n> {mood}\n"


@pytest.mark.parametrize("field", ["tone", "text.__class__", "text!r", "text:>9", "text[0]"])
def test_a_field_is_only_a_name_and_one_that_is_missing_is_refused_with_the_others(cli, field):
    write_table("a.csv", [("text", "mood"), ("It rained.", "sad")])
    cli("data", "a.csv", "--template", f"{{{field}}}").refused(field, "text", "mood")


@pytest.mark.parametrize("template", ["no fields", "{text", "{text} }", "{}"])
def test_a_malformed_template_is_refused(cli, template):
    cli("train", *flags(template=template)).refused("braces")


def test_a_list_of_turns_is_one_item_with_a_turn_a_line():
    chats = [{"topic": "walks", "messages": TURNS}, {"topic": "none", "messages": TURNS[:1]}]
    expected = ["user: Where?\nbot: By the mill.", "user: Where?"]
    assert items(write_lines("a.jsonl", chats), template="{role}: {content}") == expected
    Path("a.json").write_text(json.dumps(chats))
    assert items("a.json", template="{role}: {content}") == expected
    titled = items("a.jsonl", template="# {topic}\n{role}: {content}")
    assert titled == [f"# walks\n{expected[0]}", f"# none\n{expected[1]}"]


def test_what_a_turn_or_a_record_lacks_is_counted_and_not_taken_from_the_next(caplog):
    turns = [{"role": "tool"}, {"content": "Two\nlines"}, TURNS[1]]
    path = write_lines("a.jsonl", [{"messages": turns}, {"messages": turns[:1]}])
    assert items(path, template="{role}: {content}") == [": Two\nlines\nbot: By the mill."]
    assert re.search(r"\{content\}\D* 1 ", caplog.text) and re.search(
        r"\{role\}\D* 1 ", caplog.text
    )
    assert "1 record" in caplog.text


SONGS = [{"song": "A", "verses": [{"line": "a1"}, {"line": "a2"}]}]
PEOPLE = {"people": [{"name": "Ann"}, {"name": "Bo"}], "messages": TURNS}


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        (PEOPLE, "+{name}\n{role}\n- {content}", "+Ann\n+Bo\nuser\n- Where?\nbot\n- By the mill."),
        ({"album": "X", "songs": SONGS * 2}, "{album}\n{song}:\n{line}", "X" + "\nA:\na1\na2" * 2),
        ({"who": ["a", "b"], "said": ["Hi", "Yo"]}, "{who}: {said}", "a: Hi\nb: Yo"),
        ({"talk": {"who": ["a", "b"], "said": ["Hi", "Yo"]}}, "- {said}", "- Hi\n- Yo"),
        ({"mood": "sad", "said": ["Hi", "Yo"]}, "{mood}: {said}", "sad: Hi\nYo"),
        (TURNS, "{role}: {content}", "user: Where?\nbot: By the mill."),
    ],
)
def test_each_list_repeats_its_own_lines(record, template, expected):
    assert items(write_lines("a.jsonl", [record] * 2), template=template) == [expected] * 2


def test_a_line_that_names_two_lists_is_refused(cli):
    path = write_lines("a.jsonl", [PEOPLE] * 2)
    cli("data", path, "--template={name}: {content}").refused("people, messages")


def test_a_file_that_is_one_conversation_is_one_item(cli):
    Path("all").mkdir()
    Path("all/notes.txt").write_text("Not a conversation.")
    for name in "ab":
        Path(f"all/{name}.json").write_text(json.dumps({"title": name, "messages": TURNS}))
    talk = "user: Where?\nbot: By the mill."
    assert items("all", template="{title}\n{role}: {content}") == [f"a\n{talk}", f"b\n{talk}"]
    assert items("all", template="{role}: {content}", whole_files=True) == [talk] * 2
    Path("many.json").write_text(json.dumps(dict.fromkeys("abcdefgh", TURNS)))
    assert items("many.json", template="{role}: {content}") == [talk] * 8


def test_a_flag_for_items_outranks_what_a_stored_run_had(cli):
    write_table("a.csv", [("text", "mood"), *((f"Line {n}.", "sad") for n in range(9))])
    config = train(max_iters=0) / "config.toml"
    assert "9 items" in cli("train", "--config", config, "--data=a.csv", "--template={text}").out
    parent = train(data=write_poems(), whole_files=True, max_iters=0)
    assert "24 items" in cli("train", "--init-from", parent, r"--separator=\n\n").out


def test_eval_reads_other_files_by_the_models_template_unless_told_otherwise(cli):
    rows = [(f"Line {number}.", "ab"[number % 2]) for number in range(20)]
    train(data=write_table("a.csv", [("text", "mood"), *rows]), template="{mood}: {text}")
    Path("plain.txt").write_text("a: Line 1.\n")

    def first(*words):
        return json.loads(cli("eval", "--each", "--json", *words).out.split("\n")[0])["text"]

    assert first("--data=a.csv") == "a: Line 0."
    assert first("--data=a.csv", "--column=text") == "Line 0."
    assert first("--data=a.csv", "--template={text} {mood}") == "Line 0. a"
    assert first("--data=plain.txt") == "a: Line 1."


POEMS = [f"<{'ab' * 9}\n\n{'cd' * 6}{letter}>" for letter in "efghijklmnop"]


def write_poems():
    Path("poems").mkdir()
    for number, poem in enumerate(POEMS):
        Path(f"poems/{number:02}.txt").write_text(poem + "\n")
    return "poems"


def test_a_file_longer_than_the_context_is_learnt_from_its_start_to_its_end(cli):
    assert items(write_poems(), whole_files=True) == POEMS
    shape = {"max_iters": 100, "batch_size": 16, "learning_rate": 0.02, "n_embd": 32}
    trained = cli("train", *flags(data="poems", whole_files=True, **shape))
    assert "12 too long" in trained.out
    lm = chargpt.load()
    for poem in lm.samples(8, seed=1, temperature=0.5):
        assert len(poem) > 16 and poem.startswith("<ab") and poem.endswith(">") and "\n\n" in poem
    assert cli("sample", "--prompt", POEMS[0][:20]).status == 0
    assert lm.score_files(["poems"]).tokens == sum(len(poem) + 1 for poem in POEMS)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(1, 20), st.integers(0, 9))
def test_the_parts_of_an_item_hold_its_start_and_its_end_and_nothing_of_another(sizes, room, seed):
    texts = [chr(ord("a") + number) * size for number, size in enumerate(sizes)]
    tokenizer = Tokenizer("\nabcde")
    parts = Parts(EncodedItems(texts, tokenizer), room)
    rows = [tokenizer.decode(row) for row in parts.take(np.arange(len(parts)), [seed])]
    assert all(2 <= len(row) <= room + 1 and len(set(row) - {"\n"}) == 1 for row in rows)
    for text in texts:
        own = [row for row in rows if text[0] in row]
        assert own[0][0] == own[-1][-1] == "\n" and sum(map(len, own)) - len(own) > len(text)


def test_auto_takes_a_table_of_songs_for_a_list(cli):
    songs = [poem * 4 for poem in POEMS[:6]]
    write_table("songs.csv", [("title", "lyrics"), *enumerate(songs)])
    assert (
        "a list"
        in cli(
            "train", "--config=auto", "--data=songs.csv", "--max-iters=2", "--sample-tokens=0"
        ).out
    )
    assert chargpt.load().is_new([songs[0], songs[0][:19]]) == [False, True]
    assert chargpt.load().settings.block_size == len(songs[0]) + 1
    write_table("book.csv", [("title", "lyrics"), *enumerate(song * 40 for song in songs)])
    assert "items" not in cli("data", "book.csv", "--config=auto").out


@pytest.mark.parametrize("tokenizer", ["byte", "bpe"])
def test_a_list_of_subwords_learns_its_eos_and_stops_there(tokenizer):
    lines = [f"{mood}: it is {mood}, {n}." for mood in ("calm", "grim") for n in range(30)]
    Path("a.txt").write_text("\n".join(lines))
    shape = {"max_iters": 80, "batch_size": 16, "learning_rate": 0.02, "block_size": 32}
    lm = chargpt.load(train(data="a.txt", task="lines", tokenizer=tokenizer, **shape))
    assert lm.eos_id == lm.tokenizer.stop_id
    for line in lm.samples(6, "grim: ", seed=1, temperature=0.3):
        assert line.startswith("grim: it is grim, ") and line.endswith(".") and len(line) < 25
    assert lm.score(lines[0]).characters == len(lines[0]) + 1


def test_a_model_of_running_subwords_gains_an_eos_for_items():
    parent = train(tokenizer="bpe", vocab_size=300, max_iters=0)
    child = train(init_from=str(parent), task="lines", tokenizer="bpe", vocab_size=300, max_iters=0)
    before, after = chargpt.load(parent).tokenizer, chargpt.load(child).tokenizer
    assert after.stop_id == 300 and after.encode(TEXT) == before.encode(TEXT)
