"""Replacing several files of a folder as one, so that it never holds some old and some new.

The new files are written to a hidden folder inside it. A list of the old ones is then saved there,
and from that moment the change stands: if the process dies, whoever comes next finishes it.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from chargpt.files import kept_mode, rename, reporting_write_errors, sync_folder, write_atomically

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
