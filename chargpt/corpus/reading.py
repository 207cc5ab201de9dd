"""The settings that say how files are read, and the one spelling that all text is given."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from chargpt.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}|[{}]")


class Template:
    def __init__(self, text: str) -> None:
        self.lines = list(map(Line, text.split("\n")))
        self.fields = tuple(dict.fromkeys(field for line in self.lines for field in line.fields))
        lone_brace = any(len(part[0]) == 1 for part in _PART.finditer(text))
        if not self.fields or "" in self.fields or lone_brace:
            raise UserError(
                f"template must name fields in braces, as in '{{mood}}: {{text}}', not {text!r}. "
                "For a brace itself, write two."
            )


class Line:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields = [part[1].strip() for part in _PART.finditer(text) if part[1]]

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PART.sub(lambda part: cells[part[1].strip()] if part[1] else part[0][0], self.text)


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
    answers: bool = False  # each item is a question and its answer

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


def trimmed(item: str) -> str:
    """Without the blank space around it. Of several lines, the first keeps its indent."""
    text = item.strip()
    return item[item.rfind("\n", 0, item.find(text[0])) + 1 :].rstrip() if "\n" in text else text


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
    if not (separator.endswith("\n") or pattern.endswith("$")):  # spaces after it are no indent
        pattern += r"[^\S\n]*"
    return filter(None, map(trimmed, re.split(pattern, text)))
