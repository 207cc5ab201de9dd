"""From logits to the next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from chargpt.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0  # 1 is off
    min_p: float = 0.0  # 0 is off

    def __post_init__(self) -> None:
        rules = {
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top_k must be 0 (off) or more": self.top_k >= 0,
            "top_p must be above 0 and at most 1 (off)": 0 < self.top_p <= 1,
            "min_p must be from 0 (off) to 1": 0 <= self.min_p <= 1,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError("; ".join(broken) + ".")


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """[B, V] -> [B, V]: temperature, then top-k, top-p and min-p. The likeliest token survives."""
    if sampling.temperature < 1e-6:
        return torch.zeros_like(logits).scatter(-1, logits.argmax(-1, keepdim=True), 1.0)
    if 0 < sampling.top_k < logits.size(-1):
        kept, where = logits.topk(sampling.top_k)
        logits = torch.full_like(logits, -math.inf).scatter(-1, where, kept)
    shares = (logits / min(sampling.temperature, 1e30)).softmax(-1)
    if sampling.top_p == 1 and sampling.min_p == 0:
        return shares
    if sampling.top_p < 1:
        ranked, order = shares.sort(-1, descending=True)
        surplus = ranked.cumsum(-1) - ranked >= sampling.top_p  # those before it are enough
        surplus[..., 0] = False
        shares = shares.scatter(-1, order, ranked.masked_fill(surplus, 0))
    shares = shares.masked_fill(shares < sampling.min_p * shares.amax(-1, keepdim=True), 0)
    return shares / shares.sum(-1, keepdim=True)


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """[B, V] -> [B, 1]. Drawn on the CPU, so that a seed means the same on every device."""
    # Moved and then cast: on MPS, both in one call turn half precision into garbage.
    running = probabilities(logits.cpu().float(), sampling).cumsum(-1)
    # Faster than multinomial. A point in (0, total] can't land on a token that has no share.
    points = (1 - torch.rand(len(running), 1, generator=generator)) * running[:, -1:]
    return torch.searchsorted(running, points)
