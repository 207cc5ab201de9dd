"""What a model was trained on is left out of its validation loss."""

import random
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, TEXT, records
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import flags, saved, table, train

import chargpt
from chargpt.corpus.stream import CodedText
from chargpt.storage.checkpoint import load_checkpoint, save_checkpoint
from chargpt.tasks.copies import find_copies, find_stored_copies, size_of, stored_hashes

PLAYS = (ROOT / "data/shakespeare.txt").read_text()[:1_000_000]
NEW = PLAYS[500_000:500_800]
LINES = [line for line in dict.fromkeys(TEXT.split("\n")) if len(line) > 25]
# From Jane Austen's Emma, which the starter was trained on.
EMMA = Path(ROOT / "tests/fixtures/emma.txt").read_text()


def copied(training, validation):
    return size_of(find_copies(CodedText.of(training), CodedText.of(validation)).copies)


def held_out(folder):
    return records(folder)[0]["validation"]


@settings(max_examples=50)
@given(
    st.integers(0, 999),
    st.sampled_from(["ACGT", "abcde fgh", "红楼梦，。\nxyz"]),
    st.sampled_from([0, 100]) | st.integers(300, 2000),
)
def test_a_long_copy_is_found_and_a_short_one_is_not(seed, alphabet, length):
    rng = random.Random(seed)
    training, fresh = ("".join(rng.choices(alphabet, k=size)) for size in (9000, 2000))
    start = rng.randrange(7000)
    validation = fresh[length:] + training[start : start + length].upper()
    assert copied(training, validation) == pytest.approx(length * (length > 100), abs=12)


def test_another_edition_is_a_copy_too():
    edition = TEXT[:3000].replace("'", "’").replace("\n", " ").replace("you", "ye", 3)
    assert copied(TEXT, edition) > 2900
    assert copied(PLAYS[:900_000], PLAYS[900_000:]) == 0


def test_a_long_passage_is_no_formula_however_often_it_comes():
    assert copied((PLAYS[:1000] + "\n") * 6 + TEXT, PLAYS[:1000] + NEW) == pytest.approx(
        1000, abs=5
    )


def test_the_headers_of_chess_games_are_no_copies():
    rng = random.Random(0)
    header = '[Event "Rated Blitz game"]\n[Site "The club on the corner"]\n[Variant "Standard"]\n'
    header += '[TimeControl "300+0"]\n[Termination "Normal"]\n[Opening "Queen\'s Pawn Game"]\n' * 2

    def game():
        moves = (f"{n}. {rng.choice('abcdefgh')}{rng.randrange(1, 9)}" for n in range(1, 30))
        return f"{header}\n{' '.join(moves)}\n\n"

    folder = train(data=saved("games.pgn", "".join(game() for _ in range(60))), max_iters=0)
    assert held_out(folder)["left_out"] == 0 and not held_out(folder)["seen"]


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_the_loss_is_of_the_new_text_alone(cli, tokenizer):
    saved("mostly.txt", TEXT[:4000] + NEW)
    values = {"tokenizer": tokenizer, "vocab_size": 300 if tokenizer == "bpe" else None}
    said = cli("train", *flags(val_data="mostly.txt", out_dir="run", **values)).out
    left_out = held_out("run")["left_out"]
    assert left_out == pytest.approx(4000, abs=5) and f"{left_out:,}" in said
    assert f"{left_out:,}" in chargpt.Run("run").verdict.reason
    assert f"{left_out:,}" in cli("data", *flags(val_data="mostly.txt")).out
    assert cli("train", "--resume", "--out-dir=run", "--max-iters=7").status == 0

    saved("new.txt", NEW)
    best, scored = (
        records("run")[-1]["best_val_loss"],
        cli("eval", "--checkpoint=run", "--json").json,
    )
    assert scored["loss"] == pytest.approx(best, abs=1e-5) and scored["left_out"] == left_out
    alone = cli("eval", "--checkpoint=run", "--data=new.txt", "--json").json
    assert alone["characters"] == pytest.approx(scored["characters"], abs=5)
    assert alone["loss"] == pytest.approx(best, abs=0.05)


def twice_in_a_folder():
    saved("all/book.txt", TEXT), saved("all/book (1).txt", TEXT)
    return {"data": "all"}


def each_record_twice():
    rows = random.Random(0).sample(LINES * 2, 2 * len(LINES))
    return {"data": saved("a.csv", table(zip(["text", *rows])))}


def items_but_for_a_space():
    items = [f"{line}{space}\nla" for line in LINES for space in ("", " ")]
    return {"data": saved("a.txt", "\n\n".join(items)), "separator": r"\n\n", "block_size": 90}


def songs_under_two_titles():
    songs = [f"{title} {n}\n{PLAYS[n * 900 :][:600]}" for n in range(30) for title in ("A", "B")]
    return {"data": saved("a.txt", "===".join(songs)), "separator": "===", "task": "lines"}


