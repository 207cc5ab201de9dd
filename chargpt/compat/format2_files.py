"""Which files a format-2 run took. They are read as any run's are: there is no second reader."""

import re
from dataclasses import replace
from pathlib import Path

from chargpt.corpus.dataset import Dataset
from chargpt.corpus.readers import open_source
from chargpt.corpus.readers.source import Source
from chargpt.corpus.textfile import inner_suffix

NEWER_KINDS = {".parquet", ".xlsx", ".xlsm", ".xls", ".ods"}
PAGES = {".html", ".htm", ".xhtml"}
NEWER_PACKINGS = rb"BZh\d1AY&SY|\xfd7zXZ"


class Format2Dataset(Dataset):
    """It skipped the kinds that are newer, and took litter, and a file that was named twice."""

    def _unwanted(self, path: Path) -> str | None:
        if not path.is_file():
            return None
        with open(path, "rb") as file:
            packed = re.match(NEWER_PACKINGS, file.read(10))
        page = inner_suffix(path) in PAGES and not self.reading.raw
        newer = packed or page or inner_suffix(path) in NEWER_KINDS
        return "this run began before files of its kind were read." if newer else None

    def _open(self, path: Path, as_table: bool) -> Source:
        is_code = inner_suffix(path) == ".js" and path not in self._named
        return open_source(
            path, replace(self.reading, raw=True) if is_code else self.reading, as_table
        )

    def _take(self, source: Source) -> None:
        self.sources.append(source)
