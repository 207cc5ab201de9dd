"""Source-target pairs, and the pronouncing dictionaries that hold them without being tables."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chargpt.released.aliases import retired_names


class Pair(NamedTuple):
    source: str
    target: str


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


__getattr__ = retired_names(__name__)
