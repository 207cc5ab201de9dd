"""Where chargpt keeps files, and how it writes them so that a crash can't leave half of one."""

import glob
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from chargpt.errors import RunError, UserError

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "configs").is_dir()
BUNDLE = PACKAGE if INSTALLED else PACKAGE.parent  # holds model.py, configs/ and data/
RUNS = Path("checkpoints")
REPLACE_PAUSES = [0.01 * 2**attempt for attempt in range(10)]  # ten seconds in all


def cache_folder() -> Path:
    if chosen := os.environ.get("CHARGPT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chargpt"


def command_line(command: str, *arguments: object) -> str:
    """What the user would type to run one of chargpt's commands from the current folder."""
    in_checkout = Path.cwd() == BUNDLE
    if INSTALLED:
        words = ["chargpt", command]
    elif command in ("train", "sample"):
        words = [_python(), f"{command}.py" if in_checkout else str(BUNDLE / f"{command}.py")]
    else:
        words = [_python(), *(("-m", "chargpt") if in_checkout else (str(PACKAGE),)), command]
    return shell_line([*words, *map(_word, arguments)])


def shell_line(words: Sequence[str]) -> str:
    return " ".join(map(_windows_word, words)) if sys.platform == "win32" else shlex.join(words)


def _windows_word(word: str) -> str:
    """Double quotes suit both cmd and PowerShell, which still expand %NAME% and $NAME in them."""
    if re.fullmatch(r"[\w./:\\=+-]+", word):
        return word
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def _python() -> str:
    """quickstart.py uses an environment without activating it, and `python` is then another."""
    ours, on_path = Path(sys.executable), shutil.which("python")
    if not ours.is_relative_to(Path.cwd()) or (on_path and Path(on_path).parent == ours.parent):
        return "python"
    return str(ours.relative_to(Path.cwd()))


def _word(argument: object) -> str:
    like_a_flag = isinstance(argument, Path) and str(argument).startswith("-")
    return os.path.join(os.curdir, str(argument)) if like_a_flag else str(argument)


def refuse_to_replace(path: Path, overwrite: bool, folder: bool = False) -> None:
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{path} is not a {'folder' if folder else 'file'}. Pass another --out.")
    if path.exists() and not overwrite and (not folder or any(path.glob("[!.]*"))):
        raise UserError(f"{path} already exists. Pass --overwrite, or another --out.")


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {_unstaged(path)}: {error.strerror or error}. What was saved before "
            "is intact. Free some space, fix the folder's permissions or close what has the file "
            "open, then try again."
        ) from error


def _unstaged(path: Path) -> str:
    """Where a file of staging.py's was going."""
    return re.sub(r"\.chargpt-staged-[^/\\]*[/\\](new[/\\])?", "", str(path))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A place to write a file that replaces `path` when the block ends: all of it, or none."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_leftovers(path)
            yield temporary
            with open(temporary, "ab") as file:
                sync(file.fileno())
            rename(temporary, path)
        sync_folder(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        yield file


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves what it wrote in the drive's cache, where a power cut loses it."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # some file systems have only the plain one
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _remove_leftovers(path: Path) -> None:
    """Of processes that were killed as they wrote it."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        if (pid := leftover.suffixes[-2][1:]).isdigit() and not psutil.pid_exists(int(pid[:9])):
            leftover.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, so wait for it."""
    for pause in REPLACE_PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(source, target)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some network file systems can't."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                sync(descriptor)
            finally:
                os.close(descriptor)
