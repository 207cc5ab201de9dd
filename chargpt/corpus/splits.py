"""Holding out parts from all through a text, so that validation is not just its last chapter."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from chargpt.corpus.batches import Ids

Span = tuple[int, int]

FEWEST_DOCUMENTS = 2  # held out: a single one would not be spread at all
MOST_PIECES = 10_000  # more documents than this are taken in runs
PASSAGES, SHORTEST_PASSAGE = 20, 400


class Excerpts:
    """Spans of an array, read as if they were joined. The array may stay on disk."""

    def __init__(self, ids: Ids, spans: Sequence[Span]) -> None:
        self.ids = ids
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        self._joints = np.concatenate(([0], (ends - starts).cumsum()))
        self._shifts = starts - self._joints[:-1]

    def __len__(self) -> int:
        return int(self._joints[-1])

    def __getitem__(self, where: Any, /) -> np.ndarray:
        places = np.arange(*where.indices(len(self))) if isinstance(where, slice) else where
        return self.ids[places + self._shifts[np.searchsorted(self._joints, places, "right") - 1]]


def divided(ids: Ids, held: Sequence[Span]) -> tuple[Excerpts, Excerpts]:
    """What lies outside the spans, and what lies in them."""
    return Excerpts(ids, gaps(held, len(ids))), Excerpts(ids, held)


def gaps(spans: Sequence[Span], length: int) -> list[Span]:
    """What lies before, between and after them."""
    edges = [0, *(edge for span in spans for edge in span), length]
    return list(pairwise(edges))[::2]


def spread_documents(ends: np.ndarray, fraction: float) -> list[Span]:
    """Whole documents at even intervals, or none if they can't make up about that fraction."""
    if not len(ends):
        return []
    cuts = [0, *ends[: -1 : 1 + len(ends) // MOST_PIECES].tolist(), int(ends[-1])]
    documents = [(start, end) for start, end in pairwise(cuts) if start < end]
    wanted, stride = fraction * cuts[-1], max(2, round(1 / fraction))

    def miss(held: list[Span]) -> float:
        return abs(sum(end - start for start, end in held) - wanted)

    choices = (documents[first::stride] for first in range(min(stride, len(documents))))
    held = min((held for held in choices if len(held) >= FEWEST_DOCUMENTS), key=miss, default=[])
    return held if miss(held) <= wanted / 2 else []


def spread_passages(ids: np.ndarray, line_break: int | None, fraction: float) -> list[Span]:
    """The middle of each of some equal sections, in whole lines where lines are short enough."""
    count = min(PASSAGES, max(1, int(len(ids) * fraction / SHORTEST_PASSAGE)))
    section = len(ids) / count
    reach = int(section * min(fraction, 1 - fraction) / 3)

    def line_start(place: float) -> int:
        first = int(place)
        breaks = np.flatnonzero(ids[first : first + reach] == line_break)
        return first + int(breaks[0]) + 1 if len(breaks) else first

    middles, half = ((index + 0.5) * section for index in range(count)), section * fraction / 2
    return [(line_start(middle - half), line_start(middle + half)) for middle in middles]
