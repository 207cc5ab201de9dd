"""Where chargpt keeps files, and how it writes them so that a crash can't leave half of one."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from chargpt.errors import RunError, UserError

_PACKAGE = Path(__file__).resolve().parent
INSTALLED = (_PACKAGE / "configs").is_dir()
BUNDLE = _PACKAGE if INSTALLED else _PACKAGE.parent  # holds model.py, configs/ and data/
RUNS = Path("checkpoints")


def cache_folder() -> Path:
    if chosen := os.environ.get("CHARGPT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chargpt"


def command_line(command: str, *arguments: object) -> str:
    """What the user would type to run one of chargpt's commands from the current folder."""
    if INSTALLED:
        words = ["chargpt", command]
    elif command in ("train", "sample"):
        script = BUNDLE / f"{command}.py"
        words = ["python", script.name if Path.cwd() == BUNDLE else str(script)]
    else:
        words = [] if Path.cwd() == BUNDLE else ["env", f"PYTHONPATH={BUNDLE}"]
        words += ["python", "-m", "chargpt", command]
    return shlex.join([*words, *map(_word, arguments)])


def _word(argument: object) -> str:
    like_a_flag = isinstance(argument, Path) and str(argument).startswith("-")
    return os.path.join(os.curdir, str(argument)) if like_a_flag else str(argument)


def refuse_to_replace(path: Path, overwrite: bool, folder: bool = False) -> None:
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{path} is not a {'folder' if folder else 'file'}. Pass another --out.")
    if path.exists() and not overwrite and (not folder or any(path.iterdir())):
        raise UserError(f"{path} already exists. Pass --overwrite, or another --out.")


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is "
            "intact. Free some space or fix the folder's permissions, then try again."
        ) from error


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends: all of it, or none of it."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some network file systems can't."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
