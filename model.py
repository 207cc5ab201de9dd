"""A GPT, from the whole to its parts: GPT, Block, Attention, FeedForward and Embedding.

Then come their helpers, the extras that a first reading can skip, and the settings.
Shapes: B batch, T positions, S key positions, C width, H heads, D = C / H, V vocabulary.
docs/lesson.md walks through this file, with edits to try.
"""

from __future__ import annotations  # so that a class can name those below it

import math
import re
import zlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Add a line, and its name is a valid --activation. A name that ends in "glu" is used as a gate.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "swiglu": F.silu,
}


class GPT(nn.Module):
    """A stack of blocks that, at every position of a text, scores each token as the next one."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        seed = int(torch.randint(2**31, (), device="cpu"))  # for `initialise`, below
        self.config = config
        self.embedding = Embedding(config, config.vocab_size)
        self.ngrams = NGrams(config) if config.ngram_rows else None  # these four are extras
        self.words = Words(config) if config.word_rows else None
        self.copier = Copier(config) if config.copying else None
        self.hashes = Hashes() if self.ngrams or self.words or self.copier else None
        self.blocks = nn.ModuleList(
            Block(config, attends=(config.n_layer - 1 - index) % config.attention_every == 0)
            for index in range(config.n_layer)
        )
        self.norm = make_norm(config, affine=config.tie_head)
        self.head = None
        if not config.tie_head:
            self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        initialise(self, config, seed)

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Ids [B, T] -> logits [B, T, V]. With a cache, the ids follow those that it has seen."""
        context = Context(self.config.causal, window=self.config.causal_window, cache=cache)
        x = self.embedding(ids, context)  # [B, T, C]: a vector at each position
        if self.hashes is not None:
            recent = self.hashes(ids, context)
            for extra in filter(None, (self.ngrams, self.words, self.copier)):
                x = x + extra(recent, context)
        for block in self.blocks:
            x = block(x, context)
        x = self.norm(x)
        # [B, T, C] -> [B, T, V]. A tied head is the embedding, used backwards.
        logits = self.head(x) if self.head else F.linear(x, self.embedding.tokens.weight)
        if self.copier is not None:
            logits = self.copier.boost(logits, x, context)
        if cache is not None:
            cache.length += ids.size(1)
        return logits


class Block(nn.Module):
    """Attention moves information between positions; then each works on what it has got."""

    def __init__(self, config: LayerConfig, attends: bool = True) -> None:
        super().__init__()
        self.attends = attends  # to save time, --attention-every leaves it out of some blocks
        if attends:
            self.attention_norm = make_norm(config)
            self.attention = Attention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Residual connections: each layer adds to what a position holds, and replaces nothing."""
        if self.attends:
            x = x + self.attention(self.attention_norm(x), context)
        x = x + self.feed_forward(self.feed_forward_norm(x), context)
        return x


class Attention(nn.Module):
    """Each position takes a weighted mean of the values of those whose keys match its query."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.n_head, self.n_kv_head = config.n_head, config.n_kv_head or config.n_head
        self.head_dim = config.n_embd // config.n_head
        bias = config.bias and config.attention_bias
        self.shift = TokenShift(config) if config.token_shift else None  # see Extras
        kv_dim = self.n_kv_head * self.head_dim  # n_embd, unless heads share keys and values
        self.qkv = nn.Linear(config.n_embd, config.n_embd + 2 * kv_dim, bias=bias)
        self.qk_norm = None
        if config.qk_norm:
            self.qk_norm = nn.RMSNorm(self.head_dim, config.rms_epsilon, elementwise_affine=False)
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=bias)
        self.dropout = nn.Dropout(config.dropout)
        self.in_stretches = True  # False, as for ONNX, gives the same result more slowly

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.shift is not None:
            x = self.shift(x, context)
        query, key, value = self.project(x, context)
        if context.window and self.in_stretches:  # see Extras
            mixed = attend_in_stretches(self.attend, query, key, value, context)
        else:
            mixed = self.attend(query, key, value, context)
        mixed = mixed.transpose(1, 2).flatten(2)  # the heads side by side: [B, T, C]
        return self.dropout(self.out(mixed))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, C] -> queries [B, H, T, D], and keys and values [B, H, S, D]."""
        B, T, _ = x.shape
        H, kv_heads = self.n_head, self.n_kv_head  # the same, unless heads share keys and values
        # Each head attends alone, so heads go beside the batch: [B, H + 2 kv_heads, T, D].
        heads = self.qkv(x).view(B, T, -1, self.head_dim).transpose(1, 2)
        # Queries and keys are treated alike, so they are parted only afterwards.
        query_and_key, value = heads.split_with_sizes([H + kv_heads, kv_heads], dim=1)
        if self.qk_norm is not None:
            query_and_key = self.qk_norm(query_and_key)
        if context.rotation:
            query_and_key = apply_rotary(query_and_key, *context.rotation)
        query, key = query_and_key.split_with_sizes([H, kv_heads], dim=1)
        if context.cache is not None:
            key, value = context.cache.extend(self, key, value)
        if (group := H // kv_heads) > 1:  # as in Llama, to keep the cache small
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        return query, key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """[B, H, T, D]: what each query fetches. On a GPU, see fused_attention too."""
        weights = attention_weights(query, key, attention_mask(query, key, context))
        return weights @ value


def attention_weights(query: Tensor, key: Tensor, attn_mask: Tensor | None) -> Tensor:
    """[B, H, T, S]: the share of each query's attention that goes to each key."""
    scores = (query / math.sqrt(query.size(-1))) @ key.mT
    if attn_mask is not None:
        scores += torch.where(attn_mask, -math.inf, 0.0).type_as(scores)  # softmax turns -inf to 0
    return scores.softmax(dim=-1)


