import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TEXTBOOK, flags, random_checkpoint, shared

import chargpt
from chargpt.corpus.tokenizers import ByteTokenizer

FITS = TEXTBOOK | {"activation": "gelu_tanh", "bias": True, "attention_bias": False}
PUBLIC = ["export", "--text-is-public", "--format=mllm"]
EXPORT = [*PUBLIC, "--checkpoint=random.safetensors", "--out=model.bin"]
IMPORT = ["import", "model.bin", "--out=imported"]


def independent_logits(path, ids):
    """An independent reader, written from the format's description alone."""
    raw = Path(path).read_bytes()
    assert raw[:8] == b"MLLM\1\0\0\0"
    vocab, width, heads, layers, ffn, context = struct.unpack("<6i", raw[8:32])
    numbers = iter(np.frombuffer(raw, "<f4", offset=32))

    def take(*shape):
        return np.fromiter(numbers, float, np.prod(shape)).reshape(shape)

    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * take(width) + take(width)

    x = take(vocab, width)[ids] + take(context, width)[: len(ids)]
    for _ in range(layers):
        h = norm(x)
        q, k, v = ((h @ take(width, width)).reshape(len(ids), heads, -1) for _ in range(3))
        scores = np.tril(np.exp(np.einsum("thd,shd->hts", q, k) / np.sqrt(width / heads)))
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(len(ids), width) @ take(width, width)
        u = norm(x) @ take(width, ffn) + take(ffn)
        gelu = 0.5 * u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
        x = x + gelu @ take(ffn, width) + take(width)
    logits = norm(x) @ take(width, vocab)
    assert next(numbers, None) is None
    return logits


@pytest.mark.parametrize("form", [{}, {"position": "sinusoidal", "tie_head": True, "bias": False}])
def test_an_export_reads_the_same_elsewhere_and_comes_back_whole(cli, form):
    model, ids = random_checkpoint(**FITS | form), torch.randint(50, (1, 16))
    assert "--tokenizer byte" in cli(*EXPORT).err
    assert (
        abs(independent_logits("model.bin", ids[0]) - model(ids)[0].detach().numpy()).max() < 5e-5
    )
    assert cli(*IMPORT).status == 0
    back, original = chargpt.load("imported"), chargpt.load("random.safetensors")
    assert back.generate("红", 30, seed=0) == original.generate("红", 30, seed=0)
    assert cli(*PUBLIC, "--checkpoint=imported", "--out=again.bin").status == 0
    assert Path("again.bin").read_bytes() == Path("model.bin").read_bytes()
    cli(*EXPORT).refused("--overwrite")
    cli(*IMPORT).refused("--overwrite")


def test_the_c_programs_own_file_and_logits(cli):
    original, expected = shared("mllm/a.bin"), json.loads(shared("mllm/a.json").read_text())
    assert cli("import", original, "--out=a").status == 0
    logits = chargpt.load("a").model(torch.tensor([expected["input_ids"]]))[0]
    assert chargpt.defect(logits, torch.tensor(expected["logits"]).view_as(logits)) < 5e-5
    assert cli(*PUBLIC, "--checkpoint=a", "--out=a.bin").status == 0
    assert Path("a.bin").read_bytes() == original.read_bytes()


def test_the_preset_exports_and_the_import_samples_scores_and_fine_tunes(cli):
    brief = "--data=text.txt", "--max-iters=1", "--batch-size=2", "--sample-tokens=0"
    assert cli("train", "--config=minillm", *brief).status == 0
    assert cli(*PUBLIC, "--out=model.bin").err == ""
    assert Path("model.bin").stat().st_size == 962_080
    assert cli(*IMPORT).status == 0
    sample = ["sample", "--prompt=红", "--max-new-tokens=30", "--seed=1"]
    text = cli(*sample, "--checkpoint=imported").out
    assert len(text) > 10 and text == cli(*sample, "--checkpoint=checkpoints/minillm").out
    assert cli("eval", "--checkpoint=imported", "--data=text.txt", "--json").json["tokens"] == 5999
    assert cli("train", "--init-from=imported", *brief).status == 0


def test_byte_ids_are_the_courses_and_streaming_waits_for_whole_characters():
    tokenizer = ByteTokenizer()
    assert tokenizer.encode("A红") == [byte + 4 for byte in "A红".encode()]
    assert list(map(tokenizer.stream_decoder(), tokenizer.encode("A红"))) == ["A", "", "", "红"]
    assert (tokenizer.vocab_size, tokenizer.stop_id, tokenizer.decode(range(4))) == (
        260,
        3,
        "\ufffd",
    )


def test_without_its_vocabulary_a_model_works_on_ids_only(cli):
    model, ids = random_checkpoint(**FITS), torch.randint(50, (1, 8))
    cli(*EXPORT)
    Path("model.bin.vocab.json").unlink()
    assert "ids only" in cli(*IMPORT).err
    assert torch.equal(chargpt.load("imported").model(ids), model(ids))
    cli("sample", "--checkpoint=imported").refused("vocabulary")
    cli("eval", "--checkpoint=imported", "--data=text.txt").refused("vocabulary")
    cli("train", "--init-from=imported", *flags()).refused("vocabulary")


def test_what_the_format_cannot_express_is_named(cli):
    random_checkpoint(bias=True)
    cli(*EXPORT).refused("position", "rotary", "rms", "token_shift", "attention_bias", "minillm")


def test_each_fault_in_a_file_has_its_own_message(cli):
    random_checkpoint(**FITS)
    cli(*EXPORT)
    good = Path("model.bin").read_bytes()
    for content, words in [
        (b"GGUF" + good[4:], "magic"),
        (good[:4] + struct.pack("<i", 2) + good[8:], "version 2"),
        (good[:12] + struct.pack("<i", 2**30) + good[16:], "absurd"),
        (good[:20] + struct.pack("<i", 2**31 - 1) + good[24:], "absurd"),
        (good[:16] + struct.pack("<i", 0) + good[20:], "absurd"),
        (good[:10], "short"),
        (good[:-1], "short"),
        (good + b"\0", "trailing"),
        (good[:-4] + struct.pack("<f", float("nan")), "finite"),
    ]:
        Path("model.bin").write_bytes(content)
        cli(*IMPORT).refused(words)


@pytest.mark.parametrize("n_layer", [1, 2])
def test_an_odd_number_of_layers_gets_a_warning(cli, n_layer):
    cli("train", "--config=minillm", *flags(n_layer=n_layer, max_iters=0))
    result = cli(*PUBLIC, "--out=model.bin")
    assert result.status == 0 and ("odd" in result.err) == (n_layer == 1)
