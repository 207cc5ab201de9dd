"""corpus/documents.py and corpus/ebooks.py as they were released, on top of corpus/readers/."""

from pathlib import Path
from typing import Any

from chargpt.corpus import readers
from chargpt.corpus.readers import records
from chargpt.corpus.readers.epub import Epub
from chargpt.corpus.readers.paragraphs import Document
from chargpt.corpus.readers.pdf import Pdf
from chargpt.corpus.readers.prose import PlainText
from chargpt.corpus.readers.word import Word
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile

TABLES, JSON_FILES = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
RECORDS, MARKUP = TABLES + JSON_FILES, (".svg", ".html", ".htm", ".xhtml", ".xml")
_DOCUMENTS: dict[str, type[Document]] = {".epub": Epub, ".docx": Word, ".pdf": Pdf}
READERS = {
    suffix: (*kind.library[:3], lambda path: iter(ebook_text(path).split("\n")[:-1]))
    for suffix, kind in _DOCUMENTS.items()
}


class Source(PlainText):
    def __new__(cls, path: Path, reading: Reading, file: TextFile | None) -> Any:
        return super().__new__(cls) if file else readers.open_source(path, reading)

    def __init__(self, path: Path, reading: Reading, file: TextFile) -> None:
        super().__init__(file, reading)


class RecordSource(records.RecordSource):
    def __init__(self, file: TextFile, reading: Reading, table: records.Records) -> None:
        super().__init__(file.path, reading, table, file.encoding)
        self.file = file


def require_library(path: Path) -> None:
    _DOCUMENTS[path.suffix.lower()].library.require(path)


def ebook_text(path: Path) -> str:
    return "".join(_DOCUMENTS[path.suffix.lower()](path, Reading(raw=True)).chunks())
