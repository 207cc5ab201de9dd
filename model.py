"""A GPT, top to bottom: settings, embeddings, attention, feed-forward, blocks, model, KV cache.

Shapes: B batch, T positions, S key positions, C width, H heads, D = C / H, V vocabulary.
The defaults give the fast form; configs/classic.toml switches to the textbook one.
"""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

ROTARY_BASE = 1000.0
RMS_EPSILON = 1e-10
SHIFT = 2  # how many earlier positions token shift looks at


def setting(default: Any, help: str, low: float = 0, high: float = 2**31 - 1) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    n_layer: int = setting(4, "Number of blocks.", low=1, high=1024)
    n_head: int = setting(2, "Attention heads; must divide n_embd.", low=1)
    n_embd: int = setting(128, "Width of the model.", low=1)
    block_size: int = setting(256, "Context: the most tokens seen at once.", low=1, high=2**20)
    ffn_dim: int = setting(0, "Feed-forward width; 0 means ffn_ratio * n_embd.")
    ffn_ratio: float = setting(4.0, "Feed-forward width as a multiple of n_embd.", low=0.1)
    activation: Literal["relu", "gelu", "gelu_tanh", "relu2", "swiglu"] = setting(
        "relu2", "Feed-forward activation; relu2 is ReLU squared."
    )
    position: Literal["rotary", "learned", "sinusoidal"] = setting("rotary", "How order is shown.")
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm without gains, or LayerNorm.")
    bias: bool = setting(False, "Biases in the blocks' linear layers and in LayerNorm.")
    attention_bias: bool = setting(True, "False keeps biases out of attention when bias is on.")
    tie_head: bool = setting(False, "Use the token embedding as the output head.")
    dropout: float = setting(0.0, "Share of activations dropped in training.", high=0.95)
    init: Literal["zero", "gpt2"] = setting("zero", "Blocks start as the identity, or as GPT-2's.")
    qk_norm: bool = setting(True, "Normalise queries and keys.")
    token_shift: bool = setting(True, "Mix the two previous positions into each sub-layer.")
    attention_every: int = setting(1, "Only every n-th block of a GPT attends.", low=1)

    @property
    def hidden_dim(self) -> int:
        return self.ffn_dim or max(1, round(self.ffn_ratio * self.n_embd))


@dataclass(frozen=True, kw_only=True)
class GPTConfig(LayerConfig):
    vocab_size: int


@dataclass
class Context:
    """What the layers of one forward pass share."""

    causal: bool = False
    forbidden: Tensor | None = None  # broadcasts to [B, H, T, S]; True hides a key from a query
    rotation: tuple[Tensor, Tensor] | None = None
    cache: "KVCache | None" = None


def sinusoids(start: int, length: int, width: int, device: torch.device) -> Tensor:
    """[length, width]: sines in the even channels and cosines in the odd ones."""
    channel = torch.arange(width, device=device)
    position = torch.arange(start, start + length, device=device)[:, None]
    angle = position * 10000.0 ** (-(channel - channel % 2) / width)
    return torch.where(channel % 2 == 0, angle.sin(), angle.cos())


