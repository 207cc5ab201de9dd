"""How a format-1 run cut a file into pairs. Frozen, like format1_files.py."""

import csv
import io
import logging
import re
from collections import Counter

from chargpt.corpus.readers.columns import LANGUAGE_NAMES, SOURCE_NAMES, TARGET_NAMES
from chargpt.corpus.readers.lexicon import lexicon_rows
from chargpt.corpus.readers.source import Pair
from chargpt.errors import UserError

log = logging.getLogger("chargpt.corpus")

DELIMITERS = "\t;,|"
Rows = list[tuple[int, list[str]]]  # the line that a row starts on, and its cells


def parse_pairs(name: str, text: str, header: str = "auto", lexicon: bool = False) -> list[Pair]:
    """With `lexicon`, text that is no table is read as lines of `word PHONE PHONE ...`."""
    if hint := re.match(r"sep=(.)\n", text):  # Excel's way to name the delimiter
        rows = _table_rows(name, text[hint.end() - 1 :], hint[1])
    elif delimiter := _find_delimiter(text):
        rows = _table_rows(name, text, delimiter)
    elif lexicon:
        rows = list(lexicon_rows(text.split("\n")))
    else:
        rows = _table_rows(name, text, "\t")
    if not rows:
        raise UserError(f"{name} is empty. It needs one source and one target on each line.")

    rows, source, target = _find_columns(name, rows, header)
    pairs, bad_lines = [], []
    for line, cells in rows:
        if len(cells) > max(source, target) and cells[source] and cells[target]:
            pairs.append(Pair(cells[source], cells[target]))
        else:
            bad_lines.append((line, cells))
    if bad_lines:
        line, cells = bad_lines[0]
        others = f" {len(bad_lines) - 1} more rows are like it." if bad_lines[1:] else ""
        raise UserError(
            f"{name}, line {line}: expected a source and a target, separated by a tab, comma or "
            f"semicolon, but found {str(cells)[:100]}. Mend or delete that row.{others}"
        )
    return pairs


def _find_delimiter(text: str) -> str | None:
    """Tab if most rows have one; otherwise the sign that cuts the most rows to one width."""
    lines = [line for line in text.split("\n", 500)[:500] if line.strip()]
    lines = [line for line in lines if not line.startswith(";;;")]
    unquoted = re.sub(r'"[^"]*"', "", "\n".join(lines)).split("\n")
    if 2 * sum("\t" in line for line in lines) >= max(1, len(lines)):
        return "\t"

    def agreeing_rows(delimiter: str) -> int:
        widths = Counter(line.count(delimiter) for line in unquoted if delimiter in line)
        return max(widths.values(), default=0)

    best = max(DELIMITERS, key=agreeing_rows)
    return best if 2 * sum(best in line for line in unquoted) >= len(unquoted) else None


def _table_rows(name: str, text: str, delimiter: str) -> Rows:
    try:
        rows = _quoted_rows(name, text, delimiter)
        # A cell with both a tab and a line break is an open quote that swallowed the next row.
        swallowed = any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells)
        literal = delimiter == "\t" and swallowed
    except UserError:
        if delimiter != "\t":
            raise
        literal = True
    if literal:  # most TSV files quote nothing: a quotation mark in them is text
        rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    rows = [(line, cells) for line, cells in rows if any(cells)]
    if delimiter != "\t" and rows:
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        if wider := [line for line, cells in rows if any(cells[max(width, 2) :])]:
            log.warning(
                f"{name}, line {wider[0]}: more columns than most rows ({len(wider)} such rows). "
                f"If a {delimiter!r} there is part of the text, put that cell in quotes."
            )
    return rows


def _quoted_rows(name: str, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: {error}. A cell in quotes must end with one, and any "
            "quotation mark inside it must be doubled."
        ) from None
    return rows


def _find_columns(name: str, rows: Rows, header: str) -> tuple[Rows, int, int]:
    """The rows below any header, and which columns hold the source and the target."""
    if header == "no":
        return rows, 0, 1
    for index, (line, cells) in enumerate(rows[:5]):
        words = [re.split(r"[\s_-]", cell.lower())[0] for cell in cells]
        titles = [
            word if len(cell.split()) <= 2 else "" for word, cell in zip(words, cells, strict=True)
        ]
        sources = [i for i, title in enumerate(titles) if title in SOURCE_NAMES]
        targets = [i for i, title in enumerate(titles) if title in TARGET_NAMES]
        languages = [i for i, title in enumerate(titles) if title in LANGUAGE_NAMES]
        columns = [*sources[:1], *targets[:1]] if sources and targets else []
        columns = columns or sorted({*sources, *targets, *languages})[:2]
        if len(columns) == 2 or (header == "yes" and sum(map(bool, cells)) > 1):
            log.warning(f"{name}: line {line} is a header (if it is a pair, pass --header no).")
            source, target = columns if len(columns) == 2 else (0, 1)
            return [row for row in rows[index + 1 :] if row[1] != cells], source, target
        if sum(map(bool, cells)) > 1:  # only a title may stand above a header
            break
    return rows, 0, 1
