"""Workbooks of Excel and LibreOffice as records. Each sheet is a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chargpt.corpus.readers.grid import Grid, Row
from chargpt.corpus.readers.libraries import Library, parsed_once, require_modest_size
from chargpt.corpus.readers.pooling import Part, Pool
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Source
from chargpt.corpus.reading import Reading, normalise

LIBRARY = Library("a workbook", "python_calamine", "python-calamine", "excel")


class Sheet(Grid):
    counted_in = "row"

    def __init__(self, rows: list[Row], reading: Reading) -> None:
        self.rows = rows
        super().__init__(reading.header, reading.wanted, reading.pairs)

    def _rows(self) -> Iterator[Row]:
        return iter(self.rows)

    def _too_wide(self, line: int) -> None:
        """A sheet's rows are all of one width."""


class Workbook:
    counted_in, lists = "row", frozenset[str]()

    def __init__(self, path: Path, reading: Reading) -> None:
        with LIBRARY.reading(path):
            require_modest_size(path)
            self._parsed = parsed_once(path, "workbook", lambda: _rows_by_sheet(path))
        sheets = {name: Sheet(rows, reading) for name, rows in self._parsed.value.items() if rows}
        parts = [Part((name,), list(sheet.records())) for name, sheet in sheets.items()]
        pool = Pool(parts, reading.wanted)
        self.names, self.elsewhere, self.records = pool.names, pool.elsewhere, pool.records
        taken = {name: sheets[name] for (name,), _ in pool.taken}
        self.has_header = any(sheet.has_header for sheet in taken.values())
        self.notes = [f"in {name!r}, {note}" for name in taken for note in taken[name].notes]


def _rows_by_sheet(path: Path) -> dict[str, list[Row]]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    sheets = {}
    with CalamineWorkbook.from_path(path) as book:
        for about in (each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet):
            sheet = book.get_sheet_by_name(about.name)
            first = 1 + (sheet.start[0] if sheet.start else 0)
            rows = enumerate((list(map(_text, cells)) for cells in sheet.to_python()), first)
            sheets[about.name] = [(number, cells) for number, cells in rows if any(cells)]
    return sheets


def _text(cell: Any) -> str:
    whole = isinstance(cell, float) and cell.is_integer()  # Excel has no other kind of number
    return normalise(str(int(cell) if whole else cell)).strip()


def read(path: Path, reading: Reading) -> Source:
    return RecordSource(path, reading, Workbook(path, reading), "a workbook")