def rotations(config: LayerConfig, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines [length, 1, D] that turn channel i with channel i + D/2, by position."""
    half = config.n_embd // config.n_head // 2
    speed = ROTARY_BASE ** torch.linspace(0, 1 / half - 1, half, device=like.device)
    angle = torch.arange(length, device=like.device)[:, None, None] * speed
    cos, sin = angle.cos().type_as(like), angle.sin().type_as(like)
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


class Embedding(nn.Module):
    """Ids to vectors that say which token stands where."""

    def __init__(self, config: LayerConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(vocab_size, config.n_embd)
        if config.position == "learned":
            self.positions = nn.Embedding(config.block_size, config.n_embd)

    def forward(self, ids: Tensor, context: Context) -> Tensor:
        config, cache = self.config, context.cache
        start = cache.length if cache else 0
        end = start + ids.size(1)
        if end > config.block_size:
            raise ValueError(f"{end} positions do not fit in block_size {config.block_size}")
        x: Tensor = self.tokens(ids)  # [B, T] -> [B, T, C]
        if config.position == "learned":
            x = x + self.positions(torch.arange(start, end, device=ids.device))
        elif config.position == "sinusoidal":
            x = x + sinusoids(start, end - start, config.n_embd, ids.device).type_as(x)
        elif cache:
            cache.rotation = cache.rotation or rotations(config, cache.capacity, x)
            context.rotation = cache.rotation[0][start:end], cache.rotation[1][start:end]
        else:
            context.rotation = rotations(config, end, x)
        return x


def attention_weights(query: Tensor, key: Tensor, forbidden: Tensor | None) -> Tensor:
    """[B, H, T, S]: the share of each query's attention that goes to each key."""
    scores = query @ key.mT / math.sqrt(query.size(-1))
    return (scores if forbidden is None else scores.masked_fill(forbidden, -math.inf)).softmax(-1)


class Attention(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.n_head, self.qk_norm = config.n_head, config.qk_norm
        bias = config.bias and config.attention_bias
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=bias)
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=bias)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(x).unflatten(-1, (3 * self.n_head, -1))  # [B, T, 3H, D]
        query_key, value = heads.split_with_sizes((2 * self.n_head, self.n_head), dim=2)
        if self.qk_norm:
            query_key = F.rms_norm(query_key, query_key.shape[-1:], eps=RMS_EPSILON)
        if context.rotation:
            cos, sin = context.rotation
            query_key = (query_key * cos).addcmul(query_key.roll(cos.size(-1) // 2, -1), sin)
        query, key = query_key.transpose(1, 2).chunk(2, dim=1)  # [B, H, T, D] each
        value = value.transpose(1, 2)
        if context.cache:
            key, value = context.cache.extend(self, key, value)  # [B, H, S, D] each
        return query, key, value

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = self.project(x, context)
        queries, keys = query.size(2), key.size(2)
        allowed = None if context.forbidden is None else ~context.forbidden
        if context.causal and 1 < queries < keys:  # several new positions after cached ones
            allowed = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        # This is attention_weights(...) @ value, in one fused kernel.
        mixed = F.scaled_dot_product_attention(
            query, key, value, attn_mask=allowed, is_causal=context.causal and queries == keys
        )
        return self.out(mixed.transpose(1, 2).flatten(2))  # [B, H, T, D] -> [B, T, C]


class FeedForward(nn.Module):
    def __init__(self, config: LayerConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.activation, self.dropout = ACTIVATIONS[config.activation], dropout
        self.up = nn.Linear(config.n_embd, config.hidden_dim, bias=config.bias)
        gated = config.activation == "swiglu"  # then silu(up(x)) is a gate on a second projection
        self.gated = nn.Linear(config.n_embd, config.hidden_dim, config.bias) if gated else None
        self.out = nn.Linear(config.hidden_dim, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        hidden = self.activation(self.up(x))  # [B, T, hidden_dim]
        if self.gated is not None:
            hidden = hidden * self.gated(x)
        return self.out(dropout(hidden, self.dropout, self.training))


ACTIVATIONS: dict[str, Any] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "swiglu": F.silu,
}


def dropout(x: Tensor, share: float, training: bool) -> Tensor:
    return F.dropout(x, share) if training and share else x


def make_norm(config: LayerConfig, gains: bool = False) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.n_embd, eps=RMS_EPSILON, elementwise_affine=gains)
    return nn.LayerNorm(config.n_embd, bias=config.bias)


@wrap_torch_function(lambda history, shares: (history, shares))  # lets a faster kernel step in
def shift_tokens(history: Tensor, shares: Tensor) -> Tensor:
    """Each channel becomes a weighted sum of its last three positions."""
    if history.size(1) == SHIFT + 1:  # sampling: the same sum in fewer operations
        return (history * shares).sum(1, keepdim=True)
    return history[:, :-2] * shares[0] + history[:, 1:-1] * shares[1] + history[:, 2:] * shares[2]


class Residual(nn.Module):
    """A sub-layer with its norm, dropout and skip connection."""

    def __init__(self, config: LayerConfig, layer: nn.Module, pre_norm: bool = True) -> None:
        super().__init__()
        self.pre_norm, self.dropout = pre_norm, config.dropout
        self.norm, self.layer = make_norm(config), layer
        only_the_present = torch.tensor([[0.0], [0.0], [1.0]]).repeat(1, config.n_embd)
        self.shift = nn.Parameter(only_the_present) if config.token_shift else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inner = self.norm(x) if self.pre_norm else x
        if (shift := self.shift) is not None:
            if context.cache:
                history = context.cache.prepend_history(self, inner)
            else:
                history = F.pad(inner, (0, 0, SHIFT, 0))
            inner = shift_tokens(history, shift)  # [B, SHIFT + T, C] -> [B, T, C]
        x = x + dropout(self.layer(inner, context), self.dropout, self.training)
        return x if self.pre_norm else self.norm(x)


class Block(nn.Module):
    def __init__(
        self,
        config: LayerConfig,
        attends: bool = True,
        pre_norm: bool = True,
        ffn_dropout: float = 0,
    ) -> None:
        super().__init__()
        self.attention = Residual(config, Attention(config), pre_norm) if attends else None
        self.feed_forward = Residual(config, FeedForward(config, ffn_dropout), pre_norm)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.attention is not None:
            x = self.attention(x, context)
        return self.feed_forward(x, context)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        seed = int(torch.randint(2**31, ()))
        self.config = config
        self.embedding = Embedding(config, config.vocab_size)
        self.blocks = nn.ModuleList(
            Block(config, attends=blocks_after % config.attention_every == 0)
            for blocks_after in reversed(range(config.n_layer))
        )
        self.norm = make_norm(config, gains=config.tie_head)
        self.head = None if config.tie_head else nn.Linear(config.n_embd, config.vocab_size, False)
        initialise(self, config, seed)

    def forward(self, ids: Tensor, cache: "KVCache | None" = None) -> Tensor:
        """Ids [B, T] -> logits [B, T, V]. With a cache, the ids follow those that it has seen."""
        context = Context(causal=True, cache=cache)
        x = self.embedding(ids, context)
        for block in self.blocks:
            x = block(x, context)
        if cache:
            cache.length += ids.size(1)
        return F.linear(self.norm(x), (self.head or self.embedding.tokens).weight)


@torch.no_grad()
def initialise(model: nn.Module, config: LayerConfig, seed: int) -> None:
    """Each weight has its own random stream, so models that differ elsewhere still share it."""
    gpt2 = config.init == "gpt2"
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            spread = 0.02 if gpt2 else (3 * module.in_features) ** -0.5
            if name.endswith(".out"):
                spread = 0.02 / math.sqrt(2 * config.n_layer) if gpt2 else 0.0
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, nn.Embedding):
            spread = 0.02 if gpt2 or config.tie_head else 1.0
        else:
            continue
        if name == "head":  # a zero head starts the loss at ln(V)
            spread = 0.0
        stream = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        module.weight.copy_(spread * torch.randn(module.weight.shape, generator=stream))
    if config.tie_head:
        # That head can't be zero. Small gains keep the first logits small, and alternating
        # signs stop each token from predicting itself.
        model.get_parameter("norm.weight").fill_(min(1, 6 / config.n_embd**0.5))[::2] *= -1


class KVCache:
    """What each layer remembers of earlier positions. It is passed in: the model has no state."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.stored: dict[nn.Module, tuple[Tensor, ...]] = {}
        self.rotation: tuple[Tensor, Tensor] | None = None  # for every position, computed once

    def extend(self, owner: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values [B, H, T, D], and return all of them so far."""
        if owner not in self.stored:
            shape = (key.size(0), key.size(1), self.capacity, key.size(3))
            self.stored[owner] = key.new_empty(shape), value.new_empty(shape)
        keys, values = self.stored[owner]
        start, count = self.length, key.size(2)
        keys.narrow(2, start, count).copy_(key)
        values.narrow(2, start, count).copy_(value)
        return keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)

    def prepend_history(self, owner: nn.Module, x: Tensor) -> Tensor:
        (before,) = self.stored.get(owner) or (x.new_zeros(x.size(0), SHIFT, x.size(2)),)
        history = torch.cat((before, x), dim=1)
        self.stored[owner] = (history.narrow(1, -SHIFT, SHIFT),)
        return history

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order."""
        for owner, tensors in self.stored.items():
            self.stored[owner] = tuple(tensor[rows] for tensor in tensors)
