"""MLLM version 1, the model file of the miniLLM C course.

All values are little-endian. The header is b"MLLM" and seven int32s: the version, the vocabulary,
the width, heads, layers, the feed-forward's width and the context. Float32 tensors follow, in the
order of the slots below, with matrices as [in, out]. The file holds no vocabulary. With 260 ids it
is the course's bytes, and a character model's is written beside it.
"""

import json
import logging
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from chargpt.corpus.tokenizers import ByteTokenizer, MissingTokenizer, Tokenizer
from chargpt.errors import UserError
from chargpt.files import Stage, write_together
from chargpt.formats.imported import read_vocabulary
from chargpt.formats.textbook import explicit_weights, hidden_dim, imported_settings, obstacles
from chargpt.loaded import LanguageModel
from chargpt.ownership import VOCABULARY, refuse_to_replace_others
from chargpt.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAGIC, VERSION = b"MLLM", 1
HEADER = struct.Struct("<4s7i")
MOST_LAYERS, MOST_BYTES = 1024, 1 << 36
EXPRESSIBLE = {
    "norm": ("layer",),
    "activation": ("gelu_tanh",),
    "position": ("learned", "sinusoidal"),
}


class Sizes(NamedTuple):
    vocab_size: int
    hidden_dim: int
    num_heads: int
    num_layers: int
    ffn_dim: int
    max_seq_len: int


class Slot(NamedTuple):
    """A tensor in the file. Slots with one name are consecutive rows of one of our weights."""

    name: str
    shape: tuple[int, ...]  # as stored
    transposed: bool = False  # the file holds [in, out]


def slots(sizes: Sizes) -> Iterator[Slot]:
    """The file's tensors in order. Both reading and writing follow this list."""
    vocab, width, _, layers, ffn, context = sizes

    def norm(prefix: str) -> list[Slot]:
        return [Slot(f"{prefix}norm.weight", (width,)), Slot(f"{prefix}norm.bias", (width,))]

    yield Slot("embedding.tokens.weight", (vocab, width))
    yield Slot("embedding.positions.weight", (context, width))
    for index in range(layers):
        attention, feed_forward = f"blocks.{index}.attention.", f"blocks.{index}.feed_forward."
        yield from norm(f"blocks.{index}.attention_")
        yield from 3 * [Slot(f"{attention}qkv.weight", (width, width), True)]
        yield Slot(f"{attention}out.weight", (width, width), True)
        yield from norm(f"blocks.{index}.feed_forward_")
        yield Slot(f"{feed_forward}up.weight", (width, ffn), True)
        yield Slot(f"{feed_forward}up.bias", (ffn,))
        yield Slot(f"{feed_forward}out.weight", (ffn, width), True)
        yield Slot(f"{feed_forward}out.bias", (width,))
    yield from norm("")
    yield Slot("head.weight", (width, vocab), True)


def vocabulary_path(path: Path) -> Path:
    return path.with_name(path.name + VOCABULARY)


def export_mllm(lm: LanguageModel, path: Path) -> None:
    settings, tokenizer = lm.settings, lm.tokenizer
    no_attention_bias = {"attention_bias": (False,)} if settings.bias else {}
    if problems := obstacles(settings, EXPRESSIBLE | no_attention_bias):
        raise UserError(
            f"The MLLM format can't express {', '.join(problems)}. "
            "Train with --config minillm, which fits."
        )
    if tokenizer.kind == "bpe":
        raise UserError("The MLLM format has no place for subwords. Train with --config minillm.")
    weights = explicit_weights(lm.settings, lm.model)
    if settings.n_layer % 2:
        log.warning(
            f"Warning: the C program's loader crashes on an odd number of layers, and this model "
            f"has {settings.n_layer}. The file is sound. For that program, train with an even "
            "--n-layer."
        )
    sizes = Sizes(
        tokenizer.vocab_size,
        settings.n_embd,
        settings.n_head,
        settings.n_layer,
        hidden_dim(weights),
        settings.block_size,
    )
    parts = [HEADER.pack(MAGIC, VERSION, *sizes)]
    for name, shape, transposed in slots(sizes):
        rows = shape[-1] if transposed else shape[0]
        tensor, weights[name] = weights[name][:rows], weights[name][rows:]
        parts.append((tensor.T if transposed else tensor).numpy().astype("<f4").tobytes())
    beside, stage = vocabulary_path(path), Stage(path.parent, path.name[-100:])
    stage.settle()
    if beside.is_file() and beside.read_bytes() != json.dumps(tokenizer.tokens).encode():
        refuse_to_replace_others(beside.parent, [beside.name], "--out")
    words = {beside.name: json.dumps(tokenizer.tokens)} if tokenizer.kind == "char" else {}
    write_together(stage, {path.name: b"".join(parts), **words}, old=[path, beside])
    if words:
        log.warning(
            f"Warning: the C program's byte tokenizer won't match this model's characters. Its "
            f"vocabulary is in {vocabulary_path(path)}. Train with --tokenizer byte to match."
        )


