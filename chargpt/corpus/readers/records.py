"""Files of records, such as a table's rows. One field of each is the text, or two are a pair."""

import logging
from collections.abc import Iterator, Set
from itertools import islice
from pathlib import Path
from typing import Protocol

from chargpt.corpus.readers import columns
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Pair, Source, checked_pair
from chargpt.corpus.reading import Reading, split_at
from chargpt.corpus.textfile import CHUNK_BYTES

log = logging.getLogger(__name__)


class Records(Protocol):
    """What the reader of a kind of table gives."""

    names: list[str]  # of the fields
    has_header: bool
    notes: list[str]
    counted_in: str  # what the numbers of `records` count, such as "line"

    @property
    def lists(self) -> Set[str]:
        """The fields that hold several texts in one record."""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]: ...


class RecordSource(Source):
    """Each record gives one document. `form` is the file's encoding, or its kind."""

    def __init__(self, path: Path, reading: Reading, table: Records, form: str) -> None:
        super().__init__(path, reading)
        self.table, self.form = table, form
        self.notes, self.columns, self._counted = list(table.notes), list[str](), False
        first = [record for _, record in islice(table.records(), SAMPLED_RECORDS)]
        if not first:
            return
        titles = {name.casefold() for name in table.names}
        if reading.column and (reading.strict or titles >= set(map(str.casefold, reading.column))):
            self.columns = columns.named_columns(self.path, table.names, reading.column)
        elif not reading.pairs:
            self.columns = [columns.text_column(self.path, table.names, first, reading.items)]
        elif len(table.names) < 2:
            self.columns = [*table.names, ""]  # the first row will be refused by its line
        else:
            self.columns = columns.pair_columns(self.path, table.names, first, table.has_header)
            if table.lists & set(self.columns):  # such as the roles and turns of a chat
                raise columns.unclear_pair(self.path, table.names)
        guessed = not (reading.column and reading.strict)
        if guessed and (len(table.names) > len(self.columns) or table.has_header):
            self.notes.append(f"reading {self._named()} (--column picks another)")

    def describe(self) -> str:
        return f"records, {self.form}, {self._named()}"

    def chunks(self) -> Iterator[str]:
        texts: list[str] = []
        size = 0
        for text in self.texts():
            texts.append(text if text.endswith("\n") else f"{text}\n")
            if (size := size + len(text)) >= CHUNK_BYTES:
                yield "".join(texts)
                texts, size = [], 0
        if texts:
            yield "".join(texts)

    def items(self) -> Iterator[str]:
        separator = self.reading.separator
        for text in self.texts():
            yield from split_at(text, separator) if separator else [text.strip()]

    def pairs(self) -> Iterator[Pair]:
        for line, record in self.table.records():
            if any(record.values()):
                cells = [record.get(name, "").strip() for name in self.columns]
                yield checked_pair(f"{self.path}, {self.table.counted_in} {line}", cells)

    def texts(self) -> Iterator[str]:
        lacking = 0
        for _, record in self.table.records():
            if (text := record.get(self.columns[0], "")).strip():
                yield text
            else:
                lacking += any(record.values())
        if lacking and not self._counted:
            log.warning(f"{self.path}: {lacking:,} records have nothing in {self._named()}.")
        self._counted = True

    def _named(self) -> str:
        return f"column {' -> '.join(map(repr, self.columns))}" if self.columns else "no rows"
