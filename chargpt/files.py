"""Where chargpt keeps files, and how it writes them so that a crash can't leave half of one."""

import errno
import glob
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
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
    """Where a file of a Stage was going."""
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


# Replacing several files of a folder as one, so that it never holds some old and some new ---------
# The new files are written to a hidden folder inside it. A list of the old ones is then saved
# there, and from that moment the change stands: if the process dies, the next one finishes it.

LEAVING, LEFT = "leaving.json", "left.json"  # that list, before and after its files have gone


class Stage:
    """`name` tells apart the stages that one folder may have at the same time.

    The new files may be in a folder of their own, `new`. That is not dropped with the stage.
    """

    def __init__(self, folder: Path, name: str = "files", new: Path | None = None) -> None:
        self.folder, self._hidden = folder, folder / f".chargpt-staged-{name}"
        self.new, self._old = new or self._hidden / "new", self._hidden / "old"

    @property
    def is_committed(self) -> bool:
        return any((self._hidden / name).is_file() for name in (LEAVING, LEFT))

    def commit(self, old: Iterable[Path]) -> None:
        """What is in `new` takes the place of these files."""
        names = [path.relative_to(self.folder).as_posix() for path in old]
        write_atomically(self._hidden / LEAVING, json.dumps(names))
        self.settle()

    def settle(self) -> None:
        """Finish a change that was committed, and drop one that was not."""
        if self._hidden.is_symlink():
            return
        with reporting_write_errors(self.folder):
            if (self._hidden / LEAVING).is_file():
                self._move_old_aside()
            if (self._hidden / LEFT).is_file():
                move_files(self.new, self.folder)
                sync_folder(self.folder)
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _move_old_aside(self) -> None:
        """Aside and not away: Windows will not let go of a file that a program has open."""
        listed = (self.folder / name for name in json.loads((self._hidden / LEAVING).read_bytes()))
        inside = (
            path for path in listed if path.parent.resolve().is_relative_to(self.folder.resolve())
        )
        moves = [(path, self._old / str(place)) for place, path in enumerate(inside)]
        try:
            self._old.mkdir(exist_ok=True)
            for path, aside in moves:
                if path.is_file():
                    rename(path, aside)
            rename(self._hidden / LEAVING, self._hidden / LEFT)
        except OSError:
            for path, aside in moves:
                if aside.exists():
                    rename(aside, path)
            shutil.rmtree(self._hidden, ignore_errors=True)
            raise


def move_files(source: Path, target: Path) -> None:
    """All that is not hidden, and that would replace nothing."""
    for path in sorted(source.glob("[!.]*"), key=_comes_last):
        if not os.path.lexists(target / path.name):
            rename(path, target / path.name)
        elif path.is_dir() and (target / path.name).is_dir():
            move_files(path, target / path.name)
            with suppress(OSError):
                path.rmdir()


def write_together(stage: Stage, files: Mapping[str, bytes | str], old: Iterable[Path]) -> None:
    """Call `settle` before you look at what is old."""
    was_there = stage.folder.exists()
    try:
        for name, content in files.items():
            write_atomically(stage.new / name, content)
            if mode := kept_mode(stage.folder / name):
                (stage.new / name).chmod(mode)
        stage.commit(old)
    except KeyboardInterrupt:  # nothing else would come to finish it
        stage.settle()
        raise
    finally:
        if not stage.is_committed:
            stage.settle()
            if not was_there and stage.folder.is_dir() and not any(stage.folder.iterdir()):
                stage.folder.rmdir()


def _comes_last(path: Path) -> bool:
    """A Hugging Face folder must not load before it is whole, and can't without its config."""
    return path.name == "config.json"