def pairs_but_for_case():
    rows = [(source, "x") for line in LINES for source in (line.lower(), line.upper())]
    return {"data": saved("a.tsv", table(rows, delimiter="\t")), "task": "pairs", "block_size": 90}


@pytest.mark.parametrize(
    "make", [each_record_twice, items_but_for_a_space, songs_under_two_titles, pairs_but_for_case]
)
def test_records_that_are_there_twice_are_left_out(cli, make):
    words = flags(max_iters=0, val_fraction=0.4, out_dir="run", **make())
    assert cli("train", *words).status == 0
    assert 0.4 < held_out("run")["left_out"] / held_out("run")["of"] < 0.8
    scored = cli("eval", "--checkpoint=run", "--json").json
    assert scored["loss"] == pytest.approx(records("run")[-1]["best_val_loss"], abs=1e-5)


@pytest.mark.parametrize("make", [twice_in_a_folder, lambda: {"val_data": saved("b", TEXT[-700:])}])
def test_a_split_with_nothing_new_is_refused(cli, make):
    cli("train", *flags(**make())).refused("copied", "--val-data")


def test_a_toy_pattern_trains_and_is_not_said_to_be_tested():
    folder = train(data=saved("abc.txt", "abcdefg " * 800))
    assert chargpt.Run(folder).verdict.kind == "untested"


def test_what_the_parent_of_a_fine_tune_has_seen_counts(cli):
    train(out_dir="text", max_iters=0)
    train(out_dir="same", init_from="text", max_iters=0)
    assert held_out("same")["left_out"] == 0
    saved("mixed.txt", TEXT[:2000] + NEW)
    train(out_dir="child", init_from="text", data=saved("c.txt", PLAYS[:3000]), max_iters=0)
    train(out_dir="grandchild", init_from="child", data="c.txt", val_data="mixed.txt", max_iters=0)
    assert held_out("grandchild")["left_out"] == pytest.approx(2000, abs=5)

    names = [f"name{n}" for n in range(300)]
    train(out_dir="list", task="lines", data=saved("a.txt", "\n".join(names)), max_iters=0)
    saved("a.txt", "\n".join([*names, *map(str, range(300))]))  # the first list is gone
    assert cli("train", "--init-from=list", "--out-dir=longer").status == 0
    assert 0.3 < held_out("longer")["left_out"] / held_out("longer")["of"] < 0.6


def test_a_diary_that_has_grown_is_scored_on_its_new_pages():
    train(out_dir="first", max_iters=0)
    saved("text.txt", TEXT + PLAYS[:6000])
    train(out_dir="second", init_from="first", val_split="spread", val_fraction=0.3, max_iters=0)
    assert held_out("second")["left_out"] / held_out("second")["of"] == pytest.approx(0.45, abs=0.1)


def test_a_few_hashes_know_a_text_again():
    stored = stored_hashes(CodedText.of(PLAYS[:300_000]))
    assert find_stored_copies(stored, CodedText.of(PLAYS[100_000:120_000])).share > 0.95
    assert find_stored_copies(stored, CodedText.of(PLAYS[300_000:])).share == 0


def test_a_book_that_the_starter_knows_is_no_test_of_it(cli):
    saved("emma.txt", EMMA), saved("new.txt", PLAYS[500_000:500_600])
    brief = ["train", "--max-iters=1", "--sample-tokens=0", "--batch-size=2"]
    brief += ["--block-size=32", "--eval-tokens=64"]
    for name in ("emma", "new"):
        words = "--init-from=builtin:starter", f"--val-data={name}.txt", f"--out-dir={name}"
        assert cli(*brief, "--optimizer=adamw", "--data=text.txt", *words).status == 0
    assert chargpt.Run("emma").verdict.kind == "untested" != chargpt.Run("new").verdict.kind
    assert cli("eval", "--checkpoint=emma", "--json").json["seen"]
    assert cli(*brief, "--config=auto", "--data=emma.txt", "--out-dir=auto").status == 0
    assert chargpt.Run("auto").settings.init_from == "builtin:starter"
    assert chargpt.Run("auto").verdict.kind == "untested"


def test_a_run_that_scored_its_copies_is_not_taken_at_its_word(cli):
    """As those before format 4 did."""
    train(val_data=saved("mostly.txt", TEXT[:4000] + NEW), out_dir="run")
    for path in Path("run").glob("*.safetensors"):
        (checkpoint := load_checkpoint(path)).data.clear()
        save_checkpoint(checkpoint, path)
    shutil.copytree("run", "more")
    assert cli("eval", "--checkpoint=run", "--json").json["seen"]
    assert cli("train", "--resume", "--out-dir=more", "--max-iters=9").status == 0
    assert chargpt.Run("more").verdict.kind == "untested"
