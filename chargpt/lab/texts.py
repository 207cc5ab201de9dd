"""The texts that the lab offers: the built-in ones, and copies of those that were dropped in."""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from werkzeug.datastructures import FileStorage

from chargpt.corpus.locations import SHAKESPEARE, TINY_SHAKESPEARE, describe, is_at_hand
from chargpt.errors import UserError
from chargpt.files import RUNS, reporting_write_errors

TEXTS = RUNS / ".texts"
FILES = "files"  # a text's are one folder further down, where none can be taken for a run's
LONGEST_NAME = 60  # characters, which may take four bytes each


def listed_texts() -> dict[str, str]:
    """Each one's label, by what --data takes for it. The newest come last."""
    download = "" if is_at_hand(TINY_SHAKESPEARE) else " (a download)"
    texts = {SHAKESPEARE: "Shakespeare's plays", TINY_SHAKESPEARE: f"Tiny Shakespeare{download}"}
    with suppress(OSError):
        for folder in sorted(TEXTS.glob(f"[!.]*/{FILES}"), key=lambda path: path.stat().st_mtime):
            if names := sorted(path.name for path in folder.iterdir()):
                label = describe(names)
                number = sum(other.startswith(label) for other in texts.values()) + 1
                texts[_source(folder)] = label if number == 1 else f"{label} ({number})"
    return texts


def save_text(files: Sequence[FileStorage]) -> str:
    """Several files make one text. Returns what --data takes for it."""
    if not files:
        raise UserError("No file came. Drop in files, and not the folder that holds them.")
    with reporting_write_errors(TEXTS):
        TEXTS.mkdir(0o700, parents=True, exist_ok=True)  # and runs are as private as their text
        with tempfile.TemporaryDirectory(prefix=".", dir=TEXTS) as scratch:
            (arriving := Path(scratch, "text", FILES)).mkdir(parents=True)
            digest = hashlib.sha256()
            for number, file in enumerate(files):
                path = arriving / _plain_name(file.filename or "")
                path = path.with_name(f"{number}-{path.name}") if path.exists() else path
                file.save(path)
                path.chmod(0o600)
                digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
            # A run resumes only on the text that it began with, so none is ever replaced.
            if not (home := TEXTS / digest.hexdigest()[:10]).exists():
                arriving.parent.rename(home)
    return _source(home / FILES)


def _plain_name(name: str) -> str:
    """With its suffix, which tells the readers what it is, and with no way out of its folder."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[-LONGEST_NAME:].strip(". ") or "text.txt"


def _source(folder: Path) -> str:
    files = list(folder.iterdir())
    return str(files[0] if len(files) == 1 else folder)
