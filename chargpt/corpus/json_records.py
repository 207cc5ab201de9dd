"""JSON and JSON Lines files as records. A nested field has a dotted name."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from chargpt import limits
from chargpt.corpus.reading import TextFile, is_fence, normalise
from chargpt.errors import UserError

SAMPLED_RECORDS = 500
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as in a cut-off emoji


class JsonRecords:
    has_header = True

    def __init__(self, file: TextFile) -> None:
        self.file, self.notes = file, list[str]()
        start = [line for _, line in islice(self._lines(), 2)]
        # Whatever its suffix says, as the two are often mixed up.
        self._by_line = bool(start[1:]) and is_json(start[0])
        self.counted_in = "line" if self._by_line else "record"
        first = islice(self.records(), SAMPLED_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first for name in record))

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        if self._by_line:
            return ((number, _record(self._parse(line, number))) for number, line in self._lines())
        cure = "Save it as JSON Lines, which is read a record at a time."
        size = f"{self.file.path} is not JSON Lines, and has {{}} bytes"
        limits.require_at_most(limits.JSON_BYTES, self.file.path.stat().st_size, size, cure)
        text = "".join("\n" if is_fence(line) else line for line in self.file.lines())
        return enumerate(map(_record, _listed(self._parse(text, 1)) if text.strip() else []), 1)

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
        raise UserError(
            f"{self.file.path}, line {line}: not valid JSON ({fault}). Mend it, or pass --raw to "
            "learn the file as it stands."
        )


def is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _listed(value: Any) -> list[Any]:
    """The records of a whole file: its list, the one list of objects that it wraps, or itself."""
    if isinstance(value, dict):
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        return lists[0] if len(lists) == 1 else [value]
    return value if isinstance(value, list) else [value]


def _record(value: Any) -> dict[str, str]:
    if isinstance(value, list):  # a row without names
        value = {str(number): cell for number, cell in enumerate(value, 1)}
    fields: dict[str, list[str]] = {}
    for name, text in _leaves(value if isinstance(value, dict) else {"text": value}, ""):
        fields.setdefault(name, []).append(text)
    return {name: _clean("\n".join(texts)) for name, texts in fields.items()}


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
