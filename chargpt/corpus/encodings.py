"""Deciding whether a file is text, and in which encoding. When in doubt, stop and ask."""

import codecs
import logging
import re
import unicodedata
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
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("koi8-r", "cp866", "iso8859-2", "iso8859-5", "iso8859-7"),
    *("gb18030", "big5hkscs", "shift_jis_2004", "cp932", "euc_jis_2004", "cp949"),
)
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


def detect_encoding(name: str, file: BinaryIO) -> str:
    head = file.read(HEAD_BYTES)
    if marked := _marked_encoding(head):
        return marked
    if _has_controls(head) and (wide := _wide_encoding(head)):
        return _announce(name, wide, head)
    file.seek(0)
    if _decodes(file, "utf-8"):
        return "utf-8"
    file.seek(0)
    sample = _non_ascii_lines(file)
    as_utf8 = sample.decode(errors="replace")
    broken = as_utf8.count("\ufffd")
    intact = sum(not character.isascii() for character in as_utf8) - broken
    if intact >= 2 * broken:
        return "utf-8"  # with a few broken bytes: reading it will stop and say where they are
    guess, *rivals = _likely_encodings(sample) or [""]
    if not guess or rivals or sum(byte > 127 for byte in sample) < MIN_EVIDENCE_BYTES:
        file.seek(0)
        raise UserError(_describe_doubt(name, file, sample, [guess or "cp1252", *rivals]))
    return _announce(name, guess, sample)


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _has_controls(head: bytes) -> bool:
    """Whether there are more control bytes than a stray one in a text would explain."""
    many = len(head.translate(None, _CONTROLS)) < 0.98 * len(head)
    return many or (b"\0" in head and "\ufffd" in head.decode(errors="replace")[:-1])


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


def _decodes(file: BinaryIO, encoding: str) -> bool:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        while block := file.read(1 << 20):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return True


def _non_ascii_lines(file: BinaryIO) -> bytes:
    """The evidence, wherever it is: a long English header must not outvote the text."""
    sample = bytearray()
    while len(sample) < HEAD_BYTES and (block := file.read(HEAD_BYTES) + file.readline(1 << 20)):
        if not block.isascii():
            sample += b"".join(line + b"\n" for line in block.splitlines() if not line.isascii())
    return bytes(sample)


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
            if not re.search("[\x80-\x9f\ufffd]", text[:-2]):  # the end may be cut mid-character
                readings.setdefault(text, (encoding, guess["confidence"]))
                break
    best = max((confidence for _, confidence in readings.values()), default=0)
    return [name for name, confidence in readings.values() if confidence >= RIVAL_SHARE * best]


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
    for block in iter(lambda: file.read(HEAD_BYTES) + file.readline(1 << 20), b""):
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
