"""Cutting Project Gutenberg's header and licence off its books."""

import re
from collections.abc import Iterator
from itertools import chain

HEADER_WITHIN = 100_000  # characters
# The second form of each is that of the 1990s.
START = re.compile(
    r"(?im)^[ \t]*(\*\*\* ?START OF (THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*\*\*"
    r"|\*END\*THE SMALL PRINT).*\n"
)
END = re.compile(
    r"(?im)^[ \t]*(\*\*\* ?END OF (THE|THIS) PROJECT GUTENBERG"
    r"|End of (the )?Project Gutenberg('s)? Etext)"
)
LONGEST_MARK = 1000


def is_gutenberg(start: str) -> bool:
    return bool(START.search(start[:HEADER_WITHIN]))


def between_marks(chunks: Iterator[str]) -> Iterator[str]:
    """What lies between the START and END lines, of each book in the file."""
    inside, held = False, ""
    for chunk in chain(chunks, [None]):
        held += chunk or ""
        while mark := (END if inside else START).search(held):
            if inside:
                yield held[: mark.start()]
            held, inside = held[mark.end() :], not inside
        # A mark may straddle two chunks, so the last lines wait for the next.
        cut = held.rfind("\n", 0, -LONGEST_MARK) + 1 or max(0, len(held) - 2 * LONGEST_MARK)
        cut = len(held) if chunk is None else cut
        if inside:
            yield held[:cut]
        held = held[cut:]
