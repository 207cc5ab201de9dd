"""Files of records, such as a table's rows. A field or a template is the text; two are a pair."""

import logging
from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice
from pathlib import Path
from typing import Protocol

from chargpt.corpus.readers import columns
from chargpt.corpus.readers.fields import NestedRecord
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Omissions, Pair, Source, checked_pair
from chargpt.corpus.reading import Reading, normalise, split_at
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
        self._template: Template | None = None
        if not first:
            return
        wanted = reading.wanted
        if wanted and (reading.strict or columns.has_columns(table.names, wanted)):
            cure = "Name those in --template." if reading.template else "Pass --column with one."
            self.columns = columns.named_columns(self.path, table.names, wanted, cure)
            self._template = Template(reading.template) if reading.template else None
        elif not reading.pairs:
            self.columns = [columns.text_column(self.path, table.names, first, reading.items)]
        elif len(table.names) < 2:
            self.columns = [*table.names, ""]  # the first row will be refused by its line
        else:
            self.columns = columns.pair_columns(self.path, table.names, first, table.has_header)
            if table.lists & set(self.columns):  # such as the roles and turns of a chat
                raise columns.unclear_pair(self.path, table.names)
        guessed = not ((wanted and reading.strict) or self._template)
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
        cure = "--template can name them" if self._template else "--column picks another"
        if len(unread) == SURVEYED_RECORDS:
            cure = f"counted in the first {SURVEYED_RECORDS:,} records; {cure}"
        return Omissions(read, places + self.table.elsewhere, cure)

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
        lacking, instead = 0, Counter[str]()
        for _, record in self.table.records():
            if (text := self._document(record)).strip():
                yield text
            elif any(record.values()):
                lacking += 1
                instead.update(columns.text_sizes([record]))
        if lacking and not self._counted:
            most = "".join(
                f" They have {n:,} characters in {k!r}." for k, n in (+instead).most_common(1)
            )
            log.warning(f"{self.path}: {lacking:,} records have nothing in {self._named()}.{most}")
        for note in (note for note in self.table.notes if note not in self.notes):
            self.notes.append(note)  # it showed only after the first records
            log.warning(f"{self.path}: {note}.")
        self._counted = True

    def _document(self, record: dict[str, str]) -> str:
        if not (template := self._template):
            return record.get(self.columns[0], "")
        names = dict(zip(template.fields, self.columns, strict=True))

        def cells(own: dict[str, str]) -> dict[str, str]:
            return {field: own.get(name, "").strip() for field, name in names.items()}

        if not any(cells(record).values()):
            return ""
        inner, turns = record.turns(self.columns) if isinstance(record, NestedRecord) else ([], [])
        if not inner:
            return normalise(template.fill(cells(record)))
        fields = [field for field, name in names.items() if name in inner]
        spoken = (turn for turn in map(cells, turns) if any(turn[field] for field in fields))
        return normalise(template.fill_turns(cells(record), fields, spoken))

    def _named(self) -> str:
        if self._template:
            return f"columns {', '.join(map(repr, self.columns))}"
        return f"column {' -> '.join(map(repr, self.columns))}" if self.columns else "no rows"
