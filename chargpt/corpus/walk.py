"""Finding the files in a folder, a zip archive or a pattern, and saying why others are left out."""

import os
import re
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from chargpt import limits
from chargpt.corpus.locations import locate, matches
from chargpt.corpus.readers.source import Library, Parsed, parsed_once, require_modest_size
from chargpt.corpus.textfile import TextFile
from chargpt.ownership import is_ours

HIDDEN, OURS, LITTER = "it is hidden", "chargpt wrote it", "a program left it there"
IGNORED = "a .gitignore names it"
LITTER_NAMES = re.compile(
    r"(?i)~\$.*|.+~|desktop\.ini|thumbs\.db|__macosx|icon\r|.+\.(lnk|crdownload|part|tmp)"
    r"|node_modules|__pycache__|site-packages"
)
ARCHIVE = Library("a zip archive", "", "", "")
Ignores = list[tuple[Path, Any]] | None  # the folders above, with their rules; None heeds none


class Walk:
    """`unwanted` gives the reason why something in a folder is none of its owner's text."""

    def __init__(self, unwanted: Callable[[Path], str | None]) -> None:
        self.named: set[Path] = set()
        self.skipped: list[tuple[Path, str]] = []
        self.archives: dict[Path, Parsed[tempfile.TemporaryDirectory[str]]] = {}  # unpacked
        self._unwanted, self._entered = unwanted, set[Path]()
        self._matched, self._on_the_way = set[Path](), set[Path]()

    def files(self, source: str) -> list[Path]:
        """In name order, through links too."""
        top, matched = matches(source) or (locate(source), [])
        self._matched, self._on_the_way = set(matched), {up for m in matched for up in m.parents}
        if not (top.is_dir() or _is_archive(top)):
            self.named.add(top)
            return [top]
        known, self._entered = len(self.skipped), set()
        if not (found := self._within(top, _rules_above(top), whole=not matched)):
            del self.skipped[known:]  # a folder of data is often kept out of git altogether
            self._entered = set()
            found = self._within(top, None, whole=not matched)
        return sorted(found, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))

    def _within(self, folder: Path, ignores: Ignores, whole: bool) -> list[Path]:
        if _is_archive(folder):
            self.archives[folder] = parsed_once(folder, "zip", partial(_unpacked, folder))
            folder, ignores = Path(self.archives[folder].value.name), ignores and []
        self._entered.add(folder.resolve())
        ignores, files = None if ignores is None else ignores + _rules_of(folder), []
        for child in sorted(folder.iterdir(), key=lambda child: (child.is_symlink(), child.name)):
            if not ((wanted := whole or child in self._matched) or child in self._on_the_way):
                continue
            if reason := self._why_not(child, ignores):
                self.skipped.append((child, reason))
            else:
                holds_more = child.is_dir() or _is_archive(child)
                files += self._within(child, ignores, wanted) if holds_more else [child]
        return files

    def _why_not(self, path: Path, ignores: Ignores) -> str | None:
        if path.name.startswith("."):
            return OURS if path.name == ".lock" else HIDDEN
        if reason := OURS if is_ours(path) else self._unwanted(path):
            return reason
        if _is_ignored(path, ignores):
            return IGNORED
        if path.is_dir() and path.resolve() in self._entered:
            return "it leads to a folder that is read already."
        if not os.access(path, os.R_OK) or not (path.is_file() or path.is_dir()):
            return "it can't be read, or is no ordinary file."
        if _is_archive(path) and path not in self._matched:  # it is often a copy of the rest
            return "it is a zip archive. To read what it holds, name it."
        return None


def is_litter(path: Path) -> bool:
    page = path.name.removesuffix("_files")  # a browser saves a page's scripts beside it
    of_a_page = page != path.name and any(
        path.with_name(page + suffix).exists() for suffix in (".html", ".htm")
    )
    return of_a_page or bool(LITTER_NAMES.fullmatch(path.name))


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _rules_above(top: Path) -> Ignores:
    """Those of its repository, unless they name the whole of it."""
    above = list(top.resolve().parents)
    roots = (at for at, folder in enumerate([top, *above]) if (folder / ".git").exists())
    rules = [each for folder in reversed(above[: next(roots, 0)]) for each in _rules_of(folder)]
    return [] if _is_ignored(top, rules) else rules


def _rules_of(folder: Path) -> list[tuple[Path, Any]]:
    if not (folder / ".gitignore").is_file():
        return []
    from pathspec import GitIgnoreSpec

    rules = GitIgnoreSpec([])
    for line in TextFile(folder / ".gitignore", "utf-8:replace").read().splitlines():
        with suppress(ValueError, re.error):  # git passes over a line that it can't read too
            rules += GitIgnoreSpec.from_lines([line])
    return [(folder.resolve(), rules)]


def _is_ignored(path: Path, ignores: Ignores) -> bool:
    """The nearest .gitignore that speaks of it decides."""
    place = path.parent.resolve() / path.name if ignores else path
    for folder, rules in reversed(ignores or []):
        name = os.path.relpath(place, folder).replace(os.sep, "/") + "/" * path.is_dir()
        if (ignored := rules.check_file(name).include) is not None:
            return bool(ignored)
    return False


def _unpacked(path: Path) -> tempfile.TemporaryDirectory[str]:
    """Into a folder that only its owner can read, and that goes when nothing needs it."""
    with ARCHIVE.reading(path), zipfile.ZipFile(path) as archive:
        cure = "Unpack it, and name the folder."
        require_modest_size(path, cure)
        count = len(archive.infolist())
        limits.require_at_most(limits.ARCHIVE_FILES, count, f"{path} holds {{}} files", cure)
        folder = tempfile.TemporaryDirectory(prefix="chargpt-")
        for entry in archive.infolist():  # some programs on Windows write their own separator
            entry.filename = entry.filename.replace("\\", "/")
        archive.extractall(folder.name, archive.infolist())
    return folder
