"""One file for each kind of file. To add a kind, write its `Source` and give it a row below."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from chargpt.corpus.readers import excel, json_records, media, parquet, tables
from chargpt.corpus.readers.documents import Pdf, Word
from chargpt.corpus.readers.markup import Epub, WebPage
from chargpt.corpus.readers.prose import PlainText, reads_as_lexicon
from chargpt.corpus.readers.source import Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile, inner_suffix


class Reader(NamedTuple):
    read: Callable[[Any, Reading], Source]  # takes a TextFile, or if it is `binary` a Path
    binary: bool = False
    records: bool = False
    markup: bool = False  # which is skipped in a folder
    readable: bool = False  # a `binary` one's file is text, which --raw takes as it stands


PLAIN = Reader(PlainText)
TABLE, JSON = Reader(tables.read, records=True), Reader(json_records.read, records=True)
UNTOLD = (".txt", ".dat", ".data", "")  # suffixes that say nothing of a file's form
READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), TABLE),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), JSON),
    ".js": Reader(json_records.read_script),
    ".parquet": Reader(parquet.read, binary=True, records=True),
    **dict.fromkeys(
        (".xlsx", ".xlsm", ".xls", ".ods"), Reader(excel.read, binary=True, records=True)
    ),
    **dict.fromkeys((".html", ".htm", ".xhtml"), Reader(lambda file, how: WebPage(file.path, how))),
    **dict.fromkeys((".srt", ".vtt", ".ass", ".ssa"), Reader(media.Subtitles, True, readable=True)),
    **dict.fromkeys((".eml", ".mbox"), Reader(media.Mail, binary=True, readable=True)),
    ".ipynb": Reader(media.Notebook, binary=True, readable=True),
    **dict.fromkeys((".svg", ".xml"), Reader(PlainText, markup=True)),
    ".epub": Reader(Epub, binary=True),
    ".docx": Reader(Word, binary=True),
    ".odt": Reader(media.OpenDocument, binary=True),
    ".rtf": Reader(media.Rtf, binary=True),
    ".pdf": Reader(Pdf, binary=True),
}


def reader_of(path: Path) -> Reader:
    """By its name alone."""
    reader = READERS.get(".mbox" if path.name == "mbox" else inner_suffix(path), PLAIN)  # Apple's
    packed = path.suffix.lower() != inner_suffix(path) and not reader.readable
    return PLAIN if reader.binary and (packed or not path.is_file()) else reader


def open_source(path: Path, reading: Reading, as_table: bool = False) -> Source:
    """`as_table` is for a file whose name does not say that it is one."""
    if (reader := reader_of(path)).binary and not (reading.raw and reader.readable):
        return reader.read(path, reading)
    return read_as(TextFile(path, reading.encoding), reading, as_table)


def read_as(file: TextFile, reading: Reading, as_table: bool = False) -> Source:
    """A text file's content, and what is asked of it, can overrule its name."""
    reader = reader_of(file.path)
    if reading.raw:
        reader = PLAIN
    elif json_records.is_json_lines(file):
        reader = JSON
    elif reader.read in (PlainText, tables.read) and (reading.pairs or as_table):
        reader = PLAIN if not as_table and reads_as_lexicon(file, reading) else TABLE
    elif file.suffix in UNTOLD and not (
        reading.separator or reading.whole_files or reading.answers
    ):
        tables.refuse_unnamed_table(file)
    return reader.read(file, reading)
