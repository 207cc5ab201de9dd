"""Cutting ids into batches. A batch depends on the seed and the step alone, so runs resume."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

IGNORE = -100  # a target that counts in no loss; cross_entropy's default
END = 0  # in a pair, the id that starts a target and ends both sides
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
    for start in spread(starts, most // block_size) if most else starts:
        yield ids[start : start + block_size + 1]


def pad(rows: Sequence[Sequence[int] | np.ndarray], value: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)


def next_token_batch(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    """Each row predicts itself, one step on. Short rows are padded on the right."""
    return one_place_on(pad(rows, IGNORE))


def one_place_on(padded: Tensor) -> tuple[Tensor, Tensor]:
    """For validation, which must not follow an edit to the batches of train.py."""
    return padded[:, :-1].clamp_min(0), padded[:, 1:].contiguous()


def source_batch(sources: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Sources closed by END and padded, and where their real tokens are."""
    padded = pad([[*source, END] for source in sources], IGNORE)
    return padded.clamp_min(0), padded != IGNORE


def pair_batch(pairs: Sequence[tuple[list[int], list[int]]]) -> Batch:
    source, valid = source_batch([source for source, _ in pairs])
    inputs, targets = next_token_batch([[END, *target, END] for _, target in pairs])
    return (source, inputs, valid), targets


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while group := list(islice(iterator, size)):
        yield group


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced."""
    count = min(len(items), max(1, most))
    return [items[index * len(items) // count] for index in range(count)]
