"""Finding the stretches of a sample that its training text has too."""

import math
import re
from collections.abc import Sequence

import numpy as np

from chargpt.corpus.lists import is_list
from chargpt.corpus.stream import code_points

COPY_NATS = 64  # a match counts as a copy from this much unigram information: ~20 English letters
_JUDGED_CHARACTERS = 100_000  # enough to tell a list by
BASE = 0x9E3779B97F4A7C15  # of the hashes
_NO_CHARACTER = 0x110000


class CopyFinder:
    """A character is copied if it lies in a long stretch of the corpus, or in a line of an item.

    It goes by characters, so that the answer is the same whatever the model's tokens are.
    """

    def __init__(self, corpus: str, items: Sequence[str] = ()) -> None:
        self._corpus = code_points(corpus)
        if not items and is_list(corpus[:_JUDGED_CHARACTERS]):  # it was read as running text
            items = [corpus]
        self._lines = {line.strip() for item in items for line in item.split("\n")} - {""}
        shares = np.bincount(self._corpus) / max(1, len(corpus))
        self.span = copy_span(-(shares * np.log(shares.clip(1e-12))).sum())
        self.rule = f"runs of {self.span} or more that occur in {len(corpus):,} training characters"
        self.rule += ", and whole lines of the list" if self._lines else ""

    def copied(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For each text, True at each character that is copied."""
        apart = np.concatenate(
            [[], *(np.append(code_points(text), _NO_CHARACTER) for text in texts)]
        )
        found = copied_positions(apart, self._corpus, self.span)
        masks = np.split(found, np.cumsum([len(text) + 1 for text in texts], dtype=int))
        for text, mask in zip(texts, masks, strict=False):
            for line in re.finditer(".+", text):
                mask[line.start() : line.end()] |= line[0].strip() in self._lines
        return [mask[:-1] for mask in masks[:-1]]

    def share(self, texts: Sequence[str]) -> float:
        """Of their characters, leaving out line breaks."""
        counted = [
            mask[code_points(text) != ord("\n")]
            for text, mask in zip(texts, self.copied(texts), strict=True)
        ]
        return float(sum(map(np.sum, counted)) / max(1, sum(map(len, counted))))

    def wholly_copied(self, texts: Sequence[str]) -> list[bool]:
        return [
            bool(text.strip()) and bool(mask[code_points(text) != ord("\n")].all())
            for text, mask in zip(texts, self.copied(texts), strict=True)
        ]


def copy_span(unigram_loss: float) -> int:
    return min(64, math.ceil(COPY_NATS / max(unigram_loss, 1)))


def copied_positions(sample: np.ndarray, train: np.ndarray, span: int) -> np.ndarray:
    """True at each id of the sample that lies in a run of `span` ids found in the training ids."""
    wanted, known = hashes_of_runs(sample, span), hashes_of_runs(train, span)
    sieve = np.zeros(1 << 20, dtype=bool)  # so that only the few likely matches are sorted
    sieve[wanted >> np.uint64(44)] = True
    copied = np.zeros(len(sample), dtype=bool)
    for start in np.flatnonzero(np.isin(wanted, known[sieve[known >> np.uint64(44)]])):
        copied[start : start + span] = True
    return copied


def hashes_of_runs(ids: np.ndarray, span: int) -> np.ndarray:
    """Of every run of `span` ids, each made from those of two shorter runs that cover it."""
    hashes, covered = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(BASE), 1
    while covered < span:
        reach = min(covered, span - covered)
        hashes = hashes[:-reach] * np.uint64(pow(BASE, covered, 2**64)) + hashes[reach:]
        covered += reach
    return hashes