def attention_mask(query: Tensor, key: Tensor, context: Context) -> Tensor | None:
    """[T, S]: True hides a key from a query. In a GPT, that is every key later in the text.

    With --attention-window, it is also every key that lies too far back.
    """
    queries, keys = query.size(2), key.size(2)
    window = context.window or keys  # how many keys a query may see, with its own
    if not context.causal or (queries == 1 and keys <= window):
        return context.attn_mask
    cached = keys - queries  # positions before the first query: 0, unless there is a cache
    pairs = query.new_ones(queries, keys, dtype=torch.bool)
    hidden = pairs.triu(diagonal=cached + 1)  # the future
    if context.window:
        hidden = hidden | pairs.tril(diagonal=cached - window)  # and the distant past
    return hidden if context.attn_mask is None else hidden | context.attn_mask


class FeedForward(nn.Module):
    """A two-layer network that works on each position alone."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        width, hidden_dim = config.n_embd, config.hidden_dim
        self.shift = TokenShift(config) if config.token_shift else None
        self.up = nn.Linear(width, hidden_dim, bias=config.bias)
        self.activation = ACTIVATIONS[config.activation]
        self.gated = nn.Linear(width, hidden_dim, bias=config.bias) if config.gated else None
        self.out = nn.Linear(hidden_dim, width, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.shift is not None:
            x = self.shift(x, context)
        hidden = self.activation(self.up(x))  # [B, T, hidden_dim]
        if self.gated is not None:  # as in SwiGLU, where `hidden` is a gate on a second projection
            hidden = hidden * self.gated(x)
        return self.dropout(self.out(hidden))


class Embedding(nn.Module):
    """Each id becomes a learned vector, and the model is told where it stands."""

    def __init__(self, config: LayerConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(vocab_size, config.n_embd)
        if config.position == "learned":
            self.positions = nn.Embedding(config.block_size, config.n_embd)

    def forward(self, ids: Tensor, context: Context) -> Tensor:
        config, start, end = self.config, context.start, context.start + ids.size(1)
        if end > config.block_size:
            raise ValueError(f"{end} positions do not fit in block_size {config.block_size}")
        x: Tensor = self.tokens(ids)  # [B, T] -> [B, T, C]
        if config.position == "learned":
            return x + self.positions(torch.arange(start, end, device=ids.device))
        if config.position == "sinusoidal":
            return x + sinusoids(start, end - start, config.n_embd, ids.device).type_as(x)
        # Rotary positions add nothing here. They turn the queries and keys of every attention.
        context.rotation = next_rotations(config, x, context)
        return x


# Helpers ------------------------------------------------------------------------------------------


@dataclass
class Context:
    """What the layers of one forward pass share."""

    causal: bool = False  # whether a position is kept from seeing later ones
    attn_mask: Tensor | None = None  # other keys to hide, such as padding: True in [B, H, T, S]
    rotation: tuple[Tensor, Tensor] | None = None  # for apply_rotary
    cache: KVCache | None = None
    window: int = 0  # if set, a position attends only to this many of the latest
    guesses: Tensor | None = None  # [B, T, K]: the tokens that the Copier expects next, or -1

    @property
    def start(self) -> int:
        """The position of this pass's first id: 0, unless a cache has seen earlier ones."""
        return self.cache.length if self.cache else 0


