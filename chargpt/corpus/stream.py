"""Encoding running text into one array of ids, through a cache on disk when it is large."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from chargpt.corpus.locations import Chunked, joined_chunks
from chargpt.errors import RunError, UserError
from chargpt.files import atomic_writer, cache_folder, withholding, write_atomically

log = logging.getLogger(__name__)

CACHE_FROM = 8_000_000  # characters; a shorter corpus is encoded in a blink and kept in memory
CACHE_LAYOUT = 4  # part of the key: raise it when normalisation or the files' layout changes


@dataclass(frozen=True)
class Stream:
    alphabet: list[str]  # sorted
    ids: np.ndarray  # indices into the alphabet
    fingerprint: str  # of the normalised text, so it is the same however the text was saved


def load_stream(files: Sequence[Chunked], encoding: str, as_bytes: bool = False) -> Stream:
    """`encoding` may be any text that says how the files are read: it keys the cache."""
    # The name has one part for where the files are and one for what is in them.
    place = _digest([str(file.path.resolve()) for file in files], as_bytes)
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
