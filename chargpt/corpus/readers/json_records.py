"""JSON and JSON Lines files as records."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from chargpt import limits
from chargpt.corpus.readers.columns import (
    MENDED,
    PLAIN_SHARE,
    WHOLE_ROW,
    Flattener,
    Number,
    Part,
    Pool,
    RecordsError,
    is_bytewise,
    is_pieces,
)
from chargpt.corpus.readers.prose import PlainText
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Source, parsed_once
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile, is_fence

ASSIGNMENT = re.compile(r"\s*(?:(?:var|let|const)\s+)?[\w$.]+\s*=(?=\s*[\[{])")  # as in tweets.js
CURE = "Mend it, or pass --raw to learn the file as it stands."
Place = tuple[str, ...]  # the keys that lead there
Found = Iterator[tuple[Place, list[Any]]]


class JsonRecords:
    has_header = True

    def __init__(
        self,
        file: TextFile,
        pairs: bool,
        wanted: Sequence[str] = (),
        items: bool = False,
        turns: bool = False,
    ) -> None:
        """With `turns`, a list of objects in a list is one record, as a conversation is."""
        self.file, self._pairs, self._wanted, self._turns = file, pairs, wanted, turns
        self._pool: Pool | None = None
        start = [line for _, line in islice(self._lines(), 2)]
        try:
            if start[1:] and is_json(start[0]):  # whatever its suffix says: the two get mixed up
                self._sample_lines()
            else:
                self._find_in_whole(apart=items or pairs)
        except RecursionError:
            raise RecordsError(file.path, f"it is nested too deeply. {CURE}") from None
        self.lists = set(self._flattener.lists)

    @property
    def notes(self) -> list[str]:
        return [MENDED] if self._flattener.bytewise else []

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        if self._pool:
            return self._pool.records()
        flat = self._flattener.record
        return ((number, flat(self._parse(line, number))) for number, line in self._lines())

    def _sample_lines(self) -> None:
        values = [self._parse(line, n) for n, line in islice(self._lines(), SAMPLED_RECORDS)]
        self._flattener = self._flattener_for(values)
        self.names = list(
            dict.fromkeys(n for value in values for n in self._flattener.record(value))
        )
        self.counted_in, self.elsewhere = "line", Counter[str]()

    def _find_in_whole(self, apart: bool) -> None:
        cure, path = "Save it as JSON Lines, which is read a record at a time.", self.file.path
        size = f"{path} does not have a whole JSON value on each line, and has {{}} bytes"
        limits.require_at_most(limits.JSON_BYTES, path.stat().st_size, size, cure)

        def parse() -> Any:
            lines = limits.bounded(self.file.lines(), limits.JSON_BYTES, path, cure)
            text = "".join("\n" if is_fence(line) else line for line in lines)
            if assignment := ASSIGNMENT.match(text):
                text = "\n" * assignment[0].count("\n") + text[assignment.end() :].rstrip("; \n")
            return self._parse(text, 1) if text.strip() else []

        self._parsed = parsed_once(path, ("json", self.file.encoding), parse)
        self._gather(list(find_records(self._parsed.value, apart, turns=self._turns)))
        scattered = self._pool and not self._pool.has_wanted and len(self._wanted) > 1
        if self._turns and scattered and isinstance(self._parsed.value, dict):
            self._gather([((), [self._parsed.value])])  # a title, say, and a list of turns

    def _gather(self, found: list[tuple[Place, list[Any]]]) -> None:
        numbers = count(1)
        self._flattener = self._flattener_for([value for _, values in found for value in values])
        parts = [
            Part(place, [(next(numbers), self._flattener.record(value)) for value in values])
            for place, values in found
        ]
        pool = self._pool = Pool(parts, self._wanted)
        self.names, self.counted_in, self.elsewhere = pool.names, "record", pool.elsewhere

    def _flattener_for(self, values: list[Any]) -> Flattener:
        flattener = self._flattener_by_rows(values)
        flattener.bytewise = is_bytewise(values)
        return flattener

    def _flattener_by_rows(self, values: list[Any]) -> Flattener:
        """Rows with numbers are a table's, and rows of many lengths the lines of texts."""
        rows = [value for value in values if isinstance(value, list)]
        if self._turns and any(isinstance(cell, dict) for row in rows for cell in row):
            return Flattener(cells=False)
        if self._pairs or self._wanted:
            return Flattener(whole=not self._pairs)
        if any(isinstance(cell, Number) for row in rows for cell in row):
            return Flattener(whole=False)
        return Flattener(cells=len(set(map(len, rows))) == 1, whole=any(row[1:] for row in rows))

    def _lines(self) -> Iterator[tuple[int, str]]:
        numbered = enumerate(self.file.lines(), 1)
        return ((number, line) for number, line in numbered if line.strip() and not is_fence(line))

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text.rstrip(), parse_int=Number, parse_float=Number, strict=False)
        except json.JSONDecodeError as error:
            line, fault = first_line + error.lineno - 1, error.msg.removesuffix(" at")
        except RecursionError:
            line, fault = first_line, "nested too deeply"
        raise RecordsError(self.file.path, f"line {line}: not valid JSON ({fault}). {CURE}")


def is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def is_json_lines(file: TextFile) -> bool:
    """By its first lines, whatever its name says."""
    return bool(re.match(r'\s*(\{\s*".*\}[ \t]*(\n+|$)){2}', next(file.chunks(), "")))


