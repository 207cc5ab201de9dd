"""Deciding whether a file is text, and in which encoding. When in doubt, stop and ask."""

import codecs
import logging
import re
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

from chargpt.errors import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 1 << 16
BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
SIGNATURES = {
    rb"%PDF-\d": "a PDF file",
    rb"PK\x03\x04.*word/": "a Word file",
    rb"PK\x03\x04.*xl/work": "an Excel workbook",
    rb"PK\x03\x04.*epub\+zip": "an EPUB book",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive (or a Word file, which is one)",
    rb"\xd0\xcf\x11\xe0": "an old Word or Excel file",
    rb"\{\\rtf\d": "an RTF document",
    rb".{257}ustar[\x00 ][0 ][0\x00]": "a tar archive",
    rb"BZh\d1AY&SY": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a zstd archive",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb"Rar!\x1a": "a RAR archive",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"SQLite format 3\x00": "an SQLite database",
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
MIN_EVIDENCE_BYTES = 12
MIN_CONFIDENCE = 0.05
RIVAL_SHARE = 0.99  # a different reading with this share of the best confidence makes a tie
UTF8_PASSAGE_LINES = 5  # one short line of legacy text can be valid UTF-8 by chance
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b\b"))


class NotTextError(UserError):
    def __init__(self, name: str, kind: str) -> None:
        super().__init__(f"{name} is {kind}, not plain text. Export or unpack it to a .txt file.")
        self.kind = kind


def parse_encoding(encoding: str) -> tuple[str, str]:
    """Split 'utf-8:replace' into a codec's name and its error handler."""
    name, _, handler = encoding.partition(":")
    try:
        "a".encode(name)
        if handler not in ("", "replace", "ignore"):
            raise LookupError(handler)
    except (LookupError, ValueError):
        raise UserError(
            f"encoding {encoding!r} is not known. Try auto, utf-8, cp1252, gb18030, big5 or "
            "shift_jis; add :replace or :ignore to get past broken bytes."
        ) from None
    return codecs.lookup(name).name, handler or "strict"


def refuse_binary(name: str, head: bytes, encoding: str = "auto") -> None:
    for signature, kind in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise NotTextError(name, kind)
    named_wide = encoding != "auto" and parse_encoding(encoding)[0].startswith(("utf-16", "utf-32"))
    if _has_controls(head) and not (named_wide or _marked_encoding(head) or _wide_encoding(head)):
        raise NotTextError(name, "a binary file")


def choose_encoding(name: str, file: BinaryIO, requested: str = "auto") -> str:
    if requested != "auto" and parse_encoding(requested)[0].startswith("utf"):
        return requested
    head = file.read(HEAD_BYTES)
    unicode = _marked_encoding(head) or ("utf-8" if _is_utf8(file) else None)
    if requested != "auto":
        # One flag covers every file of a folder, and must not garble those that are Unicode.
        if not unicode or not _non_ascii_lines(file):
            return requested
        log.warning(f"{name} is valid {unicode}, so it is read as that and not as {requested}.")
        return unicode
    maybe_wide = _has_controls(head) or (b"\0" in head and not unicode)
    if maybe_wide and not _marked_encoding(head) and (wide := _wide_encoding(head)):
        return _announce(name, wide, head)
    return unicode or _guess_legacy_encoding(name, file)


def _guess_legacy_encoding(name: str, file: BinaryIO) -> str:
    sample = _non_ascii_lines(file)
    as_utf8 = sample.decode(errors="replace")
    broken = as_utf8.count("\ufffd")
    intact = sum(not character.isascii() for character in as_utf8) - broken
    if intact >= 2 * broken:
        return "utf-8"  # with a few broken bytes: reading it will stop and say where they are
    if line := _start_of_utf8_passage(file):
        raise UserError(
            f"{name} mixes encodings: from line {line} it is UTF-8, and elsewhere it is not. Split "
            "it there and pass both files, or name one --encoding for all of it."
        )
    guess, *rivals = _likely_encodings(sample) or [""]
    if not guess or rivals or sum(byte > 127 for byte in sample) < MIN_EVIDENCE_BYTES:
        guesses = [guess, *rivals] if guess else _nearly_fitting(sample)
        raise UserError(_describe_doubt(name, file, sample, guesses))
    return _announce(name, guess, sample)


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _has_controls(head: bytes) -> bool:
    """Whether there are more control bytes than a stray one in a text would explain."""
    return len(head.translate(None, _CONTROLS)) < 0.98 * len(head)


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


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    """The whole file, cut at line ends where it has any."""
    file.seek(0)
    return iter(lambda: file.read(HEAD_BYTES) + file.readline(1 << 20), b"")


def _is_utf8(file: BinaryIO) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in _blocks(file):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return True


def _non_ascii_lines(file: BinaryIO) -> bytes:
    """The evidence, wherever it is: a long English header must not outvote the text."""
    sample = bytearray()
    for block in _blocks(file):
        if not block.isascii():
            sample += b"".join(line + b"\n" for line in block.splitlines() if not line.isascii())
        if len(sample) >= HEAD_BYTES:
            break
    return bytes(sample)


def _start_of_utf8_passage(file: BinaryIO) -> int | None:
    streak = []
    for number, line in enumerate((ln for block in _blocks(file) for ln in block.splitlines()), 1):
        if not line.isascii():
            try:
                line.decode()
                streak.append(number)
            except UnicodeDecodeError:
                streak.clear()
            if len(streak) == UTF8_PASSAGE_LINES:
                return streak[0]
    return None


def _likely_encodings(sample: bytes) -> list[str]:
    """The best guess, followed by any that are as likely and give a different text."""
    import chardet

    readings: dict[str, tuple[str, float]] = {}
    for guess in chardet.detect_all(sample, True, include_encodings=LEGACY_ENCODINGS):
        if not guess["encoding"] or guess["confidence"] < MIN_CONFIDENCE:
            continue
        family = codecs.lookup(guess["encoding"]).name
        for encoding in RELATIVES.get(family, (family,)):
            text = sample.decode(encoding, errors="replace")
            if _plausible(text[:-2]):  # the end may be cut mid-character
                readings.setdefault(text, (encoding, guess["confidence"]))
                break
    best = max((confidence for _, confidence in readings.values()), default=0)
    return [name for name, confidence in readings.values() if confidence >= RIVAL_SHARE * best]


def _plausible(text: str) -> bool:
    """No control characters, and no Greek or Cyrillic letters standing in for accented ones."""
    foreign = "[\u0370-\u06ff\u0e00-\u0e7f]"
    in_latin_words = len(re.findall(f"(?<=[A-Za-z]){foreign}", text))
    mixed_up = in_latin_words > len(re.findall(foreign, text)) / 4
    return not mixed_up and not re.search("[\x80-\x9f\ufffd]", text)


def _nearly_fitting(sample: bytes) -> list[str]:
    """Common encodings to offer when none stands out, or the right one meets a broken byte."""
    offers = []
    for encoding in ("cp1252", "cp1251", "gb18030", "big5", "shift_jis"):
        broken = sample.decode(encoding, errors="replace").count("\ufffd")
        if broken <= len(sample) / 100:
            offers.append(f"{encoding}:replace" if broken else encoding)
    return offers


def _excerpt(sample: bytes, encoding: str) -> str:
    text = sample.decode(parse_encoding(encoding)[0], errors="replace")
    lines = [line.strip() for line in text.splitlines()[:50]]
    line = max(lines, key=lambda line: (not line.isascii(), min(len(line), 40)), default="")
    start = max(0, next((i for i, c in enumerate(line) if not c.isascii()), 0) - 30)
    return line[start : start + 70]


def _announce(name: str, encoding: str, sample: bytes) -> str:
    log.warning(
        f"{name} looks like {encoding}; if this line is garbled, pass --encoding:\n"
        f"    {_excerpt(sample, encoding)}"
    )
    return encoding


def _describe_doubt(name: str, file: BinaryIO, sample: bytes, guesses: list[str]) -> str:
    offset, line = 0, 1
    for block in _blocks(file):
        try:
            block.decode()
        except UnicodeDecodeError as error:
            block = block[: error.start]
            offset, line = offset + len(block), line + len((block + b".").splitlines()) - 1
            break
        offset, line = offset + len(block), line + len(block.splitlines())
    choices = "".join(
        f"\n  --encoding {encoding}  reads: {_excerpt(sample, encoding)}"
        for encoding in [*guesses, "utf-8:replace"]
    )
    return (
        f"{name} is not valid UTF-8 (line {line}, byte {offset}), and its encoding is doubtful. "
        f"Pass the one that reads right, or another:{choices}"
    )
