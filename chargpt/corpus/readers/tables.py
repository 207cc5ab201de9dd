"""Rows of cells as records, from a CSV file or a sheet: finding the header, and naming columns."""

import csv
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from chargpt import limits
from chargpt.corpus.readers.columns import is_column_name, is_list_title, is_number
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import SAMPLED_RECORDS, Source
from chargpt.corpus.reading import Reading, refuse_in_doubt, trimmed
from chargpt.corpus.textfile import HEAD_BYTES, TextFile, is_fence
from chargpt.errors import UserError

TITLE_ROWS = 5  # the most that may stand above a header
FEWEST_ROWS = 8  # below a lone title, to tell it from them by its look
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T,]+\d{1,2}[:.]\d\d.{0,24})?")
QUALTRICS = '{"ImportId":'  # its header has three rows: names, questions, and these
Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class Grid(ABC):
    """`names` are the header's, or without one the columns' numbers."""

    counted_in, lists = "line", frozenset[str]()

    def __init__(self, header: str, wanted: tuple[str, ...], pairs: bool) -> None:
        self.notes, self.elsewhere = list[str](), Counter[str]()
        start = list(islice(self._rows(), SAMPLED_RECORDS))
        widths = Counter(len(cells) for _, cells in start)
        self._width = max(widths, key=lambda width: (widths[width], -width), default=0)
        self._header = None if header == "no" else _find_header(start, header, wanted, pairs)
        self.has_header = self._header is not None
        if self._header:
            line, cells = self._header
            self._width = len(cells)
            titles = (cell for at, row in start if at < line for cell in row)
            self.elsewhere["above the header"] = sum(map(len, titles))
            above = ", and what is above it a title" if line > start[0][0] else ""
            self.notes.append(
                f"{self.counted_in} {line} is a header{above} (if not, pass --header no)"
            )
        elif start and header == "auto":
            self.notes.append(
                f"{self.counted_in} {start[0][0]} is data (if it is a header, pass --header yes)"
            )
        names = self._header[1] if self._header else []
        self.names = _distinct([*names, *[""] * (max(widths, default=0) - len(names))])
        ids = [line for line, cells in start[:3] if all(c.startswith(QUALTRICS) for c in cells)]
        if self._header and ids:
            self._header = ids[0], names

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        header_line, titles = self._header or (0, None)
        for line, cells in self._rows():
            if line <= header_line or cells == titles:  # files that were joined repeat it
                continue
            if any(cells[self._width :]):
                self._too_wide(line)
            yield line, dict(zip(self.names, cells, strict=False))

    @abstractmethod
    def _rows(self) -> Iterator[Row]:
        """Those that hold anything, with their cells trimmed."""

    @abstractmethod
    def _too_wide(self, line: int) -> None: ...


def _find_header(rows: list[Row], header: str, wanted: tuple[str, ...], pairs: bool) -> Row | None:
    if not rows:
        return None
    single = 2 * sum(sum(map(bool, cells)) == 1 for _, cells in rows) > len(rows)
    asked = {name.casefold() for name in wanted if not name.isdigit()}
    for index, (line, cells) in enumerate(rows[: TITLE_ROWS + 1]):
        titles, below = [cell for cell in cells if cell], [cells for _, cells in rows[index + 1 :]]
        if asked & {title.casefold() for title in titles}:
            return rows[index]
        if index == 0 and _is_numbering(cells, below):
            return rows[index]
        if single:  # it takes an empty row, or a comment's #, to tell a title from a list's item
            above_line, above = rows[index - 1]
            set_apart = index == 0 or line > above_line + 1 or above[0].startswith("#")
            usual = any(map(is_list_title, titles)) or (index == 0 and _is_unlike(titles[0], below))
            if header == "yes" or (usual and (set_apart or len(titles) > 1)):
                return rows[index]
        elif len(titles) > 1 and not cells[0].startswith("# "):  # what was above it was a title
            # Unless rows like those come further down too.
            sparse = 10 * sum(sum(map(bool, row)) == 1 for row in below) > len(below)
            in_doubt = sparse and index > 0 and line == rows[index - 1][0] + 1
            heads = _heads(cells, below, pairs, in_doubt)
            return rows[index] if header == "yes" or heads else None
        elif not cells[0] and cells[1] and _are_values(_column(below, 0)):
            return rows[index]  # a Series of pandas, whose index has no name
    return None


def _is_numbering(cells: list[str], below: list[list[str]]) -> bool:
    """pandas calls columns without names 0, 1, 2, and writes that above them."""
    titles = [cell for cell in cells if cell]
    above_text = any(not _are_values(_column(below, i)) for i in range(len(cells)))
    return titles == list(map(str, range(len(titles)))) and bool(below) and above_text


def _is_unlike(title: str, below: list[list[str]]) -> bool:
    """Of a table of one column: a question above answers, or a word above sentences."""
    cells = ["".join(row) for row in below]
    if len(cells) < FEWEST_ROWS:
        return False
    if title.endswith(("?", "？", ":")):
        return sum(cell.endswith(title[-1]) for cell in cells) < len(cells) / 20
    return bool(re.fullmatch(r"[\w-]+", title)) and all(len(cell.split()) > 3 for cell in cells)


def _asks(title: str, below: list[list[str]]) -> bool:
    return title.endswith(("?", "？")) and _is_unlike(title, below)


