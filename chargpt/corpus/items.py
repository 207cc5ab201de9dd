"""The items of a list as ids. One token, the EOS, ends an item and is the BOS of the next."""

from collections.abc import Iterator, Sequence

import numpy as np

from chargpt.corpus.stream import CodedText
from chargpt.corpus.tokenizers import (
    END_OF_TEXT,
    MULTILINE_EOS,
    TOKENIZERS,
    BpeTokenizer,
    Tokenizer,
)
from chargpt.errors import UserError


def eos_token_of(tokenizer: Tokenizer) -> str:
    return "\n" if tokenizer.stop_id is None else tokenizer.tokens[tokenizer.stop_id]


def eos_id_of(tokenizer: Tokenizer) -> int:
    return tokenizer.ids[eos_token_of(tokenizer)]


def item_tokenizer(
    known: Tokenizer | None, kind: str, size: int, train: list[str], items: list[str]
) -> Tokenizer:
    """One that has an EOS. Subwords are learnt from `train` alone, and `known`'s ids stay."""
    characters = set("".join(items))
    if MULTILINE_EOS in characters:
        raise UserError(f"The list holds U+{ord(MULTILINE_EOS):X}, which marks an item's end here.")
    if kind != "bpe":
        eos = {MULTILINE_EOS if "\n" in characters else "\n"}
        if known:  # the EOS comes first, and so gets back the id that it may have had in a parent
            return known.extended(eos).extended(characters)
        return TOKENIZERS[kind]([]).extended(characters | eos)
    if any(END_OF_TEXT in item for item in items):
        raise UserError(
            f"The items hold {END_OF_TEXT}, which marks an item's end here. To cut them there, "
            f"pass --separator '{END_OF_TEXT}'."
        )
    known = BpeTokenizer.learn(known, CodedText.of("\n".join(train)), characters, size)
    assert isinstance(known, BpeTokenizer)
    return known.with_end_token()


class EncodedItems:
    """One run of ids, with the EOS before each item and after the last.

    `prompts` are the items' starts, if those are to be encoded apart from the rest.
    """

    def __init__(
        self, items: Sequence[str], tokenizer: Tokenizer, prompts: Sequence[str] = ()
    ) -> None:
        eos_id, dtype = eos_id_of(tokenizer), np.min_scalar_type(tokenizer.vocab_size - 1)
        self.given = np.zeros(len(items), np.int32)  # the tokens in each prompt

        def ids() -> Iterator[int]:
            yield eos_id
            for number, item in enumerate(items):
                if prompts:
                    yield from (given := tokenizer.encode(prompts[number], skip_unknown=True))
                    self.given[number], item = len(given), item[len(prompts[number]) :]
                yield from tokenizer.encode(item, skip_unknown=True)
                yield eos_id

        self.ids = np.fromiter(ids(), dtype)
        ends = np.flatnonzero(self.ids == eos_id)
        self.starts, self.lengths = ends[:-1], np.diff(ends)  # a length counts the EOS

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each item, between its BOS and its EOS."""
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
