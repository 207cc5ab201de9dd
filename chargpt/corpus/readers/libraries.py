"""What the readers that parse a whole file, or call a library for it, have in common."""

import hashlib
import zipfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from chargpt import limits
from chargpt.corpus.encodings import NotTextError
from chargpt.errors import UserError

Value = TypeVar("Value")


class Library(NamedTuple):
    kind: str  # of the files that it reads, as a sentence names one
    module: str
    package: str
    extra: str

    def require(self, path: Path) -> None:
        if not find_spec(self.module):
            cure = f'To read it, run pip install ".[{self.extra}]" in the checkout, or pip install'
            raise NotTextError(str(path), self.kind, f"{cure} {self.package}")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        self.require(path)
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each library has errors of its own for a broken file
            problem = f"{path} can't be read as {self.kind}: damaged, or locked? ({error})"
            raise UserError(problem) from None


def require_modest_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    what, cure = f"{path} unpacks to {{}} bytes", "Export it to a .txt or .csv file."
    limits.require_at_most(limits.DOCUMENT_BYTES, size, what, cure)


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
