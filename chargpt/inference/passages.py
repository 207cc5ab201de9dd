"""The loss of a GPT on runs of ids, one by one or all together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chargpt.corpus.batches import IGNORE, SCORING_TOKENS, Ids, in_groups, next_token_batch
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.inference.scoring import Score, Tally
from chargpt.monitor.progress import with_progress
from chargpt.training.evaluation import evaluating
from chargpt.training.hardware import Hardware


class Passage(NamedTuple):
    ids: Ids  # the first is context, and the others are scored
    unknown: Sequence[str] = ()  # the tokens that have no ids


class _Window(NamedTuple):
    passage: int
    start: int
    length: int  # in targets
    known: int  # of those, how many an earlier window has scored, with more context


class Scorer:
    """Windows start `stride` tokens apart: by default, side by side."""

    def __init__(
        self, model: Any, tokenizer: Tokenizer, mark: int | None, stride: int | None = None
    ) -> None:
        self.model, self.block_size = model, model.config.block_size
        self.vocab_size = tokenizer.vocab_size
        self.spelled = Tally(tokenizer, mark).lengths
        self.stride = self.block_size if stride is None else stride
        if not 1 <= self.stride <= self.block_size:
            raise UserError(
                f"stride must be from 1 to the model's block_size, {self.block_size}, not {stride}."
            )

    def each(self, passages: Sequence[Passage]) -> list[Score]:
        """In order, to be ranked. With an unknown token a loss is inf, and with no token nan."""
        scores = map(self._score, self._sums(passages), (one.unknown for one in passages))
        return [replace(score, loss=math.inf) if score.unknown else score for score in scores]

    def together(self, passages: Sequence[Passage]) -> Score:
        unknown = [token for passage in passages for token in passage.unknown]
        return self._score(self._sums(passages).sum(0), unknown)

    def _score(self, sums: np.ndarray, unknown: Sequence[str]) -> Score:
        nats, tokens, characters = sums.tolist()
        score = Score(
            nats / tokens if tokens else math.nan, int(tokens), characters=int(characters)
        )
        return score.charged_for(unknown, self.vocab_size)

    def greedy_hits(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        """For each id, whether it is the model's first choice after those before it."""
        hits = [np.zeros(len(passage.ids), bool) for passage in passages]
        for group, logits, targets in self._passes(passages):
            for w, row in zip(group, (logits.argmax(-1).cpu() == targets).numpy(), strict=True):
                hits[w.passage][w.start + 1 : w.start + 1 + w.length] |= row[: w.length]
        return hits

    def _sums(self, passages: Sequence[Passage]) -> np.ndarray:
        """[passages, 3]: nats, tokens and characters."""
        sums = np.zeros((len(passages), 3))
        for group, logits, targets in self._passes(passages):
            wanted = targets.flatten().to(self._device)
            nats = F.cross_entropy(logits.flatten(0, 1), wanted, reduction="none")
            counted = (targets != IGNORE).numpy()
            characters = self.spelled[targets.clamp_min(0).numpy()] * counted
            parts = np.stack((nats.cpu().view_as(targets).numpy(), counted, characters), -1)
            np.add.at(sums, [window.passage for window in group], parts.sum(1))
        return sums

    def _passes(
        self, passages: Sequence[Passage]
    ) -> Iterator[tuple[list[_Window], Tensor, Tensor]]:
        """Windows, their logits [B, T, V] and their targets [B, T], of which each comes once."""
        hardware = Hardware(self._device)
        by_length = sorted(range(len(passages)), key=lambda number: -len(passages[number].ids))
        windows = (w for number in by_length for w in self._windows(number, passages[number].ids))
        longest = min(self.block_size, max((len(one.ids) for one in passages), default=1))
        size = max(1, SCORING_TOKENS // max(1, longest))
        count = sum(len(self._starts(passage.ids)) for passage in passages)
        for group in with_progress(in_groups(windows, size), math.ceil(count / size)):
            rows = [passages[w.passage].ids[w.start : w.start + w.length + 1] for w in group]
            inputs, targets = next_token_batch(rows)
            known = torch.tensor([window.known for window in group])
            targets[torch.arange(targets.size(1)) < known[:, None]] = IGNORE
            with evaluating(self.model), hardware.forward_pass():
                logits = self.model(inputs.to(self._device)).float()
            yield group, logits, targets

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _starts(self, ids: Ids) -> range:
        """The last window is the first that reaches the end."""
        beyond_the_first = max(0, len(ids) - 1 - self.block_size)
        return range(0, beyond_the_first + self.stride if len(ids) > 1 else 0, self.stride)

    def _windows(self, number: int, ids: Ids) -> Iterator[_Window]:
        for start in self._starts(ids):
            length = min(self.block_size, len(ids) - 1 - start)
            yield _Window(number, start, length, self.block_size - self.stride if start else 0)
