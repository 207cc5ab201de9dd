"""Reading one file as normalised text, a chunk at a time."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from chargpt import limits
from chargpt.corpus.encodings import (
    HEAD_BYTES,
    WIDE_HINT,
    choose_encoding,
    parse_encoding,
    refuse_binary,
    without_padding,
)
from chargpt.errors import UserError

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
