"""A folder that is being written to, wherever that has been moved."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import psutil

from chargpt.files import reporting_write_errors

log = logging.getLogger(__name__)


class Place:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._identity = folder.stat()

    def follow(self) -> bool:
        """Returns whether the folder was gone. One that was renamed is found by its open lock."""
        if self._is_it(self.folder):
            return False
        held = (Path(file.path).parent for file in psutil.Process().open_files())
        if found := next(filter(self._is_it, held), None):
            log.warning(f"{self.folder} has become {found}. The work goes on there.")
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
