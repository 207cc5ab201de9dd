"""Which files a format-2 run took. They are read as any run's are: there is no second reader."""

import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

from chargpt.cli import quiet
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.locations import describe
from chargpt.corpus.readers import open_source
from chargpt.corpus.readers.source import Source
from chargpt.corpus.textfile import inner_suffix
from chargpt.errors import UserError
from chargpt.ownership import is_ours

log = logging.getLogger(__name__)

NEWER_KINDS = {".parquet", ".xlsx", ".xlsm", ".xls", ".ods"}
PAGES = {".html", ".htm", ".xhtml"}
NEWER_PACKINGS = rb"BZh\d1AY&SY|\xfd7zXZ"
JSON, MOST_COMBINED = {".json", ".jsonl", ".ndjson"}, 4
_skipped_then: ContextVar[tuple[Path, ...]] = ContextVar("skipped_then", default=())
Loaded = TypeVar("Loaded", bound=Any)


def with_its_own_files(load: Callable[[], Loaded], saved: Any, fingerprint: str) -> Loaded:
    """It skipped JSON in which it found no text, and today's reader may. The hash tells which."""
    task = load()
    if task.fingerprint == fingerprint or not saved.legacy_folders:
        return task
    inside = (path for top in (*saved.data, *saved.val_data) for path in Path(top).rglob("*"))
    files = tuple(path for path in inside if inner_suffix(path) in JSON and not is_ours(path))
    sizes = range(1, len(files) + 1) if len(files) <= MOST_COMBINED else [len(files)]
    for skipped in (choice for size in sizes for choice in combinations(files, size)):
        before = _skipped_then.set(skipped)
        try:
            with quiet():
                other = load()
        except UserError:
            continue
        finally:
            _skipped_then.reset(before)
        if other.fingerprint == fingerprint:
            log.warning(
                f"This run began without {describe(list(map(str, skipped)))}, and stays so."
            )
            return other
    return task


class Format2Dataset(Dataset):
    """It skipped the kinds that are newer, and took litter, and a file that was named twice."""

    def _unwanted(self, path: Path) -> str | None:
        if not path.is_file():
            return None
        with open(path, "rb") as file:
            packed = re.match(NEWER_PACKINGS, file.read(10))
        page = inner_suffix(path) in PAGES and not self.reading.raw
        newer = packed or page or inner_suffix(path) in NEWER_KINDS or path in _skipped_then.get()
        return "this run began before files of its kind were read." if newer else None

    def _open(self, path: Path, as_table: bool) -> Source:
        is_code = inner_suffix(path) == ".js" and path not in self._named
        return open_source(
            path, replace(self.reading, raw=True) if is_code else self.reading, as_table
        )

    def _take(self, source: Source) -> None:
        self.sources.append(source)