def make_norm(config: LayerConfig, affine: bool = False) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.n_embd, config.rms_epsilon, affine or config.rms_gain)
    return nn.LayerNorm(config.n_embd, bias=config.bias)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) of x [B, H, T, D] by its position's angle.

    The product of a query and a key then depends on how far apart the two stand.
    """
    partners = x.roll(x.size(-1) // 2, dims=-1)
    return torch.addcmul(x * cos, partners, sin)  # x * cos + partners * sin


def rotations(config: LayerConfig, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines [length, D] of each position's angles: one for each pair of channels."""
    half = config.n_embd // config.n_head // 2
    inv_freq = config.rotary_base ** torch.linspace(0, 1 / half - 1, half, device=like.device)
    angle = torch.arange(length, device=like.device)[:, None] * inv_freq
    cos, sin = angle.cos().type_as(like), angle.sin().type_as(like)
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


def next_rotations(config: LayerConfig, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """The rotations of the positions of x [B, T, C]."""
    start, end, cache = context.start, context.start + x.size(1), context.cache
    cos, sin = cache.rotations(config, x) if cache else rotations(config, end, x)
    return cos[start:end], sin[start:end]


def sinusoids(start: int, length: int, width: int, device: torch.device) -> Tensor:
    """[length, width]: sines in the even channels and cosines in the odd ones."""
    channel = torch.arange(width, device=device)
    position = torch.arange(start, start + length, device=device)[:, None]
    angle = position * 10000.0 ** (-(channel - channel % 2) / width)
    return torch.where(channel % 2 == 0, angle.sin(), angle.cos())


@torch.no_grad()
def initialise(model: nn.Module, config: LayerConfig, seed: int) -> None:
    """The first weights: normal around 0, or all 0, so that a block starts as the identity."""
    gpt2 = config.init == "gpt2"
    for name, module in model.named_modules():
        if isinstance(module, HashTables):  # they are made empty
            continue
        if isinstance(module, nn.Linear):
            std = 0.02 if gpt2 else (3 * module.in_features) ** -0.5
            if name.endswith(".out"):
                std = 0.02 / math.sqrt(2 * config.n_layer) if gpt2 else 0.0
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, nn.Embedding):
            std = 0.02 if gpt2 or config.tie_head else 1.0
        else:
            continue
        if name == "head":
            std = 0.0  # a zero head starts the loss at ln(V)
        generator = generator_for(seed, name)
        module.weight.copy_(std * torch.randn(module.weight.shape, generator=generator))
    if config.tie_head:
        # That head can't be zero. Small gains keep the first logits small, and alternating
        # signs stop each token from predicting itself.
        gains = model.get_parameter("norm.weight").fill_(min(1, 6 / config.n_embd**0.5))
        gains[::2] *= -1


def generator_for(seed: int, name: str) -> torch.Generator:
    """Each weight has its own random numbers, so two models start alike wherever they are alike."""
    key = re.sub(r"(attention|feed_forward)\.", r"\1.layer.", name)  # saved configs rely on this
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {key}".encode()))


# Extras: the model is a GPT without any of these --------------------------------------------------


class TokenShift(nn.Module):
    """Each channel becomes a learned mix of its latest values, with no attention spent on that."""

    BACK = 2  # how many earlier positions it looks at

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(self.BACK + 1, config.n_embd))
        nn.init.ones_(self.weight[-1])  # at first, all is on the present position

    def forward(self, x: Tensor, context: Context) -> Tensor:
        history = with_history(self, x, self.BACK, context)  # [B, BACK + T, C]
        if x.size(1) == 1:  # as in sampling
            return (history * self.weight).sum(1, keepdim=True)
        # That sum at every position is a convolution, with one filter for each channel.
        return F.conv1d(history.mT, self.weight.T[:, None], groups=x.size(2)).mT


