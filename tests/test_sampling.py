import io
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TEXT, python, random_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import train

import chargpt
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import DivergedError
from chargpt.inference.filters import COLDEST, HOTTEST, Sampling
from chargpt.inference.generation import Decoder, StopFilter
from chargpt.model import Context, FeedForward, LayerConfig
from chargpt.parity import randomised
from chargpt.shortcuts import lean_twin

SAMPLE = ["sample", "--checkpoint=random.safetensors", "--max-new-tokens=40", "--seed=1"]


@pytest.fixture
def lm():
    random_checkpoint()
    return chargpt.load("random.safetensors")


@pytest.mark.parametrize("prompt", ["", "1", "a=b", "--", "-a", "红楼😀\n", TEXT[:90]])
def test_stdout_is_the_prompt_and_what_follows(cli, lm, prompt):
    continuation = lm.generate(prompt, max_new_tokens=40, seed=1)
    assert len(continuation) == 40
    assert cli(*SAMPLE, "--prompt", prompt).out == f"{prompt}{continuation}\n"


def test_a_prompt_file_is_read_like_a_corpus(cli, lm):
    Path("prompt").write_bytes("the\r\n红".encode("utf-16"))
    assert cli(*SAMPLE, "--prompt-file=prompt").out == cli(*SAMPLE, "--prompt=the\n红").out != ""


def test_seeds_repeat_and_greedy_needs_none(lm):
    assert (
        lm.generate("a", 40, seed=1)
        == "".join(lm.stream("a", 40, seed=1))
        != lm.generate("a", 40, seed=2)
    )
    assert lm.generate("a", 50) != lm.generate("a", 50)
    assert lm.generate("a", 50, temperature=0) == lm.generate("a", 50, top_k=1)


def test_without_the_cache_the_text_is_the_same(cli, lm):
    assert cli(*SAMPLE, "--cache", "false").out == cli(*SAMPLE).out != ""
    cli(*SAMPLE, "--cache=perhaps").refused("--cache")


@pytest.mark.parametrize("where", ["model", "layer", "class", "no cache"])
def test_a_forward_that_is_replaced_on_a_loaded_model_runs(lm, monkeypatch, where):
    before, model = lm.generate("the", 12, temperature=0), lm.model
    whole, layer = model.forward, model.blocks[1].feed_forward
    if where == "class":
        monkeypatch.setattr(FeedForward, "forward", lambda self, x, context: -9 * x)
    elif where == "layer":
        layer.forward = lambda x, context: -9 * x
    else:
        model.forward = (lambda *all: -whole(*all)) if where == "model" else lambda ids: -whole(ids)
    ids = torch.tensor([lm.tokenizer.encode("the")])
    for _ in range(12):
        ids = torch.cat((ids, model(ids)[:, -1:].argmax(-1)), 1)
    assert (
        lm.generate("the", 12, temperature=0) == lm.tokenizer.decode(ids[0, 3:].tolist()) != before
    )


def test_the_loop_draws_alike_from_a_plain_model_and_has_one_hook(lm):
    ids, seen = torch.tensor([[5, 6], [7, 8]]), []

    def drawn(model, **options):
        steps = chargpt.sample.generate(model, ids, 9, generator=torch.manual_seed(1), **options)
        return torch.cat(list(steps), 1)

    def only_even(logits, so_far):
        seen.append(so_far)
        return logits.masked_fill(torch.arange(logits.size(1)) % 2 == 1, -torch.inf)

    assert torch.equal(drawn(lm.model), drawn(Decoder(lm.model))) and (drawn(lm.model) % 2).any()
    even = drawn(lm.model, adjust=only_even)
    assert not (even % 2).any() and torch.equal(seen[-1], torch.cat((ids, even[:, :-1]), 1))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.booleans()), max_size=8))
def test_the_cache_follows_a_loop_that_does_anything_to_its_text(changes):
    config = chargpt.GPTConfig(vocab_size=5, n_layer=1, n_embd=8, block_size=32)
    model, ids = randomised(chargpt.GPT(config)), torch.tensor([[1, 2, 3]])
    decoder = Decoder(model, most_tokens=5)
    for dropped, added, rewritten in [(0, 0, False), *changes]:
        ids = torch.cat((ids[:, min(dropped, ids.size(1) - 1) :], torch.randint(5, (1, added))), 1)
        ids = (ids + rewritten) % 5
        assert chargpt.defect(decoder(ids), model(ids)[:, -1:]) < 1e-5


