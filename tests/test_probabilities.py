"""What a model thinks comes next, and what it may not write."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
from conftest import EXTRAS, TEXT, random_checkpoint, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import train

import chargpt
from chargpt.corpus.tokenizers import ByteTokenizer, Tokenizer
from chargpt.inference.bans import TextBan
from chargpt.tasks import load_task

MIXED = "Été 红楼 éTÉ 红梦 " * 80 + TEXT


def tokenizer_of(kind):
    Path("text.txt").write_text(MIXED)
    return load_task(tiny(tokenizer=kind, vocab_size=400 * (kind == "bpe"))).tokenizer


def model_of(kind, **values):
    random_checkpoint(tokenizer=tokenizer_of(kind), **values)
    return chargpt.load("random.safetensors")


def rows(outcome):
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_next_probs_has_every_token_and_agrees_with_the_score(kind):
    lm = model_of(kind, **EXTRAS)
    probs = lm.next_probs("To be")
    assert len(probs) == lm.tokenizer.vocab_size and sum(probs.values()) == pytest.approx(1)
    assert list(probs.values()) == sorted(probs.values(), reverse=True)
    longer, shorter = lm.score("To be,"), lm.score("To be")
    nats = longer.loss * longer.tokens - shorter.loss * shorter.tokens
    assert -math.log(probs[","]) == pytest.approx(nats, abs=1e-4)
    assert lm.next_probs(TEXT) == lm.next_probs("Long before that " + TEXT)


def test_next_probs_are_what_sampling_draws_by():
    lm = model_of("char")
    drawn = Counter(lm.samples(4000, "the", max_new_tokens=1, temperature=1, seed=0, echo=False))
    for token, prob in lm.next_probs("the").items():
        assert drawn[token] / 4000 == pytest.approx(prob, abs=0.015)


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
@pytest.mark.parametrize("how", [[], ["--stride=5"]], ids=str)
def test_the_tokens_add_up_to_the_score(cli, kind, how):
    lm, text = model_of(kind), "To be, Ωor not Ω to be: that is the question, 红楼Ω"
    Path("line.txt").write_text(text)
    asked = "eval", "--checkpoint=random.safetensors", "--data=line.txt", "--json", *how
    score, tokens = cli(*asked).json, rows(cli(*asked, "--per-token"))
    assert len(tokens) == score["tokens"]
    assert -sum(row["logprob"] for row in tokens) == pytest.approx(score["loss"] * len(tokens))
    if kind == "char":
        assert "".join(row["token"] for row in tokens) == text[1:]
        assert tokens[2]["logprob"] == pytest.approx(math.log(lm.next_probs("To ")["b"]), abs=1e-4)


@pytest.mark.parametrize("task", ["text", "lines"])
def test_the_tokens_of_the_validation_split_add_up_too(cli, task):
    train(task=task)
    score, tokens = cli("eval", "--json").json, rows(cli("eval", "--json", "--per-token"))
    assert -sum(row["logprob"] for row in tokens) == pytest.approx(score["loss"] * score["tokens"])
    assert len(cli("eval", "--per-token").out.splitlines()) == 1 + len(tokens)
    cli("eval", "--per-token", "--each").refused("--each")


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_exactly_the_tokens_that_would_complete_a_banned_text_are_ruled_out(kind):
    tokenizer, letters = tokenizer_of(kind), st.sampled_from("tThHeE éÉ红楼")

    @settings(max_examples=60)
    @given(
        st.lists(st.text(letters, min_size=1, max_size=3), min_size=1), st.text(letters), st.data()
    )
    def check(banned, text, data):
        ids = tokenizer.encode(text)
        ids = ids[: data.draw(st.integers(0, len(ids)))]  # which may end inside a character
        ban = TextBan(banned, tokenizer, "", 1, None)
        for token in ids:
            ban.note([token])

        def count(ids):
            text = tokenizer.decode(ids).replace("\ufffd", "").casefold()
            return sum(text.startswith(b.casefold(), at) for b in banned for at in range(len(text)))

        expected = [count([*ids, token]) > count(ids) for token in range(tokenizer.vocab_size)]
        assert ban._banned(tokenizer.vocab_size)[0].tolist() == expected

    check()


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_banned_text_never_appears_and_the_sample_is_no_shorter(cli, kind):
    lm = model_of(kind)
    asked = "sample", "--checkpoint=random.safetensors", "--seed=1", "--num-samples=8"
    free, held = cli(*asked).out.lower(), cli(*asked, "--ban", "E", "--ban=o ").out.lower()
    assert "e" in free and "e" not in held and "o " not in held and len(held) > 0.6 * len(free)
    across_the_prompt = lm.samples(300, "tH", max_new_tokens=1, ban="thx", seed=0)
    assert (
        "thx" not in map(str.lower, across_the_prompt)
        and "x" in lm.generate("", 3000, ban="thx", seed=0).lower()
    )
    assert kind == "bpe" or "e" in lm.generate("", 2000, ban="è", seed=0)
    cli(*asked, "--ban=").refused("empty")


def test_a_sample_ends_where_every_token_is_banned_but_an_item_may_always_end(cli):
    random_checkpoint(tokenizer=Tokenizer(list("ab")))
    asked = "sample", "--checkpoint=random.safetensors", "--prompt=a", "--ban=aa", "--ban=ba"
    outcome = cli(*asked, "--ban=bb")
    assert outcome.out == "ab\n" and "--ban" in outcome.err
    random_checkpoint(tokenizer=Tokenizer(list("\nab")), task="lines")
    assert set(cli(*asked, "--ban=\n", "--ban=b").out.split()) == {"a"}


def test_an_emoji_is_read_without_its_variation_selector(cli):
    random_checkpoint(tokenizer=Tokenizer(list("I ❤")))
    asked = "--checkpoint=random.safetensors", "--max-new-tokens=0"
    assert cli("sample", *asked, "--prompt=I ❤\ufe0f").out == "I ❤\n"
    assert not ByteTokenizer().unknown("❤\ufe0f")


def test_each_line_of_a_prompt_file_is_a_prompt_for_a_list(cli):
    train(task="lines")
    Path("prompts.txt").write_bytes(b"To\r\n\r\nAnd\r\n")
    asked = "sample", "--prompt-file=prompts.txt", "--max-new-tokens=4"
    assert [line[:2] for line in cli(*asked).out.splitlines()] == ["To", "An"]
    twice = cli(*asked, "--num-samples=2").out.splitlines()
    assert [line[:2] for line in twice] == ["To", "To", "An", "An"]