def read(file: TextFile, reading: Reading) -> Source:
    table = JsonRecords(file, reading.pairs, reading.wanted, reading.items, bool(reading.template))
    return RecordSource(file.path, reading, table, file.encoding)


def read_script(file: TextFile, reading: Reading) -> Source:
    """A .js file is JSON behind an assignment, or else it is code, which is text."""
    try:
        return (read if ASSIGNMENT.match(next(file.chunks(), "")) else PlainText)(file, reading)
    except RecordsError as error:
        if reading.strict and reading.wanted:
            raise
        code = PlainText(file, reading)
        code.notes.append(f"it is learnt as code ({error.reason.removesuffix(f'. {CURE}')})")
        return code


# Finding the records in a JSON value, at any depth ------------------------------------------------
# What a list holds are records, and so are the values of an object that is keyed by ids. Any other
# object is opened: its lists and objects are searched in turn, and its other fields are one record.


ROW_LABEL = re.compile(r"-?\d[\d.:TZ +-]*")  # a number or a date, as in a data frame's index
FEWEST_ENTRIES = 8  # of an object of texts, before its keys are taken for titles
MOST_COLUMNS = 50  # an object with more inner keys than this, and few outer ones, is by column


def find_records(value: Any, apart: bool, place: Place = (), turns: bool = False) -> Found:
    """`apart` makes a record of each string of a list that stands beside other fields.

    `turns` keeps a list of objects together, where it is in a list itself.
    """
    if isinstance(value, list):
        yield place, list(_elements(value, turns))
    elif not isinstance(value, dict):
        yield place, [value]
    elif turns and len(value) >= FEWEST_ENTRIES and all(map(_holds_objects, value.values())):
        yield place, list(value.values())
    elif (rows := _rows(value, apart)) is not None:
        yield place, rows
    elif len(value) == 1 and isinstance(inner := next(iter(value.values())), list | dict):
        (key,) = value
        yield from (
            [(place, [value])]
            if is_pieces(key, inner)
            else find_records(inner, apart, (*place, key), turns)
        )
    else:
        yield from _opened(value, apart, place, turns)


def _elements(values: list[Any], turns: bool) -> Iterator[Any]:
    """A list of plain values is a row. Any other list in a list is only more of it."""
    for value in values:
        inner = list if turns else (list, dict)
        if isinstance(value, list) and any(isinstance(part, inner) for part in value):
            yield from _elements(value, turns)
        else:
            yield value


def _rows(value: dict[str, Any], apart: bool) -> list[Any] | None:
    """The records of an object that is a table: by its ids, or in one of pandas' orientations."""
    parts, names, rows = list(value.values()), value.get("columns"), value.get("data")
    if _is_plain(names) and isinstance(rows, list) and all(map(_is_plain, rows)):
        return [dict(zip(map(str, names or ()), row, strict=False)) for row in rows]
    if value.keys() == {"name", "index", "data"} and isinstance(rows, list):
        return rows
    if len(parts) < 2:
        return None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        labels = list(parts[0])
        by_column = _are_labels(labels) and not _are_labels(list(value))
        of_one_kind = all(len({type(c) for c in part.values() if c}) == 1 for part in parts)
        tall = max(FEWEST_ENTRIES, 2 * len(parts)) if of_one_kind else max(MOST_COLUMNS, len(parts))
        if by_column or len(labels) > tall:
            return [{name: cells[label] for name, cells in value.items()} for label in labels]
        groups = len(parts) < FEWEST_ENTRIES and any(map(_is_plain, parts[0].values()))
        return None if apart and groups else parts
    if _is_plain(parts) and _are_labels(list(value)):
        return parts
    titled = len(parts) >= FEWEST_ENTRIES and all(type(part) is str for part in parts)
    if titled and "text" not in value and not _one_outweighs(parts):
        return [{"key": key, "text": text} for key, text in value.items()]
    return None


def _opened(value: dict[str, Any], apart: bool, place: Place, turns: bool) -> Found:
    lists = {key: part for key, part in value.items() if part and _is_plain(part)}
    texts = {key: part for key, part in lists.items() if Number not in map(type, part)}
    columns = len(lists) > 1 and len(set(map(len, lists.values()))) == 1
    side_by_side = len(texts) > 1 and not columns and not _one_outweighs(list(texts.values()))
    own = {}
    for key, part in value.items():
        if side_by_side and key in texts:
            yield (*place, key), [{WHOLE_ROW: cell} for cell in (part if apart else [part])]
        elif key in lists and apart:
            yield from () if columns else [(place, [{key: cell} for cell in part])]
        elif key not in lists and isinstance(part, list | dict) and not is_pieces(key, part):
            yield from find_records(part, apart, (*place, key), turns)
        else:
            own[key] = part
    if columns and apart:
        yield (
            place,
            [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)],
        )
    if own:
        yield place, [own]


def _is_plain(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(part, list | dict) for part in value)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) for part in value)


def _are_labels(keys: list[str]) -> bool:
    return bool(keys) and all(map(ROW_LABEL.fullmatch, keys))


def _one_outweighs(parts: list[Any]) -> bool:
    sizes = [len(str(part)) for part in parts]
    return max(sizes) >= PLAIN_SHARE * sum(sizes)
