"""Lists: names, songs, recipes."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from chargpt.corpus.batches import (
    IGNORE,
    SCORING_TOKENS,
    Batch,
    Epochs,
    Span,
    in_groups,
    next_token_batch,
    pad,
    scoring_windows,
)
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.items import EncodedItems, Parts, eos_id_of, item_tokenizer
from chargpt.corpus.stream import CodedText
from chargpt.corpus.tokenizers import Vocabulary
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.inference.scoring import Passage
from chargpt.model import GPT
from chargpt.settings import Settings
from chargpt.tasks.base import Task, fingerprint_of, stored_copies
from chargpt.tasks.copies import (
    Overlap,
    alike_items,
    find_copies,
    item_overlap,
    mostly_covered,
    outside,
)

SHORT_ITEM = 256  # an evaluation samples this many characters of an item, whatever sample_tokens is
SHOWN_ITEMS, SHOWN_TOKENS, LONGEST_SHOWN = 20, 600, 2048  # in a longer sample


def item_hashes(items: Iterable[str]) -> Tensor:
    """Eight bytes an item: enough for a run to tell a new item from one it has seen."""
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
        self._hashes = item_hashes(items).unique()
        self.train_items, self.val_items = self._divide_items(self._fitting(parts), len(items))
        self._held_out_hashes = item_hashes(self.val_items).unique()
        self.held_out_size = len(self.val_items)
        self._multiline = any("\n" in item for item in items)

        self.tokenizer = item_tokenizer(
            known.get("target"), settings.tokenizer, settings.vocab_size, self.train_items, items
        )
        self.vocabulary, self.eos_id = {"target": self.tokenizer}, eos_id_of(self.tokenizer)
        self._train, self._val = map(self._encoded, self._splits)
        self._lengths = np.concatenate((self._train.lengths, self._val.lengths))
        self.longest_item = int(self._lengths.max())  # in tokens, with its EOS
        self.training_size = len(self._train.ids) - 1
        self.validation_size = int((self._val.lengths - self._val.given).sum())
        self.mean_item_length = self.training_size / len(self.train_items)
        self._take(settings)

    def _take(self, settings: Settings) -> None:
        super()._take(settings)
        self._parts = Parts(self._train, settings.block_size)
        self.examples, self.epochs = len(self._parts), Epochs(len(self._parts), settings.seed)
        self.longest = min(self.longest_item, settings.block_size)
        self.summary = (
            f"{len(self._lengths):,} items "
            f"({len(self.train_items):,} to train on, {len(self.val_items):,} to validate)"
        )
        if too_long := int((self._lengths > settings.block_size).sum()):
            self.summary += (
                f"; {too_long:,} too long for block_size {settings.block_size}, and learnt in parts"
            )

    def novelty(self) -> float:
        return len(set(self.train_items)) / len(self.train_items)

    def windows(self, step: int, progress: float) -> Tensor:
        size = self.examples_per_step
        numbers = self.epochs.take(step * size, size)
        return pad(self._parts.take(numbers, (self.settings.seed, step)), IGNORE)

    def validation(self, most: int = 0) -> Iterator[Batch]:
        windows = [w for ids in self._val for w in scoring_windows(ids, self.settings.block_size)]
        by_length = sorted(self._subset(windows, most), key=len)
        return map(next_token_batch, in_groups(by_length, max(1, SCORING_TOKENS // self.longest)))

    def sample(self, model: GPT) -> str:
        count = max(1, min(8, self.settings.sample_tokens // self.longest_item))
        least = SHORT_ITEM if self.tokenizer.kind != "bpe" else 0
        length = min(self.longest_item, max(self.settings.sample_tokens, least))
        return self.shown(self.sample_items(model, count, length))

    def longer_sample(self, model: GPT) -> tuple[str, str]:
        count = max(2, min(SHOWN_ITEMS, int(SHOWN_TOKENS / self.mean_item_length)))
        items = self.sample_items(model, count, min(self.longest_item, LONGEST_SHOWN))
        copied = sum(self.copy_finder().wholly_copied(items))
        return self.shown(items), f"{copied} of these {count} are copied from the training items."

    def sample_items(self, model: GPT, count: int, length: int) -> list[str]:
        steps = stream_text(
            model,
            self.tokenizer,
            "",
            length,
            Sampling(),
            num_samples=count,
            seed=self.settings.seed,
            eos_id=self.eos_id,
        )
        return joined(steps)

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        return self._train.ids[:most].astype(np.int64), self._val.ids[:most].astype(np.int64)

    def held_out_passages(self) -> list[Passage]:
        return list(map(Passage, self._val))

    def excerpts(self, tokens: int) -> list[str]:
        return [self.shown(items[:5])[:tokens] for items in self._splits]

    @staticmethod
    def read_out(dataset: Dataset) -> Iterator[str]:
        return (f"{item}\n" for item in dataset.items())

    def checkpoint_data(self) -> dict[str, Tensor]:
        return super().checkpoint_data() | {
            "item_hashes": self._hashes,
            "held_out_hashes": self._held_out_hashes,
            "longest_item": torch.tensor([self.longest_item]),
            "multiline": torch.tensor([int(self._multiline)]),
        }

    def training_text(self) -> CodedText:
        return CodedText.of("\n".join(self.train_items))

    def texts_to_recite(self, most: int) -> tuple[list[str], list[str]]:
        return self.train_items[: max(1, int(most / self.mean_item_length))], self.val_items

    def in_words(self) -> str:
        return f"a list of {len(self.train_items):,} items"

    def overlap_with(self, trained: Task) -> Overlap:
        lines = trained._known_items() or "".join(trained.training_text().passages()).split("\n")
        is_copy = alike_items(lines, self.val_items)
        if self.longest_item <= SHORT_ITEM:
            return item_overlap(is_copy)
        # Such as a song under two titles.
        found = find_copies(trained.training_text(), self._validation_text())
        is_copy |= mostly_covered(self.val_items, found.copies)
        return item_overlap(is_copy)._replace(is_repetitive=found.is_repetitive)

    def overlap_with_stored(self, kept: dict[str, Tensor]) -> Overlap:
        ours, none = item_hashes(self.val_items), torch.tensor([], dtype=torch.int64)
        known = torch.isin(ours, kept.get("item_hashes", none))
        is_copy = (known & ~torch.isin(ours, kept.get("held_out_hashes", none))).numpy()
        if self.longest_item > SHORT_ITEM:
            copies = stored_copies(kept, self._validation_text()).copies
            is_copy |= mostly_covered(self.val_items, copies)
        return item_overlap(is_copy)

    def _validation_text(self) -> CodedText:
        return CodedText.of("\n".join(self.val_items))

    def _drop(self, copies: Sequence[Span]) -> None:
        self.val_items = outside(self.val_items, copies)
        self._val = self._encoded(self.val_items)
        self.validation_size = int((self._val.lengths - self._val.given).sum())

    def _encoded(self, items: Sequence[str]) -> EncodedItems:
        return EncodedItems(items, self.tokenizer)

    def _validation_digest(self) -> str:
        return fingerprint_of(sorted(self.val_items))

    @property
    def _splits(self) -> tuple[list[str], list[str]]:
        return self.train_items, self.val_items

    def shown(self, items: list[str]) -> str:
        return ("\n\n" if self._multiline else "\n").join(items)

    def _divide_items(self, parts: list[list[str]], count: int) -> tuple[list[str], list[str]]:
        """`count` is of all the items, those that are too long included."""
        train, held_out = self._split(parts, str, "distinct items")
        if len(train) + len(held_out) < count:  # then a split by place would be another
            self.fingerprint = fingerprint_of([self.fingerprint, "split by distinct item"])
        return list(chain(*train)), list(chain(*held_out))

    def _known_items(self) -> list[str]:
        return self.train_items

    def _fitting(self, parts: list[list[str]]) -> list[list[str]]:
        """All of them do, in parts. Runs of earlier releases left out the long ones."""
        return parts
