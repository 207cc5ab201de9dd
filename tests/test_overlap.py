"""A validation split that training has seen is said to be, whatever the cause."""

import random
import re

import numpy as np
import pytest
from conftest import ROOT, TEXT, flags, train
from hypothesis import given
from hypothesis import strategies as st
from test_records import saved, table

from chargpt.corpus.encoded import CodedText
from chargpt.corpus.overlap import seen_text

LINES = [line for line in dict.fromkeys(TEXT.split("\n")) if len(line) > 25]


def coded(text):
    alphabet, ids = np.unique(list(text), return_inverse=True)
    return CodedText(ids, alphabet.tolist())


@given(
    st.integers(0, 999), st.sampled_from(["ACGT", "abcde fgh", "红楼梦，。\nxyz"]), st.floats(0, 1)
)
def test_the_measure_is_the_share_that_was_copied(seed, alphabet, share):
    chance = random.Random(seed)
    training, fresh = ("".join(chance.choices(alphabet, k=size)) for size in (9000, 2000))
    start, length = chance.randrange(7000), int(2000 * share)
    validation = fresh[length:] + training[start : start + length].upper()
    assert seen_text(coded(training), coded(validation)) == pytest.approx(share, abs=0.035)


def test_the_bundled_plays_are_not_accused():
    text = (ROOT / "data/shakespeare.txt").read_text()[:1_000_000]
    assert seen_text(coded(text[:900_000]), coded(text[900_000:])) < 0.01


def twice_in_a_folder():
    saved("all/book.txt", TEXT), saved("all/book (1).txt", TEXT)
    return {"data": "all"}


def each_record_twice():
    rows = random.Random(0).sample(LINES * 2, 2 * len(LINES))
    return {"data": saved("a.csv", table(zip(["text", *rows])))}


def items_but_for_a_space():
    items = [f"{line}{space}\nla" for line in LINES for space in ("", " ")]
    return {"data": saved("a.txt", "\n\n".join(items)), "separator": r"\n\n", "block_size": 90}


def pairs_but_for_case():
    rows = [(source, "x") for line in LINES for source in (line.lower(), line.upper())]
    return {"data": saved("a.tsv", table(rows, delimiter="\t")), "task": "pairs", "block_size": 90}


def its_own_tail():
    return {"val_data": saved("tail.txt", TEXT[-700:])}


@pytest.mark.parametrize(
    "make",
    [twice_in_a_folder, each_record_twice, items_but_for_a_space, pairs_but_for_case, its_own_tail],
)
def test_training_and_the_preview_both_report_it(cli, make):
    words = flags(max_iters=0, sample_tokens=0, **make())
    for said in (cli("train", *words).err, cli("data", *words).out):
        assert int(re.search(r"(\d+)% of the validation split is in the training", said)[1]) > 75


def test_what_the_parent_of_a_fine_tune_has_seen_counts(cli):
    names = [f"name{n}" for n in range(300)]
    train(out_dir="list", task="lines", data=saved("a.txt", "\n".join(names)), max_iters=0)
    train(out_dir="text", max_iters=0)
    assert (
        "Warning" not in cli("train", "--init-from=list").err + cli("train", "--init-from=text").err
    )
    assert "fine-tuned" in cli("train", "--init-from=text", "--val-split=spread").err
    saved("a.txt", "\n".join([*names, *"abcdefghij"]))
    assert "fine-tuned" in cli("train", "--init-from=list").err
