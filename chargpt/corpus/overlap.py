"""How much of a validation split is in the training split too, whatever put it there."""

from collections.abc import Iterable, Sequence

import numpy as np

from chargpt.corpus.batches import spread
from chargpt.corpus.encoded import CodedText

BLOCK = 32  # characters. Any stretch twice as long that both splits have is found
SHORTEST_LINE = 20  # a shorter one, such as a speaker's name, comes again by nature
PASSAGE, PASSAGES = 1 << 14, 8  # of the validation text, which stand for a longer one
CHUNK = 1 << 20
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=BLOCK, dtype=np.uint64)


def seen_items(train: Iterable[str], validation: Sequence[str]) -> float:
    """The share of the items that training has, but for letter case and spacing."""
    wanted = list(map(_plain, validation))
    seen = set(wanted).intersection(map(_plain, train))
    return sum(item in seen for item in wanted) / max(1, len(wanted))


def seen_text(train: CodedText, validation: CodedText) -> float:
    """The share of the characters that lie in a line or a long stretch that training has."""
    starts = spread(range(0, len(validation), PASSAGE), PASSAGES)
    table = _table(validation.alphabet)
    text = np.concatenate([table[validation.ids[start : start + PASSAGE]] for start in starts])
    if len(text) < BLOCK:
        return 0.0
    stretches = np.lib.stride_tricks.sliding_window_view(text, BLOCK) @ _WEIGHTS
    lines, lengths = _lines(text)

    # Training is cut into blocks, and only validation is tried at every place: that is far quicker.
    wanted, found, table = np.unique(np.append(stretches, lines)), [], _table(train.alphabet)
    for start in range(0, len(train), CHUNK):
        chunk = table[train.ids[start : start + CHUNK]]
        blocks = chunk[: len(chunk) // BLOCK * BLOCK].reshape(-1, BLOCK) @ _WEIGHTS
        hashes = np.append(blocks, _lines(chunk)[0])
        found.append(np.unique(hashes[wanted[wanted.searchsorted(hashes) % len(wanted)] == hashes]))
    known = np.concatenate([wanted[:0], *found])
    in_a_stretch = np.convolve(np.isin(stretches, known), np.ones(BLOCK)) > 0
    in_a_line = np.repeat(np.isin(lines, known) & (lengths > SHORTEST_LINE), lengths)
    return float((in_a_stretch | in_a_line).mean())


def _table(alphabet: Sequence[str]) -> np.ndarray:
    """A well-mixed number for each character, the same for both its cases. A line break's is 0."""
    codes = np.array([ord(character.lower()[0]) ^ ord("\n") for character in alphabet], np.uint64)
    mixed = codes * _WEIGHTS[0]
    return (mixed ^ (mixed >> np.uint64(29))) * (_WEIGHTS[1] | np.uint64(1))


def _lines(text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's hash, made of its neighbouring pairs, and its length with its break."""
    starts = np.append(0, np.flatnonzero(text[:-1] == 0) + 1)
    pairs = np.append(text[:-1] * (text[1:] >> np.uint64(7)), np.uint64(0))
    return np.add.reduceat(pairs, starts), np.diff(starts, append=len(text))


def _plain(item: str) -> str:
    return " ".join(item.casefold().split())
