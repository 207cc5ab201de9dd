"""What the readers that parse a whole file, or call a library for it, have in common."""

import hashlib
import re
import zipfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from chargpt import limits
from chargpt.corpus.encodings import HEAD_BYTES, NotTextError, has_controls, signed_kind
from chargpt.errors import UserError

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
        return f"{kind}. {save}"
    if kind or has_controls(head):
        return None
    if re.search(rb"(?i)<(!doctype html|html|table)\b", head):
        return f"a web page (HTML) under that name. {save} Or rename it to .html, to learn it all."
    if re.match(rb"\W*<\?xml", head):
        return f"XML under that name. {save}"
    return "plain text under that name. Rename it to .txt, or to .csv if it is a table."


def all_hidden(path: Path) -> UserError:
    return UserError(f"{path} has no text but what is hidden. Unhide that, if it should be learnt.")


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
