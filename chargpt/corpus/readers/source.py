"""What every reader gives: one file, as running text, as the items of a list, or as pairs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chargpt import limits
from chargpt.corpus.reading import Reading, split_at
from chargpt.errors import UserError

SAMPLED_RECORDS = 500  # or lines, from which a file's form is told


class Pair(NamedTuple):
    source: str
    target: str


class Source(ABC):
    """`notes` say what was decided about the file that its owner should know."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.notes: list[str] = []

    @abstractmethod
    def describe(self) -> str:
        """How it is read, in a few words."""

    @abstractmethod
    def chunks(self) -> Iterator[str]:
        """Its text, piece by piece."""

    def items(self) -> Iterator[str]:
        chunks = limits.bounded(self.chunks(), limits.HELD_BYTES, self.path, "Use a part of it.")
        return split_at("".join(chunks), self.reading.separator or "\n")

    def pairs(self) -> Iterator[Pair]:
        raise UserError(f"{self.path} is no table. Pairs come from a TSV, CSV or JSON file.")


def checked_pair(place: str, cells: list[str]) -> Pair:
    if len(cells) < 2 or not all(cells):
        raise UserError(
            f"{place}: expected a source and a target, each in a column or field of its own, but "
            f"found {str(cells)[:100]}. Mend or delete that one."
        )
    return Pair(*cells)
