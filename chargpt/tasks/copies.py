"""What a validation split has copied from the training text."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from chargpt.corpus.batches import Item, Span, gaps
from chargpt.corpus.stream import CodedText
from chargpt.inference.copying import BASE, hashes_of_runs

# Finding the passages of a validation text that a model has been trained on -----------------------
# Texts are compared by the hashes of their shingles, which are their stretches of one length, and
# of their lines. Letter case, spacing, quotes and dashes don't count, as editions differ in those.

SHINGLE, SHORTEST_SHINGLE = 200, 32  # characters that count: about forty words of English
# A passage that training has this often, and that is no longer than a header, is a formula.
FORMULA_TIMES, LONGEST_FORMULA = 5, 600
# Some short lines come again in any text. This share of them means that records are there twice.
SHORTEST_LINE, NOTABLE_LINES = 20, 0.3
MOST_SHINGLES = 1_000_000  # of a longer validation text, a sample is looked up
STORED_ONE_IN = 640  # of a text's shingles stand for it where the text itself can't
UNCOUNTED = "\"'`‘’“”_-–—.…"
CHUNK, OVERLAP = 1 << 17, 1 << 11
MOST_CORPUS_TOKENS = 20_000_000  # searched for copies, and counted for the baselines


class Overlap(NamedTuple):
    copies: list[Span]
    share: float  # of the text that training has, formulas included
    is_repetitive: bool = False  # training has most of that many times, as with a toy pattern

    @classmethod
    def of(cls, copies: list[Span], size: int) -> "Overlap":
        return cls(copies, size_of(copies) / max(1, size))


class _Pieces(NamedTuple):
    hashes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def where(self, chosen: np.ndarray) -> "_Pieces":
        return _Pieces(*(column[chosen] for column in self))


def find_copies(train: CodedText, validation: CodedText) -> Overlap:
    length = min(SHINGLE, max(SHORTEST_SHINGLE, len(validation) // 3))
    one_in = 1 + len(validation) // MOST_SHINGLES
    shingles, lines = map(_joined, zip(*_pieces(validation, length, one_in), strict=True))
    counters = _Counter(shingles.hashes), _Counter(lines.hashes)
    for found in _pieces(train, length, one_in, counters[0].sieve):
        for counter, pieces in zip(counters, found, strict=True):
            counter.add(pieces.hashes)

    times = counters[0].times()
    shared = shingles.where(times > 0)
    passages = _spans(shared, gap=8 * (one_in - 1))
    copies = [(start, end) for start, end in passages if end - start > LONGEST_FORMULA]
    # What lies between two copies, and is shorter than a shingle, is a copy with a word changed.
    copies += _spans(shingles.where((times > 0) & (times < FORMULA_TIMES)), gap=length)
    is_repetitive = bool((times >= FORMULA_TIMES).sum() > len(times) / 2)
    times = counters[1].times()
    repeated = _spans(lines.where((times > 0) & (times < FORMULA_TIMES)), gap=1)
    if size_of(repeated) < NOTABLE_LINES * len(validation):
        repeated = []
    share = size_of(merged(passages + repeated)) / max(1, len(validation))
    return Overlap(merged(copies + repeated), share, is_repetitive)


def stored_hashes(text: CodedText, one_in: int = STORED_ONE_IN) -> np.ndarray:
    """Enough of them to know the text's long passages again, but not its formulas."""
    shingles = _joined(found for found, _ in _pieces(text, SHINGLE, one_in))
    hashes, times = np.unique(_shortened(shingles.hashes), return_counts=True)
    return hashes[times < FORMULA_TIMES]


def find_stored_copies(stored: np.ndarray, text: CodedText, one_in: int = STORED_ONE_IN) -> Overlap:
    size = len(text)
    shingles = _joined(found for found, _ in _pieces(text, SHINGLE, one_in))
    known = shingles.where(np.isin(_shortened(shingles.hashes), stored))
    # One short hash may match by chance. Two that are close together don't.
    spans = _spans(known, gap := 8 * one_in)
    counts = np.diff(known.starts.searchsorted([*(start for start, _ in spans), size]))
    copies = merged(
        (0 if start < gap else start - one_in, size if end > size - gap else end + one_in)
        for (start, end), count in zip(spans, counts, strict=True)
        if count > 1
    )
    return Overlap.of(copies, size)


def alike_items(train: Iterable[str], validation: Sequence[str]) -> np.ndarray:
    """Which items training has, but for letter case and spacing."""
    wanted = list(map(_plain, validation))
    seen = set(wanted).intersection(map(_plain, train))
    return np.array([item in seen for item in wanted], bool)


def mostly_covered(items: Sequence[str], copies: Sequence[Span]) -> np.ndarray:
    """Which items lie mostly in these spans of the text that has each on a new line."""
    edges = np.cumsum([0, *(len(item) + 1 for item in items)])
    covered = np.zeros(edges[-1], bool)
    for start, end in copies:
        covered[start:end] = True
    return np.add.reduceat(covered, edges[:-1], dtype=np.int64) > np.diff(edges) / 2


def item_overlap(is_copy: np.ndarray) -> Overlap:
    return Overlap.of(merged((n, n + 1) for n in np.flatnonzero(is_copy).tolist()), len(is_copy))


