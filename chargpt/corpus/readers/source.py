"""What every reader gives: one file, as running text, as the items of a list, or as pairs."""

import hashlib
import re
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from chargpt import limits
from chargpt.corpus.reading import Reading, split_at, trimmed
from chargpt.corpus.textfile import HEAD_BYTES, NotTextError, has_controls, signed_kind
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
            return filter(None, [trimmed(text)])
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


# What the readers that parse a whole file, or call a library for it, have in common ---------------

Value = TypeVar("Value")


class Library(NamedTuple):
    kind: str  # of the files that it reads, as a sentence names one
    modules: str  # with spaces between them, as the packages have
    packages: str
    extra: str
    binary: bool = True

    def require(self, path: Path) -> None:
        if not all(map(find_spec, self.modules.split())):
            cure = f'To read it, run pip install ".[{self.extra}]" in the checkout, or pip install'
            raise NotTextError(str(path), self.kind, f"{cure} {self.packages}")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        self.require(path)
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each library has errors of its own for a broken file
            if self.binary and (really := _misnamed(path)):
                raise UserError(f"{path} is not {self.kind}, but {really}") from None
            problem = f"{path} can't be read as {self.kind}: damaged, or locked? ({error})"
            raise UserError(problem) from None


def _misnamed(path: Path) -> str | None:
    """What a file is and what to do, if it is text: many sites export a page or a TSV as .xls."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        head = head.decode("utf-16", errors="ignore").encode()
    save = "Open it in an office program, and save it as .csv or .txt."
    if not head:
        return "an empty file. Save or download it again."
    if (kind := signed_kind(head)) == "an RTF document":
        return f"{kind}. Rename it to .rtf."
    if kind or has_controls(head):
        return None
    if re.search(rb"(?i)<(!doctype html|html|table)\b", head):
        return f"a web page (HTML) under that name. {save} Or rename it to .html, to learn it all."
    if re.match(rb"\W*<\?xml", head):
        return f"XML under that name. {save}"
    return "plain text under that name. Rename it to .txt, or to .csv if it is a table."


def all_hidden(path: Path) -> UserError:
    return UserError(f"{path} has no text but what is hidden. Unhide that, if it should be learnt.")


def require_modest_size(path: Path, cure: str = "Export it to a .txt or .csv file.") -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    limits.require_at_most(limits.DOCUMENT_BYTES, size, f"{path} unpacks to {{}} bytes", cure)


@dataclass
class Parsed(Generic[Value]):
    value: Value


_PARSED: WeakValueDictionary[Hashable, Parsed[Any]] = WeakValueDictionary()


def parsed_once(path: Path, how: Hashable, parse: Callable[[], Value]) -> Parsed[Value]:
    """A command may open a file several times. While one holds the result, the others share it."""
    with open(path, "rb") as file:
        key = how, hashlib.file_digest(file, "sha256").digest()
    parsed = _PARSED[key] = _PARSED.get(key) or Parsed(parse())
    return parsed
