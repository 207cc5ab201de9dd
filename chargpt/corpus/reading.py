"""The settings that say how files are read, and the one spelling that all text is given."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from chargpt.corpus.template import Template
from chargpt.errors import UserError

_guessing: ContextVar[bool] = ContextVar("guessing", default=False)


def refuse_in_doubt(message: str) -> None:
    if not _guessing.get():
        raise UserError(message)


@contextmanager
def taking_best_guesses() -> Iterator[None]:
    """For the files of a stored run, whose fingerprint will show whether the guesses were right."""
    before = _guessing.set(True)
    try:
        yield
    finally:
        _guessing.reset(before)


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
    template: str = ""
    whole_files: bool = False

    @property
    def wanted(self) -> tuple[str, ...]:
        """The fields that are asked for by name."""
        return Template(self.template).fields if self.template else self.column


def ruled_out_by(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to reset, where these are given over those of a stored run."""
    rivals: dict[str, dict[str, Any]] = {
        "raw": {"column": (), "template": ""},
        "column": {"raw": False, "template": ""},
        "template": {"raw": False, "column": ()},
        "separator": {"whole_files": False},
        "whole_files": {"separator": ""},
    }
    return {k: v for name in rivals if given.get(name) for k, v in rivals[name].items()}


def split_at(text: str, separator: str) -> Iterator[str]:
    """Items, trimmed. A line of nothing but spaces counts as a blank one."""
    pattern = re.escape(separator) if separator.strip("\n") else r"[^\S\n]*".join(separator)
    if re.fullmatch(r"[^\w\n]+|_+", separator) and (signs := re.escape(separator.strip())):
        # Signs that make a line of their own, as --- does, are punctuation anywhere else.
        rule = rf"(?m)^[^\S\n]*{signs}[{signs}]*[^\S\n]*$"
        if alone := len(re.findall(rule, text)):
            pattern, inside = rule, re.sub(rule, "", text).count(separator)
            if inside > alone:
                refuse_in_doubt(
                    f"Where {separator!r} should cut is unclear: {alone:,} of them make a line of "
                    f"their own, and {inside:,} do not. To cut at those lines only, put \\n before "
                    "and after it in --separator. To cut at the others, delete those lines."
                )
    return filter(None, map(str.strip, re.split(pattern, text)))
