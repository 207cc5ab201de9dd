"""Cutting ids into splits and batches. A batch depends only on the seed and the step."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

IGNORE = -100  # a target that counts in no loss; cross_entropy's default
EOS = 0  # in a pair, the id that starts a target and ends both sides
Item = TypeVar("Item")
Batch = tuple[Any, Tensor]  # inputs (a tensor or a tuple of them) and targets
SCORING_TOKENS = 2048  # in one batch that is scored
POOL_BATCHES = 32  # batches whose examples are sorted by length together


class Ids(Protocol):
    """A long run of ids, such as an array: it can be sliced, and indexed by an array."""

    def __len__(self) -> int: ...

    def __getitem__(self, where: Any, /) -> Any: ...


class Epochs:
    """An endless order of `count` examples: each once, then again in a new order."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed = count, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def take(self, start: int, size: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(start, start + size), self.count)
        for epoch in range(epochs[0], epochs[-1] + 1):
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
            places[epochs == epoch] = self._order[places[epochs == epoch]]
        return places

    def take_similar(self, step: int, size: int, lengths: np.ndarray) -> np.ndarray:
        """A step's examples, of about one length so that little of the batch is padding."""
        batches = max(1, min(POOL_BATCHES, self.count // size))
        pool_number, turn = divmod(step, batches)
        pool = self.take(pool_number * batches * size, batches * size)
        by_length = pool[np.argsort(lengths[pool], kind="stable")].reshape(batches, size)
        return by_length[np.random.default_rng([self.seed, pool_number]).permutation(batches)[turn]]


class Windows:
    """Training windows drawn without replacement, cut at a new offset in each epoch."""

    def __init__(self, ids: Ids, block_size: int, seed: int) -> None:
        self.ids, self.block_size, self.seed = ids, block_size, seed
        self.epochs = Epochs(max(1, len(ids) // block_size - 1), seed)
        self.slack = len(ids) - self.epochs.count * block_size

    def take(self, start: int, size: int) -> np.ndarray:
        """[size, block_size + 1]: the inputs, and one more id for the last target."""
        epochs = np.arange(start, start + size) // self.epochs.count
        offsets = np.array([
            np.random.default_rng([self.seed, epoch, 1]).integers(self.slack)
            for epoch in range(epochs[0], epochs[-1] + 1)
        ])  # fmt: skip
        starts = self.epochs.take(start, size) * self.block_size + offsets[epochs - epochs[0]]
        return self.ids[starts[:, None] + np.arange(self.block_size + 1)]


def scoring_windows(ids: Ids, block_size: int, most: int = 0) -> Iterator[np.ndarray]:
    """Windows whose targets cover ids[1:] once; or an even spread of about `most` targets."""
    starts = range(0, len(ids) - 1, block_size)
    for start in evenly_spaced(starts, most // block_size) if most else starts:
        yield ids[start : start + block_size + 1]


def pad(rows: Sequence[Sequence[int] | np.ndarray], value: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)


def next_token_batch(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    """Each row predicts itself, one step on. Short rows are padded on the right."""
    padded = pad(rows, IGNORE)
    return padded[:, :-1].clamp_min(0), padded[:, 1:].contiguous()


def source_batch(sources: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Sources closed by EOS and padded, and where their real tokens are."""
    padded = pad([[*source, EOS] for source in sources], IGNORE)
    return padded.clamp_min(0), padded != IGNORE


def pair_batch(pairs: Sequence[tuple[list[int], list[int]]]) -> Batch:
    source, valid = source_batch([source for source, _ in pairs])
    inputs, targets = next_token_batch([[EOS, *target, EOS] for _, target in pairs])
    return (source, inputs, valid), targets


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while group := list(islice(iterator, size)):
        yield group


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced."""
    count = min(len(items), max(1, most))
    return [items[index * len(items) // count] for index in range(count)]


# Holding out parts from all through a text, so that validation is not just its last chapter -------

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
