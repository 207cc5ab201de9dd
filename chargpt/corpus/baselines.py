"""The loss that counting alone reaches: what a model has to beat."""

import numpy as np


def ngram_losses(train: np.ndarray, validation: np.ndarray, vocab_size: int) -> dict[str, float]:
    """Counted on the training ids, with one pseudo-count, and scored on the validation ids."""
    train, validation = train.astype(np.int64), validation.astype(np.int64)
    counts = np.bincount(train, minlength=vocab_size)
    unigram = (counts + 1) / (len(train) + vocab_size)
    pairs, pair_counts = np.unique(train[:-1] * vocab_size + train[1:], return_counts=True)
    before, after = validation[:-1], validation[1:]
    wanted = before * vocab_size + after
    found = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    seen = np.where(pairs[found] == wanted, pair_counts[found], 0)
    bigram = (seen + unigram[after]) / (counts[before] + 1)
    return {"unigram": -np.log(unigram[after]).mean(), "bigram": -np.log(bigram).mean()}
