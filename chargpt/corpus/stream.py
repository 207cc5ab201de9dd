"""Running text as one array of codes, through a cache on disk when it is large."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from chargpt.corpus.batches import Ids, evenly_spaced
from chargpt.corpus.locations import Chunked, joined_chunks
from chargpt.errors import RunError, UserError
from chargpt.files import atomic_writer, cache_folder, withholding, write_atomically

log = logging.getLogger(__name__)


CACHE_FROM = 8_000_000  # characters; a shorter corpus is encoded in a blink and kept in memory
CACHE_LAYOUT = 5  # part of the key: raise it when normalisation or the files' layout changes


@dataclass(frozen=True)
class Stream:
    alphabet: list[str]  # sorted
    ids: np.ndarray  # indices into the alphabet
    fingerprint: str  # of the normalised text, so it is the same however the text was saved


def load_stream(
    files: Sequence[Chunked],
    encoding: str,
    as_bytes: bool = False,
    shown: Callable[[str], str] = str,
) -> Stream:
    """`encoding` may be any text that says how the files are read, and `shown` names a path."""
    # The name has one part for where the files are and one for what is in them.
    place = _digest([os.path.realpath(shown(str(file.path))) for file in files], as_bytes)
    content = _digest([_file_digest(file.path) for file in files], encoding, CACHE_LAYOUT)
    cache = cache_folder() / "corpora" / f"{place}-{content}.ids"
    with suppress(OSError):
        cache.parent.chmod(0o700)  # an earlier release made it readable
    if stream := _open_cache(cache):
        return stream

    codes, length, fingerprint = _survey(files, as_bytes)
    alphabet = [chr(code) for code in codes]
    chunks = _encode(files, as_bytes, codes, fingerprint)
    if length < CACHE_FROM:
        return Stream(alphabet, np.concatenate([np.empty(0, np.uint8), *chunks]), fingerprint)

    for outdated in cache.parent.glob(f"{place}-*"):
        if content not in outdated.name:
            with suppress(OSError):
                outdated.unlink()
    index: dict[str, Any] = {"alphabet": alphabet, "length": length, "fingerprint": fingerprint}
    try:
        with withholding(0o077):  # the cache is its owner's alone, whatever the text is
            with atomic_writer(cache) as file:
                for chunk in chunks:
                    file.write(chunk.data)
            index["checksum"] = _checksum(cache, index)
            write_atomically(cache.with_suffix(".json"), json.dumps(index))
    except RunError as error:
        raise RunError(f"{error} CHARGPT_CACHE moves the cache to another folder.") from error
    return Stream(alphabet, np.memmap(cache, _id_type(len(alphabet)), "r"), fingerprint)


def _open_cache(cache: Path) -> Stream | None:
    try:
        index = json.loads(cache.with_suffix(".json").read_bytes())
        if index.pop("checksum") != _checksum(cache, index):
            log.warning(f"The cache {cache} is damaged, so it is made again.")
            return None
        ids = np.memmap(cache, _id_type(len(index["alphabet"])), "r", shape=index["length"])
        return Stream(index["alphabet"], ids, index["fingerprint"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum(cache: Path, index: dict[str, Any]) -> str:
    return _digest(index, _file_digest(cache))


def _survey(files: Sequence[Chunked], as_bytes: bool) -> tuple[np.ndarray, int, str]:
    """The first pass: the sorted code points, the length and the fingerprint."""
    seen = np.zeros(0x110000, dtype=bool)
    length, digest = 0, hashlib.sha256()
    for utf8, codes in _code_points(files, as_bytes, "Reading"):
        seen[codes] = True
        length += len(codes)
        digest.update(utf8)
    return np.flatnonzero(seen), length, digest.hexdigest()


def _encode(
    files: Sequence[Chunked], as_bytes: bool, alphabet: np.ndarray, fingerprint: str
) -> Iterator[np.ndarray]:
    table = np.zeros(0x110000, dtype=_id_type(len(alphabet)))
    table[alphabet] = np.arange(len(alphabet))
    digest = hashlib.sha256()
    for utf8, codes in _code_points(files, as_bytes, "Encoding"):
        digest.update(utf8)
        yield table.take(codes)
    if digest.hexdigest() != fingerprint:
        raise UserError("The text changed while it was being read. Try again once it is complete.")


def _code_points(
    files: Sequence[Chunked], as_bytes: bool, label: str
) -> Iterator[tuple[bytes, np.ndarray]]:
    size = sum(file.path.stat().st_size for file in files)
    hidden = size < CACHE_FROM or None  # None hides it unless there is a terminal
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, disable=hidden) as bar:
        for text in joined_chunks(files):
            utf8 = text.encode()
            if as_bytes or text.isascii():
                codes = np.frombuffer(utf8, np.uint8)
            else:
                codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
            yield utf8, codes
            bar.update(len(utf8))


def _id_type(alphabet_size: int) -> np.dtype:
    return np.min_scalar_type(max(alphabet_size - 1, 0))


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


# A split of a corpus on its way to a tokenizer, and the ids that come back ------------------------

PASSAGE = 1 << 16  # characters
LAST_WORD = re.compile(r"(?s).*\S(?=\s)")  # no subword runs on past the end of one


@dataclass(frozen=True)
class CodedText:
    """Characters, as indices into an alphabet. They may stay on disk."""

    ids: Ids
    alphabet: Sequence[str]

    @classmethod
    def of(cls, text: str) -> "CodedText":
        codes = code_points(text)
        present = np.flatnonzero(np.bincount(codes))
        table = np.zeros(0x110000, np.min_scalar_type(len(present)))
        table[present] = np.arange(len(present))
        return cls(table[codes], list(map(chr, present)))

    def __len__(self) -> int:
        return len(self.ids)

    def passages(self, most: int = 0) -> Iterator[str]:
        """The text in pieces; with `most`, evenly spaced ones of about that many characters."""
        codes = np.array([ord(character) for character in self.alphabet], "<u4")
        starts = range(0, len(self), PASSAGE)
        return ending_at_words(
            codes[self.ids[start : start + PASSAGE]].tobytes().decode("utf-32-le")
            for start in (evenly_spaced(starts, most // PASSAGE) if most else starts)
        )


def passages_of(text: str) -> Iterator[str]:
    return ending_at_words(text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE))


def ending_at_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where encoding the pieces apart changes no token."""
    held = ""
    for chunk in chunks:
        if len(held) > PASSAGE // 2:
            end = match.end() if (match := LAST_WORD.match(held)) else len(held)
            yield held[:end]
            held = held[end:]
        held += chunk
    yield held


@dataclass(frozen=True)
class Renumbered:
    """Ids that go through a table as they are read, so that they need not be copied."""

    ids: Ids
    table: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, where: Any, /) -> np.ndarray:
        return self.table[self.ids[where]]


def collected(parts: Iterable[Any], vocab_size: int, characters: int) -> np.ndarray:
    """One array of ids: for a long text, in a file that lasts as long as the array does."""
    dtype = np.min_scalar_type(vocab_size - 1)
    arrays = (np.asarray(part, dtype) for part in parts)
    if characters < CACHE_FROM:
        return np.concatenate([np.empty(0, dtype), *arrays])
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for array in arrays:
            file.write(array.data)
        file.flush()
        return np.memmap(file, dtype, "r")


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")
