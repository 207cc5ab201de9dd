"""What a name in `--data` stands for: a path, a pattern, or a built-in corpus."""

import glob
import hashlib
import logging
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from chargpt.errors import UserError
from chargpt.files import BUNDLE, cache_folder, write_atomically

log = logging.getLogger(__name__)

WINDOWS_PATHS = (
    "Between double quotes in TOML a backslash starts an escape: write a Windows path in single "
    "quotes, or with forward slashes."
)
MISSING_CERTIFICATES = (
    "Python from python.org comes without certificates: open `Install Certificates.command`, in "
    "its folder under Applications."
)
LONGEST_PATH, LONGEST_NAME = 1000, 255
BUILTIN = "builtin:"
SHAKESPEARE, SHAKESPEARE_FILE = "builtin:shakespeare", BUNDLE / "data" / "shakespeare.txt"
TINY_SHAKESPEARE, ADDITION = "builtin:tinyshakespeare", "builtin:addition"
TINY_SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
TINY_SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class Chunked(Protocol):
    """A file that gives its text piece by piece."""

    path: Path

    def chunks(self) -> Iterator[str]: ...


def joined_chunks(files: Sequence[Chunked]) -> Iterator[str]:
    """The files' text in order, each file starting on a new line."""
    chunk = "\n"
    for file in files:
        if not chunk.endswith("\n"):
            yield (chunk := "\n")
        for chunk in file.chunks():
            yield chunk


def describe(sources: Sequence[str]) -> str:
    return ", ".join(sources) if len(sources) <= 3 else f"{sources[0]} and {len(sources) - 1} more"


def paths_of(sources: Iterable[str]) -> Iterator[Path]:
    """Where they would be. Nothing is checked or downloaded."""
    for source in sources:
        _, matched = matches(source) or (None, [])
        yield from matched or [SHAKESPEARE_FILE if source == SHAKESPEARE else Path(source)]


def matches(source: str) -> tuple[Path, list[Path]] | None:
    """If it is a pattern such as src/**/*.py that matches anything: its folder, and those."""
    if os.path.exists(source) or not re.search(r"[*?]", source) or len(source) > LONGEST_PATH:
        return None
    top = next((folder for folder in Path(source).parents if os.path.isdir(folder)), Path())
    names = glob.glob(str(Path(source).relative_to(top)), root_dir=top, recursive=True)
    return (top, [top / name for name in names]) if names else None


def locate(source: str) -> Path:
    if source == SHAKESPEARE:
        return SHAKESPEARE_FILE
    if source == TINY_SHAKESPEARE:
        return _download(TINY_SHAKESPEARE_URL, TINY_SHAKESPEARE_SHA256, "tinyshakespeare.txt")
    if source == ADDITION:
        return _sums()
    if source.startswith(BUILTIN):
        raise UserError(f"{source} is no built-in text. Try {SHAKESPEARE} or {TINY_SHAKESPEARE}.")
    if not (os.path.exists(source) or matches(source)):
        if len(source) > LONGEST_PATH or len(Path(source).name) > LONGEST_NAME:
            raise UserError(
                "That is too long for a path. data takes the paths of files, not the text itself: "
                "save it first."
            )
        if re.search(r"[\t\n\r\b\f]", source):  # what TOML makes of "C:\temp\new.txt"
            raise UserError(f"{source!r} does not exist. {WINDOWS_PATHS}")
        if "*" in source:
            raise UserError(f"No file matches {source}. To look in inner folders too, use **/*.")
        raise UserError(
            f"{source} does not exist. Check the name after --data, and put it in quotes if it has "
            "spaces."
        )
    return Path(source)


def is_at_hand(source: str) -> bool:
    """Whether it can be read with no download."""
    return source != TINY_SHAKESPEARE or (cache_folder() / "tinyshakespeare.txt").is_file()


def _sums() -> Path:
    """A tenth of the sums of two numbers under 1,000, and more of the few that have a small one."""
    chance, path = random.Random(0).random, cache_folder() / "addition.txt"
    shares = [1.0] * 10 + [0.25] * 90 + [0.1] * 900
    pairs = ((a, b) for a in range(1000) for b in range(1000) if chance() < shares[min(a, b)])
    text = "".join(f"{a}+{b}={a + b}\n" for a, b in pairs)
    if not path.is_file() or path.read_bytes() != text.encode():
        write_atomically(path, text)
    return path


def _download(url: str, sha256: str, name: str) -> Path:
    path = cache_folder() / name
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    import http.client
    import urllib.request

    log.warning(f"Downloading {url}")
    cure = f"Get that file another way and pass --data {name}, or pass --data {SHAKESPEARE}."
    try:
        with urllib.request.urlopen(url, timeout=20) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        if sys.platform == "darwin" and "CERTIFICATE_VERIFY_FAILED" in str(error):
            cure = f"{MISSING_CERTIFICATES} {cure}"
        raise UserError(f"Could not download {url} ({error}). {cure}") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{url} does not have the expected sha256. {cure}")
    write_atomically(path, content)
    return path
