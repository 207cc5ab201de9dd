"""The settings that say how files are read, and the one spelling that all text is given."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass


def normalise(text: str) -> str:
    """LF line ends, and composed Unicode."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


@dataclass(frozen=True)
class Reading:
    """The settings that say how files are read."""

    encoding: str = "auto"
    column: tuple[str, ...] = ()
    header: str = "auto"
    separator: str = ""
    raw: bool = False
    strict: bool = True  # False: `column` is only a preference, for files that have it
    items: bool = False  # the documents are those of a list
    pairs: bool = False
    lexicon: bool = False  # pairs may come as lines of `word PHONE PHONE`


def split_at(text: str, separator: str) -> Iterator[str]:
    """Items, trimmed. A line of nothing but spaces counts as a blank one."""
    pattern = re.escape(separator) if separator.strip("\n") else r"[^\S\n]*".join(separator)
    return filter(None, map(str.strip, re.split(pattern, text)))
