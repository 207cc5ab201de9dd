"""Parquet files as records, a batch of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from chargpt.corpus.readers.fields import MENDED, Flattener
from chargpt.corpus.readers.libraries import Library
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Source
from chargpt.corpus.reading import Reading

LIBRARY = Library("a Parquet file", "pyarrow", "pyarrow", "parquet")
INDEX = "__index_level_0__"  # pandas' own


class ParquetRecords:
    has_header, counted_in = True, "row"

    def __init__(self, path: Path) -> None:
        self.path, self.elsewhere, self._flattener = path, Counter[str](), Flattener()
        first = islice(self.records(), SAMPLED_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first for name in record))
        self.lists = set(self._flattener.lists)

    @property
    def notes(self) -> list[str]:
        return [MENDED] if self._flattener.mended else []

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        with LIBRARY.reading(self.path):
            from pyarrow.parquet import ParquetFile

            with ParquetFile(self.path) as file:
                names = [name for name in file.schema_arrow.names if name != INDEX]
                batches = file.iter_batches(SAMPLED_RECORDS, columns=names)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from enumerate(map(self._flattener.record, rows), 1)


def read(path: Path, reading: Reading) -> Source:
    return RecordSource(path, reading, ParquetRecords(path), "Parquet")
