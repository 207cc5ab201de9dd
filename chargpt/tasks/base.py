"""What the training loop needs from a task."""

import hashlib
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from chargpt.compat.old_tasks import as_it_began
from chargpt.corpus.baselines import ngram_losses
from chargpt.corpus.batches import IGNORE, Batch, Ids, Item, one_place_on, spread
from chargpt.corpus.copying import MOST_CORPUS_TOKENS, CopyFinder
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.encoded import CodedText
from chargpt.corpus.overlap import Overlap, find_stored_copies, size_of, stored_hashes
from chargpt.corpus.splits import Span
from chargpt.corpus.tokenizers import MissingTokenizer, Tokenizer
from chargpt.corpus.vocabularies import TOKENIZERS
from chargpt.errors import UserError
from chargpt.inference.scoring import Tally
from chargpt.model import GPT, GPTConfig
from chargpt.settings import Settings
from chargpt.tasks.counting import count_parameters
from chargpt.training.losses import count_targets, token_loss

log = logging.getLogger(__name__)

Vocabulary = dict[str, Tokenizer]  # "target" is what the model predicts; pairs add "source"
MOST_HASHES = 50_000
SPLIT_SEED = 0  # not the run's seed: runs that are compared must hold out the same items


class Task(ABC):
    data_hint = "with a text file or a folder"
    unit = "chars"  # what the speed is counted in
    dataset_class = Dataset

    vocabulary: Vocabulary
    fingerprint: str  # of the data, to notice a change on resuming
    summary: str  # the data in one line
    longest: int  # positions in the longest example
    validation_size: int  # targets in the whole validation split
    mark_id: int | None = None  # in a list, the id that starts an item and ends it
    training_size = 0  # and in the training split; 0 where they are not counted
    examples: float = math.inf  # in one pass over the training split
    held_out_size, held_out_unit = 0, "items"  # of the validation split, with its copies
    left_out: Sequence[Span] = ()  # those copies of training text, which are not scored
    seen = False  # so little of the split is new to the model that all of it is scored

    def __new__(cls, settings: Settings | None = None, *_: Any, **__: Any) -> Self:
        return super().__new__(as_it_began(cls, settings))

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        self.settings = settings

    def with_settings(self, settings: Settings) -> Self:
        """A task for another model, batch or budget, without reading the files again."""
        task = copy(self)
        task._take(settings)
        return task

    @property
    def steps_per_pass(self) -> float:
        return self.examples / self.settings.examples_per_step

    def rows(self, step: int, progress: float) -> Tensor:
        """[B, T + 1]: a whole step's texts, for a GPT. Short ones are padded with IGNORE."""
        raise UserError(f"Task {self.settings.task} has no windows of text.")

    def batch(self, step: int, progress: float) -> Batch:
        """A whole step's examples."""
        return one_place_on(self.rows(step, progress))

    @abstractmethod
    def validation(self, most: int = 0) -> Iterator[Batch]:
        """The validation split, or a fixed subset with about `most` targets."""

    def passage(self, tokens: int) -> Batch:
        """About this much of the validation split, to show."""
        return next(self.validation(tokens))

    def sample(self, model: Any) -> str | None:
        return None

    def final_metrics(self, model: Any) -> dict[str, float]:
        return {}

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """What the model predicts, as one run of at most `most` ids from each split."""
        raise UserError(f"Task {self.settings.task} has no tokens.")

    def held_out_ids(self) -> Iterable[Ids]:
        """For a GPT: each passage or item of the validation split."""
        raise UserError(f"Task {self.settings.task} is not for a GPT.")

    def keepsakes(self) -> dict[str, Tensor]:
        """What a checkpoint must hold of the data, besides its vocabulary."""
        return {
            "left_out": torch.tensor(self.left_out, dtype=torch.int64).view(-1, 2),
            "seen": torch.tensor([int(self.seen)]),
        }

    def real_positions(self, batch: Batch, layer: str) -> Tensor:
        """[B, T]: True where the named layer works on something other than padding."""
        return batch[1] != IGNORE

    @staticmethod
    def build_model(settings: Settings, vocabulary: Vocabulary) -> nn.Module:
        return GPT(settings.model_config(GPTConfig, vocab_size=vocabulary["target"].vocab_size))

    @classmethod
    def least_parameters(cls, settings: Settings, vocab_size: int) -> int:
        """Asked of the real model. A pair's source vocabulary is left out."""
        sizes = {"source": 1, "target": max(1, vocab_size)}
        blank: Vocabulary = {side: MissingTokenizer([""] * size) for side, size in sizes.items()}
        return count_parameters(lambda: cls.build_model(settings, blank))

    @staticmethod
    def trial_inputs(settings: Settings, vocabulary: Vocabulary) -> tuple[Tensor, ...]:
        """Arguments for the model that hold nothing of the data."""
        return (trial_ids(settings, vocabulary["target"]),)

    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return token_loss(outputs, targets)

    @property
    def baseline(self) -> tuple[str, float]:
        """The loss of knowing nothing, and its name."""
        return "ln(vocab)", math.log(self.vocab_size)

    @cached_property
    def baselines(self) -> dict[str, float]:
        """That, and the losses of counting single tokens and pairs."""
        counted = (
            ngram_losses(*self.target_ids(MOST_CORPUS_TOKENS), self.vocab_size)
            if self.vocabulary
            else {}
        )
        return dict([self.baseline]) | counted

    @property
    def vocab_size(self) -> int:
        return vocab_size(self.vocabulary)

    @cached_property
    def characters_per_token(self) -> float:
        """Of the targets in the validation split."""
        if not self.vocabulary or self.vocabulary["target"].kind == "char":
            return 1.0
        tally = Tally(self.vocabulary["target"], self.mark_id)
        tokens = sum(count_targets(targets) for _, targets in tally.counting(self.validation()))
        return max(1, tally.characters) / tokens

    @classmethod
    def datasets(cls, settings: Settings) -> list[Dataset]:
        """The files of `data`, and then those of `val_data` if it has any."""
        if not settings.data:
            raise UserError(f"This config has no corpus of its own. Pass --data {cls.data_hint}.")
        return as_it_began(cls, settings)._open(settings)

    @classmethod
    def _open(cls, settings: Settings) -> list[Dataset]:
        if not settings.val_data:
            return [cls.dataset_class(settings.data, settings.reading)]
        held_out = cls.dataset_class(settings.val_data, settings.reading)
        paths = [source.path for source in held_out.sources]
        return [cls.dataset_class(settings.data, settings.reading, paths), held_out]

    @staticmethod
    def read_out(dataset: Dataset) -> Iterator[str]:
        """All that is read, with a line break after each document."""
        text = "\n"
        for text in dataset.chunks():
            yield text
        yield "" if text.endswith("\n") else "\n"

    def excerpts(self, tokens: int) -> list[str]:
        """The start of the training split, and of the validation split."""
        return [self.vocabulary["target"].decode(ids) for ids in self.target_ids(tokens)]

    def copy_finder(self) -> CopyFinder:
        """For what a sample has from the training split."""
        train, _ = self.target_ids(MOST_CORPUS_TOKENS)
        return CopyFinder(self.vocabulary["target"].decode(train[:].tolist()), self._known_items())

    def training_text(self) -> CodedText:
        return CodedText.of("")

    def overlap_with(self, trained: "Task") -> Overlap:
        """What of the validation split is in the training split of that task, or of this."""
        return Overlap([], 0.0)

    def overlap_with_stored(self, kept: dict[str, Tensor]) -> Overlap:
        """The same for a corpus that is not at hand, from its hashes."""
        return Overlap([], 0.0)

    def text_hashes(self) -> dict[str, Tensor]:
        """So that a later run can know the training text, when its file has moved or grown."""
        if len(text := self.training_text()) > MOST_CORPUS_TOKENS:
            return {}
        one_in = 4 + len(text) // MOST_HASHES
        hashes = torch.from_numpy(stored_hashes(text, one_in))
        return {"text_hashes": hashes, "text_hashes_one_in": torch.tensor([one_in])}

    def leaving_out(self, copies: Sequence[Span], seen: bool = False) -> Self:
        task = copy(self)
        task.left_out, task.seen = copies, seen
        if copies:
            task._drop(copies)
        return task

    @property
    def held_out(self) -> dict[str, Any]:
        """For the log. Two losses are of the same text if their digests are equal."""
        return {
            "digest": self._validation_digest(),
            "left_out": size_of(self.left_out),
            "of": self.held_out_size,
            "unit": self.held_out_unit,
            "seen": self.seen,
        }

    def _drop(self, copies: Sequence[Span]) -> None:
        raise UserError(f"Task {self.settings.task} has no text to leave out.")

    def _validation_digest(self) -> str:
        return fingerprint_of([self.summary])

    def _known_items(self) -> list[str]:
        return []

    def _take(self, settings: Settings) -> None:
        """Only for a task that nobody holds yet."""
        self.settings = settings

    def _read(self) -> list[Dataset]:
        datasets = self.datasets(self.settings)
        for dataset in datasets:
            dataset.announce()
        return datasets

    def _split(
        self, parts: list[list[Item]], key: Callable[[Item], Hashable], what: str
    ) -> tuple[list[list[Item]], list[list[Item]]]:
        """Groups to train and to validate on. Items with one key form a group, on one side only.

        `parts` is the data alone, or the data and the validation data.
        """
        grouped: list[dict[Hashable, list[Item]]] = [{} for _ in parts]
        for groups, items in zip(grouped, parts, strict=True):
            for item in items:
                groups.setdefault(key(item), []).append(item)
        if len(parts) == 1:
            return self._hold_out(list(grouped[0].values()), what)
        given, held_out = grouped
        train = [group for name, group in given.items() if name not in held_out]
        if not train or not held_out:
            raise UserError(f"--data and --val-data each need {what} that the other lacks.")
        if both := len(given) - len(train):
            log.warning(f"{both:,} {what} are in --val-data too, so they are not trained on.")
        return train, list(held_out.values())

    def _hold_out(self, items: Sequence[Item], what: str) -> tuple[list[Item], list[Item]]:
        """A random split into training and validation items."""
        if len(items) < 2:
            raise UserError(
                f"The data has {len(items)} {what}; training and validation need one each. "
                f"Pass --data {self.data_hint}."
            )
        held = min(len(items) - 1, max(1, round(len(items) * self.settings.val_fraction)))
        held = min(held, self.settings.val_items or held)
        shuffled = [items[i] for i in np.random.default_rng(SPLIT_SEED).permutation(len(items))]
        return shuffled[held:], shuffled[:held]

    def _subset(self, items: list[Item], most: int) -> list[Item]:
        return spread(items, len(items) * most // self.validation_size) if most else items


def stored_copies(kept: dict[str, Tensor], text: CodedText) -> Overlap:
    if "text_hashes" in kept:
        one_in = int(kept["text_hashes_one_in"])
        return find_stored_copies(kept["text_hashes"].numpy(), text, one_in)
    if "passage_hashes" in kept:  # the starter's, which are public
        return find_stored_copies(kept["passage_hashes"].numpy(), text)
    return Overlap([], 0.0)


def vocab_size(vocabulary: Vocabulary) -> int:
    return vocabulary["target"].vocab_size if vocabulary else 0


def trial_ids(settings: Settings, tokenizer: Tokenizer) -> Tensor:
    shape = (1, settings.block_size)
    return torch.from_numpy(np.random.default_rng(0).integers(tokenizer.vocab_size, size=shape))


def grow(known: Tokenizer | None, kind: str, tokens: Iterable[str]) -> Tokenizer:
    return (known or TOKENIZERS[kind]([])).extended(tokens)


def fingerprint_of(items: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(items).encode()).hexdigest()
