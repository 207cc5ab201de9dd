"""One file as documents: running text, the items of a list, or pairs."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from chargpt import limits
from chargpt.corpus import columns, ebooks, gutenberg
from chargpt.corpus.json_records import JsonRecords
from chargpt.corpus.pairs import Pair, is_lexicon, lexicon_rows
from chargpt.corpus.reading import CHUNK_BYTES, TextFile
from chargpt.corpus.tables import Table
from chargpt.errors import UserError

log = logging.getLogger(__name__)

TABLES = (".csv", ".tsv", ".tab")
JSON_FILES = (".json", ".jsonl", ".ndjson")
SAMPLED_RECORDS = 500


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


class Source:
    """A file of prose. `notes` say what was decided about it that its owner should know."""

    def __init__(self, path: Path, reading: Reading, file: TextFile | None) -> None:
        self.path, self.reading, self.file = path, reading, file
        self.notes: list[str] = []
        self._ebook = "" if file else ebooks.ebook_text(path)
        start = next(self._whole(), "")
        self._gutenberg = not reading.raw and gutenberg.is_gutenberg(start)
        if self._gutenberg:
            self.notes.append("Project Gutenberg's header and licence are cut (--raw keeps them)")

    def describe(self) -> str:
        return f"text, {self.file.encoding}" if self.file else self.path.suffix[1:].upper()

    def chunks(self) -> Iterator[str]:
        return (
            filter(None, gutenberg.between_marks(self._whole()))
            if self._gutenberg
            else self._whole()
        )

    def items(self) -> Iterator[str]:
        chunks = limits.bounded(self.chunks(), limits.HELD_BYTES, self.path, "Use a part of it.")
        return split_at("".join(chunks), self.reading.separator or "\n")

    def pairs(self) -> Iterator[Pair]:
        if not self.file:
            raise UserError(f"{self.path} is no table. Pairs come from a TSV, CSV or JSON file.")
        rows = lexicon_rows(self.file.lines())
        return (_pair(f"{self.path}, line {line}", cells) for line, cells in rows)

    def _whole(self) -> Iterator[str]:
        return self.file.chunks() if self.file else iter([self._ebook])


class RecordSource(Source):
    """A table or a JSON file. Each record gives one document."""

    file: TextFile

    def __init__(self, file: TextFile, reading: Reading, table: Table | JsonRecords) -> None:
        self.path, self.reading, self.file, self.table = file.path, reading, file, table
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
        return f"records, {self.file.encoding}, {self._named()}"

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
                yield _pair(f"{self.path}, {self.table.counted_in} {line}", cells)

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


def open_source(path: Path, reading: Reading, as_table: bool = False) -> Source:
    if path.suffix.lower() in ebooks.READERS and path.is_file():
        ebooks.require_library(path)
        return Source(path, reading, None)
    return read_as(TextFile(path, reading.encoding), reading, as_table)


def read_as(file: TextFile, reading: Reading, as_table: bool = False) -> Source:
    """`as_table` is for a file whose name does not say that it is one."""
    path = file.path
    if reading.raw:
        return Source(path, reading, file)
    start = next(file.chunks(), "")
    if file.suffix in JSON_FILES or re.match(r'\s*(\{\s*".*\}[ \t]*(\n+|$)){2}', start):
        return RecordSource(file, reading, JsonRecords(file, reading.pairs))
    if reading.pairs and not as_table and _is_lexicon(file, reading):
        return Source(path, reading, file)
    if file.suffix in TABLES or reading.pairs or as_table:
        table = Table(file, reading.header, reading.column, reading.pairs)
        return RecordSource(file, reading, table)
    return Source(path, reading, file)


def split_at(text: str, separator: str) -> Iterator[str]:
    """Items, trimmed. A line of nothing but spaces counts as a blank one."""
    pattern = re.escape(separator) if separator.strip("\n") else r"[^\S\n]*".join(separator)
    return filter(None, map(str.strip, re.split(pattern, text)))


def _is_lexicon(file: TextFile, reading: Reading) -> bool:
    lines = [line for line in islice(file.lines(), SAMPLED_RECORDS) if not line.startswith(";;;")]
    lines = [line for line in lines if line.strip()]
    if 2 * sum(bool(re.search("[\t,;|]", line)) for line in lines) >= len(lines):
        return False
    if not reading.lexicon and is_lexicon(lines):
        raise UserError(
            f"{file.path} is a pronouncing dictionary, not a table. Train on it with --config g2p, "
            "or pass --target-tokenizer whitespace."
        )
    return reading.lexicon


def _pair(place: str, cells: list[str]) -> Pair:
    if len(cells) < 2 or not all(cells):
        raise UserError(
            f"{place}: expected a source and a target, each in a column or field of its own, but "
            f"found {str(cells)[:100]}. Mend or delete that one."
        )
    return Pair(*cells)
