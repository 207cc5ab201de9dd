"""The arithmetic that other programs, and the page's engine, do with a GPT's weights.

It is that of the unedited model.py, and is written out here on purpose, so that no edit changes
it. Before weights leave for such a program, its logits are compared with the real model's.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chargpt import parity
from chargpt.errors import UserError
from chargpt.settings import Settings

TOLERANCE = 1e-4  # the two do nearly the same operations, on one machine
BLOWN_UP = (
    "Training has blown this model's weights up so far that rounding alone changes what it "
    "computes, so no other program can run it. Train again with a lower --learning-rate."
)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "swiglu": F.silu,
}
PRIME, LONGEST_WORDS, COPY_LENGTHS = 2**31 - 1, 24, (1, 2, 3, 5, 8, 16)
MULTIPLIERS = [850_186_241, 612_483_799, 982_451_653, 715_225_739]
MULTIPLIERS += [533_000_401 * 48271**power % PRIME for power in range(LONGEST_WORDS - 4)]
Stages = Iterator[tuple[str, Tensor]]  # each module's name in model.py, and its output


@dataclass(frozen=True)
class StockGPT:
    """A gain, bias, gate, token shift or attention is used wherever its weights are."""

    settings: Settings
    weights: Mapping[str, Tensor]

    @torch.no_grad()
    def difference(self, model: nn.Module) -> str | None:
        """Where the real model computes something else, in words; or None."""
        if self.settings.activation not in ACTIVATIONS:
            return f"its activation, {self.settings.activation}, is a new one"
        ids = parity.trial_ids(model)
        logits = model(ids)
        try:
            if not (distance := parity.mismatch(self.logits(ids), logits, TOLERANCE)):
                return None
        except KeyError as error:
            return f"it has no {error.args[0]}"
        except (RuntimeError, ValueError, IndexError):
            return "its weights have other shapes"
        self.require_stable(ids, TOLERANCE / 4)
        where = self._parting(model, ids)
        return f"it computes something else {where}, and logits differ by up to {distance:.2g}"

    @torch.no_grad()
    def require_stable(self, ids: Tensor, tolerance: float) -> None:
        """With huge weights, rounding alone parts two right programs. No edit is to blame then."""
        exact = replace(self, weights={name: w.double() for name, w in self.weights.items()})
        if parity.mismatch(self.logits(ids).double(), exact.logits(ids), tolerance):
            raise UserError(BLOWN_UP)

    def logits(self, ids: Tensor) -> Tensor:
        for _, output in self._stages(ids):
            last = output
        return last

    def _parting(self, model: nn.Module, ids: Tensor) -> str:
        """The first module whose output differs."""
        modules, outputs = dict(model.named_modules()), {}

        def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            outputs[name] = output.clone() if isinstance(output, Tensor) else None

        with ExitStack() as hooks:
            for name, _ in self._stages(ids[:, :1]):
                if name in modules:
                    hooks.enter_context(modules[name].register_forward_hook(partial(keep, name)))
            model(ids)
        for name, ours in self._stages(ids):
            theirs = outputs.get(name)
            if theirs is not None and (
                theirs.shape != ours.shape or parity.mismatch(ours, theirs, TOLERANCE)
            ):
                return f"in or just before {name} ({type(modules[name]).__name__})"
        return "in its last steps"

    def _stages(self, ids: Tensor) -> Stages:
        yield "embedding", (x := self._embedding(ids))
        if self.settings.ngram_rows:
            yield "ngrams", (ngrams := self._ngrams(ids))
            x = x + ngrams
        if self.settings.word_rows:
            yield "words", (words := self._words(ids))
            x = x + words
        if self.settings.copying:
            last, before = _guesses(ids)
            flags = torch.cat((last >= 0, before >= 0, (before >= 0) & (before == last)), -1)
            yield "copier", (evidence := flags.to(x) @ self.weights["copier.evidence"])
            x = x + evidence
        for index in range(self.settings.n_layer):
            for kind, layer in (
                ("attention", self._attention),
                ("feed_forward", self._feed_forward),
            ):
                name = f"blocks.{index}.{kind}"
                if kind == "feed_forward" or f"{name}.qkv.weight" in self.weights:
                    yield f"{name}_norm", (inputs := self._norm(f"{name}_norm", x))
                    yield name, (added := layer(name, self._shifted(name, inputs)))
                    x = x + added
            yield f"blocks.{index}", x
        yield "norm", (x := self._norm("norm", x))
        head = self.weights.get("head.weight", self.weights["embedding.tokens.weight"])
        yield "head", (logits := F.linear(x, head))
        if self.settings.copying:
            lift, slope = F.linear(x, self.weights["copier.trust"]).chunk(2, -1)
            boosts = (lift - slope * logits.gather(-1, last.clamp_min(0)) / 4) * (last >= 0)
            yield "copier.boost", logits.scatter_add(-1, last.clamp_min(0), boosts)

    def _embedding(self, ids: Tensor) -> Tensor:
        x = self.weights["embedding.tokens.weight"][ids]
        _, length, width = x.shape
        if self.settings.position == "learned":
            return x + self.weights["embedding.positions.weight"][:length]
        if self.settings.position == "sinusoidal":
            channel = torch.arange(width)
            angle = torch.arange(length)[:, None] * 10000.0 ** (-(channel // 2 * 2) / width)
            return x + torch.where(channel % 2 == 1, angle.cos(), angle.sin())
        return x

    def _ngrams(self, ids: Tensor) -> Tensor:
        width, wide = self.settings.n_embd, self.settings.wide_ngrams
        rows, part = self.settings.ngram_rows, math.ceil(width / (2 if wide else 4))
        tables = self.weights["ngrams.tables.weight"].view(4, rows, part)
        two, three, four, five = (tables[n - 2, _hash(ids, n) % rows] for n in (2, 3, 4, 5))
        parts = (two + four, three + five) if wide else (two, three, four, five)
        return torch.cat(parts, -1)[..., :width]

    def _words(self, ids: Tensor) -> Tensor:
        width, rows = self.settings.n_embd, self.settings.word_rows
        tables = self.weights["words.tables.weight"].view(2, rows, math.ceil(width / 2))
        totals, passed = torch.zeros(2, *ids.shape, dtype=torch.long), torch.zeros(ids.shape)
        for back, multiplier in enumerate(MULTIPLIERS):
            token = _back(ids, back)
            totals += token * multiplier * torch.stack((passed < 1, passed < 2))
            passed = passed + self.weights["words.starts"][token]
        one, two = (tables[n, totals[n] % PRIME % rows] for n in (0, 1))
        return torch.cat((one, two), -1)[..., :width]

    def _shifted(self, name: str, x: Tensor) -> Tensor:
        if (shares := self.weights.get(f"{name}.shift.weight")) is None:
            return x
        taps = shares.view(-1, 1, 1, x.size(-1))
        windows = F.pad(x, (0, 0, len(taps) - 1, 0)).unfold(1, len(taps), 1).movedim(-1, 0)
        return (windows * taps).sum(0)

    def _attention(self, name: str, x: Tensor) -> Tensor:
        heads, shared = self.settings.n_head, self.settings.n_kv_head or self.settings.n_head
        projected = self._linear(f"{name}.qkv", x).unflatten(-1, (-1, x.size(-1) // heads))
        query, key, value = projected.transpose(1, 2).split((heads, shared, shared), 1)
        query, key = self._placed(query), self._placed(key)
        causal, window, near = self.settings.causal, self.settings.attention_window, None
        if causal and window:
            near = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril().triu(1 - window)
        mixed = F.scaled_dot_product_attention(
            query, key, value, near, is_causal=causal and not window, enable_gqa=shared < heads
        )
        return self._linear(f"{name}.out", mixed.transpose(1, 2).flatten(2))

    def _placed(self, x: Tensor) -> Tensor:
        """Queries or keys, after their norm and their rotation."""
        if self.settings.qk_norm:
            x = F.rms_norm(x, x.shape[-1:], eps=self.settings.rms_epsilon)
        if self.settings.position != "rotary":
            return x
        first, second = x.chunk(2, -1)
        half = first.size(-1)
        speed = self.settings.rotary_base ** torch.linspace(0, 1 / half - 1, half)
        angle = torch.arange(x.size(2))[:, None] * speed
        cos, sin = angle.cos(), angle.sin()
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def _feed_forward(self, name: str, x: Tensor) -> Tensor:
        hidden = ACTIVATIONS[self.settings.activation](self._linear(f"{name}.up", x))
        if f"{name}.gated.weight" in self.weights:
            hidden = hidden * self._linear(f"{name}.gated", x).view(hidden.shape)
        return self._linear(f"{name}.out", hidden)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = self.weights.get(f"{name}.weight"), self.weights.get(f"{name}.bias")
        if self.settings.norm == "layer":
            return F.layer_norm(x, x.shape[-1:], gain, bias, 1e-5)
        x = F.rms_norm(x, x.shape[-1:], gain, self.settings.rms_epsilon)
        return x if bias is None else x + bias.view(x.size(-1))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))


def _back(ids: Tensor, back: int) -> Tensor:
    """The id this far before each position, plus 1; or 0 before the text."""
    return F.pad(ids + 1, (back, 0))[:, : ids.size(1)]


def _hash(ids: Tensor, length: int) -> Tensor:
    terms = [_back(ids, back) * MULTIPLIERS[back] for back in range(length)]
    return torch.stack(terms).sum(0) % PRIME


def _guesses(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, T, K]: what followed an n-gram last time, and the time before; or -1."""
    found = []
    for length in COPY_LENGTHS:
        for text, hashes in zip(ids.tolist(), _hash(ids, length).tolist(), strict=True):
            followers: dict[int, tuple[int, int]] = {}
            for key, following in zip(hashes, [*text[1:], -1], strict=True):
                found.append(followers.get(key, (-1, -1)))
                followers[key] = following, found[-1][0]
    last, before = torch.tensor(found).view(-1, *ids.shape, 2).permute(3, 1, 2, 0)
    return last, before
