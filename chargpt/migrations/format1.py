"""How a format-1 run read its files: which it took, their encodings, and how it cut out pairs.

Frozen: such a run must resume and score on the text that it began with, misread or not.
"""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from chargpt.corpus.dataset import Dataset
from chargpt.corpus.locations import describe, locate
from chargpt.corpus.readers.columns import LANGUAGE_NAMES, SOURCE_NAMES, TARGET_NAMES
from chargpt.corpus.readers.prose import PlainText, lexicon_rows
from chargpt.corpus.readers.source import Pair
from chargpt.corpus.reading import Reading, split_at
from chargpt.corpus.textfile import (
    HEAD_BYTES,
    SIGNATURES,
    NotTextError,
    TextFile,
    has_controls,
    parse_encoding,
)
from chargpt.errors import UserError
from chargpt.ownership import is_ours

log = logging.getLogger("chargpt.corpus")


OUTPUT_MARKS = ("last.safetensors", "metrics.jsonl", "plan.json")  # of runs and comparisons
BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
LEGACY_ENCODINGS = (
    "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874",
    "koi8-r", "cp866", "iso8859-2", "iso8859-5", "iso8859-7",
    "gb18030", "big5hkscs", "shift_jis_2004", "cp932", "euc_jis_2004", "cp949",
)  # fmt: skip
# Relatives differ in a few signs; the plain standard is tried first, then its extensions.
RELATIVES = {
    "cp932": ("shift_jis", "cp932", "shift_jis_2004"),
    "shift_jis": ("shift_jis", "cp932", "shift_jis_2004"),
    "big5": ("big5", "cp950", "big5hkscs"),
    "euc_jp": ("euc_jp", "euc_jis_2004"),
}
MIN_CONFIDENCE = 0.05


class LegacyMaterial(Dataset):
    def __init__(self, paths: Sequence[str], reading: Reading) -> None:
        self.name, self.reading, self.skipped = describe(paths), reading, []
        files: list[TextFile] = []
        for path in map(locate, paths):
            encoding = reading.encoding
            files += _files_in(path, encoding) if path.is_dir() else [LegacyFile(path, encoding)]
        self.sources = [PlainText(file, replace(reading, raw=True)) for file in files]
        self._files, self._named = files, {file.path for file in files}

    def announce(self) -> None:
        log.warning(f"Reading {self.name} as format-1 runs did, markup and all (legacy_reading).")

    def items(self) -> list[str]:
        return list(split_at("".join(self.chunks()), "\n"))

    def pairs(self) -> list[Pair]:
        options = self.reading.header, self.reading.lexicon
        return [p for f in self._files for p in parse_pairs(str(f.path), f.read(), *options)]


def _files_in(folder: Path, encoding: str) -> list[TextFile]:
    outputs = {path.parent for name in OUTPUT_MARKS for path in folder.rglob(name)} - {folder}
    files: list[TextFile] = []
    for path in sorted(folder.rglob("*"), key=lambda p: unicodedata.normalize("NFC", p.as_posix())):
        hidden = any(part[0] == "." for part in path.relative_to(folder).parts)
        # A run that is saved here began without its own files, and without the code that it keeps.
        own = path.parents[path.suffix == ".py"] == folder and is_ours(path)
        if path.is_file() and not hidden and not own and outputs.isdisjoint(path.parents):
            with suppress(NotTextError):
                files.append(LegacyFile(path, encoding))
    return files


class LegacyFile(TextFile):
    """Only the choices for files that were accepted: a refused one began no run."""

    packings = {rb"\x1f\x8b": "gzip"}  # noqa: RUF012

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self._requested_encoding = path, encoding
        with self._open() as file:
            self.head = head = file.read(HEAD_BYTES)
        self.named = "" if encoding == "auto" else parse_encoding(encoding)[0]
        self.marked = next((e for mark, e in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "")
        wide = self.named.startswith(("utf-16", "utf-32")) or self.marked
        signed = any(re.match(signature, head, re.DOTALL) for signature in SIGNATURES)
        if signed or (has_controls(head) and not (wide or _wide_encoding(head))):
            raise NotTextError(str(path), "a binary file")

    @cached_property
    def encoding(self) -> str:
        if self.named.startswith("utf"):
            return self._requested_encoding
        sample, valid_utf8 = self._survey()
        unicode = self.marked or ("utf-8" if valid_utf8 else "")
        if self.named:
            return unicode if unicode and sample else self._requested_encoding
        maybe_wide = has_controls(self.head) or (b"\0" in self.head and not unicode)
        if maybe_wide and not self.marked and (wide := _wide_encoding(self.head)):
            return wide
        return unicode or _likeliest(sample)

    def _survey(self) -> tuple[bytes, bool]:
        """The first lines that are not ASCII, and whether the whole is UTF-8."""
        sample, valid, decoder = b"", True, codecs.getincrementaldecoder("utf-8")()
        with self._open() as file:
            for block in iter(lambda: file.read(HEAD_BYTES) + file.readline(1 << 20), b""):
                if len(sample) < HEAD_BYTES and not block.isascii():
                    sample += b"".join(ln + b"\n" for ln in block.splitlines() if not ln.isascii())
                try:
                    decoder.decode(block)
                except UnicodeError:
                    valid = False
        return sample, valid and not decoder.getstate()[0]


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a byte-order mark, if the bytes read as clean text that way."""
    import chardet

    wide = ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"]
    guess = (chardet.detect(head)["encoding"] or "").lower()
    for encoding in sorted(wide, key=lambda name: name != guess):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeError:
            continue
        odd = sum(unicodedata.category(c) in ("Cc", "Cn", "Co") and not c.isspace() for c in text)
        # chardet misses Chinese, which has few zero bytes. Only the right order has line ends.
        if odd <= len(text) // 500 and (encoding == guess or "\n" in text or "\r" in text):
            return encoding
    return None


def _likeliest(sample: bytes) -> str:
    import chardet

    for guess in chardet.detect_all(sample, True, include_encodings=LEGACY_ENCODINGS):
        if guess["encoding"] and guess["confidence"] >= MIN_CONFIDENCE:
            family = codecs.lookup(guess["encoding"]).name
            for encoding in RELATIVES.get(family, (family,)):
                if _plausible(sample.decode(encoding, errors="replace")[:-2]):
                    return encoding
    return "utf-8"


def _plausible(text: str) -> bool:
    """No control characters, and no Greek or Cyrillic letters standing in for accented ones."""
    foreign = "[\u0370-\u06ff\u0e00-\u0e7f]"
    in_latin_words = len(re.findall(f"(?<=[A-Za-z]){foreign}", text))
    mixed_up = in_latin_words > len(re.findall(foreign, text)) / 4
    return not mixed_up and not re.search("[\x80-\x9f\ufffd]", text)


# Pairs --------------------------------------------------------------------------------------------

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