def _heads(cells: list[str], below: list[list[str]], pairs: bool, in_doubt: bool) -> bool:
    """Whether a row of several cells names the columns below it."""
    titles = [cell for cell in cells if cell]
    above_values = [cell for i, cell in enumerate(cells) if _are_values(_column(below, i))]
    if above_values and not any(re.search(r"\d", cell) for cell in above_values):
        # Names above numbers or dates. The other titles may then be anything, as a form's are.
        return any(above_values) or not cells[0] or _are_short(titles)
    columns = ([[cell] for cell in _column(below, i)] for i in range(len(cells)))
    asked = [cell for cell, rows in zip(cells, columns, strict=True) if _asks(cell, rows)]
    if asked and not pairs and _are_short([title for title in titles if title not in asked]):
        return True
    # A cell that keeps coming in its own column is a value, unless the whole row does.
    others = [row for row in below if row != cells]
    in_doubt |= any(_column(others, index).count(cell) > 1 for index, cell in enumerate(cells))
    # Short words are what pairs are made of, so there it takes more to tell.
    named = bool(above_values) or sum(map(is_column_name, titles)) >= (2 if pairs else in_doubt)
    return _are_short(titles) and named


def _are_short(titles: list[str]) -> bool:
    return not any(map(_is_value, titles)) and all(len(t) <= 40 and "\n" not in t for t in titles)


def _column(rows: list[list[str]], index: int) -> list[str]:
    return [row[index] for row in rows if any(row[index : index + 1])]


def _are_values(cells: list[str]) -> bool:
    return bool(cells) and all(map(_is_value, cells))


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(DATE.fullmatch(cell))


def _distinct(titles: list[str]) -> list[str]:
    """A column with no title, or with an earlier one's, goes by its number."""
    firsts = {title: index for index, title in reversed(list(enumerate(titles))) if title}
    return [
        title if firsts.get(title) == index else str(index + 1)
        for index, title in enumerate(titles)
    ]


# CSV and TSV: finding the delimiter, and following or ignoring quotes -----------------------------


DELIMITERS = ",;|"  # and the tab, which needs no rival
SAMPLED_LINES = 500
BETWEEN_CELLS = re.compile(r',(?! |(?<=\d,)\d{3}\b)|(^|, )"')  # a comma that no sentence has


class Table(Grid):
    def __init__(self, file: TextFile, header: str, wanted: tuple[str, ...], pairs: bool) -> None:
        self.file = file
        csv.field_size_limit(limits.JSON_BYTES)
        self.delimiter, self._hinted = self._find_delimiter()
        if self.delimiter == "," and not (self._hinted or pairs) and self._commas_are_text(wanted):
            self.delimiter = "\t"
        self._quoted = self.delimiter != "\t" or self._follows_quoting_rules()

        super().__init__(header, wanted, pairs)

    def _too_wide(self, line: int) -> None:
        raise UserError(
            f"{self.file.path}, line {line}: more than the {self._width} columns of the other "
            f"rows. If a {self.delimiter!r} there is text, put that cell in quotes."
        )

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

    def _commas_are_text(self, wanted: tuple[str, ...]) -> bool:
        """Programs put no space after the comma between two cells. People do, in sentences too."""
        lines = [line.strip() for line in islice(self.file.lines(), SAMPLED_LINES) if line.strip()]
        rows = [list(map(str.strip, line.split(","))) for line in lines if "," in line]
        if not rows or any(map(BETWEEN_CELLS.search, lines)):
            return False
        named = sum(map(is_column_name, rows[0])) > 1 or all(" " not in cell for cell in rows[0])
        if named or any(_are_values(_column(rows[1:], i)) for i in range(len(rows[0]))):
            return False
        if "," not in lines[0] and (is_column_name(lines[0]) or lines[0] in wanted):
            return True
        if not wanted:
            refuse_in_doubt(
                f"{self.file.path}: its commas may be part of the text, or separate columns. For "
                "whole lines, pass --raw. For columns, add a first line that reads sep=,"
            )
        return False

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
        stripped = ((line, list(map(trimmed, cells))) for line, cells in rows)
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


def refuse_unnamed_table(file: TextFile) -> None:
    """A table whose name does not say so would be learnt with its ids and dates."""
    lines = [line for line in next(file.chunks(), "")[:HEAD_BYTES].split("\n")[:-1] if line.strip()]
    for delimiter in "\t" + DELIMITERS if len(lines) > TITLE_ROWS else "":
        if _agreeing_rows([f"{line}\n" for line in lines], delimiter) < 0.9:
            continue
        rows = (line.split(delimiter) for line in lines if delimiter in line)
        first, *rest = ([cell.strip(' "') for cell in row] for row in rows)
        values = [_are_values(_column(rest, i)) for i in range(len(first))]
        names = sum(map(is_column_name, first)) * _are_short(first)
        with_ids = any(values) and any(_column(rest, i) for i, are in enumerate(values) if not are)
        if names > 1 or (with_ids and (names or f"{delimiter} " not in lines[0])):
            refuse_in_doubt(
                f"{file.path} looks like a table, with {len(first)} columns. Pass --column with "
                "the name or number of its text, or --raw to learn it as it stands. To turn one "
                "column into another, use --config seq2seq."
            )


def read(file: TextFile, reading: Reading) -> Source:
    table = Table(file, reading.header, reading.wanted, reading.pairs)
    return RecordSource(file.path, reading, table, file.encoding)
