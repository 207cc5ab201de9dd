"""Copying, words and the attention window, each against a plain statement of what it should do."""

import math
from pathlib import Path

import pytest
import torch
from conftest import EXTRAS, ROOT, TEXT, TEXTBOOK, random_checkpoint, records, train
from hypothesis import given, settings
from hypothesis import strategies as st

import chargpt
from chargpt import GPT, GPTConfig, defect
from chargpt.corpus.tokenizers import ByteTokenizer, Tokenizer
from chargpt.errors import UserError
from chargpt.inference.recital import Reciter
from chargpt.inference.stock import StockGPT
from chargpt.model import Context, Copier, Hashes, KVCache, Words
from chargpt.parity import randomised
from chargpt.shortcuts import attending_at_once, fuse_attention

texts = st.lists(st.integers(0, 2), min_size=1, max_size=60)


def config(**values):
    return GPTConfig(**{"vocab_size": 3, "n_layer": 2, "n_embd": 8, "block_size": 60} | values)


def followed_last_time(text, end, length):
    for earlier in range(end - 1, length - 1, -1):
        if text[earlier - length : earlier] == text[end - length : end]:
            return text[earlier]
    return -1


@given(texts)
def test_each_guess_is_what_followed_the_same_tokens_last_time(text):
    context = Context()
    Copier(config())(Hashes()(torch.tensor([text]), context), context)
    assert context.guesses[0].tolist() == [
        [followed_last_time(text, end, length) for length in Copier.LENGTHS]
        for end in range(1, len(text) + 1)
    ]


@settings(max_examples=40)
@given(texts, st.integers(1, 9), st.sets(st.integers(1, 59)))
@torch.no_grad()
def test_any_way_of_cutting_a_text_gives_the_logits_of_the_whole(text, window, cuts):
    """So no position sees ahead: the cache has never been given what comes later."""
    model = randomised(GPT(config(word_starts=(0,), **EXTRAS | {"attention_window": window})))
    ids, cache = torch.tensor([text, text[::-1]]), KVCache(60)
    chunks = ids.tensor_split(sorted(cut for cut in cuts if cut < len(text)), dim=1)
    whole = model(ids)
    assert defect(torch.cat([model(chunk, cache) for chunk in chunks], 1), whole) < 1e-4
    with attending_at_once(model):
        assert defect(model(ids), whole) < 1e-4
    assert fuse_attention(model) and defect(model(ids), whole) < 1e-4


@pytest.mark.parametrize("rows", [[1], [1, 0, 1], [True, True], [False, True]])
@settings(max_examples=10)
@given(texts, texts)
@torch.no_grad()
def test_rows_that_are_kept_of_a_cache_go_on_by_themselves(rows, one, other):
    """As in a beam search, where one text may have several continuations."""
    model, cache = randomised(GPT(config(word_starts=(0,), **EXTRAS))), KVCache(60)
    starts = torch.tensor([(one * 20)[:20], (other * 20)[:20]])
    kept = starts[torch.tensor(rows)]
    ends = torch.randint(3, (len(kept), 10))
    model(starts, cache)
    cache.select(torch.tensor(rows))
    whole = model(torch.cat((kept, ends), 1))
    assert defect(model(ends, cache), whole[:, 20:]) < 1e-4


@pytest.mark.parametrize("length", [5, 8, 23])
def test_attention_sees_its_window_and_no_further(length):
    model = randomised(GPT(config(n_layer=1, token_shift=False, attention_window=4)))
    ids = torch.randint(3, (1, length)).expand(length, -1)
    changed = (ids + torch.eye(length, dtype=torch.long)) % 3
    moved = (model(ids) - model(changed)).abs().amax(-1) > 1e-6  # [changed, observed]
    assert torch.equal(moved, torch.ones_like(moved).triu().tril(3))


def test_attention_maps_show_the_window():
    random_checkpoint(attention_window=3)
    weights = chargpt.load("random.safetensors").attention(TEXT[:14])
    assert torch.equal(weights[0, 0] > 0, torch.ones(14, 14, dtype=torch.bool).tril().triu(-2))


@pytest.mark.parametrize("kind", [Tokenizer, ByteTokenizer])
@pytest.mark.parametrize(
    ("one", "other", "same_word", "same_pair"),
    [
        ("my good lor", "a so good lor", True, True),
        ("my good lor", "my dear lor", True, False),
        ("my good lor", "my good for", False, False),
        ("a = self.été2", "b + self.été2", True, True),
        ("a = self.été2", "a = self.ôté2", False, False),
        ("मेरी किताब", "उसकी किताब", True, False),
    ],
)
def test_words_are_known_wherever_they_stand(kind, one, other, same_word, same_pair):
    assert words_agree(kind(sorted(set(one + other))), one, other) == [same_word, same_pair]


def test_a_chinese_character_is_a_word():
    tokenizer = Tokenizer(sorted("红楼梦高"))
    assert words_agree(tokenizer, "梦红楼", "高红楼") == [True, True]
    assert words_agree(tokenizer, "红楼", "高楼") == [True, False]


def words_agree(tokenizer, one, other):
    sizes = {"vocab_size": tokenizer.vocab_size, "word_starts": tokenizer.word_starts()}
    words = randomised(Words(config(word_rows=4096, **sizes)))
    recents = (Hashes()(torch.tensor([tokenizer.encode(text)]), Context()) for text in (one, other))
    ends = (words(recent, Context())[0, -1] for recent in recents)
    return list(map(torch.equal, *(end.chunk(2) for end in ends)))


