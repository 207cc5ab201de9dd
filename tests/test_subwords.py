"""`--tokenizer bpe`, and measuring every tokenizer by the character."""

import json
import math
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import TEXT, AtStep, page_of, random_checkpoint, records, same_weights, tiny
from hypothesis import given
from hypothesis import strategies as st
from test_records import flags, train

import chargpt
from chargpt.corpus import stream
from chargpt.errors import Interrupted
from chargpt.tasks import load_task

pytest.importorskip("tokenizers")
BPE = {"tokenizer": "bpe", "vocab_size": 400}
MIXED = "满纸荒唐言，一把辛酸泪。\n" * 150 + TEXT + "都云作者痴，谁解其中味？😀\n" * 60


def splits(**values):
    task = load_task(tiny(**values))
    return task, [task.tokenizer.decode(ids.tolist()) for ids in task.target_ids(10**9)]


@pytest.mark.parametrize("val_split", ["end", "spread"])
def test_every_tokenizer_holds_out_the_same_text(val_split):
    Path("text.txt").write_text(MIXED)
    texts = [splits(tokenizer=kind, val_split=val_split)[1] for kind in ("char", "byte", "bpe")]
    assert texts[0] == texts[1] == texts[2] and sum(map(len, texts[0])) == len(MIXED)


def test_merges_are_learnt_from_the_training_split_alone():
    Path("text.txt").write_text(TEXT + " zqxj" * 100)
    task, (_, validation) = splits(**BPE)
    assert task.vocab_size == 400 and "zqxj" in validation
    assert len(task.tokenizer.encode("zqxj")) == 4 and len(task.tokenizer.encode(" the")) == 1


def test_any_text_comes_back_and_cutting_it_into_passages_changes_no_token(monkeypatch):
    tokenizer = load_task(tiny(**BPE)).tokenizer
    whole = tokenizer.encode(TEXT)
    monkeypatch.setattr(stream, "PASSAGE", 100)
    assert len(list(stream.passages_of(TEXT))) > 30 and tokenizer.encode(TEXT) == whole

    @given(st.text(st.sampled_from("the \n\t'é红😀\0Ā")))
    def round_trip(text):
        ids, decode = tokenizer.encode(text), tokenizer.stream_decoder()
        assert "".join(map(decode, ids)) == tokenizer.decode(ids) == text
        assert tokenizer.lengths[ids].sum() == len(text)

    round_trip()


@pytest.mark.parametrize("kind", ["byte", "bpe"])
def test_a_long_text_is_encoded_on_disk_to_the_same_ids(monkeypatch, kind):
    in_memory = load_task(tiny(tokenizer=kind)).train_ids
    monkeypatch.setattr(stream, "CACHE_FROM", 100)
    on_disk = load_task(tiny(tokenizer=kind)).train_ids
    assert isinstance(on_disk.ids, np.memmap) and np.array_equal(on_disk[:], in_memory[:])


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_bits_are_per_character(cli, kind):
    Path("text.txt").write_text(MIXED)
    out = cli("train", *flags(tokenizer=kind, max_iters=0)).out
    lm, text = chargpt.load(), MIXED[int(0.9 * len(MIXED)) :]
    scored = len(lm.tokenizer.encode(text)) - 1  # an untrained model's logits are all zero
    expected = scored * math.log2(lm.tokenizer.vocab_size) / (len(text) - 1)
    reported = cli("eval", "--json").json["bits_per_char"]
    assert reported == pytest.approx(expected, rel=0.003) and f"{reported:.3f}" in out
    assert lm.score(text).bits_per_char == pytest.approx(reported)


def test_a_subword_run_resumes_and_fine_tunes_with_its_own_tokenizer(cli):
    whole = train(**BPE)
    with pytest.raises(Interrupted):
        train(
            AtStep(2, lambda: signal.raise_signal(signal.SIGINT)),
            **BPE,
            out_dir="run",
            log_interval=1,
        )
    cli("train", "--resume", "--vocab-size=500").refused("vocab_size", "400")
    assert cli("train", "--resume", "--out-dir=run").status == 0 and same_weights(whole, "run")
    Path("other.txt").write_text(MIXED)
    assert cli("train", "--init-from=run", "--data=other.txt", "--out-dir=tuned").status == 0
    assert chargpt.load("tuned").tokenizer.tokens == chargpt.load("run").tokenizer.tokens


def test_a_sample_has_no_half_character():
    Path("text.txt").write_text(MIXED)
    random_checkpoint(tokenizer=load_task(tiny(**BPE)).tokenizer)
    text = chargpt.load("random.safetensors").generate("红", 200, temperature=5, seed=0)
    assert "\ufffd" not in text and not text.isascii()


def test_the_page_says_that_it_has_no_playground_for_subwords(cli):
    folder = train(**BPE, task="lines", max_iters=0)
    assert cli("report").status == 0
    page = page_of(folder / "report.html")
    assert not page["model"] and "subwords" in page["notices"][0]
    assert "subwords" in cli("export", "--format=html", "--out=model.html").err
    assert "subwords" in Path("model.html").read_text()


def test_tokenizers_are_compared_in_bits_per_character(cli):
    vary = "--vary=tokenizer=char,byte,bpe", "--seeds=2", "--out-dir=out"
    result = cli("compare", *vary, *flags(max_iters=0, vocab_size=400))
    summary = json.loads(Path("out/summary.json").read_text())
    # Untrained, bpe has the highest loss for a token, and bytes have it for a character.
    char, byte, bpe = summary["arms"]
    assert bpe["best_val_loss"]["mean"] > byte["best_val_loss"]["mean"]
    assert bpe["scores"][0] < char["scores"][0] < byte["scores"][0]
    assert bpe["scores"][0] == records(Path("out", bpe["runs"][0]))[-1]["best_bits_per_char"]
    assert re.search("tokenizer=bpe .*lowest bits", result.out)
    assert "best val loss" not in result.out.split("\n\n", 1)[1] and "measured on" not in result.err


def test_a_comparison_from_before_bits_were_logged_is_judged_by_the_character(cli):
    Path("text.txt").write_text(MIXED)
    command = (
        "compare",
        "--vary=tokenizer=char,byte",
        "--seeds=1",
        "--out-dir=out",
        *flags(task="lines"),
    )
    verdict = cli(*command).out.split("\n\n")[-3]
    for log in Path("out").glob("*/metrics.jsonl"):
        log.write_text(log.read_text().replace("best_bits_per_char", "unknown"))
    assert "lowest bits" in verdict and verdict in cli(*command).out


def test_what_bpe_cannot_do_is_refused(cli, monkeypatch):
    cli("train", *flags(**BPE, task="pairs")).refused("bpe", "task")
    cli("train", *flags(tokenizer="bpe", vocab_size=100)).refused("vocab_size", "256")
    cli("train", *flags(vocab_size=300)).refused("--tokenizer bpe")
    assert "repeats" in cli("train", *flags(tokenizer="bpe", vocab_size=9000, max_iters=0)).err
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    cli("train", *flags(**BPE)).refused(".[bpe]")
