"""Reading one file as normalised text: whether it is text, and in which encoding."""

import codecs
import io
import logging
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from chargpt import limits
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


# Reading one file as normalised text, a chunk at a time -------------------------------------------

CHUNK_BYTES = 1 << 20
# How a packed file starts, and the standard library's module that opens it.
PACKINGS = {rb"\x1f\x8b": "gzip", rb"BZh\d(1AY&SY|\x17rE8P)": "bz2", rb"\xfd7zXZ": "lzma"}


def is_fence(line: str) -> bool:
    """What stands around a table or records that were copied out of a chat or a web page."""
    return line.startswith("```") and bool(re.fullmatch(r"```\w*\s*", line))


def inner_suffix(path: Path) -> str:
    """`.csv` for songs.CSV and for songs.csv.gz."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix


class TextFile:
    """A text file, plain or packed, that can be read in chunks any number of times."""

    packings = PACKINGS

    def __init__(self, path: Path, encoding: str = "auto") -> None:
        self.path = path
        self._requested_encoding = encoding
        with self._open() as file:
            head, rest = file.read(HEAD_BYTES), iter(lambda: file.read(HEAD_BYTES), b"")
            if head.endswith(b"\0") and not any(block.strip(b"\0") for block in rest):
                head = without_padding(head)
        refuse_binary(str(path), head, encoding)

    @cached_property
    def encoding(self) -> str:
        with self._open() as file:
            return choose_encoding(str(self.path), file, self._requested_encoding)

    @property
    def suffix(self) -> str:
        return inner_suffix(self.path)

    def lines(self) -> Iterator[str]:
        """Each with its line break."""
        held, what = "", f"{self.path} has a line of {{}} characters or more"
        cure = "Delete that line, or divide it into shorter records."
        if self.suffix in (".json", ".js"):  # which are often all on one line
            cure = "Save it as JSON Lines, with one short record on each line."
        for chunk in self.chunks():
            *whole, rest = chunk.split("\n")
            for line in whole:
                limits.require_at_most(limits.JSON_BYTES, len(held) + len(line), what, cure)
                yield f"{held}{line}\n"
                held = ""
            held += rest
            limits.require_at_most(limits.JSON_BYTES, len(held), what, cure)
        if held:
            yield held

    def read(self) -> str:
        return "".join(self.chunks())

    def chunks(self) -> Iterator[str]:
        held = ""
        for decoded in self.decoded_chunks():
            text = unicodedata.normalize("NFC", held + decoded)
            # The next chunk may open with an accent for this one's last letter: hold that back.
            cut = len(text) - 1
            while cut > 0 and unicodedata.combining(text[cut]):
                cut -= 1
            held = text[cut:]
            if cut > 0:
                yield text[:cut]
        if held:
            yield held

    def decoded_chunks(self) -> Iterator[str]:
        codec, handler = parse_encoding(self.encoding)
        decoder = codecs.getincrementaldecoder(codec)(handler)
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        offset, nuls = 0, 0
        with self._open() as file:
            while True:
                block = file.read(CHUNK_BYTES)
                offset += len(block)
                try:
                    text = decoder.decode(block, final=not block)
                except UnicodeDecodeError as error:
                    raise self._broken_at(offset - len(error.object) + error.start) from None
                except UnicodeError as error:
                    raise UserError(f"{self.path} can't be read as {codec}: {error}.") from None
                # NULs wait for text to follow them. At the end they are padding, as a crash leaves.
                if unpadded := text.rstrip("\0"):
                    text, nuls = "\0" * nuls + unpadded, len(text) - len(unpadded)
                else:
                    text, nuls = "", nuls + len(text)
                # Files joined with `cat` have byte-order marks in the middle too.
                yield newlines.decode(text.replace("\ufeff", ""), final=not block)
                if not block:
                    return

    def _broken_at(self, offset: int) -> UserError:
        codec, _ = parse_encoding(self.encoding)
        decoder = codecs.getincrementaldecoder(codec)("replace")
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        line, hint = 1, ""
        with self._open() as file:
            while block := file.read(min(CHUNK_BYTES, offset - file.tell())):
                line += newlines.decode(block).count("\n")
        line += newlines.decode(b"", final=True).count("\n")
        with self._open() as file:
            if b"\0" in file.read(HEAD_BYTES).rstrip(b"\0"):
                hint = f" {WIDE_HINT}"
        return UserError(
            f"{self.path} is not valid {codec} at line {line} (byte {offset}). Pass --encoding "
            f"{codec}:replace to turn broken bytes into U+FFFD, or name its real encoding.{hint}"
        )

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        packing = None
        try:
            if self.path.exists() and not self.path.is_file():
                raise UserError(f"{self.path} is not an ordinary file. Pass a saved text file.")
            with open(self.path, "rb") as file:
                start = file.read(10)
                file.seek(0)
                packing = next(
                    (p for mark, p in self.packings.items() if re.match(mark, start)), None
                )
                yield import_module(packing).open(file) if packing else file
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"Could not read {self.path}: {error.strerror}.") from None
            if packing:  # each has errors of its own
                raise UserError(f"{self.path} is a damaged {packing} file ({error}).") from None
            raise
