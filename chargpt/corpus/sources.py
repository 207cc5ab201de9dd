"""Turning `--data` into text files: paths, folders and the built-in corpora."""

import hashlib
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from chargpt.corpus.encodings import NotTextError
from chargpt.corpus.reading import TextFile
from chargpt.errors import UserError
from chargpt.files import BUNDLE, cache_folder, write_atomically

log = logging.getLogger(__name__)

OUTPUT_MARKS = ("last.safetensors", "metrics.jsonl", "plan.json")  # of runs and comparisons
BUILTIN = "builtin:"
SHAKESPEARE = "builtin:shakespeare"
TINY_SHAKESPEARE = "builtin:tinyshakespeare"
TINY_SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
TINY_SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def find_files(sources: Sequence[str], encoding: str = "auto") -> list[TextFile]:
    files = []
    for source in sources:
        path = _locate(source)
        files += _text_files_in(path, encoding) if path.is_dir() else [TextFile(path, encoding)]
    return files


def joined_chunks(files: Sequence[TextFile]) -> Iterator[str]:
    """The files' text in order, each file starting on a new line."""
    chunk = "\n"
    for file in files:
        if not chunk.endswith("\n"):
            yield (chunk := "\n")
        for chunk in file.chunks():
            yield chunk


def describe(sources: Sequence[str]) -> str:
    return ", ".join(sources) if len(sources) <= 3 else f"{sources[0]} and {len(sources) - 1} more"


def _locate(source: str) -> Path:
    if source == SHAKESPEARE:
        return BUNDLE / "data" / "shakespeare.txt"
    if source == TINY_SHAKESPEARE:
        return _download(TINY_SHAKESPEARE_URL, TINY_SHAKESPEARE_SHA256, "tinyshakespeare.txt")
    if source.startswith(BUILTIN):
        raise UserError(f"{source} is no built-in text. Try {SHAKESPEARE} or {TINY_SHAKESPEARE}.")
    if not Path(source).exists():
        raise UserError(f"{source} does not exist. Pass --data with a text file or a folder.")
    return Path(source)


def _text_files_in(folder: Path, encoding: str) -> list[TextFile]:
    # With `--data .`, what runs write must not become part of the corpus.
    outputs = {path.parent for name in OUTPUT_MARKS for path in folder.rglob(name)} - {folder}
    files = []
    for path in sorted(folder.rglob("*"), key=lambda p: unicodedata.normalize("NFC", p.as_posix())):
        hidden = any(part[0] == "." for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden and outputs.isdisjoint(path.parents):
            try:
                files.append(TextFile(path, encoding))
            except NotTextError as error:
                log.warning(f"Skipping {path}: it is {error.kind}.")
    if not files:
        raise UserError(f"{folder} holds no text files. Pass --data with a folder that does.")
    return files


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
        raise UserError(f"Could not download {url} ({error}). {cure}") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{url} does not have the expected sha256. {cure}")
    write_atomically(path, content)
    return path
