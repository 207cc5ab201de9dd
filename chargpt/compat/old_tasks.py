"""The tasks of earlier releases' runs, which keep the files and splits that they began with."""

import logging
from functools import cache
from typing import Any

from chargpt.compat.format1_files import LegacyMaterial
from chargpt.compat.format2_files import Format2Dataset
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.stream import Stream, load_stream
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.settings import Settings

log = logging.getLogger(__name__)


def as_it_began(kind: type, settings: Settings | None) -> Any:
    """The class of task that reads as the run with these settings did: for today's, `kind`."""
    if settings and (settings.legacy_reading or settings.legacy_folders):
        return _mixed(_Format1 if settings.legacy_reading else _Format2, kind)
    return kind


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
