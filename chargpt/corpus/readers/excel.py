"""Workbooks of Excel and LibreOffice as records. Each sheet is a table."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any, BinaryIO
from xml.etree import ElementTree

from chargpt.corpus.readers.columns import Part, Pool
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import (
    HIDDEN,
    Library,
    Source,
    all_hidden,
    parsed_once,
    require_modest_size,
)
from chargpt.corpus.readers.tables import Grid, Row
from chargpt.corpus.reading import Reading, normalise, trimmed

LIBRARY = Library("a workbook", "python_calamine xlrd", "python-calamine xlrd", "excel")


@dataclass
class Layout:
    """`rows` and `columns` give the true numbers of those in the copy. All count from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    rows: dict[int, int] = field(default_factory=dict)
    columns: dict[int, int] = field(default_factory=dict)

    def hides(self, row: int, column: int) -> bool:
        return row in self.hidden_rows or column in self.hidden_columns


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
    return trimmed(normalise(str(int(cell) if whole else cell)))


def read(path: Path, reading: Reading) -> Source:
    return RecordSource(path, reading, Workbook(path, reading), "a workbook")


# What calamine does not tell of a workbook's sheets, and what it must be spared -------------------
# It does not say which rows and columns are hidden. And it holds a sheet as one rectangle, so that
# a stray cell in the last column takes gigabytes. So it is given a copy with such gaps closed.

LAST_ROW = 1 << 20
WIDEST_GAP = 50  # from one filled row or column to the next
# The start tag of a cell that holds something, as far as its column's letters and its row.
CELL = re.compile(rb"""(<(?:\w+:)?c\s[^>]*?\br=["'])([A-Z]{1,3})(\d+)(?=[^>/]*>\s*<[^/])""")
ROW_OR_COLUMNS = re.compile(rb"<(?:\w+:)?(row|col)(\s[^>]*)?>")
SAYS_HIDDEN = re.compile(rb"""\bhidden=["'](1|true)""")
OPEN_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def closed_up(numbers: Iterable[int]) -> dict[int, int]:
    """The new place of each row or column."""
    places, previous, place = {}, 0, 0
    for number in sorted(numbers):
        place += min(number - previous, WIDEST_GAP)
        places[number], previous = place, number
    return places


def with_layouts(path: Path) -> tuple[BinaryIO, dict[str, Layout]]:
    """The workbook for calamine to read, and the layouts of its sheets by their names."""
    whole = path.read_bytes()
    if not whole.startswith(b"PK"):  # no zip archive, so an .xls file, which has only 256 columns
        return io.BytesIO(whole), dict(_hidden_in_xls(whole))
    copy, layouts = io.BytesIO(), {}
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(copy, "w") as closed:
        sheets = _sheet_names(book)
        for part in book.namelist():
            content = book.read(part)
            if name := sheets.get(part.lower()):
                layouts[name] = _hidden_in_xlsx(content)
                content = _close_gaps(content, layouts[name])
            elif part == "content.xml":
                layouts = dict(_hidden_in_ods(content))
            closed.writestr(part, content)
    copy.seek(0)
    return copy, layouts


def _sheet_names(book: zipfile.ZipFile) -> dict[str, str]:
    """Of an .xlsx file, by the parts that hold them."""
    if "xl/workbook.xml" not in book.namelist():
        return {}
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    parts = {link.get("Id"): posixpath.join("/xl", link.attrib["Target"]) for link in links}
    names = {}
    for sheet in ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        names[posixpath.normpath(parts.get(link, "")).lstrip("/").lower()] = sheet.attrib["name"]
    return names


def _hidden_in_xlsx(sheet: bytes) -> Layout:
    layout, row = Layout(), 0
    for kind, attributes in ROW_OR_COLUMNS.findall(sheet) if SAYS_HIDDEN.search(sheet) else ():
        numbers = dict(re.findall(rb"""(\w+)=["'](\d+)""", attributes))
        if kind == b"row":
            row = int(numbers.get(b"r", row + 1))
            layout.hidden_rows.update([row] if SAYS_HIDDEN.search(attributes) else [])
        elif SAYS_HIDDEN.search(attributes):
            layout.hidden_columns.update(_span(int(numbers[b"min"]), int(numbers[b"max"])))
    return layout


def _hidden_in_ods(content: bytes) -> Iterator[tuple[str, Layout]]:
    for table in ElementTree.fromstring(content).iter(OPEN_TABLE + "table"):
        layout = Layout()
        for kind, hidden in (("row", layout.hidden_rows), ("column", layout.hidden_columns)):
            first = 1
            for line in table.iter(f"{OPEN_TABLE}table-{kind}"):
                count = int(line.get(f"{OPEN_TABLE}number-{kind}s-repeated", 1))
                if line.get(OPEN_TABLE + "visibility", "visible") != "visible":
                    hidden.update(_span(first, first + count - 1))
                first += count
        yield table.get(OPEN_TABLE + "name", ""), layout


def _hidden_in_xls(content: bytes) -> Iterator[tuple[str, Layout]]:
    import xlrd

    options = {"formatting_info": True, "ignore_workbook_corruption": True, "ragged_rows": True}
    for sheet in xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), **options):
        rows = {index + 1 for index, row in sheet.rowinfo_map.items() if row.hidden}
        columns = {index + 1 for index, column in sheet.colinfo_map.items() if column.hidden}
        yield sheet.name, Layout(rows, columns)


def _span(first: int, last: int) -> range:
    return range(first, min(last, LAST_ROW) + 1)


def _close_gaps(sheet: bytes, layout: Layout) -> bytes:
    columns = closed_up({_column_number(cell[2]) for cell in CELL.finditer(sheet)})
    rows = closed_up({int(cell[3]) for cell in CELL.finditer(sheet)})
    layout.columns = {new: old for old, new in columns.items() if new != old}
    layout.rows = {new: old for old, new in rows.items() if new != old}

    def moved(cell: re.Match[bytes]) -> bytes:
        letters = _column_letters(columns[_column_number(cell[2])])
        return cell[1] + f"{letters}{rows[int(cell[3])]}".encode()

    return CELL.sub(moved, sheet) if layout.columns or layout.rows else sheet


@cache
def _column_number(letters: bytes) -> int:
    return 26 * _column_number(letters[:-1]) + letters[-1] - ord("A") + 1 if letters else 0


def _column_letters(number: int) -> str:
    before, last = divmod(number - 1, 26)
    return _column_letters(before) + ascii_uppercase[last] if number else ""
