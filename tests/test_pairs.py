from itertools import product
from pathlib import Path

import pytest
import torch
from conftest import TEXTBOOK, flags, shared, tiny
from torch import nn

import chargpt
from chargpt import EncoderDecoder, EncoderDecoderConfig, UserError, defect, load_settings
from chargpt.corpus.batches import EOS, pair_batch, source_batch
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile
from chargpt.inference.beam import beam_search, translate_ids
from chargpt.inference.scoring import error_rates
from chargpt.migrations.format1 import parse_pairs
from chargpt.model import Context, FeedForward, KVCache
from chargpt.parity import randomised
from chargpt.tasks import load_task
from chargpt.train import get_loss

ORIGINAL = TEXTBOOK | {"position": "sinusoidal", "bias": True, "activation": "relu"}


def model(**values):
    sizes = {"source_vocab_size": 9, "vocab_size": 4, "n_layer": 2, "n_embd": 16, "block_size": 8}
    return randomised(EncoderDecoder(EncoderDecoderConfig(**sizes | values)))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("pre_norm", "activation"), [(False, "relu"), (True, "gelu")])
def test_equal_outputs_to_torchs_transformer(pre_norm, activation):
    ours = model(**ORIGINAL | {"pre_norm": pre_norm, "activation": activation})
    theirs = nn.Transformer(16, 2, 2, 2, 64, 0.0, activation, batch_first=True, norm_first=pre_norm)
    for blocks, layers in (
        (ours.encoder, theirs.encoder.layers),
        (ours.decoder, theirs.decoder.layers),
    ):
        for block, layer in zip(blocks, layers, strict=True):
            attentions = [(block.attention_norm, block.attention, layer.self_attn)]
            if blocks is ours.decoder:
                attentions.append(
                    (block.cross_attention_norm, block.cross_attention, layer.multihead_attn)
                )
            for number, (norm, own, attention) in enumerate(attentions, 1):
                attention.in_proj_weight, attention.in_proj_bias = own.qkv.parameters()
                attention.out_proj.weight, attention.out_proj.bias = own.out.parameters()
                setattr(layer, f"norm{number}", norm)
            layer.linear1, layer.linear2 = block.feed_forward.up, block.feed_forward.out
            setattr(layer, f"norm{len(attentions) + 1}", block.feed_forward_norm)
    theirs.encoder.norm, theirs.decoder.norm = ours.encoder_norm, ours.norm

    (source, target, valid), _ = pair_batch([([1, 2, 3, 4, 5], [1, 2, 3]), ([6, 7], [3, 1, 2])])
    expected = theirs(
        ours.source_embedding(source, Context()),
        ours.embedding(target, Context()),
        tgt_mask=torch.ones(4, 4, dtype=torch.bool).triu(1),
        src_key_padding_mask=~valid,
        memory_key_padding_mask=~valid,
    )
    assert defect(ours(source, target, valid), ours.head(expected)) < 1e-5
    assert defect(ours(source, target), ours.head(expected)) > 1e-3


@pytest.mark.parametrize("form", [ORIGINAL, {"pre_norm": True}])
def test_padding_and_the_cache_change_nothing(form):
    net, pairs = model(**form), [([1, 2, 3, 4, 5], [1]), ([6], [3, 1, 2])]
    alone = [
        get_loss(net(*inputs), targets) for inputs, targets in (pair_batch([p]) for p in pairs)
    ]
    (source, target, valid), targets = pair_batch(pairs)
    logits = net(source, target, valid)
    assert defect(get_loss(logits, targets), (2 * alone[0] + 4 * alone[1]) / 6) < 1e-5
    with torch.no_grad():
        memory, cache = net.encode(source, valid), KVCache(8)
        stepwise = [net.decode(ids, memory, valid, cache) for ids in target.split(1, dim=1)]
    assert defect(torch.cat(stepwise, 1), logits) < 1e-5
    assert net(source, target, torch.zeros_like(valid)).isfinite().all()


def test_a_wide_beam_finds_the_likeliest_target_and_a_narrow_one_is_greedy():
    net, sources = (
        model(pre_norm=True),
        [[a, b][: 1 + b % 2] for a in range(1, 5) for b in range(1, 5)],
    )
    net.head.weight.data *= 3
    net.head.weight.data[EOS] = 0  # or every target would be empty

    def likeliest(source):
        inputs, targets = pair_batch([(source, target) for target in candidates])
        losses = nn.functional.cross_entropy(net(*inputs).mT, targets, reduction="none")
        return candidates[losses[:, :3].sum(1).argmin()]

    def greedy(source, target=()):
        token = int(net(*pair_batch([(source, list(target))])[0])[0, -1].argmax())
        return (
            list(target) if token == EOS or len(target) == 3 else greedy(source, (*target, token))
        )

    candidates = [list(ids) for length in range(4) for ids in product((1, 2, 3), repeat=length)]
    best = list(map(likeliest, sources))
    assert translate_ids(net, sources, 40, most=3) == best
    assert translate_ids(net, sources, 40, most=3, cache=False) == best
    assert translate_ids(net, sources, 1, most=3) == list(map(greedy, sources)) != best


def read(text, header="auto"):
    Path("file").write_text(text, "utf-8")
    pairs = Dataset(["file"], Reading(header=header, pairs=True)).pairs()
    assert pairs == parse_pairs("file", text, header)  # as older runs read it
    return pairs