def outside(items: Sequence[Item], spans: Sequence[Span]) -> list[Item]:
    return [item for start, end in gaps(spans, len(items)) for item in items[start:end]]


def within(spans: Sequence[Span], parts: Sequence[Span]) -> list[Span]:
    """Where spans of a text fall, once those parts of it are joined. Both are in order."""
    found, offset = [], 0
    for first, last in parts:
        for start, end in spans[bisect_right(spans, first, key=itemgetter(1)) :]:
            if start >= last:
                break
            found.append((offset + max(start, first) - first, offset + min(end, last) - first))
        offset += last - first
    return merged(found)


def merged(spans: Iterable[Span]) -> list[Span]:
    starts, ends = np.array(sorted(spans), np.int64).reshape(-1, 2).T
    return _spans(_Pieces(starts, starts, ends))


def size_of(spans: Iterable[Span]) -> int:
    return sum(end - start for start, end in spans)


class _Counter:
    """How often each of some hashes turns up among others."""

    def __init__(self, wanted: np.ndarray) -> None:
        self._distinct, self._places = np.unique(wanted, return_inverse=True)
        self._counts = np.zeros(len(self._distinct), np.int64)
        self.sieve = np.zeros(1 << 23, bool)  # so that only the few likely ones are searched for
        self.sieve[_slots(wanted)] = True

    def add(self, hashes: np.ndarray) -> None:
        likely = hashes[self.sieve[_slots(hashes)]]
        places = self._distinct.searchsorted(likely).clip(max=len(self._distinct) - 1)
        np.add.at(self._counts, places[self._distinct[places] == likely], 1)

    def times(self) -> np.ndarray:
        return self._counts[self._places]


def _pieces(
    text: CodedText, length: int, one_in: int, sieve: np.ndarray | None = None
) -> Iterator[tuple[_Pieces, _Pieces]]:
    """For each chunk of the text: one in so many of its shingles, and its long lines."""
    numbers = np.array(list(map(_number, text.alphabet)), np.uint64)
    is_break, (powers, inverses) = np.array([c == "\n" for c in text.alphabet], bool), _powers()
    for first in range(0, max(1, len(text)), CHUNK):
        ids = text.ids[first : first + CHUNK + OVERLAP]
        places = np.flatnonzero(numbers.take(ids) != 0)
        # The hash of any stretch is the difference between two of these sums, scaled back.
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(numbers.take(ids[places]) * powers[: len(places)], out=sums[1:])
        count = max(0, min(len(sums) - length, int(places.searchsorted(CHUNK))))
        hashes = (sums[length : length + count] - sums[:count]) * inverses[:count]
        wanted = hashes <= np.uint64((2**64 - 1) // one_in)
        starts = np.flatnonzero(wanted if sieve is None else wanted & sieve.take(_slots(hashes)))
        shingles = hashes[starts], first + places[starts], first + places[starts + length - 1] + 1

        breaks = np.concatenate(([0], np.flatnonzero(is_break.take(ids)) + 1, [len(ids)]))
        edges = places.searchsorted(breaks)
        lines = np.flatnonzero((np.diff(edges) >= SHORTEST_LINE) & (breaks[:-1] <= CHUNK))
        hashes = (sums[edges[lines + 1]] - sums[edges[lines]]) * inverses[edges[lines]]
        yield _Pieces(*shingles), _Pieces(hashes, first + breaks[lines], first + breaks[lines + 1])


def _number(character: str) -> int:
    """A well-mixed one, the same for both its cases. 0 is for a character that does not count."""
    if character.isspace() or character in UNCOUNTED:
        return 0
    mixed = (ord(character.lower()[0]) + 1) * BASE % 2**64
    return (mixed ^ mixed >> 29) * BASE % 2**64


@cache
def _powers() -> tuple[np.ndarray, ...]:
    bases = BASE, pow(BASE, -1, 2**64)
    return tuple(np.full(CHUNK + OVERLAP + 1, base, np.uint64).cumprod() for base in bases)


def _slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes.view(np.int64) >> 20) & (1 << 23) - 1


def _shortened(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(24)).astype(np.int32)


def _joined(pieces: Iterable[_Pieces]) -> _Pieces:
    return _Pieces(*map(np.concatenate, zip(*pieces, strict=True)))


def _spans(pieces: _Pieces, gap: int = 0) -> list[Span]:
    """What pieces cover, if they are in order. A gap of up to this length is covered too."""
    if not len(pieces.starts):
        return []
    reach = np.maximum.accumulate(pieces.ends)
    is_first = np.append(True, pieces.starts[1:] > reach[:-1] + gap)
    starts, ends = pieces.starts[is_first], reach[np.roll(is_first, -1)]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _plain(item: str) -> str:
    return " ".join(item.casefold().split())


def novelty(ids: np.ndarray) -> float:
    """The share of a text that is no copy of an earlier passage of it."""
    hashes = np.sort(hashes_of_runs(ids, SHINGLE))
    return 1 - int(np.count_nonzero(hashes[1:] == hashes[:-1])) / max(1, len(hashes))
