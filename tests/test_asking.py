"""Asking a model for things: new items, a pattern, no loops, prompts as typed, and a ranking."""

import json
import math
import re
import time
from itertools import count, product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import TEXT, random_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import train

import chargpt
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.inference.bans import RepeatBan
from chargpt.inference.stand_ins import stand_ins, with_stand_ins

NAMES = ["".join(parts) for parts in product("bdlmr", "aeio", "lnst", "aeo")][::2]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "names.txt").write_text("\n".join(NAMES))
    shape = {"task": "lines", "max_iters": 60, "batch_size": 32, "learning_rate": 0.02}
    return train(data=str(folder / "names.txt"), out_dir=str(folder / "run"), **shape)


def test_only_new_items_are_in_no_file_and_come_once(cli, names):
    usual = cli("sample", "--checkpoint", names, "--num-samples=60", "--seed=1").out.split()
    assert set(usual) & set(NAMES) and len(set(usual)) < 60
    asked = cli("sample", "--checkpoint", names, "--num-samples=60", "--seed=1", "--only-new")
    new = asked.out.split()
    assert len(set(new)) == len(new) == 60 and not set(new) & set(NAMES)
    assert chargpt.load(names).samples(60, seed=1, only_new=True) == new


def test_match_sees_the_prompt_whether_or_not_it_is_shown(cli, names):
    asked = ["sample", "--checkpoint", names, "--prompt=m", "--match", "^m.[ln]a$", "--seed=2"]
    items = cli(*asked).out.split()
    assert len(items) == 20 and all(re.fullmatch("m.[ln]a", item) for item in items)
    assert cli(*asked, "--echo=false").out.split() == [item[1:] for item in items]
    lm = chargpt.load(names)
    assert re.fullmatch(".la", lm.generate("m", match="^m.la$"))
    assert re.fullmatch("m.la", "".join(lm.stream("m", match="^m.la$", echo=True)))


def test_a_rare_wish_gives_what_was_found_and_says_what_to_loosen(cli, names):
    wish = ["sample", "--checkpoint", names, "--only-new", "--seed=1"]
    few = cli(*wish, "--match", "^ba.?$", "--prompt=ba", "--temperature=4")
    found = few.out.split()  # there are only 13 such items
    assert few.status == 0 and found and all(re.fullmatch("ba.?", item) for item in found)
    assert f"{len(found)} of 20" in few.err and "--match" in few.err
    cli(*wish, "--match", "7").refused("0 of 20", "2,000", "--match")
    assert "greedy" in cli(*wish, "--temperature=0").err.lower()


def test_a_slow_search_gives_up_by_the_clock(names, monkeypatch):
    hours = count(step=3600)
    monkeypatch.setattr(time, "monotonic", lambda: next(hours))
    with pytest.raises(UserError, match=r"0 of 5\D+5 "):
        chargpt.load(names).samples(5, match="7")


def test_ctrl_c_prints_what_has_been_found(cli, names, monkeypatch):
    draws, multinomial = count(), torch.multinomial

    def interrupted(*arguments, **options):
        if next(draws) == 20:  # longer than any item, so some are whole by then
            raise KeyboardInterrupt
        return multinomial(*arguments, **options)

    monkeypatch.setattr(torch, "multinomial", interrupted)
    result = cli("sample", "--checkpoint", names, "--match=^m", "--num-samples=2000", "--seed=1")
    assert result.status == 130 and {item[0] for item in result.out.split()} == {"m"}


def test_python_trims_as_the_command_line_does(names):
    lm = chargpt.load(names)
    assert lm.samples(3, "Ma\n", seed=1) == lm.samples(3, "ma", seed=1)
    assert len({score.loss for score in lm.score_each(["mala", "mala\n"])}) == 1


def test_an_item_that_was_cut_off_is_not_new(names):
    with pytest.raises(UserError, match="--max-new-tokens"):
        chargpt.load(names).samples(5, only_new=True, max_new_tokens=1, top_k=3)


def test_wishes_that_make_no_sense_are_refused(cli, names):
    cli("sample", "--checkpoint", names, "--match", "(").refused("--match", "'('")
    cli("sample", "--checkpoint", names, "--only-new", "--num-samples=0").refused("num_samples")
    cli("sample", "--checkpoint", names, "--no-repeat=-1").refused("no_repeat")
    cli("sample", "--checkpoint", names, "--only-new", "--stop=a").refused("--only-new", "--stop")
    cli("sample", "--checkpoint", names, r"--match=^M\w[X-Z]").refused("U+004D")
    random_checkpoint()
    cli("sample", "--checkpoint=random.safetensors", "--only-new").refused("--only-new", "list")


def test_running_text_can_match_and_leave_its_prompt_out(cli):
    random_checkpoint()
    asked = ["sample", "--checkpoint=random.safetensors", "--prompt=To", "--max-new-tokens=9"]
    shown = cli(*asked, "--seed=1", "--match=[ae]").out
    assert shown.startswith("To") and re.search("[ae]", shown)
    assert cli(*asked, "--seed=1", "--match=[ae]", "--echo", "false").out == shown[2:]


def repeats(text, length):
    runs = [text[start : start + length] for start in range(len(text) - length + 1)]
    return len(runs) - len(set(runs))


@pytest.mark.parametrize("length", [2, 5, 30])
def test_no_run_occurs_twice_however_far_back_it_was(length):
    random_checkpoint(n_layer=1)
    lm, greedy = chargpt.load("random.safetensors"), {"temperature": 0, "echo": True}
    assert repeats(lm.generate("To be", 150, **greedy), length)
    text = lm.generate("To be", 150, no_repeat=length, **greedy)
    assert len(text) == 155 and not repeats(text, length)


