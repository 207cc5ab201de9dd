"""CSV and TSV files as records: finding the delimiter and the header, and reading row by row."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from chargpt import limits
from chargpt.corpus.readers.columns import is_column_name, is_list_title, is_number
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile, is_fence
from chargpt.errors import UserError

DELIMITERS = ",;|"  # and the tab, which needs no rival
SAMPLED_LINES = 500
TITLE_ROWS = 5  # the most that may stand above a header
Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class Table:
    """`names` are the header's, or without one the columns' numbers."""

    counted_in, lists = "line", frozenset[str]()

    def __init__(self, file: TextFile, header: str, wanted: tuple[str, ...], pairs: bool) -> None:
        self.file, self.notes = file, list[str]()
        csv.field_size_limit(limits.JSON_BYTES)
        self.delimiter, self._hinted = self._find_delimiter()
        self._quoted = self.delimiter != "\t" or self._follows_quoting_rules()

        start = list(islice(self._rows(), SAMPLED_LINES))
        widths = Counter(len(cells) for _, cells in start)
        self._width = max(widths, key=lambda width: (widths[width], -width), default=0)
        self._header = None if header == "no" else _find_header(start, header, wanted, pairs)
        self.has_header = self._header is not None
        if self._header:
            line, cells = self._header
            self._width = len(cells)
            above = ", and what is above it a title" if line > start[0][0] else ""
            self.notes.append(f"line {line} is a header{above} (if not, pass --header no)")
        elif start and header == "auto":
            self.notes.append(f"line {start[0][0]} is data (if it is a header, pass --header yes)")
        titles = self._header[1] if self._header else []
        self.names = _distinct([*titles, *[""] * (max(widths, default=0) - len(titles))])

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        header_line, titles = self._header or (0, None)
        for line, cells in self._rows():
            if line <= header_line or cells == titles:  # files that were joined repeat it
                continue
            if any(cells[self._width :]):
                raise UserError(
                    f"{self.file.path}, line {line}: more than the {self._width} columns of the "
                    f"other rows. If a {self.delimiter!r} there is text, put that cell in quotes."
                )
            yield line, dict(zip(self.names, cells, strict=False))

    def _find_delimiter(self) -> tuple[str, bool]:
        lines = [line for line in islice(self.file.lines(), SAMPLED_LINES) if line.strip()]
        if lines and (hint := re.fullmatch(r"sep=(.)\n?", lines[0])):  # Excel's way to name it
            return hint[1], True
        tabbed = 2 * sum("\t" in line for line in lines) >= max(1, len(lines))
        agreeing = {delimiter: _agreeing_rows(lines, delimiter) for delimiter in "\t" + DELIMITERS}
        if agreeing["\t"] or (tabbed and self.file.suffix != ".csv"):
            return "\t", False
        best, *rivals = (d for d, rows in agreeing.items() if rows == max(agreeing.values()))
        if not agreeing[best]:  # one column
            return "," if self.file.suffix == ".csv" else "\t", False
        if rivals:
            raise UserError(
                f"{self.file.path}: both {best!r} and {rivals[0]!r} could separate its columns. "
                f"Add a first line that says which, such as sep={rivals[0]}"
            )
        return best, False

    def _follows_quoting_rules(self) -> bool:
        """Most TSV files quote nothing: a quotation mark in them is text."""
        try:
            cells = chain.from_iterable(cells for _, cells in self._csv_rows())
            # A cell with both a tab and a line break is an open quote that swallowed a row.
            return not any("\t" in cell and "\n" in cell for cell in cells)
        except UserError:
            return False

    def _rows(self) -> Iterator[Row]:
        literal = ((number, line.split("\t")) for number, line in enumerate(self.file.lines(), 1))
        rows = self._csv_rows() if self._quoted else literal
        stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
        filled = (row for row in stripped if any(row[1]) and not is_fence("".join(row[1])))
        return islice(filled, int(self._hinted), None)

    def _csv_rows(self) -> Iterator[Row]:
        lines, line = self.file.lines(), 1
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.file.path}, line {line}: {error}. A cell in quotes must end with one, and "
                "any quotation mark inside it must be doubled."
            ) from None


def _agreeing_rows(lines: list[str], delimiter: str) -> float:
    """The share of rows that this sign cuts to one width; 0 if it leaves most of them whole."""
    unquoted = re.sub(r'"[^"]*("|\Z)', "x", "".join(lines)).splitlines()
    widths = Counter(line.count(delimiter) for line in unquoted if delimiter in line)
    return max(widths.values()) / len(unquoted) if 2 * widths.total() >= len(unquoted) > 0 else 0


def _find_header(rows: list[Row], header: str, wanted: tuple[str, ...], pairs: bool) -> Row | None:
    if not rows:
        return None
    single = 2 * sum(sum(map(bool, cells)) == 1 for _, cells in rows) > len(rows)
    asked = {name.casefold() for name in wanted if not name.isdigit()}
    for index, (line, cells) in enumerate(rows[: TITLE_ROWS + 1]):
        titles, below = [cell for cell in cells if cell], [cells for _, cells in rows[index + 1 :]]
        if asked & {title.casefold() for title in titles}:
            return rows[index]
        if single:  # it takes an empty row, or a comment's #, to tell a title from a list's item
            above_line, above = rows[index - 1]
            set_apart = index == 0 or line > above_line + 1 or above[0].startswith("#")
            usual = any(map(is_list_title, titles))
            if header == "yes" or (usual and (set_apart or len(titles) > 1)):
                return rows[index]
        elif len(titles) > 1 and not cells[0].startswith("# "):  # what was above it was a title
            return rows[index] if header == "yes" or _heads(cells, below, pairs) else None
    return None


def _heads(cells: list[str], below: list[list[str]], pairs: bool) -> bool:
    """Whether a row of several cells names the columns below it."""
    titles = [cell for cell in cells if cell]
    if any(is_number(title) or len(title) > 40 or "\n" in title for title in titles):
        return False
    columns = ([row[i] for row in below if any(row[i : i + 1])] for i in range(len(cells)))
    above_numbers = any(column and all(map(is_number, column)) for column in columns)
    # Short words are what pairs are made of, so there it takes more to tell.
    return not pairs or above_numbers or sum(map(is_column_name, titles)) > 1


def _distinct(titles: list[str]) -> list[str]:
    """A column with no title, or with an earlier one's, goes by its number."""
    firsts = {title: index for index, title in reversed(list(enumerate(titles))) if title}
    return [
        title if firsts.get(title) == index else str(index + 1)
        for index, title in enumerate(titles)
    ]


def read(file: TextFile, reading: Reading) -> Source:
    table = Table(file, reading.header, reading.column, reading.pairs)
    return RecordSource(file.path, reading, table, file.encoding)
