"""One nested value as a flat record. An inner field has a dotted name, and a list's are joined."""

import json
import re
from collections.abc import Iterator
from typing import Any

from chargpt.corpus.reading import normalise

WHOLE_ROW = "all"  # the field that joins a row without names, or several lists
MENDED = "text that had UTF-8's bytes for characters is mended (--raw keeps the file as it is)"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as in a cut-off emoji
# No language has these: a control character, or one of two capitals that follows no other.
_MOJIBAKE = re.compile("[\x80-\x9f]|(?<![A-Z])[ÂÃ]")


class Number(str):
    """A number, as it was written."""


class NestedRecord(dict[str, str]):
    """A record with lists in it. It keeps their shape, so that a template can take each turn."""

    def __init__(self, cells: dict[str, str], value: Any, flattener: "Flattener") -> None:
        super().__init__(cells)
        self.value, self.flattener = value, flattener
        self.paths: dict[str, str] = {}  # of the fields that have been given other names


class Flattener:
    """A row without names gives its `cells` as 1, 2, 3..., and as a `whole` under WHOLE_ROW."""

    def __init__(self, cells: bool = True, whole: bool = True) -> None:
        self.cells, self.whole = cells, whole
        self.lists: set[str] = set()  # the fields that have held several texts
        self.bytewise = False  # see is_bytewise

    def record(self, value: Any) -> dict[str, str]:
        if isinstance(value, list):
            cells = dict(zip(map(str, range(1, len(value) + 1)), value, strict=True))
            value = ({WHOLE_ROW: value} if self.whole else {}) | (cells if self.cells else {})
        fields: dict[str, list[str]] = {}
        for name, text in _leaves(value if isinstance(value, dict) else {"text": value}, ""):
            fields.setdefault(name, []).append(text if text.isascii() else self._clean(text))
        self.lists.update(lists := [name for name, texts in fields.items() if texts[1:]])
        record = {name: normalise(_joined(texts)) for name, texts in fields.items()}
        return NestedRecord(record, value, self) if lists else record

    def _clean(self, text: str) -> str:
        if self.bytewise:
            text = _from_bytes(text) or text
        return _HALF_CHARACTER.sub("\ufffd", text).replace("\ufeff", "")


def is_bytewise(values: list[Any]) -> bool:
    """Whether a file spells UTF-8 byte by byte, as Meta's exports do.

    All of its texts must, since a sound one can pass for that by chance: "Ø½" does.
    """
    garbled = False
    for _, text in _leaves(values, ""):
        if not text.isascii():
            if not _from_bytes(text):
                return False
            garbled = garbled or bool(_MOJIBAKE.search(text))
    return garbled


def _from_bytes(text: str) -> str | None:
    try:
        return text.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return None


def is_pieces(name: str, value: Any) -> bool:
    """Whether a list is one text cut up by its formatting: ["Do ", {"text": "not"}, " go"]."""
    if not isinstance(value, list) or not all(isinstance(part, str | dict) for part in value):
        return False
    marked = [part for part in value if isinstance(part, dict)]
    if not any(isinstance(part.get("text"), str) for part in marked):
        return False
    typed = name.rpartition(".")[2] in ("text", "content") and all("type" in p for p in marked)
    return typed or len(marked) < len(value)


def is_by_id(value: Any) -> bool:
    """An object of objects that each repeat their key as "id" is a list, as in ChatGPT's export."""
    parts = value.items() if isinstance(value, dict) else ()
    return bool(parts) and all(isinstance(p, dict) and p.get("id") == key for key, p in parts)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif name and is_by_id(value):
        yield from _leaves(list(value.values()), name)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key)
    elif is_pieces(name, value):
        yield name, "".join(p if isinstance(p, str) else str(p.get("text") or "") for p in value)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, name)
    elif isinstance(value, bytes):  # in Parquet: a text, or else a picture or a sound
        yield name, "" if b"\0" in value else value.decode(errors="replace")
    else:
        yield (
            name,
            "" if value is None else json.dumps(value) if type(value) is bool else str(value),
        )


def _joined(texts: list[str]) -> str:
    """A line each. Lines that bring their own breaks, as a notebook's do, get no second one."""
    own_breaks = len(texts) > 1 and all(text.endswith("\n") for text in texts[:-1])
    return ("" if own_breaks else "\n").join(texts)