def test_quotation_marks_in_a_tsv_can_be_text():
    assert read('"Go," he said.\tx\n"Open\ty\n') == [
        ('"Go," he said.', "x"),
        ('"Open', "y"),
    ]


def test_a_quoted_cell_can_hold_a_tab():
    assert read('"a\tb"\tx\nc\ty\n') == [("a\tb", "x"), ("c", "y")]


def test_a_header_can_be_declared_or_denied():
    assert len(read("foo,bar\na,b\n", header="yes")) == 1
    assert len(read("question,answer\na,b\n", header="no")) == 2


@pytest.mark.parametrize(
    "text", ["a\tb\n\nlonely\nc\td\n", "a,b\nc,d\ne,\n", 'a,b\nc,d\n"e,f\ng,h\n']
)
def test_a_bad_row_is_named_by_line(text):
    with pytest.raises(UserError, match="line 3"):
        read(text)


def test_a_pronouncing_dictionary_loses_variant_numbers_comments_and_stress():
    Path("words").write_text(";;; note\nread R EH1 D\nread(2) R IY1 D # present\nb2 B IY1 T UW2\n")
    task = load_task(load_settings("g2p", data="words"))
    assert sorted(task.train_pairs + task.val_pairs) == [
        ("b2", "B IY T UW"),
        ("read", "R EH D"),
        ("read", "R IY D"),
    ]


def test_cmn_loads_as_it_is():
    text = TextFile(shared("cmn.txt")).read()
    pairs = read(text)
    assert pairs == [
        tuple(cell.strip() for cell in line.split("\t")[:2]) for line in text.strip().split("\n")
    ]


def test_no_source_is_on_both_sides_and_batches_are_of_one_length(caplog):
    rows = [f"{'s' * (n % 9)}{n}\t{copy}" for n in range(300) for copy in "xy"]
    Path("pairs").write_text("\n".join([*rows, f"{'s' * 30}\tx"]))
    task = load_task(tiny(task="pairs", data="pairs"))
    assert "1 of 601" in caplog.text and "--block-size" in caplog.text
    assert len(task.val_pairs) == 60
    assert not {source for source, _ in task.train_pairs} & {source for source, _ in task.val_pairs}
    assert torch.cat([task.batch(step)[0][2].flatten() for step in range(32)]).float().mean() > 0.95


def test_held_out_dates_are_unseen_in_every_spelling():
    task = load_task(load_settings("seq2seq"))
    assert not {date for _, date in task.train_pairs} & {date for _, date in task.val_pairs}


def test_any_reference_counts():
    rates = error_rates(["abc", "axcd"], [["zzz", "abc"], ["abc", "q"]])
    assert rates == {"exact_match": 0.5, "token_error_rate": 2 / 6, "sources": 2}


def test_train_translate_and_evaluate(cli):
    words = ["".join(letters) for letters in product("abcde", repeat=3)]
    Path("pairs.csv").write_text(
        "".join(f"{word},{' '.join(word[::-1].upper())}\n" for word in words)
    )
    values = {"data": "pairs.csv", "target_tokenizer": "whitespace", "n_embd": 32, "batch_size": 32}
    assert cli("train", "--config=seq2seq", *flags(max_iters=150, n_layer=1, **values)).status == 0
    assert cli("sample", "--prompt=abc").out == "C B A\n"
    Path("sources").write_text("abd\n\ncce\n")
    assert cli("sample", "--prompt-file=sources", "--beam-size=3").out == "D B A\n\nE C C\n"
    assert cli("eval", "--json").json["exact_match"] > 0.9
    Path("other.tsv").write_text("abc\tA\nabc\tC B A\nabd\tD B Z\n")
    score = cli("eval", "--data=other.tsv", "--json").json
    assert (score["exact_match"], score["token_error_rate"], score["unknown"]) == (0.5, 1 / 6, 1)
    assert chargpt.load().generate("eda") == "A D E"
    cli("sample").refused("--prompt")
    cli("sample", "--prompt=abz").refused("'z'")
    cli("sample", "--prompt", "a" * 16).refused("16", "15")
    assert cli("check", "--checkpoint=checkpoints/seq2seq").status == 0
    assert cli("report").status == 0


def test_translation_does_without_a_cache_that_an_edit_has_made_wrong(monkeypatch):
    config = EncoderDecoderConfig(
        source_vocab_size=7, vocab_size=9, n_layer=1, n_embd=16, block_size=8
    )
    model, plain = randomised(EncoderDecoder(config)), FeedForward.forward
    monkeypatch.setattr(FeedForward, "forward", lambda self, x, c: 5 * plain(self, x.cumsum(1), c))
    sources = torch.randint(1, 7, (20, 4)).tolist()
    expected = translate_ids(model, sources, cache=False)
    assert translate_ids(model, sources) == expected
    assert beam_search(model, *source_batch(sources), 1, 8) != expected


def test_pairs_that_are_too_long_to_score_are_counted(cli):
    Path("a.tsv").write_text("".join(f"s{n}\tt{n}\n" for n in range(20)) + "s" * 40 + "\tt\n")
    assert cli("train", *flags(task="pairs", data="a.tsv", max_iters=1)).status == 0
    assert cli("eval", "--json", "--data=a.tsv").json["too_long"] == 1
