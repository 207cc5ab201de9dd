"""Lists: names, songs, recipes. One mark both starts an item and ends it."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from chargpt.corpus.batches import IGNORE, Batch, Epochs, in_groups, one_place_on, pad
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.overlap import seen_items
from chargpt.corpus.reading import split_at
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.model import GPT
from chargpt.settings import Settings
from chargpt.tasks.base import SCORING_TOKENS, Task, Vocabulary, fingerprint_of, grow

log = logging.getLogger(__name__)

BOUNDARY = "\ufdd0"  # the mark, where items have line breaks; Unicode keeps it for such uses
SHORT_ITEM = 256  # an evaluation samples an item this long whole, whatever sample_tokens is


def boundary_of(tokenizer: Tokenizer) -> str:
    return BOUNDARY if BOUNDARY in tokenizer.ids else "\n"


def split_items(text: str) -> list[str]:
    return list(split_at(text, "\n"))


def item_hashes(items: Iterable[str]) -> Tensor:
    """Eight bytes an item: enough for a checkpoint to tell a new item from one it has seen."""
    digests = (hashlib.blake2b(item.encode(), digest_size=8).digest() for item in items)
    numbers = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(numbers, dtype=torch.int64)


class LinesTask(Task):
    data_hint = "with a text file of one item a line, such as a list of names"

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        super().__init__(settings, known)
        parts = [dataset.items() for dataset in self._read()]
        self.fingerprint = fingerprint_of(parts if settings.val_data else parts[0])
        items = [item for part in parts for item in part]
        characters = set("".join(items))
        if BOUNDARY in characters:
            raise UserError(f"The list holds U+{ord(BOUNDARY):X}, which marks an item's end here.")
        characters.add(BOUNDARY if "\n" in characters else "\n")
        self.tokenizer = grow(known.get("target"), settings.tokenizer, characters)
        self.vocabulary, self.mark = {"target": self.tokenizer}, boundary_of(self.tokenizer)
        self._hashes = item_hashes(items).unique()

        parts = [self._fitting(part) for part in parts]
        self.train_items, self.val_items = self._divide_items(parts, len(items))
        self._held_out_hashes = item_hashes(self.val_items).unique()
        fitting = self.train_items + self.val_items
        self.epochs = Epochs(len(self.train_items), settings.seed)
        self.examples = len(self.train_items)
        self.training_size = sum(len(item) + 1 for item in self.train_items)
        self.longest = max(map(len, fitting)) + 1
        self.validation_size = sum(len(item) + 1 for item in self.val_items)
        self.summary = (
            f"{len(fitting):,} items "
            f"({len(self.train_items):,} to train on, {len(self.val_items):,} to validate)"
        )

    def rows(self, step: int, progress: float) -> Tensor:
        size = self.settings.examples_per_step
        return self._padded([self.train_items[i] for i in self.epochs.take(step * size, size)])

    def validation(self, most: int = 0) -> Iterator[Batch]:
        items = sorted(self._subset(self.val_items, most), key=len)
        groups = in_groups(items, max(1, SCORING_TOKENS // self.longest))
        return map(one_place_on, map(self._padded, groups))

    def sample(self, model: GPT) -> str:
        count = max(1, min(8, self.settings.sample_tokens // self.longest))
        length = min(self.longest, max(self.settings.sample_tokens, SHORT_ITEM))
        return self.shown(self.sample_items(model, count, length))

    def sample_items(self, model: GPT, count: int, length: int) -> list[str]:
        steps = stream_text(
            model,
            self.tokenizer,
            self.mark,
            length,
            Sampling(),
            num_samples=count,
            stop=[self.mark],
            seed=self.settings.seed,
        )
        return joined(steps)

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        texts = (self.mark.join(["", *items[:most], ""])[:most] for items in self._splits)
        train, validation = (np.array(self.tokenizer.encode(text)) for text in texts)
        return train, validation

    def excerpts(self, tokens: int) -> list[str]:
        return [self.shown(items[:5])[:tokens] for items in self._splits]

    @staticmethod
    def read_out(dataset: Dataset) -> Iterator[str]:
        return (f"{item}\n" for item in dataset.items())

    def keepsakes(self) -> dict[str, Tensor]:
        return {"item_hashes": self._hashes, "held_out_hashes": self._held_out_hashes}

    def seen_share(self, trained: Self) -> float:
        return seen_items(trained.train_items, self.val_items)

    def share_known_to(self, keepsakes: dict[str, Tensor]) -> float:
        """The same for a model of a list that is no longer at hand, from what it kept."""
        ours, held_out = item_hashes(self.val_items), keepsakes.get("held_out_hashes")
        known = torch.isin(ours, keepsakes["item_hashes"])
        return (
            (known if held_out is None else known & ~torch.isin(ours, held_out))
            .float()
            .mean()
            .item()
        )

    @property
    def _splits(self) -> tuple[list[str], list[str]]:
        return self.train_items, self.val_items

    def shown(self, items: list[str]) -> str:
        return ("\n\n" if self.mark == BOUNDARY else "\n").join(items)

    def _divide_items(self, parts: list[list[str]], count: int) -> tuple[list[str], list[str]]:
        """`count` is of all the items, those that are too long included."""
        train, held_out = self._split(parts, str, "distinct items")
        if len(train) + len(held_out) < count:  # then a split by place would be another
            self.fingerprint = fingerprint_of([self.fingerprint, "split by distinct item"])
        return list(chain(*train)), list(chain(*held_out))

    def _known_items(self, held_out: bool) -> list[str]:
        return self.train_items + (self.val_items if held_out else [])

    def _fitting(self, items: list[str]) -> list[str]:
        block_size = self.settings.block_size
        fitting = [item for item in items if len(item) < block_size]
        if len(fitting) < len(items):
            message = (
                f"{len(items) - len(fitting):,} of {len(items):,} items are too long for "
                f"block_size {block_size}; --block-size {max(map(len, items)) + 1} "
                "would hold them all."
            )
            if len(fitting) < 2:
                raise UserError(message)
            log.warning(f"{message} They are left out.")
        return fitting

    def _padded(self, items: list[str]) -> Tensor:
        marked = (f"{self.mark}{item}{self.mark}" for item in items)
        return pad(list(map(self.tokenizer.encode, marked)), IGNORE)
