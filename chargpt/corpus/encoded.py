"""A split of a corpus on its way to a tokenizer, and the ids that come back."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chargpt.corpus.batches import Ids, spread
from chargpt.corpus.copying import code_points
from chargpt.corpus.stream import CACHE_FROM
from chargpt.files import cache_folder

PASSAGE = 1 << 16  # characters
LAST_WORD = re.compile(r"(?s).*\S(?=\s)")  # no subword runs on past the end of one


@dataclass(frozen=True)
class CodedText:
    """Characters, as indices into an alphabet. They may stay on disk."""

    ids: Ids
    alphabet: Sequence[str]

    @classmethod
    def of(cls, text: str) -> "CodedText":
        codes = code_points(text)
        present = np.flatnonzero(np.bincount(codes))
        table = np.zeros(0x110000, np.min_scalar_type(len(present)))
        table[present] = np.arange(len(present))
        return cls(table[codes], list(map(chr, present)))

    def __len__(self) -> int:
        return len(self.ids)

    def passages(self, most: int = 0) -> Iterator[str]:
        """The text in pieces; with `most`, evenly spaced ones of about that many characters."""
        codes = np.array([ord(character) for character in self.alphabet], "<u4")
        starts = range(0, len(self), PASSAGE)
        return ending_at_words(
            codes[self.ids[start : start + PASSAGE]].tobytes().decode("utf-32-le")
            for start in (spread(starts, most // PASSAGE) if most else starts)
        )


def passages_of(text: str) -> Iterator[str]:
    return ending_at_words(text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE))


def ending_at_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where encoding the pieces apart changes no token."""
    held = ""
    for chunk in chunks:
        if len(held) > PASSAGE // 2:
            end = match.end() if (match := LAST_WORD.match(held)) else len(held)
            yield held[:end]
            held = held[end:]
        held += chunk
    yield held


@dataclass(frozen=True)
class Renumbered:
    """Ids that go through a table as they are read, so that they need not be copied."""

    ids: Ids
    table: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, where: Any, /) -> np.ndarray:
        return self.table[self.ids[where]]


def collected(parts: Iterable[Any], vocab_size: int, characters: int) -> np.ndarray:
    """One array of ids: for a long text, in a file that lasts as long as the array does."""
    dtype = np.min_scalar_type(vocab_size - 1)
    arrays = (np.asarray(part, dtype) for part in parts)
    if characters < CACHE_FROM:
        return np.concatenate([np.empty(0, dtype), *arrays])
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for array in arrays:
            file.write(array.data)
        file.flush()
        return np.memmap(file, dtype, "r")