def test_fine_tuning_learns_where_the_new_characters_words_start():
    parent = train(out_dir="parent", **EXTRAS)
    Path("more.txt").write_text(TEXT.replace("e", "é").replace(" ", "·"))
    lm = chargpt.load(train(data="more.txt", init_from=str(parent), **EXTRAS))
    starts = {token: bool(lm.model.words.starts[1 + i]) for token, i in lm.tokenizer.ids.items()}
    assert [starts[token] for token in "e é·"] == [False, True, False, True]


def test_copying_predicts_a_repeat_of_what_training_never_saw():
    """Half of this text repeats the line before, and the other half is noise."""
    noise = torch.randint(ord("a"), ord("z") + 1, (400, 24)).tolist()
    Path("twice.txt").write_text("".join(2 * (bytes(line).decode() + "\n") for line in noise))
    values = {"data": "twice.txt", "block_size": 200, "n_layer": 1, "max_iters": 40}
    values |= {"batch_size": 2, "learning_rate": 0.03}
    plain, copying = (
        records(train(out_dir=str(on), copying=on, **values))[-1]["val_loss"]
        for on in (False, True)
    )
    assert copying < 0.75 * math.log(26) and plain > 0.95 * math.log(26)


@pytest.mark.parametrize("tie_head", [False, True])
def test_the_stock_model_follows_them(tie_head):
    model = random_checkpoint(block_size=120, n_embd=18, n_head=1, tie_head=tie_head, **EXTRAS)
    lm = chargpt.load("random.safetensors")
    assert StockGPT(lm.settings, model.state_dict()).difference(model) is None


def longest_match_shortened(monkeypatch):
    monkeypatch.setattr(Copier, "LENGTHS", (*Copier.LENGTHS[:-1], 12))


def no_boost(monkeypatch):
    monkeypatch.setattr(Copier, "boost", lambda self, logits, x, context: logits)


@pytest.mark.parametrize("edit", [longest_match_shortened, no_boost])
def test_an_edit_to_the_copier_is_noticed_whatever_the_vocabulary(monkeypatch, edit):
    ideographs = 0x4E00 + torch.randint(2000, (3000,))
    Path("wide.txt").write_text("".join(map(chr, ideographs.view(-1, 30).repeat(1, 2).flatten())))
    values = {"block_size": 120, "max_iters": 8, "batch_size": 1, "learning_rate": 0.05}
    run = train(data="wide.txt", copying=True, **values)
    chargpt.load(run)
    edit(monkeypatch)
    with pytest.raises(UserError, match="logits"):
        chargpt.load(run)


@pytest.mark.parametrize("setting", ["word_rows", "copying", "attention_window"])
def test_a_format_that_cannot_hold_one_refuses(cli, setting):
    random_checkpoint(**TEXTBOOK, **{setting: EXTRAS[setting]})
    words = "export --checkpoint=random.safetensors --format=mllm --out=m.bin --text-is-public"
    cli(*words.split()).refused(setting)
    assert not Path("m.bin").exists()


def test_tables_fade_faster_in_a_run_that_reads_its_text_more_often():
    def size(**values):
        run = train(max_iters=12, batch_size=32, learning_rate=0.02, **EXTRAS, **values)
        return chargpt.load(run).model.words.tables.weight.norm()

    Path("long.txt").write_text((ROOT / "data" / "shakespeare.txt").read_text()[:900_000])
    long = {"data": "long.txt", "val_fraction": 0.001}
    assert size(ngram_fade=2.3) < 0.7 * size()
    assert size(ngram_fade=2.3, **long) > 0.99 * size(**long)


def test_copying_from_the_prompt_is_no_recital():
    noise = torch.randint(ord("a"), ord("z") + 1, (900, 24)).tolist()
    lines = [bytes(line).decode() + "\n" for line in noise]
    Path("twice.txt").write_text("".join(2 * line for line in lines[:800]))
    values = {"block_size": 200, "n_layer": 1, "max_iters": 40, "batch_size": 2}
    lm = chargpt.load(train(data="twice.txt", copying=True, learning_rate=0.03, **values))
    unseen = "".join(lines[800:803])
    assert lm.generate(unseen + unseen[:9], 60, temperature=0) == unseen[9:69]
    assert not Reciter(lm.model, lm.tokenizer, None).recitals([2 * unseen])


def test_a_secret_that_is_repeated_close_together_is_still_a_recital():
    noise = torch.randint(ord("a"), ord("z") + 1, (900, 6)).tolist()
    text = "".join(f"{bytes(word).decode()} pin: 48213\n" for word in noise)
    Path("pins.txt").write_text(text)
    values = {"block_size": 64, "n_layer": 1, "max_iters": 60, "batch_size": 4, "ngram_rows": 512}
    lm = chargpt.load(train(data="pins.txt", copying=True, learning_rate=0.03, **values))
    recitals = Reciter(lm.model, lm.tokenizer, None).recitals([text])
    assert any("8213" in output and "8213" not in prompt for prompt, output in recitals)


def test_auto_fine_tunes_a_long_context_on_a_short_text_in_small_steps(cli):
    parent = train(block_size=4096, max_iters=1, batch_size=1, sample_tokens=0, **EXTRAS)
    words = "--config=auto --data=text.txt --out-dir=run --sample-tokens=0 --eval-passes=0"
    assert cli("train", *words.split(), f"--init-from={parent}").status == 0
    assert records("run")[-1]["passes"] < 5
