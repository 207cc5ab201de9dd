"""Finding the stretches of a sample that its training text has too."""

import math

import numpy as np

COPY_NATS = 64  # a match counts as a copy from this much unigram information: ~20 English letters
MOST_CORPUS_TOKENS = 20_000_000  # searched for copies, and counted for the baselines
_BASE = 0x9E3779B97F4A7C15


def copy_span(unigram_loss: float) -> int:
    return min(64, math.ceil(COPY_NATS / max(unigram_loss, 1)))


def copied_share(samples: list[list[int]], train: np.ndarray) -> float:
    """How much of these samples lies in long stretches that the training ids have too."""
    shares = np.bincount(train) / len(train)
    span = copy_span(-(shares * np.log(shares.clip(1e-12))).sum())
    apart = np.array([i for ids in samples for i in (*ids, len(shares))])  # no id of the text
    return copied_positions(apart, train, span).sum() / max(1, len(apart) - len(samples))


def copied_positions(sample: np.ndarray, train: np.ndarray, span: int) -> np.ndarray:
    """True at each id of the sample that lies in a run of `span` ids found in the training ids."""
    wanted, known = _hashes(sample, span), _hashes(train, span)
    sieve = np.zeros(1 << 20, dtype=bool)  # so that only the few likely matches are sorted
    sieve[wanted >> np.uint64(44)] = True
    copied = np.zeros(len(sample), dtype=bool)
    for start in np.flatnonzero(np.isin(wanted, known[sieve[known >> np.uint64(44)]])):
        copied[start : start + span] = True
    return copied


def _hashes(ids: np.ndarray, span: int) -> np.ndarray:
    """Of every run of `span` ids, each made from those of two shorter runs that cover it."""
    hashes, covered = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(_BASE), 1
    while covered < span:
        reach = min(covered, span - covered)
        hashes = hashes[:-reach] * np.uint64(pow(_BASE, covered, 2**64)) + hashes[reach:]
        covered += reach
    return hashes