def test_logits_that_are_not_finite_are_named(lm):
    lm.model.head.weight.data[3] = torch.nan
    with pytest.raises(DivergedError, match="not finite"):
        lm.generate("the")


def test_samplings_own_rms_norm_is_torchs():
    norm, x = torch.nn.RMSNorm(8, 1e-4, elementwise_affine=False), torch.randn(3, 2, 8)
    x[0], x[1] = 0, x[1] / 100  # where epsilon counts
    assert not isinstance(lean_twin(norm), torch.nn.Module)
    for rows in (x, x[:1, :1], x[1:2, :1], x[2:, :1]):
        assert chargpt.defect(lean_twin(norm)(rows), norm(rows)) < 1e-6


def test_samplings_own_rms_norm_is_torchs_at_any_scale():
    norm, row = torch.nn.RMSNorm(8, 1e-10, elementwise_affine=False), torch.randn(1, 1, 16)
    for power in range(-8, 4):
        x = (row * 10.0**power)[..., ::2]
        assert chargpt.defect(lean_twin(norm)(x), norm(x)) < 2e-5


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (1, 8), (8,), (3, 1, 8), (1, 3, 8)])
def test_samplings_own_linear_layer_is_torchs(bias, shape):
    layer, x = torch.nn.Linear(8, 5, bias), torch.randn(shape)
    assert chargpt.defect(lean_twin(layer)(x), layer(x)) < 1e-6


def test_samplings_own_gelu_is_torchs():
    layer = FeedForward(LayerConfig(n_embd=8, activation="gelu"))
    assert lean_twin(layer).activation is not layer.activation
    for x in (torch.randn(1, 1, 8), torch.randn(2, 3, 8)):
        assert chargpt.defect(lean_twin(layer)(x, Context()), layer(x, Context())) < 1e-6


def test_a_typed_line_break_is_one_unless_the_model_has_a_backslash(cli):
    random_checkpoint(tokenizer=Tokenizer("ab\nn"))
    whole = cli(*SAMPLE, "--prompt=a\nb").out
    assert cli(*SAMPLE, r"--prompt=a\nb").out == whole
    stopped = cli(*SAMPLE, r"--prompt=a\nb", r"--stop=\n").out
    assert stopped == whole[: whole.index("\n", 3) + 1] != whole
    random_checkpoint(tokenizer=Tokenizer("ab\nn\\"))
    result = cli(*SAMPLE, r"--prompt=a\nb")
    assert result.out.startswith(r"a\nb") and "line break" in result.err


def test_a_sample_that_is_mostly_copied_is_said_to_be(cli):
    assert (
        "copied"
        not in cli("sample", "--checkpoint", train(), "--seed=0", "--max-new-tokens=100").err
    )
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 12)
    train(max_iters=80, learning_rate=0.02, batch_size=16)
    greedy = ["sample", "--temperature=0", "--prompt=the quick", "--max-new-tokens=100"]
    assert re.search("100%.*copied", cli(*greedy).err)
    Path("text.txt").unlink()
    assert cli(*greedy).err.count("\n") == 1


def test_a_long_prompt_is_cut_before_it_is_copied(lm):
    fed = []
    lm.model.blocks[0].register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[:2]))
    with torch.profiler.profile(profile_memory=True) as profile:
        next(lm.stream_batch(TEXT * 9, 50))
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert fed == [(50, 16)] and 0 < largest < 50 * len(TEXT * 9)


