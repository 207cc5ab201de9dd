"""Where a run's files go: its folder, wherever that has been moved, or first a stage inside it."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from chargpt.files import reporting_write_errors
from chargpt.ownership import all_kept
from chargpt.staging import Stage
from chargpt.storage.code import remove_empty_folders
from chargpt.storage.folders import files_of_run

log = logging.getLogger(__name__)


class Place:
    """A new run in an old one's folder is staged until it has saved: one always stands."""

    def __init__(self, folder: Path, is_new: bool, corpus: Sequence[str]) -> None:
        self.folder = folder
        self.is_staged = is_new and bool(files_of_run(folder, corpus))
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._identity = folder.stat()

    @property
    def path(self) -> Path:
        return Stage(self.folder).new if self.is_staged else self.folder

    def replace_old_run(self) -> None:
        kept = all_kept(self.folder)
        Stage(self.folder).commit(files_of_run(self.folder))
        self.is_staged = False
        remove_empty_folders(kept)

    def drop_stage(self) -> None:
        if not Stage(self.folder).is_committed:
            Stage(self.folder).settle()

    def follow(self) -> bool:
        """Returns whether the folder was gone. One that was renamed is found by its open lock."""
        if self._is_it(self.folder):
            return False
        held = (Path(file.path).parent for file in psutil.Process().open_files())
        if found := next(filter(self._is_it, held), None):
            log.warning(f"{self.folder} has become {found}. The run goes on there.")
            self.folder = found
        elif self.folder.is_dir():  # a network drive may number its folders anew
            self._identity = self.folder.stat()
            return False
        else:
            log.warning(f"{self.folder} is gone, so it is made again.")
            with reporting_write_errors(self.folder):
                self.folder.mkdir(parents=True)
            self._identity = self.folder.stat()
        return True

    def _is_it(self, folder: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(folder.stat(), self._identity)
        return False
