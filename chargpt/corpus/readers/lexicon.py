"""Pronouncing dictionaries, which hold pairs without being tables."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from chargpt.corpus.readers.source import SAMPLED_RECORDS
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile
from chargpt.errors import UserError


def lexicon_rows(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each line's number, and its `word PHONE PHONE ...` as two cells."""
    for number, line in enumerate(lines, 1):
        if entry := re.sub(r"^;;;.*|(^|\s)#\s.*", "", line).split(maxsplit=1):
            word = re.sub(r"(?<=.)\(\d+\)$", "", entry[0])  # read(2) is read's second sound
            yield number, [word, *map(str.strip, entry[1:])]


def is_lexicon(lines: Iterable[str]) -> bool:
    """Whether most lines are a word and then phonemes in capitals, as in CMUdict."""
    sounds = [cells[-1] for _, cells in lexicon_rows(lines)]
    return 2 * sum(bool(re.fullmatch(r"[A-Z]+\d?( [A-Z]+\d?)+", s)) for s in sounds) > len(sounds)


def reads_as_lexicon(file: TextFile, reading: Reading) -> bool:
    lines = [line for line in islice(file.lines(), SAMPLED_RECORDS) if not line.startswith(";;;")]
    lines = [line for line in lines if line.strip()]
    if 2 * sum(bool(re.search("[\t,;|]", line)) for line in lines) >= len(lines):
        return False
    if not reading.lexicon and is_lexicon(lines):
        raise UserError(
            f"{file.path} is a pronouncing dictionary, not a table. Train on it with --config g2p, "
            "or pass --target-tokenizer whitespace."
        )
    return reading.lexicon
