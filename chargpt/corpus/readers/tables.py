"""CSV and TSV files as rows: finding the delimiter, and following or ignoring quotes."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from chargpt import limits
from chargpt.corpus.readers.grid import Grid, Row
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile, is_fence
from chargpt.errors import UserError

DELIMITERS = ",;|"  # and the tab, which needs no rival
SAMPLED_LINES = 500


class Table(Grid):
    def __init__(self, file: TextFile, header: str, wanted: tuple[str, ...], pairs: bool) -> None:
        self.file = file
        csv.field_size_limit(limits.JSON_BYTES)
        self.delimiter, self._hinted = self._find_delimiter()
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


def read(file: TextFile, reading: Reading) -> Source:
    table = Table(file, reading.header, reading.wanted, reading.pairs)
    return RecordSource(file.path, reading, table, file.encoding)