class Recent(NamedTuple):
    """What came just before each position, newest first. Both are [B, T, Hashes.LONGEST]."""

    ids: Tensor  # each plus 1, so that 0 is no token
    hashes: Tensor  # of the last token, of the last two, and so on


class Hashes(nn.Module):
    """A number for each n-gram that ends at a position. Two n-grams hardly ever get the same."""

    LONGEST = 24
    MULTIPLIERS = (850_186_241, 612_483_799, 982_451_653, 715_225_739, 533_000_401)
    PRIME = 2**31 - 1
    multipliers: Tensor

    def __init__(self) -> None:
        super().__init__()
        numbers = list(self.MULTIPLIERS)
        while len(numbers) < self.LONGEST:
            numbers.append(numbers[-1] * 48271 % self.PRIME)  # as good as random
        self.register_buffer("multipliers", torch.tensor(numbers), persistent=False)

    def forward(self, ids: Tensor, context: Context) -> Recent:
        history = with_history(self, ids.unsqueeze(-1) + 1, self.LONGEST - 1, context)
        latest = history.squeeze(-1).unfold(1, self.LONGEST, 1).flip(-1)
        return Recent(latest, (latest * self.multipliers).cumsum(-1) % self.PRIME)


class NGrams(nn.Module):
    """A learned vector for the last 2, 3, 4 and 5 tokens together: spelling, for no arithmetic.

    There are too many such n-grams to give each a row, so a hash picks one, and some share.
    """

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.width, self.wide = config.n_embd, config.wide_ngrams
        self.tables = HashTables(4, config.ngram_rows, self.width / (2 if self.wide else 4))

    def forward(self, recent: Recent, context: Context) -> Tensor:
        vectors = self.tables(recent.hashes[..., 1:5])  # side by side: [B, T, C], or [B, T, 2 C]
        if self.wide:  # the 2-gram's vector is added to the 4-gram's, and the 3's to the 5's
            vectors = torch.add(*vectors.chunk(2, dim=-1))
        return vectors[..., : self.width]


class Words(nn.Module):
    """A learned vector for the word so far, and another for it together with the word before.

    A word starts at any token but a letter or a digit, and at each Chinese character. Of a word or
    a pair that is longer than Hashes.LONGEST, only the end counts.
    """

    starts: Tensor
    words_back: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.width = config.n_embd
        self.tables = HashTables(2, config.word_rows, self.width / 2)
        # By id + 1, and saved with the weights: 1 where a word starts, as it does before the text.
        self.register_buffer("starts", torch.zeros(1 + config.vocab_size))
        self.starts[[0, *(token + 1 for token in config.word_starts)]] = 1
        self.register_buffer("words_back", torch.tensor([[1.0], [2.0]]), persistent=False)  # [2, 1]

    def forward(self, recent: Recent, context: Context) -> Tensor:
        starts_passed = self.starts[recent.ids[..., :-1]].cumsum(-1)  # going back from a position
        # How far back this word begins, and the one before: [B, T, 2].
        back = (starts_passed.unsqueeze(-2) < self.words_back).sum(-1)
        return self.tables(recent.hashes.gather(-1, back))[..., : self.width]


