"""The options of sampling, and the tokens that they rule out."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from chargpt.errors import UserError
from chargpt.sample import TEMPERATURE

COLDEST, HOTTEST = 1e-6, 1e30  # temperatures: under one is greedy, and over the other overflows
LONGEST_RUN = 1000


@dataclass(frozen=True)
class Sampling:
    temperature: float = TEMPERATURE  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0  # 1 is off
    min_p: float = 0.0  # 0 is off
    no_repeat: int = 0  # 0 is off; see bans.py

    def __post_init__(self) -> None:
        rules = {
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top_k must be 0 (off) or more": self.top_k >= 0,
            "top_p must be above 0 and at most 1 (off)": 0 < self.top_p <= 1,
            "min_p must be from 0 (off) to 1": 0 <= self.min_p <= 1,
            f"no_repeat must be from 0 (off) to {LONGEST_RUN}": 0 <= self.no_repeat <= LONGEST_RUN,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError("; ".join(broken) + ".")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_k == 1 or self.min_p == 1

    def adjust(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The hook of sample.py's loop: top-k, then top-p and min-p. The likeliest token stays."""
        if self.temperature < COLDEST:
            return _only(logits, logits.argmax(-1, keepdim=True))
        if 0 < self.top_k < logits.size(-1):
            logits = _only(logits, logits.topk(self.top_k).indices)
        if self.top_p < 1:
            ranked, order = logits.softmax(-1).sort(-1, descending=True)
            surplus = ranked.cumsum(-1) - ranked >= self.top_p  # those before it are enough
            surplus[..., 0] = False
            logits = logits.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)
        if self.min_p:
            lowest = logits.amax(-1, keepdim=True) + math.log(self.min_p)
            logits = logits.masked_fill(logits < lowest, -math.inf)
        return logits


def _only(logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.full_like(logits, -math.inf).scatter(-1, tokens, logits.gather(-1, tokens))
