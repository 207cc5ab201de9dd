"""The encoder-decoder Transformer of "Attention Is All You Need" (Vaswani et al., 2017)."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chargpt.model import (
    Attention,
    Block,
    Context,
    Embedding,
    KVCache,
    LayerConfig,
    initialise,
    make_norm,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class StackConfig(LayerConfig):
    pre_norm: bool = setting(False, "For pairs, normalise before each layer, not after it.")


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(StackConfig):
    source_vocab_size: int
    vocab_size: int


@dataclass(kw_only=True)
class DecoderContext(Context):
    memory: Tensor  # [B, S, C]: the encoder's output
    memory_padding: Tensor | None  # [B, 1, 1, S]


class CrossAttention(Attention):
    """Attention whose keys and values come from the encoder."""

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        assert isinstance(context, DecoderContext)
        width, cache = x.size(-1), context.cache
        if cache and self in cache.stored:
            key, value = cache.stored[self]
        else:
            key, value = self._heads(context.memory, slice(width, None)).chunk(2, dim=1)
            if cache:
                cache.stored[self] = key, value
        return self._heads(x, slice(width)), key, value

    def _heads(self, x: Tensor, rows: slice) -> Tensor:
        bias = None if self.qkv.bias is None else self.qkv.bias[rows]
        projected = F.linear(x, self.qkv.weight[rows], bias)
        return projected.unflatten(-1, (-1, x.size(-1) // self.n_head)).transpose(1, 2)


class EncoderBlock(Block):
    """A GPT's block, with the norm after each sum unless `pre_norm`, and with more dropout."""

    def __init__(self, config: LayerConfig, pre_norm: bool = False) -> None:
        super().__init__(config)
        self.pre_norm = pre_norm
        self.feed_forward.out.register_forward_pre_hook(partial(_drop_units, config.dropout))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.residual(x, self.attention, self.attention_norm, context)
        return self.residual(x, self.feed_forward, self.feed_forward_norm, context)

    def residual(self, x: Tensor, layer: nn.Module, norm: nn.Module, context: Context) -> Tensor:
        return x + layer(norm(x), context) if self.pre_norm else norm(x + layer(x, context))


def _drop_units(share: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """As nn.TransformerEncoderLayer does, inside the feed-forward."""
    return F.dropout(inputs[0], share, layer.training)


class DecoderBlock(EncoderBlock):
    """Between its attention and its feed-forward, it attends to the encoder's output."""

    def __init__(self, config: LayerConfig, pre_norm: bool = False) -> None:
        super().__init__(config, pre_norm)
        self.cross_attention_norm = make_norm(config)
        self.cross_attention = CrossAttention(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert isinstance(context, DecoderContext)
        across = replace(context, causal=False, attn_mask=context.memory_padding)
        x = self.residual(x, self.attention, self.attention_norm, context)
        x = self.residual(x, self.cross_attention, self.cross_attention_norm, across)
        return self.residual(x, self.feed_forward, self.feed_forward_norm, context)


class EncoderDecoder(nn.Module):
    """`source_valid` [B, S] is True at real tokens. Padding goes on the right."""

    def __init__(self, config: EncoderDecoderConfig) -> None:
        super().__init__()
        seed = int(torch.randint(2**31, (), device="cpu"))
        self.config = config
        self.source_embedding = Embedding(config, config.source_vocab_size)
        layers = range(config.n_layer)
        self.encoder = nn.ModuleList(EncoderBlock(config, config.pre_norm) for _ in layers)
        self.encoder_norm = make_norm(config)
        self.embedding = Embedding(config, config.vocab_size)
        self.decoder = nn.ModuleList(DecoderBlock(config, config.pre_norm) for _ in layers)
        self.norm = make_norm(config, affine=config.tie_head)
        self.head = None if config.tie_head else nn.Linear(config.n_embd, config.vocab_size, False)
        initialise(self, config, seed)

    def forward(self, source: Tensor, target: Tensor, source_valid: Tensor | None = None) -> Tensor:
        """Source ids [B, S] and the target's ids so far [B, T] -> logits [B, T, V]."""
        return self.decode(target, self.encode(source, source_valid), source_valid)

    def encode(self, source: Tensor, source_valid: Tensor | None = None) -> Tensor:
        context = Context(attn_mask=_padding(source_valid))
        x = self._run(self.source_embedding, self.encoder, source, context)
        return self.encoder_norm(x)

    def decode(
        self,
        target: Tensor,
        memory: Tensor,
        source_valid: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        context = DecoderContext(
            causal=self.config.causal,
            cache=cache,
            memory=memory,
            memory_padding=_padding(source_valid),
        )
        x = self._run(self.embedding, self.decoder, target, context)
        if cache:
            cache.length += target.size(1)
        return F.linear(self.norm(x), (self.head or self.embedding.tokens).weight)

    def _run(
        self, embedding: Embedding, blocks: nn.ModuleList, ids: Tensor, context: Context
    ) -> Tensor:
        x = F.dropout(embedding(ids, context), self.config.dropout, self.training)
        for block in blocks:
            x = block(x, context)
        return x


def _padding(valid: Tensor | None) -> Tensor | None:
    if valid is None:
        return None
    # A source that is all padding hides nothing: a softmax over no keys would be NaN.
    return (~valid & valid.any(1, keepdim=True))[:, None, None, :]