class Copier(nn.Module):
    """Guesses that what followed the latest tokens last time will follow them again.

    Compressors such as PAQ call this a match model. Attention can learn it too, as an induction
    head, but that takes thousands of steps. Here only how far to trust a guess is learnt.
    """

    LENGTHS = (1, 2, 3, 5, 8, 16)  # K n-grams, which each make a guess
    LOGIT_SIZE = 4  # roughly: dividing by it lets a slope learn at the pace of a lift
    columns: Tensor

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(self.LENGTHS) - 1, persistent=False)
        # For each n-gram, a vector for: it was seen, it was seen twice, the same came both times.
        self.evidence = nn.Parameter(torch.zeros(3 * len(self.LENGTHS), config.n_embd))
        # And a linear layer, which gives its guess a lift and a slope.
        self.trust = nn.Parameter(torch.zeros(2 * len(self.LENGTHS), config.n_embd))

    def forward(self, recent: Recent, context: Context) -> Tensor:
        """[B, T, C]: tells the blocks how good the guesses look, and keeps them for `boost`."""
        text, ngrams = recent.ids[..., 0], recent.hashes.index_select(-1, self.columns)
        followers = context.cache.add_followers if context.cache else followers_by_sorting
        last, before = followers(text, ngrams)  # each [B, T, K]: an id plus 1, or 0 for none
        context.guesses = last - 1
        evidence = torch.cat((last, before, before * (before == last)), -1) > 0  # [B, T, 3 K]
        return evidence.type_as(self.evidence) @ self.evidence

    def boost(self, logits: Tensor, x: Tensor, context: Context) -> Tensor:
        """Add to the logit of each guessed token. A rare one, which starts lower, may need more."""
        assert context.guesses is not None
        tokens, has_guess = context.guesses.clamp_min(0), context.guesses >= 0
        lift, slope = F.linear(x, self.trust).chunk(2, dim=-1)  # each [B, T, K]
        unboosted = logits.detach().gather(-1, tokens)  # a gradient here would cost a [B, T, V]
        boosts = lift - slope * unboosted / self.LOGIT_SIZE
        return logits.scatter_add(-1, tokens, (boosts * has_guess).type_as(logits))


@dataclass
class Followers:
    """For one text: the token that followed each n-gram last time, and the time before.

    A token is its id plus 1, and 0 is none.
    """

    last: dict[int, int] = field(default_factory=dict)
    before: dict[int, int] = field(default_factory=dict)
    latest: list[int] = field(default_factory=list)  # the n-grams that end the text so far

    def add(self, token: int, hashes: list[int]) -> list[int]:
        """Note one more token. For the K n-grams that end with it: K of `last`, K of `before`."""
        for ngram in self.latest:
            self.before[ngram] = self.last.get(ngram, 0)
            self.last[ngram] = token
        # Near the start of a text, n-grams of two lengths have one hash, so k keeps them apart.
        self.latest = [number + k * Hashes.PRIME for k, number in enumerate(hashes)]
        return [table.get(ngram, 0) for table in (self.last, self.before) for ngram in self.latest]

    def copy(self) -> Followers:
        return Followers(dict(self.last), dict(self.before), self.latest)


def followers_by_sorting(text: Tensor, ngrams: Tensor) -> tuple[Tensor, ...]:
    """What Followers finds, at all positions at once: [B, T] and [B, T, K] -> [B, T, K] twice."""
    ngrams, T = ngrams.mT, text.size(1)  # [B, K, T]
    places = torch.arange(T, device=ngrams.device)
    _, order = (ngrams * T + places).sort()  # equal ones become neighbours, in the text's order
    ordered = ngrams.gather(-1, order)
    repeated = ordered[..., 1:] == ordered[..., :-1]
    # Where the text went on: in a b a c a, the final a has 3 for `last` and 1 for `before`.
    last = torch.zeros_like(order).scatter(-1, order[..., 1:], (order[..., :-1] + 1) * repeated)
    before = F.pad(last, (1, 0)).gather(-1, last)  # the last one's last one
    text = F.pad(text[:, None, 1:], (1, 0)).expand_as(ngrams)  # place 0 stands for nowhere
    return text.gather(-1, last).mT, text.gather(-1, before).mT


class HashTables(nn.Embedding):
    """Several tables of vectors, in each of which a hash picks the row."""

    DROPOUT = 0.2  # without it, they learn the training text by heart
    first_rows: Tensor

    def __init__(self, tables: int, rows: int, width: float) -> None:
        super().__init__(tables * rows, math.ceil(width))
        self.rows = rows
        self.register_buffer("first_rows", torch.arange(tables) * rows, persistent=False)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, hashes: Tensor) -> Tensor:
        """[B, T, tables] -> [B, T, tables * width]"""
        vectors = F.embedding(self.first_rows + hashes % self.rows, self.weight)
        if self.training:
            vectors = vectors * F.dropout(torch.ones_like(vectors[..., :1]), self.DROPOUT)
        return vectors.flatten(2)


