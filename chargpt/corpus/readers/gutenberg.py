"""Cutting Project Gutenberg's header and licence off its books."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from chargpt.corpus.readers.source import Omissions

HEADER_WITHIN = 100_000  # characters
# The second form of each is that of the 1990s.
START = re.compile(
    r"(?im)^[ \t]*(\*\*\*\s?START\sOF\s(THE|THIS)\sPROJECT\sGUTENBERG[^*]{0,300}\*\*\*"
    r"|\*END\*THE SMALL PRINT).*\n"
)
END = re.compile(
    r"(?im)^[ \t]*(\*\*\*\s?END\sOF\s(THE|THIS)\sPROJECT\sGUTENBERG"
    r"|End of (the )?Project Gutenberg('s)? Etext)([^*\n]{0,300}\*\*\*)?"
)
LICENCE_END = re.compile(r"hear\s+about\s+new\s+eBooks\.?")
LONGEST_MARK, USUAL_HEADER, LONGEST_LICENCE = 1000, 2000, 25_000
BEFORE, INSIDE, AFTER = "before the START line", "", "after the END line"


def is_gutenberg(start: str) -> bool:
    return bool(START.search(start[:HEADER_WITHIN]))


def between_marks(chunks: Iterator[str]) -> Iterator[str]:
    """What lies between the START and END lines, of each book in the file."""
    return (text for place, text in _by_place(chunks) if place == INSIDE)


def omissions(chunks: Iterator[str]) -> Omissions:
    """What lies outside them, beyond the usual header and the licence."""
    sizes, since_a_book = Counter[str](), 0
    for place, text in _by_place(chunks):
        sizes[place] += len(text)
        since_a_book = since_a_book + len(text) if place == AFTER else 0
        if place == AFTER and (end := LICENCE_END.search(text)):
            sizes[place] -= min(LONGEST_LICENCE, since_a_book - len(text[end.end() :].strip()))
    sizes[BEFORE] *= sizes[BEFORE] > USUAL_HEADER
    return Omissions(sizes.pop(INSIDE, 0), +sizes, "--raw keeps them, or a file of their own")


def _by_place(chunks: Iterator[str]) -> Iterator[tuple[str, str]]:
    place, held = BEFORE, ""
    for chunk in chain(chunks, [None]):
        held += chunk or ""
        while mark := (END if place == INSIDE else START).search(held):
            yield place, held[: mark.start()]
            held, place = held[mark.end() :], AFTER if place == INSIDE else INSIDE
        # A mark may straddle two chunks, so the last lines wait for the next.
        cut = held.rfind("\n", 0, -LONGEST_MARK) + 1 or max(0, len(held) - 2 * LONGEST_MARK)
        cut = len(held) if chunk is None else cut
        yield place, held[:cut]
        held = held[cut:]
