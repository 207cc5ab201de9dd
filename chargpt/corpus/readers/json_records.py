"""JSON and JSON Lines files as records."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from chargpt import limits
from chargpt.corpus.readers.columns import RecordsError
from chargpt.corpus.readers.fields import MENDED, Flattener, Number, is_bytewise
from chargpt.corpus.readers.libraries import parsed_once
from chargpt.corpus.readers.nesting import Place, find_records
from chargpt.corpus.readers.pooling import Part, Pool
from chargpt.corpus.readers.prose import PlainText
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile, is_fence

ASSIGNMENT = re.compile(r"\s*(?:(?:var|let|const)\s+)?[\w$.]+\s*=(?=\s*[\[{])")  # as in tweets.js
CURE = "Mend it, or pass --raw to learn the file as it stands."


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