@pytest.mark.parametrize("script", ["train.py", "sample.py"])
def test_ctrl_c_while_torch_is_imported_gives_no_traceback(script):
    Path("early").mkdir()
    Path("early/torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    process = python(ROOT / script, env=os.environ | {"PYTHONPATH": "early"})
    assert process.communicate() == (b"", b"Interrupted.\n") and process.returncode == 130


def test_several_samples_stop_each_on_its_own(cli, lm):
    full = cli(*SAMPLE, "--num-samples=5").out[:-1].split("\n---------------\n")
    stops = [full[0][10:12], full[1][5]]
    cut = cli(*SAMPLE, "--num-samples=5", "--stop", stops[0], "--stop", stops[1]).out
    assert len(set(full)) == 5
    assert cut[:-1].split("\n---------------\n") == [before_stop(text, stops) for text in full]


def test_with_no_line_break_in_the_vocabulary_it_still_starts():
    random_checkpoint(tokenizer=Tokenizer("ACGT"))
    assert set(chargpt.load("random.safetensors").generate("", 100, seed=0)) == set("ACGT")


def test_bad_arguments_are_named(cli, lm):
    cli(*SAMPLE, "--prompt=aжb").refused("U+0436")
    for flag in (
        "temperature=-1",
        "temperature=nan",
        "top-k=-1",
        "top-p=0",
        "min-p=2",
        "num-samples=0",
    ):
        result = cli(*SAMPLE, f"--{flag}", "--prompt=a")
        result.refused(flag.split("=")[0].replace("-", "_"))
        assert result.out == ""
    cli(*SAMPLE, "--stop=").refused("stop", "empty")


def test_interactive_mode_survives_a_bad_prompt(cli, lm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("ж\nthe\n"))
    result = cli(*SAMPLE, "--interactive")
    assert "U+0436" in result.err
    assert result.out == f"the{lm.generate('the', 40, seed=1)}\n"


def test_a_closed_pipe_and_an_ascii_locale_are_no_error(lm):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = python(
        ROOT / "sample.py", *SAMPLE[1:], "--prompt=红", "--max-new-tokens=9999999", env=ascii_only
    )
    assert process.stdout.read(3) == "红".encode()
    process.stdout.close()
    (said,) = process.stderr.read().splitlines()
    assert b"random.safetensors" in said
    assert process.wait() == 0


def probabilities(logits, sampling):
    temperature = min(max(sampling.temperature, COLDEST), HOTTEST)
    return sampling.adjust(logits / temperature, torch.empty(0)).softmax(-1)


def test_eval_counts_unknown_characters_in_the_loss(cli, lm):
    Path("other.txt").write_text("ñ" + TEXT[:50] + "ñø" + TEXT[50:100])
    score = cli("eval", "--checkpoint=random.safetensors", "--data=other.txt", "--json").json
    assert (score["unknown"], score["tokens"]) == (3, 102)
    blind = math.log(lm.tokenizer.vocab_size * 0x110000)
    assert score["loss"] == pytest.approx((99 * lm.score(TEXT[:100]).loss + 3 * blind) / 102)
    assert "3 characters" in cli("eval", "--checkpoint=random.safetensors", "--data=other.txt").out


class Known:
    config = LayerConfig()

    def __call__(self, ids):
        return torch.tensor([0.2, 0.4, 0.1, 0.3]).log().expand(len(ids), 1, -1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2, 0.4, 0.1, 0.3]),
        ({"temperature": 0.5}, [4 / 30, 16 / 30, 1 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_filters_on_a_known_distribution(options, expected):
    probs = probabilities(
        torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log(), Sampling(**{"temperature": 1} | options)
    )
    assert probs[0].tolist() == pytest.approx(expected)
    sampling, ids = Sampling(**{"temperature": 1} | options), torch.zeros(20_000, 1).long()
    drawn = next(chargpt.sample.generate(Known(), ids, 1, sampling.temperature, sampling.adjust))
    assert (drawn.flatten().bincount() / 20_000).tolist() == pytest.approx(expected, rel=0.07)


@given(
    st.lists(st.floats(-80, 80), min_size=1, max_size=12),
    st.builds(
        Sampling,
        st.floats(0, 1e300),
        st.integers(0, 15),
        st.floats(0, 1, exclude_min=True),
        st.floats(0, 1),
    ),
)
def test_filters_always_leave_a_distribution(logits, sampling):
    probs = probabilities(torch.tensor([logits]), sampling)[0]
    assert probs.sum() == pytest.approx(1, abs=1e-5) and probs.min() >= 0
    assert (probs > 0).sum() <= (sampling.top_k or len(logits))


def before_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return text


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_streamed_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    stop_filter = StopFilter(stops)
    shown = "".join(map(stop_filter.feed, pieces)) + stop_filter.finish()
    assert shown == before_stop("".join(pieces), stops)


def test_a_stop_is_found_after_a_false_start():
    assert list(map(StopFilter(["ab"]).feed, "aabc")) == ["", "a", "", ""]
