"""The items of a list as ids. One mark both starts an item and ends it."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from chargpt.corpus.batches import in_groups
from chargpt.corpus.bpe import END_OF_TEXT, BpeTokenizer
from chargpt.corpus.encoded import CodedText
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.corpus.vocabularies import TOKENIZERS
from chargpt.errors import UserError

BOUNDARY = "\ufdd0"  # the mark, where items have line breaks; Unicode keeps it for such uses
ENCODED_AT_ONCE = 4096  # items


def boundary_of(tokenizer: Tokenizer) -> str:
    """The token that is the mark."""
    if tokenizer.stop_id is not None:
        return tokenizer.tokens[tokenizer.stop_id]
    return BOUNDARY if BOUNDARY in tokenizer.ids else "\n"


def mark_id(tokenizer: Tokenizer) -> int:
    return tokenizer.ids[boundary_of(tokenizer)]


def item_tokenizer(
    known: Tokenizer | None, kind: str, size: int, train: list[str], items: list[str]
) -> Tokenizer:
    """One that has a mark. Subwords are learnt from `train` alone, and `known`'s ids stay."""
    characters = set("".join(items))
    if BOUNDARY in characters:
        raise UserError(f"The list holds U+{ord(BOUNDARY):X}, which marks an item's end here.")
    if kind != "bpe":
        characters.add(BOUNDARY if "\n" in characters else "\n")
        return (known or TOKENIZERS[kind]([])).extended(characters)
    if any(END_OF_TEXT in item for item in items):
        raise UserError(
            f"The items hold {END_OF_TEXT}, which marks an item's end here. To cut them there, "
            f"pass --separator '{END_OF_TEXT}'."
        )
    if not known:
        known = BpeTokenizer.learn(None, CodedText.of("\n".join(train)), (), size)
    assert isinstance(known, BpeTokenizer)
    return known.with_end_token()


class EncodedItems:
    """One run of ids, with the mark before each item and after the last."""

    def __init__(self, items: Sequence[str], tokenizer: Tokenizer) -> None:
        mark, dtype = mark_id(tokenizer), np.min_scalar_type(tokenizer.vocab_size - 1)
        runs = [np.array([mark], dtype)]
        for group in in_groups(items, ENCODED_AT_ONCE):
            closed = ((*tokenizer.encode(item), mark) for item in group)
            runs.append(np.fromiter(chain.from_iterable(closed), dtype))
        self.ids = np.concatenate(runs)
        marks = np.flatnonzero(self.ids == mark)
        self.starts, self.lengths = marks[:-1], np.diff(marks)  # a length counts the end mark

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each item, between its marks."""
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            yield self.ids[start : start + length + 1]


class Parts:
    """What a list is trained on: each item whole, or if it is too long in parts that overlap.

    The first part has the item's start, and the last its end, after half a context or more. Where
    the others begin changes from step to step, so that no position tells of the end.
    """

    def __init__(self, items: EncodedItems, block_size: int) -> None:
        self.items, self.block_size = items, block_size
        needed = np.ceil((items.lengths + block_size // 2) / block_size).astype(np.int64)
        self._counts = np.where(items.lengths > block_size, needed, 1)
        self._ends = self._counts.cumsum()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def take(self, numbers: np.ndarray, seed: Sequence[int]) -> list[np.ndarray]:
        items = self._ends.searchsorted(numbers, "right")
        counts, lengths, size = self._counts[items], self.items.lengths[items], self.block_size
        slack = np.random.default_rng(seed).integers(size // 2 + 1, size=len(numbers))
        place = numbers - (self._ends[items] - counts)  # of the part, in its item
        offsets = place * (lengths - size + slack) // np.maximum(1, counts - 1)
        starts, sizes = self.items.starts[items] + offsets, np.minimum(size, lengths - offsets)
        return [self.items.ids[at : at + n + 1] for at, n in zip(starts, sizes, strict=True)]