def attend_in_stretches(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, context: Context
) -> Tensor:
    """`attend`, given only the keys that are near enough to count, so that a long text is cheap.

    The queries are cut into stretches as long as the window. Each needs just its own keys and
    those of the stretch before, so the stretches can go side by side, as the texts of a batch do.
    """
    window, B, T, S = context.window, query.size(0), query.size(2), key.size(2)
    # The first stretch may have none before it, so it goes alone, and takes any remainder too.
    alone = min(T, window + T % window)
    near = slice(max(0, S - T + 1 - window), S - T + alone)  # its keys
    if alone == T:  # as in sampling
        return attend(query, key[:, :, near], value[:, :, near], context)
    mixed = attend(query[:, :, :alone], key[:, :, near], value[:, :, near], context)

    def stretches(x: Tensor, start: int) -> Tensor:
        """[B, H, S, D] -> [B, stretches, H, window, D]"""
        return x[:, :, start:].unflatten(2, (-1, window)).transpose(1, 2)

    def in_pairs(x: Tensor) -> Tensor:
        x = stretches(x, near.stop - window)
        return torch.cat((x[:, :-1], x[:, 1:]), dim=3).flatten(0, 1)

    rest = attend(stretches(query, alone).flatten(0, 1), in_pairs(key), in_pairs(value), context)
    rest = rest.unflatten(0, (B, -1)).transpose(1, 2).flatten(2, 3)  # [B, H, T - alone, D]
    return torch.cat((mixed, rest), dim=2)


def with_history(owner: nn.Module, x: Tensor, count: int, context: Context) -> Tensor:
    """[B, T, C] -> [B, count + T, C]: x after what came before it, or after zeros at the start."""
    if context.cache:
        return context.cache.prepend_history(owner, x, count)
    return F.pad(x, (0, 0, count, 0))