def test_a_text_with_no_token_left_ends_and_says_so(cli):
    random_checkpoint(tokenizer=Tokenizer("abc"))
    result = cli("sample", "--checkpoint=random.safetensors", "--prompt=b", "--no-repeat=1")
    assert sorted(result.out.strip()) == ["a", "b", "c"] and "early" in result.err


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=14), st.integers(0, 14), st.integers(1, 4))
def test_the_ban_rules_out_exactly_the_tokens_that_would_repeat(text, typed, length):
    ban = RepeatBan(length, text[:typed], 1, None)
    for token in text[typed:]:
        ban.note([token])
    before = repeats(tuple(text), length)
    expected = [repeats((*text, token), length) > before for token in range(4)]
    assert ban(torch.zeros(1, 4))[0].isinf().tolist() == expected


@pytest.mark.parametrize(
    ("known", "typed", "read"),
    [
        ("an", "Anna", "anna"),
        ("AN", "Anna", "ANNA"),
        ("dont'", "don’t", "don't"),
        ("dont’‘“” ", "\"don't\" 'do'", "“don’t” ‘do’"),
        ("ab ", "a\u00a0b\u3000a", "a b a"),
        ("好，？", "好,好?", "好，好？"),
        ("a1,", "Ａ１，", "a1,"),
        ("カ", "ｶ", "カ"),
        ("aA", "aA", "aA"),
    ],
)
def test_a_character_that_the_model_lacks_takes_its_stand_in(known, typed, read):
    tokenizer = Tokenizer(known)
    assert with_stand_ins(typed, tokenizer) == read
    table = stand_ins(tokenizer)
    assert not table.keys() & set(known) and set("".join(map("".join, table.values()))) <= set(
        known
    )


def test_a_stand_in_is_told_on_stderr_and_the_rest_is_refused_by_name(cli, names):
    asked = ["sample", "--checkpoint", names, "--seed=1", "--prompt"]
    result = cli(*asked, "Ma")
    assert result.out == cli(*asked, "ma").out
    assert result.err.count("U+004D") == 1 and "'m'" in result.err
    cli(*asked, "m\u200ba").refused("U+200B")
    lm = chargpt.load(names)
    assert lm.generate("Ma", seed=1) == lm.generate("ma", seed=1)


def test_each_item_is_scored_in_order_as_it_would_be_alone(cli, names):
    items = ["mala", "tttsss", "doto", "ma7la", "777", "l" * 40, "mala"]
    Path("try.txt").write_text("\n".join(items))
    asked = ["eval", "--checkpoint", names, "--data=try.txt"]
    rows = [json.loads(line) for line in cli(*asked, "--each", "--json").out.splitlines()]
    assert [row["text"] for row in rows] == items
    assert rows[0].keys() == {"text", *cli(*asked, "--json").json}
    lm = chargpt.load(names)
    for row in rows[:3] + rows[5:]:
        assert row["loss"] == pytest.approx(lm.score(row["text"]).loss, rel=1e-4)
    assert rows[1]["loss"] > 2 * rows[0]["loss"]
    assert rows[3]["unknown_tokens"] == {"7": 1} and rows[3]["loss"] is None
    assert (rows[4]["loss"], rows[4]["perplexity"], rows[4]["unknown"]) == (None, None, 3)

    table = cli(*asked, "--each").out.splitlines()[1:]
    assert [line.split()[2] for line in table] == items
    assert ["unknown" in line for line in table] == ["7" in item for item in items]
    assert table[0].split()[0] == f"{rows[0]['loss']:.3f}"
    assert [float(line.split()[0]) == math.inf for line in table] == ["7" in i for i in items]
    assert lm.score("mala7777").loss > lm.score("tttsss").loss
    cli(*asked[:3], "--each").refused("--data")


def test_a_line_of_running_text_is_scored_after_a_line_break():
    random_checkpoint()
    lm = chargpt.load("random.safetensors")
    scores = list(lm.score_each(["T", TEXT[:50], "\u200b"]))
    assert scores[0].loss == pytest.approx(lm.score("\nT").loss, rel=1e-4)
    assert scores[1].tokens == 50 and scores[2].loss == math.inf


@pytest.mark.parametrize(("length", "stride"), list(product([2, 16, 17, 18, 45], [1, 5, 16])))
def test_a_stride_scores_each_token_once_in_the_window_with_the_most_context(length, stride):
    model = random_checkpoint(n_layer=1).eval()
    lm = chargpt.load("random.safetensors")
    ids, losses = torch.tensor(lm.tokenizer.encode(TEXT[:length])), []
    for place in range(1, length):
        start = next(s for s in range(0, length, stride) if place - s <= 16)
        losses.append(F.cross_entropy(model(ids[None, start:place])[0, -1], ids[place]).item())
    score = lm.score(TEXT[:length], stride=stride)
    assert score.tokens == length - 1
    assert score.loss == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_eval_takes_a_stride_for_a_split_or_a_file(cli):
    train()
    Path("end.txt").write_text(TEXT[5400:])
    usual, strided = (cli("eval", "--json", *flag).json for flag in ([], ["--stride=3"]))
    assert strided["tokens"] == usual["tokens"] and strided["loss"] != usual["loss"]
    assert cli("eval", "--json", "--stride=3", "--data=end.txt").json.items() <= strided.items()
    cli("eval", "--stride=17").refused("stride", "16")
    cli("eval", "--stride=0").refused("stride")
