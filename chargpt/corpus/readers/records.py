"""Files of records, such as a table's rows. A field or a template is the text; two are a pair."""

import logging
from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice
from pathlib import Path
from typing import Protocol

from chargpt.cli import counted
from chargpt.corpus.readers import columns
from chargpt.corpus.readers.filling import Filler
from chargpt.corpus.readers.source import (
    HIDDEN,
    SAMPLED_RECORDS,
    Omissions,
    Pair,
    Source,
    checked_pair,
)
from chargpt.corpus.reading import Reading, refuse_in_doubt, split_at
from chargpt.corpus.template import Template
from chargpt.corpus.textfile import CHUNK_BYTES

log = logging.getLogger(__name__)

SURVEYED_RECORDS = 20_000  # in which what is left out is counted


class Records(Protocol):
    """What the reader of a kind of table gives."""

    names: list[str]  # of the fields
    has_header: bool
    counted_in: str  # what the numbers of `records` count, such as "line"
    elsewhere: Counter[str]  # the characters of the file's text that are in no record, by place

    @property
    def notes(self) -> list[str]: ...

    @property
    def lists(self) -> Set[str]:
        """The fields that hold several texts in one record."""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]: ...


class RecordSource(Source):
    """Each record gives one document. `form` is the file's encoding, or its kind."""

    def __init__(self, path: Path, reading: Reading, table: Records, form: str) -> None:
        super().__init__(path, reading)
        self.table, self.form = table, form
        first = [record for _, record in islice(table.records(), SAMPLED_RECORDS)]
        self.notes, self.columns, self._counted = list(table.notes), list[str](), False
        self._filler: Filler | None = None
        if not first:
            if table.has_header and table.names:
                cure = "If that row is data, pass --header no."
                refuse_in_doubt(f"{path} has a header and no rows below it. {cure}")
            return
        wanted = reading.wanted
        if wanted and (reading.strict or columns.has_columns(table.names, wanted)):
            cure = "Name those in --template." if reading.template else "Pass --column with one."
            self.columns = columns.named_columns(self.path, table.names, wanted, cure)
            if reading.template:
                self._filler = Filler(path, Template(reading.template), self.columns, first)
        elif not reading.pairs:
            self.columns = [columns.text_column(self.path, table.names, first, reading.items)]
        elif len(table.names) < 2:
            self.columns = [*table.names, ""]  # the first row will be refused by its line
        else:
            self.columns = columns.pair_columns(self.path, table.names, first, table.has_header)
            if table.lists & set(self.columns):  # such as the roles and turns of a chat
                raise columns.unclear_pair(self.path, table.names)
        guessed = not ((wanted and reading.strict) or self._filler)
        if guessed and (len(table.names) > len(self.columns) or table.has_header):
            self.notes.append(f"reading {self._named()} (--column picks another)")

    def describe(self) -> str:
        return f"records, {self.form}, {self._named()}"

    def omissions(self) -> Omissions:
        read, unread = 0, []
        for _, record in islice(self.table.records(), SURVEYED_RECORDS):
            texts = [record.get(name, "") for name in self.columns]
            read += sum(map(len, texts))
            known = "".join("".join(texts).split())  # an export may hold a text in two forms
            others = (cell for cell in record.items() if cell[0] not in self.columns)
            unread.append({k: v for k, v in others if "".join(v.split()) not in known})
        places = Counter({f"in {name!r}": n for name, n in columns.text_sizes(unread).items()})
        cure = "--template can name them" if self._filler else "--column picks another"
        if len(unread) == SURVEYED_RECORDS:
            cure = f"counted in the first {SURVEYED_RECORDS:,} records; {cure}"
        places += self.table.elsewhere
        return Omissions(read, places, "" if places.keys() == {HIDDEN} else cure)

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
        if self.reading.whole_files and self._filler:  # as where each file is a conversation
            yield from super().items()
            return
        separator = self.reading.separator
        for text in self.texts():
            yield from split_at(text, separator) if separator else [text.strip()]

    def pairs(self) -> Iterator[Pair]:
        for line, record in self.table.records():
            if any(record.values()):
                cells = [record.get(name, "").strip() for name in self.columns]
                yield checked_pair(f"{self.path}, {self.table.counted_in} {line}", cells)

    def texts(self) -> Iterator[str]:
        lacking, instead, filler = 0, Counter[str](), self._filler
        for _, record in self.table.records():
            text = filler.document(record) if filler else record.get(self.columns[0], "")
            if text.strip():
                yield text
            elif any(record.values()):
                lacking += 1
                instead.update(columns.text_sizes([record]))
        if lacking and not self._counted:
            most = "".join(
                f" They have {n:,} characters in {k!r}." for k, n in (+instead).most_common(1)
            )
            needed = f"column {filler.names[filler.main]!r}" if filler else self._named()
            log.warning(f"{self.path}: {lacking:,} records have nothing in {needed}.{most}")
        for field, count in filler.empty.items() if filler and not self._counted else ():
            fate = "those turns are left out" if filler and field == filler.main else "left blank"
            log.warning(f"{self.path}: {{{field}}} is empty in {counted(count, 'place')} ({fate}).")
        self._counted = True

    def _named(self) -> str:
        if self._filler:
            return f"columns {', '.join(map(repr, self.columns))}"
        return f"column {' -> '.join(map(repr, self.columns))}" if self.columns else "no rows"
