"""Workbooks of Excel and LibreOffice as records. Each sheet is a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chargpt.corpus.readers.grid import Grid, Row
from chargpt.corpus.readers.libraries import Library, all_hidden, parsed_once, require_modest_size
from chargpt.corpus.readers.pooling import Part, Pool
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import HIDDEN, Source
from chargpt.corpus.readers.worksheets import Layout, closed_up, with_layouts
from chargpt.corpus.reading import Reading, normalise

LIBRARY = Library("a workbook", "python_calamine xlrd", "python-calamine xlrd", "excel")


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
        visible, hidden = self._parsed.value
        sheets = {name: Sheet(rows, reading) for name, rows in visible.items() if rows}
        if hidden and not sheets:
            raise all_hidden(path)
        parts = [Part((name,), list(sheet.records())) for name, sheet in sheets.items()]
        pool = Pool(parts, reading.wanted)
        self.names, self.elsewhere, self.records = pool.names, pool.elsewhere, pool.records
        self.elsewhere[HIDDEN] = hidden
        taken = {name: sheets[name] for (name,), _ in pool.taken}
        self.has_header = any(sheet.has_header for sheet in taken.values())
        self.names = self.names or [name for sheet in taken.values() for name in sheet.names]
        self.notes = [f"in {name!r}, {note}" for name in taken for note in taken[name].notes]


def _rows_by_sheet(path: Path) -> tuple[dict[str, list[Row]], int]:
    """The visible rows, and how many characters are in hidden sheets, rows and columns."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets, hidden = {}, 0
    file, layouts = with_layouts(path)
    with CalamineWorkbook.from_filelike(file) as book:
        for about in (each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet):
            layout = layouts.get(about.name, Layout())
            rows: dict[int, dict[int, str]] = {}
            for row, column, text in _cells(book.get_sheet_by_name(about.name), layout):
                cells = rows.setdefault(row, {})
                if about.visible == SheetVisibleEnum.Visible and not layout.hides(row, column):
                    cells[column] = text
                else:
                    cells[column] = ""  # so that the other columns keep their numbers
                    hidden += len(text)
            sheets[about.name] = list(_of_one_width(rows))
    return sheets, hidden


def _cells(sheet: Any, layout: Layout) -> Iterator[tuple[int, int, str]]:
    """Those that hold anything, with their row and column from 1."""
    top, left = sheet.start or (0, 0)
    for row, cells in enumerate(sheet.to_python(), top + 1):
        for column, cell in enumerate(cells, left + 1):
            if cell != "":
                yield layout.rows.get(row, row), layout.columns.get(column, column), _text(cell)


def _of_one_width(rows: dict[int, dict[int, str]]) -> Iterator[Row]:
    places = closed_up({column for cells in rows.values() for column in cells})
    left, right = min(places.values(), default=0), max(places.values(), default=0)
    for row, cells in rows.items():
        texts = [""] * (right - left + 1)
        for column, text in cells.items():
            texts[places[column] - left] = text
        if any(texts):
            yield row, texts


def _text(cell: Any) -> str:
    whole = isinstance(cell, float) and cell.is_integer()  # Excel has no other kind of number
    return normalise(str(int(cell) if whole else cell)).strip()


def read(path: Path, reading: Reading) -> Source:
    return RecordSource(path, reading, Workbook(path, reading), "a workbook")
