"""Whether a file is text, and in which encoding. chardet decides the second."""

import codecs
import logging
import math
import re
from typing import BinaryIO

from chargpt.corpus.reading import refuse_in_doubt
from chargpt.errors import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 1 << 16
DETECTED_BYTES = 1 << 26  # chardet sees this much, from where plain ASCII ends
# The confidence that a guess needs. The first is chardet's own threshold. Windows-1252 needs less,
# since it is by far the commonest, and a few accents are all the evidence that its texts give.
SURE, SURE_OF_WINDOWS_1252 = 0.2, 0.05
# The share of what is not ASCII that decodes as UTF-8, in a file that is UTF-8 with broken bytes.
# In other encodings up to a quarter does so by chance, and in a few words of Chinese more.
LIKELY_UTF8, PLAINLY_UTF8 = 1 / 3, 0.9
SOME_UTF8 = 0.1  # in Windows-1252, next to none does
# Code pages that nobody saves in, and that a short note in a common one can pass for.
UNLIKELY = (
    "utf-7", "hz", "johab", "hp-roman8", "koi8-t", "kz1048", "ptcp154",
    "mac-greek", "mac-iceland", "mac-latin2", "mac-turkish",
    *(f"iso8859-{part}" for part in (3, 4, 10, 14, 16)),
    *(f"cp{page}" for page in (720, 737, 775, 855, 856, 857, 858, 860, 861, 862, 863, 864, 865)),
    *(f"cp{page}" for page in (869, 1006, 1125, 273, 424, 500, 875, 1026, 1140)),
)  # fmt: skip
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
WIDE_HINT = "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le or utf-16-be."
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b\b"))
_PLAIN = b"\t\n\r" + bytes(range(32, 127))


class NotTextError(UserError):
    def __init__(
        self, name: str, kind: str, cure: str = "Export or unpack it to a .txt file."
    ) -> None:
        super().__init__(f"{name} is {kind}, not plain text. {cure}")
        self.kind, self.reason = kind, f"it is {kind}. {cure}"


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
    if (kind := signed_kind(head)) == "an image":
        raise NotTextError(name, kind, "A scan needs OCR first.")
    if kind:
        raise NotTextError(name, kind)
    if has_controls(head):  # of all text, only UTF-16 and UTF-32 have so many
        named = "" if encoding == "auto" else parse_encoding(encoding)[0]
        guess, _ = _detect(head)
        if not any(codec.startswith(("utf-16", "utf-32")) for codec in (named, guess)):
            raise NotTextError(name, "a binary file", WIDE_HINT)


def signed_kind(head: bytes) -> str:
    """The kind of file that starts so, if it is a known one."""
    return next((kind for mark, kind in SIGNATURES.items() if re.match(mark, head, re.DOTALL)), "")


def has_controls(head: bytes) -> bool:
    """Whether there are more control bytes than a stray one in a text would explain."""
    return len(head.translate(None, _CONTROLS)) < 0.98 * len(head)


def without_padding(content: bytes) -> bytes:
    """NULs at its end would make a text pass for binary. UTF-16 and UTF-32 need up to three."""
    text = content.rstrip(b"\0")
    return content[: 4 * math.ceil(len(text) / 4)] if b"\0" in text else text or content


def choose_encoding(name: str, file: BinaryIO, requested: str = "auto") -> str:
    if requested != "auto" and parse_encoding(requested)[0].startswith("utf"):
        return requested
    evidence = without_padding(_after_plain_ascii(file))
    guess, confidence = _detect(evidence) if evidence else ("", 0.0)
    # One broken byte makes chardet rule UTF-8 out, and be as sure of English in Windows-1252 as if
    # it were that. As UTF-8, the file is refused at that byte.
    enough = LIKELY_UTF8 if requested == "auto" else PLAINLY_UTF8
    if not guess.startswith("utf") and _utf8_share(evidence) >= enough:
        guess = "utf-8"
    if guess.startswith("utf"):
        if requested != "auto":  # one flag covers a whole folder, and must not garble these
            log.warning(f"{name} is {guess}, so it is read as that and not as {requested}.")
        return guess
    if requested != "auto":
        return requested
    if guess:
        _check_guess(name, guess, confidence, evidence)
    return guess or "utf-8"


def _detect(content: bytes) -> tuple[str, float]:
    """The encoding, if there is a guess, and the confidence in it."""
    import chardet  # here, because plain ASCII does not need it

    guess = chardet.detect(
        content, max_bytes=len(content), prefer_superset=True, exclude_encodings=UNLIKELY
    )
    return codecs.lookup(guess["encoding"]).name if guess["encoding"] else "", guess["confidence"]


def _utf8_share(content: bytes) -> float:
    text = content.decode("utf-8", errors="surrogateescape")  # a broken byte is one character
    plain = len(text.encode("ascii", errors="ignore"))
    sound = len(content.decode("utf-8", errors="ignore")) - plain
    return sound / (len(text) - plain) if sound else 0


def _after_plain_ascii(file: BinaryIO) -> bytes:
    """An ASCII start says nothing of the encoding, and a long one would outvote the rest."""
    while block := file.read(HEAD_BYTES):
        if others := block.translate(None, _PLAIN):
            line_start = block.rfind(b"\n", 0, block.index(others[:1])) + 1
            return block[line_start - line_start % 4 :] + file.read(DETECTED_BYTES)
    return b""


def _check_guess(name: str, encoding: str, confidence: float, evidence: bytes) -> None:
    text = evidence.decode(encoding, errors="replace")
    if text.isascii():
        return
    line = re.search(r"[^\r\n]{0,30}[^\0-\x7f][^\r\n]{0,40}", text[: 2 * HEAD_BYTES])
    shown = f":\n    {line[0].strip()}" if line else "."
    is_windows_1252 = text == evidence.decode("cp1252", errors="replace")
    partly_utf8 = is_windows_1252 and _utf8_share(evidence) > SOME_UTF8
    if partly_utf8 or confidence < (SURE_OF_WINDOWS_1252 if is_windows_1252 else SURE):
        refuse_in_doubt(
            f"{name} is not UTF-8, and its encoding is in doubt. Name it with --encoding, or pass "
            "--encoding utf-8:replace if it is UTF-8 with broken bytes. The best guess is "
            f"--encoding {encoding}{shown}"
        )
    log.warning(f"{name} is read as {encoding}{shown}")
