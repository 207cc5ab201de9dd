"""Runs of earlier formats keep the files and the split that they began with."""

import logging
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

from chargpt.cli import quiet
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.locations import describe
from chargpt.corpus.readers import open_source
from chargpt.corpus.readers.source import Source
from chargpt.corpus.stream import Stream, load_stream
from chargpt.corpus.textfile import inner_suffix
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.migrations.format1 import LegacyMaterial
from chargpt.ownership import is_ours
from chargpt.settings import Settings

NEWER_KINDS = {".parquet", ".xlsx", ".xlsm", ".xls", ".ods"}
SINCE_FORMAT_7 = {".rtf", ".odt"}
TOO_NEW = "this run began before files of its kind were read."
PAGES = {".html", ".htm", ".xhtml"}
NEWER_PACKINGS = rb"BZh\d1AY&SY|\xfd7zXZ"
JSON, MOST_COMBINED = {".json", ".jsonl", ".ndjson"}, 4
_skipped_then: ContextVar[tuple[Path, ...]] = ContextVar("skipped_then", default=())
Loaded = TypeVar("Loaded", bound=Any)


def with_its_own_files(load: Callable[[], Loaded], saved: Any, fingerprint: str) -> Loaded:
    """It skipped files that today's readers take. The hash tells which."""
    task = load()
    if task.fingerprint == fingerprint or saved.legacy_reading:
        return task
    for skipped in filter(None, _perhaps_skipped(saved)):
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


def _perhaps_skipped(saved: Settings) -> Iterator[tuple[Path, ...]]:
    """Kinds that are newer; and in format 2, JSON in which it found no text."""
    inside = [path for top in (*saved.data, *saved.val_data) for path in Path(top).rglob("*")]
    newer = tuple(path for path in inside if path.suffix.lower() in SINCE_FORMAT_7)
    yield newer
    files = [path for path in inside if inner_suffix(path) in JSON and not is_ours(path)]
    sizes = range(1, len(files) + 1) if len(files) <= MOST_COMBINED else [len(files)]
    for size in sizes if saved.legacy_folders else ():
        yield from (newer + choice for choice in combinations(files, size))


class _Narrower(Dataset):
    def _unwanted(self, path: Path) -> str | None:
        return TOO_NEW if path in _skipped_then.get() else super()._unwanted(path)


class Format2Dataset(Dataset):
    """It skipped the kinds that are newer, and took litter, and a file that was named twice."""

    def _unwanted(self, path: Path) -> str | None:
        if not path.is_file():
            return None
        with open(path, "rb") as file:
            packed = re.match(NEWER_PACKINGS, file.read(10))
        page = inner_suffix(path) in PAGES and not self.reading.raw
        newer = packed or page or inner_suffix(path) in NEWER_KINDS or path in _skipped_then.get()
        return TOO_NEW if newer else None

    def _open(self, path: Path, as_table: bool) -> Source:
        is_code = inner_suffix(path) == ".js" and path not in self._named
        return open_source(
            path, replace(self.reading, raw=True) if is_code else self.reading, as_table
        )

    def _take(self, source: Source) -> None:
        self.sources.append(source)


# Their tasks --------------------------------------------------------------------------------------


log = logging.getLogger("chargpt.corpus")


def as_it_began(kind: type, settings: Settings) -> Any:
    """The class of task that reads as the run with these settings did: for today's, `kind`."""
    if settings.legacy_reading or settings.legacy_folders:
        return _mixed(_Format1 if settings.legacy_reading else _Format2, kind)
    return _mixed(_BeforeFormat7, kind) if _skipped_then.get() else kind


@cache
def _mixed(ways: type, kind: type) -> type:
    return kind if issubclass(kind, ways) else type(kind.__name__, (ways, kind), {})


class _Earlier:
    """Each method, here and below, takes the place of one in tasks/."""

    settings: Settings

    def _fitting(self, parts: list[list[str]]) -> list[list[str]]:
        """An item that the context can't hold is left out."""
        block_size, kept = self.settings.block_size, []
        for items in parts:
            kept.append(fitting := [item for item in items if len(item) < block_size])
            if len(fitting) < len(items):
                message = (
                    f"{len(items) - len(fitting):,} of {len(items):,} items are too long for "
                    f"block_size {block_size}; --block-size {max(map(len, items)) + 1} "
                    "would hold them all."
                )
                if len(fitting) < 2:
                    raise UserError(message)
                log.warning(f"{message} They are left out.")
        return kept


class _BeforeFormat7:
    dataset_class = _Narrower


class _Format2(_Earlier):
    dataset_class = Format2Dataset


class _Format1(_Earlier):
    tokenizer: Tokenizer
    _hold_out: Any

    @staticmethod
    def _open(settings: Settings) -> list[Dataset]:
        if settings.val_data or settings.column or settings.separator:
            raise UserError(
                "val_data, column and separator can't be used in a run from before they existed."
            )
        return [LegacyMaterial(settings.data, settings.reading)]

    def _stream(self, dataset: Dataset) -> Stream:
        """A byte model's text was split as bytes, and not as characters."""
        as_bytes = self.settings.tokenizer == "byte"
        return load_stream(dataset.sources, f"{dataset.reading} True", as_bytes)

    def _encoder(self) -> Tokenizer:
        as_bytes = self.settings.tokenizer == "byte"
        return Tokenizer(self.tokenizer.tokens) if as_bytes else self.tokenizer

    def _divide_items(self, parts: list[list[str]], count: int) -> tuple[list[str], list[str]]:
        """An item that repeats could fall on both sides."""
        return self._hold_out(parts[0], "items")
