"""What every reader gives: one file, as running text, as the items of a list, or as pairs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chargpt import limits
from chargpt.corpus.reading import Reading, split_at
from chargpt.errors import UserError

SAMPLED_RECORDS = 500  # or lines, from which a file's form is told
TRIFLE, NO_TRIFLE = 100, 1000  # characters left out; between the two, a hundredth decides
HIDDEN = "in hidden parts"  # never a trifle, since the owner can't see that it is there


class Pair(NamedTuple):
    source: str
    target: str


class Omissions(NamedTuple):
    """In characters of text: what is read, and by its place what is not."""

    read: int
    places: Counter[str]
    cure: str = ""  # how to have it read

    def sentence(self) -> str | None:
        """None if it is a trifle."""
        lost = self.places.total()
        if lost < max(TRIFLE, min(self.read / 100, NO_TRIFLE)) and not self.places[HIDDEN]:
            return None
        largest = [(place, size) for place, size in self.places.most_common(4) if size >= lost / 20]
        named = Counter(dict(largest or self.places.most_common(3)))
        named[HIDDEN] = self.places[HIDDEN]
        where = ", ".join(f"{size:,} {place}" for place, size in (+named).items())
        share = f"{lost / (lost + self.read):.0%}" if 100 * lost >= self.read else "under 1%"
        cure = f" ({self.cure})" if self.cure else ""
        return f"{lost:,} characters are left out, {share} of its text: {where}{cure}"


class Source(ABC):
    """Text is read, or counted in `omissions`. `notes` say what was decided about the file."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.notes: list[str] = []

    @abstractmethod
    def describe(self) -> str:
        """How it is read, in a few words."""

    @abstractmethod
    def chunks(self) -> Iterator[str]:
        """Its text, piece by piece."""

    def omissions(self) -> Omissions:
        return Omissions(0, Counter())

    def items(self) -> Iterator[str]:
        chunks = limits.bounded(self.chunks(), limits.HELD_BYTES, self.path, "Use a part of it.")
        text = "".join(chunks)
        if self.reading.whole_files:
            return filter(None, [text.strip()])
        return split_at(text, self.reading.separator or "\n")

    def pairs(self) -> Iterator[Pair]:
        raise UserError(f"{self.path} is no table. Pairs come from a TSV, CSV or JSON file.")


def checked_pair(place: str, cells: list[str]) -> Pair:
    if len(cells) < 2 or not all(cells):
        raise UserError(
            f"{place}: expected a source and a target, each in a column or field of its own, but "
            f"found {str(cells)[:100]}. Mend or delete that one."
        )
    return Pair(*cells)
