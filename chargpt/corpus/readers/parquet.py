"""Parquet files as records, a batch of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from chargpt.corpus.readers.columns import Flattener
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Library, Source
from chargpt.corpus.reading import Reading

LIBRARY = Library("a Parquet file", "pyarrow", "pyarrow", "parquet")
INDEX = "__index_level_0__"  # pandas' own


class ParquetRecords:
    has_header, counted_in = True, "row"

    def __init__(self, path: Path) -> None:
        self.path, self.elsewhere, self._flattener = path, Counter[str](), Flattener()
        first = islice(self.records(), SAMPLED_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first for name in record))
        self.lists, self.notes = set(self._flattener.lists), list[str]()

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        with LIBRARY.reading(self.path):
            from pyarrow.parquet import ParquetFile

            with ParquetFile(self.path) as file:
                names = [name for name in file.schema_arrow.names if name != INDEX]
                batches = file.iter_batches(SAMPLED_RECORDS, columns=names)
                rows = (row for batch in batches for row in _rows(batch))
                yield from enumerate(map(self._flattener.record, rows), 1)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    for cells in zip(*map(_values, batch.columns), strict=True):
        yield dict(zip(batch.schema.names, cells, strict=True))


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and no year 10,000
        return column.cast(_with_times_as_text(column.type)).to_pylist()


def _with_times_as_text(kind: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_times_as_text(kind.key_type), _with_times_as_text(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.large_list(_with_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def read(path: Path, reading: Reading) -> Source:
    return RecordSource(path, reading, ParquetRecords(path), "Parquet")
