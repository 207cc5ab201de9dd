"""Lists with one item a line. A line break both starts an item and ends it."""

import hashlib
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from chargpt.corpus.batches import Batch, Epochs, in_groups, next_token_batch
from chargpt.corpus.sources import joined_chunks
from chargpt.errors import UserError
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.model import GPT
from chargpt.settings import Settings
from chargpt.tasks.base import SCORING_TOKENS, Task, Vocabulary, fingerprint_of, grow

log = logging.getLogger(__name__)


def split_items(text: str) -> list[str]:
    return [item for line in text.split("\n") if (item := line.strip())]


def item_hashes(items: Iterable[str]) -> Tensor:
    """Eight bytes an item: enough for a checkpoint to tell a new item from one it has seen."""
    digests = (hashlib.blake2b(item.encode(), digest_size=8).digest() for item in items)
    numbers = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(numbers, dtype=torch.int64)


class LinesTask(Task):
    data_hint = "with a text file of one item a line, such as a list of names"

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        super().__init__(settings, known)
        items = split_items("".join(joined_chunks(self._files())))
        self.fingerprint = fingerprint_of(items)
        self.tokenizer = grow(known.get("target"), settings.tokenizer, "\n" + "".join(items))
        self.vocabulary = {"target": self.tokenizer}
        self._hashes = item_hashes(items).unique()

        fitting = [item for item in items if len(item) < settings.block_size]
        if len(fitting) < len(items):
            message = (
                f"{len(items) - len(fitting):,} of {len(items):,} items are too long for "
                f"block_size {settings.block_size}; --block-size {max(map(len, items)) + 1} "
                "would hold them all."
            )
            if len(fitting) < 2:
                raise UserError(message)
            log.warning(f"{message} They are left out.")
        self.train_items, self.val_items = self._hold_out(fitting, "items")
        self.epochs = Epochs(len(self.train_items), settings.seed)
        self.longest = max(map(len, fitting)) + 1
        self.validation_size = sum(len(item) + 1 for item in self.val_items)
        self.summary = (
            f"{len(fitting):,} items "
            f"({len(self.train_items):,} to train on, {len(self.val_items):,} to validate)"
        )

    def batch(self, step: int, progress: float) -> Batch:
        size = self.settings.examples_per_step
        return self._batch_of([self.train_items[i] for i in self.epochs.take(step * size, size)])

    def validation(self, most: int = 0) -> Iterator[Batch]:
        items = sorted(self._subset(self.val_items, most), key=len)
        return map(self._batch_of, in_groups(items, max(1, SCORING_TOKENS // self.longest)))

    def sample(self, model: GPT) -> str:
        count = max(1, min(8, self.settings.sample_tokens // self.longest))
        steps = stream_text(
            model,
            self.tokenizer,
            "\n",
            self.longest,
            Sampling(),
            num_samples=count,
            stop=["\n"],
            seed=self.settings.seed,
        )
        return "\n".join(joined(steps))

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        texts = ("\n".join(["", *items, ""])[:most] for items in (self.train_items, self.val_items))
        train, validation = (np.array(self.tokenizer.encode(text)) for text in texts)
        return train, validation

    def keepsakes(self) -> dict[str, Tensor]:
        return {"item_hashes": self._hashes}

    def _batch_of(self, items: list[str]) -> Batch:
        return next_token_batch([self.tokenizer.encode(f"\n{item}\n") for item in items])