def import_mllm(path: Path, meta: Path | None = None) -> Checkpoint:
    sizes = _read_header(path)
    tokenizer = _tokenizer(path, meta, sizes.vocab_size)
    values, parts = (
        np.fromfile(path, "<f4", offset=HEADER.size).astype(np.float32),
        defaultdict(list),
    )
    for name, shape, transposed in slots(sizes):
        stored, values = np.split(values, [math.prod(shape)])
        tensor = torch.from_numpy(stored).view(shape)
        parts[name].append(tensor.T if transposed else tensor)
    settings = imported_settings(
        n_embd=sizes.hidden_dim,
        n_head=sizes.num_heads,
        n_layer=sizes.num_layers,
        ffn_dim=sizes.ffn_dim,
        block_size=sizes.max_seq_len,
        activation="gelu_tanh",
        bias=True,
        attention_bias=False,
        tokenizer="byte" if tokenizer.kind == "byte" else "char",
    )
    weights = {name: torch.cat(tensors) for name, tensors in parts.items()}
    return Checkpoint(settings, {"target": tokenizer}, weights)


def _read_header(path: Path) -> Sizes:
    with open(path, "rb") as file:
        header, size = file.read(HEADER.size), path.stat().st_size
    if not MAGIC.startswith(header[:4]):
        raise UserError(
            f"{path} lacks the magic bytes of an MLLM file ({header[:4]!r}, not {MAGIC!r}), and "
            "is no nanoGPT checkpoint either. Pass a model.bin or a ckpt.pt."
        )
    if size < HEADER.size:
        raise UserError(f"{path} is too short: {size} bytes, and the header takes {HEADER.size}.")
    _, version, *numbers = HEADER.unpack(header)
    if version != VERSION:
        swapped = " It seems to be big-endian." if version == VERSION << 24 else ""
        raise UserError(f"{path} has unknown MLLM version {version}; only 1 is read.{swapped}")
    sizes = Sizes(*numbers)
    sound = min(sizes) > 0 and sizes.hidden_dim % sizes.num_heads == 0
    expected = math.inf
    if sound and sizes.num_layers <= MOST_LAYERS:
        expected = HEADER.size + 4 * sum(math.prod(slot.shape) for slot in slots(sizes))
    if expected > MOST_BYTES:
        raise UserError(
            f"{path} claims absurd sizes: {sizes}. Each must be positive and of a real model, "
            "and num_heads must divide hidden_dim. The header is damaged."
        )
    if size < expected:
        raise UserError(f"{path} is too short (truncated): {size:,} bytes of {expected:,}.")
    if size > expected:
        raise UserError(f"{path} has {size - expected:,} trailing bytes after its last tensor.")
    return sizes


def _tokenizer(path: Path, meta: Path | None, vocab_size: int) -> Tokenizer:
    if meta or vocabulary_path(path).exists():
        return read_vocabulary(meta or vocabulary_path(path), vocab_size)
    if vocab_size == ByteTokenizer().vocab_size:
        return ByteTokenizer()
    log.warning(
        f"{path} has {vocab_size} ids, not the byte tokenizer's 260, and there is no "
        f"{vocabulary_path(path).name} beside it. The model will work on ids only."
    )
    return MissingTokenizer([""] * vocab_size)