class KVCache:
    """Earlier keys and values don't change when a text grows, so sampling keeps them here.

    It is passed in: the model has no state.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.stored: dict[nn.Module, tuple[Tensor, ...]] = {}
        self.rotation: tuple[Tensor, Tensor] | None = None
        self.followers: list[Followers] = []  # for the Copier: one for each text

    def rotations(self, config: LayerConfig, like: Tensor) -> tuple[Tensor, Tensor]:
        """Those of every position that fits, computed once."""
        self.rotation = self.rotation or rotations(config, self.capacity, like)
        return self.rotation

    def extend(self, owner: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values [B, H, T, D], and return all of them so far."""
        if owner not in self.stored:
            self.stored[owner] = tuple(
                x.new_empty(*x.shape[:2], self.capacity, *x.shape[3:]) for x in (key, value)
            )
        keys, values = self.stored[owner]
        start, count = self.length, key.size(2)
        keys.narrow(2, start, count).copy_(key)
        values.narrow(2, start, count).copy_(value)
        return keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)

    def prepend_history(self, owner: nn.Module, x: Tensor, count: int) -> Tensor:
        """x [B, T, C] after the `count` positions that came before it."""
        (before,) = self.stored.get(owner) or (x.new_zeros(x.size(0), count, x.size(2)),)
        history = torch.cat((before, x), dim=1)
        self.stored[owner] = (history.narrow(1, -count, count),)
        return history

    def add_followers(self, text: Tensor, ngrams: Tensor) -> tuple[Tensor, ...]:
        """As followers_by_sorting, without going over the earlier positions again."""
        self.followers = self.followers or [Followers() for _ in range(text.size(0))]
        rows = zip(self.followers, text.tolist(), ngrams.tolist(), strict=True)
        found = [list(map(row.add, tokens, hashes)) for row, tokens, hashes in rows]  # [B, T, 2 K]
        return text.new_tensor(found).chunk(2, -1)

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order."""
        for owner, tensors in self.stored.items():
            self.stored[owner] = tuple(tensor[rows] for tensor in tensors)
        if self.followers:
            kept = torch.arange(len(self.followers))[rows.cpu()]  # `rows` may be a mask
            self.followers = [self.followers[row].copy() for row in kept.tolist()]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    """Attention.attend in one kernel, as in FlashAttention, which never stores the weights.

    On a GPU or a long context, chargpt puts it in that method's place, once it has seen the two
    agree. So an edit to attention always runs.
    """
    only_the_future = context.causal and context.attn_mask is None and not context.window
    if only_the_future and query.size(2) == key.size(2):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    attn_mask = attention_mask(query, key, context)
    allowed = None if attn_mask is None else ~attn_mask  # in this function of torch's, True shows
    return F.scaled_dot_product_attention(query, key, value, allowed)


auxiliary_losses: ContextVar[list[Tensor]] = ContextVar("auxiliary_losses")  # of a training step


def add_loss(loss: Tensor) -> None:
    """Call this in any `forward`, and training lowers that number too, as with a z-loss."""
    auxiliary_losses.get([]).append(loss)


# Settings: the defaults give the fast form, and configs/classic.toml the textbook one -------------


def setting(
    default: Any, help: str, low: float = 0, high: float = 2**31 - 1, choices: Iterable[str] = ()
) -> Any:
    """A field that is also a flag and a key of config files."""
    metadata = {"help": help, "low": low, "high": high, "choices": choices}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """The sizes and switches of a stack of Transformer blocks. Add a line to add a flag."""

    n_layer: int = setting(4, "The number of blocks.", low=1, high=1024)
    n_head: int = setting(2, "The attention heads in a block. They must divide n_embd.", low=1)
    n_kv_head: int = setting(0, "Heads of keys and values, which the heads share. 0 is n_head.")
    n_embd: int = setting(128, "The width: how many numbers stand for a position.", low=1)
    block_size: int = setting(256, "How many tokens it sees at once.", low=1, high=2**20)
    ffn_dim: int = setting(0, "The feed-forward's width. With 0, ffn_ratio sets it.")
    ffn_ratio: float = setting(4.0, "That width, as a multiple of n_embd.", low=0.1)
    activation: str = setting("relu2", "The feed-forward's activation.", choices=ACTIVATIONS)
    position: Literal["rotary", "learned", "sinusoidal"] = setting("rotary", "How order is shown.")
    rotary_base: float = setting(1000.0, "The larger, the slower rotary positions turn.", low=1)
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm, or LayerNorm.")
    rms_gain: bool = setting(False, "Give RMSNorm a learned gain for each channel.")
    rms_epsilon: float = setting(1e-10, "It keeps RMSNorm from dividing by 0.", low=1e-30, high=1)
    bias: bool = setting(False, "Give biases to the blocks' linear layers and to LayerNorm.")
    attention_bias: bool = setting(True, "With false, attention has no biases, whatever bias says.")
    tie_head: bool = setting(False, "Use the token embedding as the output layer too.")
    dropout: float = setting(0.0, "The share of channels zeroed at random in training.", high=0.95)
    init: Literal["zero", "gpt2"] = setting(
        "zero", "Blocks start by adding nothing, or as GPT-2's."
    )
    qk_norm: bool = setting(True, "Normalise queries and keys.")
    token_shift: bool = setting(True, "Mix the two previous positions into each layer's input.")
    attention_every: int = setting(1, "Only every n-th block of a GPT has attention.", low=1)
    attention_window: int = setting(0, "A GPT attends to this many of the latest tokens. 0 is all.")
    ngram_rows: int = setting(0, "Rows in each table for the last 2 to 5 tokens. 0 is off.")
    wide_ngrams: bool = setting(False, "Make those tables twice as wide, and add them in pairs.")
    word_rows: int = setting(0, "Rows in each table for the last one and two words. 0 is off.")
    copying: bool = setting(False, "Suggest to a GPT what followed the same tokens last time.")
    causal: bool = setting(True, "With false, the model can see the future, and so cheats.")

    @property
    def hidden_dim(self) -> int:
        return self.ffn_dim or max(1, round(self.ffn_ratio * self.n_embd))

    @property
    def causal_window(self) -> int:
        """A model that may see the future sees all of its text."""
        return self.attention_window if self.causal else 0

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")


@dataclass(frozen=True, kw_only=True)
class GPTConfig(LayerConfig):
    """The same, with what the text decides."""

    vocab_size: int
    word_starts: tuple[int, ...] = ()  # the ids that start a word, for Words
