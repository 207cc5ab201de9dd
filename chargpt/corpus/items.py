"""The items of a list as ids. One token, the EOS, ends an item and is the BOS of the next."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from chargpt.corpus.batches import in_groups
from chargpt.corpus.stream import CodedText
from chargpt.corpus.tokenizers import END_OF_TEXT, TOKENIZERS, BpeTokenizer, Tokenizer
from chargpt.errors import UserError

MULTILINE_EOS = "\ufdd0"  # where items have line breaks; Unicode keeps it for such uses
ENCODED_AT_ONCE = 4096  # items


def eos_token_of(tokenizer: Tokenizer) -> str:
    if tokenizer.stop_id is not None:
        return tokenizer.tokens[tokenizer.stop_id]
    return MULTILINE_EOS if MULTILINE_EOS in tokenizer.ids else "\n"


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
        characters.add(MULTILINE_EOS if "\n" in characters else "\n")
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
    """One run of ids, with the EOS before each item and after the last."""

    def __init__(self, items: Sequence[str], tokenizer: Tokenizer) -> None:
        eos_id, dtype = eos_id_of(tokenizer), np.min_scalar_type(tokenizer.vocab_size - 1)
        runs = [np.array([eos_id], dtype)]
        for group in in_groups(items, ENCODED_AT_ONCE):
            closed = ((*tokenizer.encode(item), eos_id) for item in group)
            runs.append(np.fromiter(chain.from_iterable(closed), dtype))
        self.ids = np.concatenate(runs)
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


# Telling a list, whose lines stand alone, from running text, whose lines follow one another -------

FEWEST_ITEMS = 8
LONGEST_ITEM = 200  # characters, for all but a twentieth of the lines
TERSE_BYTES = 18  # lines that are this short on average are names, however they are grouped
# A full stop counts after a long word only, since "Inc." and "Jr." end names.
ENDS_A_CLAUSE = re.compile(r"""([,;:!?…。，、；：！？।؟{}]|\w{4}\.)['"’”»)」』]?$""")
SPEAKER = re.compile(r"(?:[\d\W]|[AP]M\b){0,40}([^\W\d][\w ]{0,24})[:>：]")  # after any time of day


def is_list(text: str) -> bool:
    every_line = text.strip("\n").split("\n")
    lines = [line.rstrip() for line in every_line if line.strip()]
    if len(lines) < FEWEST_ITEMS:
        return False
    lengths = sorted(map(len, lines))
    long_line = lengths[len(lengths) * 19 // 20]

    with_commas = statistics.fmean(line.endswith(",") for line in lines) > 0.9  # as in source code
    punctuated = statistics.fmean(bool(ENDS_A_CLAUSE.search(line)) for line in lines) > 0.2
    speakers = Counter(match[1] for line in lines if (match := SPEAKER.match(line)))
    chat = sum(count for _, count in speakers.most_common(12) if count > 2) > len(lines) / 2
    indented = 0.2 < statistics.fmean(line[0].isspace() for line in lines) < 0.95
    # Prose that is wrapped at a margin has lines of many words, and most are about one length.
    full_lines = (len(line) > 0.8 * long_line and line.count(" ") > 5 for line in lines)
    wrapped = statistics.fmean(full_lines) > 0.6
    # So are sequences, but to the character, and FASTA has a > line above each.
    margin, at_margin = Counter(lengths).most_common(1)[0]
    ends = sum(len(line) < margin for line in lines[1:-1])
    wrapped |= margin >= 40 and at_margin > 0.6 * len(lines) and ends > 1
    wrapped |= (
        lines[0][0] == ">" and 0.05 < statistics.fmean(line[0] == ">" for line in lines) <= 0.6
    )
    # A blank line after some lines makes paragraphs or stanzas. After every line, it is a style.
    in_paragraphs = 0.05 < (len(every_line) - len(lines)) / len(lines) < 0.9
    terse = statistics.fmean(len(line.encode()) for line in lines) <= TERSE_BYTES
    terse &= statistics.fmean(len(line.split()) for line in lines) < 2.5
    running = (punctuated and not with_commas) or chat or indented or wrapped
    running |= in_paragraphs and not terse
    return long_line <= LONGEST_ITEM and not running
