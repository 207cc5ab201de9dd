"""JSON and JSON Lines files as records. A nested field has a dotted name."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from chargpt import limits
from chargpt.corpus.readers.columns import PLAIN_SHARE, RecordsError
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Source
from chargpt.corpus.reading import Reading, normalise
from chargpt.corpus.textfile import TextFile, is_fence

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as in a cut-off emoji


class JsonRecords:
    has_header = True

    def __init__(self, file: TextFile, pairs: bool) -> None:
        self.file, self.notes, self._pairs = file, list[str](), pairs
        start = [line for _, line in islice(self._lines(), 2)]
        # Whatever its suffix says, as the two are often mixed up.
        self._by_line = bool(start[1:]) and is_json(start[0])
        self.counted_in = "line" if self._by_line else "record"
        first = [_fields(value, pairs) for _, value in islice(self._values(), SAMPLED_RECORDS)]
        self.names = list(dict.fromkeys(name for fields in first for name in fields))
        self.lists = {name for fields in first for name, texts in fields.items() if texts[1:]}

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        for number, value in self._values():
            fields = _fields(value, self._pairs)
            yield number, {name: _clean("\n".join(texts)) for name, texts in fields.items()}

    def _values(self) -> Iterator[tuple[int, Any]]:
        if self._by_line:
            return ((number, self._parse(line, number)) for number, line in self._lines())
        return enumerate(self._whole(), 1)

    def _whole(self) -> list[Any]:
        cure, path = "Save it as JSON Lines, which is read a record at a time.", self.file.path
        size = f"{path} is not JSON Lines, and has {{}} bytes"
        limits.require_at_most(limits.JSON_BYTES, path.stat().st_size, size, cure)
        lines = limits.bounded(self.file.lines(), limits.JSON_BYTES, path, cure)
        text = "".join("\n" if is_fence(line) else line for line in lines)
        return _listed(self._parse(text, 1)) if text.strip() else []

    def _lines(self) -> Iterator[tuple[int, str]]:
        numbered = enumerate(self.file.lines(), 1)
        return ((number, line) for number, line in numbered if line.strip() and not is_fence(line))

    def _parse(self, text: str, first_line: int) -> Any:
        try:  # numbers stay as they were written
            return json.loads(text.rstrip(), parse_int=str, parse_float=str, strict=False)
        except json.JSONDecodeError as error:
            line, fault = first_line + error.lineno - 1, error.msg.removesuffix(" at")
        except RecursionError:
            line, fault = first_line, "nested too deeply"
        cure = "Mend it, or pass --raw to learn the file as it stands."
        raise RecordsError(self.file.path, f"line {line}: not valid JSON ({fault}). {cure}")


def is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _listed(value: Any) -> list[Any]:
    """The records of a whole file: its list, perhaps wrapped or keyed by id, or else itself."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    parts = list(value.values())
    if len(parts) > 1 and all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts):
        return parts
    sizes = [len(str(part)) for part in parts]
    for part, size in zip(parts, sizes, strict=True):
        # A list of strings beside other fields is one record's lines, not the records.
        nested = isinstance(part, list) and (
            len(parts) == 1 or any(isinstance(p, dict) for p in part)
        )
        if (nested or isinstance(part, dict)) and size >= PLAIN_SHARE * sum(sizes):
            return _listed(part)
    return [value]


def _fields(value: Any, pairs: bool) -> dict[str, list[str]]:
    if isinstance(value, list):  # a row without names, or the lines of one text
        numbered = {str(number): cell for number, cell in enumerate(value, 1)}
        value = numbered if pairs else {"all": value} | numbered
    fields: dict[str, list[str]] = {}
    for name, text in _leaves(value if isinstance(value, dict) else {"text": value}, ""):
        fields.setdefault(name, []).append(text)
    return fields


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, name)
    else:
        yield name, value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _clean(text: str) -> str:
    """What an escape spelled has not been normalised with the file."""
    if not text.isascii():
        text = _HALF_CHARACTER.sub("\ufffd", text).replace("\ufeff", "")
    return normalise(text)


def read(file: TextFile, reading: Reading) -> Source:
    return RecordSource(file.path, reading, JsonRecords(file, reading.pairs), file.encoding)


def is_json_lines(file: TextFile) -> bool:
    """By its first lines, whatever its name says."""
    return bool(re.match(r'\s*(\{\s*".*\}[ \t]*(\n+|$)){2}', next(file.chunks(), "")))
