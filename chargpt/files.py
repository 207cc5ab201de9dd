"""Where chargpt keeps files, and how it writes them so that a crash can't leave half of one."""

import errno
import glob
import hashlib
import os
import re
import shlex
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import psutil

from chargpt.errors import RunError, UserError

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "configs").is_dir()
BUNDLE = PACKAGE if INSTALLED else PACKAGE.parent  # holds model.py, configs/ and data/
RUNS = Path("checkpoints")
SHAKESPEARE_SHA256 = "04decea0dd965df5e6cfc4a538b0c62623aaa3bfd848ac7fad6734e59c96624d"
REPLACE_PAUSES = [0.01 * 2**attempt for attempt in range(10)]  # ten seconds in all
CURES = {
    errno.ENOSPC: "Free some space, then try again.",
    errno.EDQUOT: "Free some space, then try again.",
    errno.EACCES: "Fix the folder's permissions, or close what has the file open, then try again.",
}
_withheld: ContextVar[int] = ContextVar("withheld", default=0)  # see `withholding`


def cache_folder() -> Path:
    if chosen := os.environ.get("CHARGPT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chargpt"


def is_in_the_bundle(path: Path) -> bool:
    """People do save a text of their own over the bundled one."""
    if path.resolve() == BUNDLE / "data" / "shakespeare.txt" and path.is_file():
        return hashlib.sha256(path.read_bytes()).hexdigest() == SHAKESPEARE_SHA256
    return path.resolve() == BUNDLE / "data" / "starter.safetensors"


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


def resume_command(folder: Path, *flags: str) -> str:
    return command_line("train", "--resume", "--out-dir", folder, *flags)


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
            f"is intact. {CURES.get(error.errno or 0, '')}".rstrip()
        ) from error


@contextmanager
def withholding(permissions: int) -> Iterator[None]:
    """No file or folder that is written inside the block gets these permissions."""
    outside, usual = _withheld.set(_withheld.get() | permissions), os.umask(0o077)
    os.umask(usual | permissions)
    try:
        yield
    finally:
        os.umask(usual)
        _withheld.reset(outside)


def as_private_as(sources: Iterable[str | Path], place: Path) -> AbstractContextManager[None]:
    """For writing at `place` what is derived from these files and folders."""
    permissions = 0
    for source in (Path(source).resolve() for source in sources if os.path.exists(source)):
        if is_in_the_bundle(source):
            continue
        gates = [folder for folder in source.parents if folder not in place.resolve().parents]
        for path in (*gates, source, *_visible_within(source)):
            with suppress(OSError):
                permissions |= _denied(path.stat())
    return withholding(permissions)


def _visible_within(folder: Path) -> Iterator[Path]:
    for top, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        yield from (Path(top, name) for name in (*folders, *files) if name[0] != ".")


def _denied(status: os.stat_result) -> int:
    """The permissions of those who can't read this file, or enter this folder."""
    needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    if sys.platform == "win32" or status.st_mode & needed:
        return 0
    ours_may = status.st_mode & needed << 3 and status.st_gid == os.getegid()
    return stat.S_IRWXO | (0 if ours_may else stat.S_IRWXG)


def _unstaged(path: Path) -> str:
    """Where a file of staging.py's was going."""
    return re.sub(r"\.chargpt-staged-[^/\\]*[/\\](new[/\\])?", "", str(path))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A place to write a file that replaces `path` when the block ends: all of it, or none.

    A file that is replaced keeps its permissions.
    """
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_leftovers(path)
            temporary.unlink(missing_ok=True)
            if mode := kept_mode(path):
                temporary.touch(0o600)  # before it has anything in it
            yield temporary
            with open(temporary, "ab") as file:
                sync(file.fileno())
            if mode:
                with suppress(OSError):  # some file systems have no permissions
                    temporary.chmod(mode)
            rename(temporary, path)
        sync_folder(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


def kept_mode(path: Path) -> int:
    """The permissions for a file that takes this one's place; 0 if there is none."""
    return stat.S_IMODE(path.stat().st_mode) & ~_withheld.get() if path.is_file() else 0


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
