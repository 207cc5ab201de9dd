"""What the training loop needs from a task."""

import hashlib
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from chargpt.corpus.batches import IGNORE, Batch, Item, Span, evenly_spaced
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.stream import CodedText
from chargpt.corpus.tokenizers import TOKENIZERS, MissingTokenizer, Tokenizer, Vocabulary
from chargpt.errors import UserError
from chargpt.inference.copying import CopyFinder
from chargpt.inference.scoring import Passage, Tally
from chargpt.model import GPT, GPTConfig
from chargpt.settings import Settings
from chargpt.tasks.copies import (
    MOST_CORPUS_TOKENS,
    Overlap,
    find_stored_copies,
    novelty,
    size_of,
    stored_hashes,
)
from chargpt.training.optimizers import MakeOptimizer
from chargpt.training.train_state import Loss, TrainState, count_targets, token_loss

log = logging.getLogger(__name__)


MOST_HASHES, NOVELTY_FROM = 50_000, 2_000_000
SPLIT_SEED = 0  # not the run's seed: runs that are compared must hold out the same items


GetBatch = Callable[["Task", int, float], Batch]  # from a step and the run's progress


class Recipe(NamedTuple):
    """What train.py hands to the package, so that its code is what runs, edits and all."""

    optimizers: Mapping[str, MakeOptimizer]
    get_batch: GetBatch
    get_loss: Loss
    train_step: Callable[[TrainState, Batch, Loss, float], Tensor]
    evaluate: Callable[[TrainState, Iterable[Batch], Loss], float]


class Task(ABC):
    """One kind of data, with its model, batches, loss, metrics and samples."""

    data_hint = "with a text file or a folder"
    unit = "chars"  # what the speed is counted in
    has_tokens = True  # and so files, bits and a perplexity
    dataset_class = Dataset

    vocabulary: Vocabulary
    fingerprint: str  # of the data, to notice a change on resuming
    summary: str  # the data in one line
    longest: int  # positions in the longest example
    validation_size: int  # targets in the whole validation split
    training_size = 0  # and in the training split; 0 where they are not counted
    eos_id: int | None = None  # in a list, it ends an item and is the BOS of the next
    mean_item_length = 0.0  # in a list
    examples: float = math.inf  # in one pass over the training split
    held_out_size, held_out_unit = 0, "items"  # of the validation split, with its copies
    left_out: Sequence[Span] = ()  # those copies of training text, which are not scored
    processes = 1  # that share a batch
    seen = False  # so little of the split is new to the model that all of it is scored

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        self.settings = settings

    def with_settings(self, settings: Settings) -> Self:
        """A task for another model, batch or budget, without reading the files again."""
        task = self._copy()
        task._take(settings)
        return task

    def shared_by(self, processes: int) -> Self:
        task = self._copy()
        task.processes = processes
        task._take(self.settings)
        return task

    @property
    def batch_size(self) -> int:
        """Short items are padded to the longest, so a few long ones count for more."""
        length = max(self.mean_item_length or self.longest, self.longest / 4)
        by_tokens = max(self.processes, round(self.settings.batch_tokens / length))
        return self.settings.batch_size or by_tokens

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.settings.gradient_accumulation_steps

    @property
    def steps_per_pass(self) -> float:
        return self.examples / self.examples_per_step

    def objective(self, recipe: Recipe) -> tuple[GetBatch, Loss]:
        """How its batches and its training loss are made. For a GPT, train.py says that."""
        return recipe.get_batch, recipe.get_loss

    def windows(self, step: int, progress: float) -> Tensor:
        """[B, T + 1]: a whole step's texts, for a GPT. Short ones are padded with IGNORE."""
        raise UserError(f"Task {self.settings.task} has no windows of text.")

    @abstractmethod
    def validation(self, most: int = 0) -> Iterator[Batch]:
        """The validation split, or a fixed subset with about `most` targets."""

    def passage(self, tokens: int) -> Batch:
        """About this much of the validation split, to show."""
        return next(self.validation(tokens))

    def sample(self, model: Any) -> str | None:
        return None

    def longer_sample(self, model: Any) -> tuple[str, str]:
        """For the end of a planned run: a sample, and a sentence on how much of it is copied."""
        raise UserError(f"Task {self.settings.task} is not for a GPT.")

    def metrics(self, model: Any, most: int = 0) -> dict[str, float]:
        """What every evaluation measures besides the loss, on what `validation` gives."""
        return {}

    def final_metrics(self, model: Any) -> dict[str, float]:
        return {}

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """What the model predicts, as one run of at most `most` ids from each split."""
        raise UserError(f"Task {self.settings.task} has no tokens.")

    def held_out_passages(self) -> list[Passage]:
        """For a GPT: each passage or item of the validation split."""
        raise UserError(f"Task {self.settings.task} is not for a GPT.")

    def checkpoint_data(self) -> dict[str, Tensor]:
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
        tokenizer = vocabulary["target"]
        starts = tokenizer.word_starts() if settings.word_rows else ()
        return GPT(
            settings.model_config(GPTConfig, vocab_size=tokenizer.vocab_size, word_starts=starts)
        )

    @classmethod
    def least_parameters(cls, settings: Settings, vocab_size: int) -> int:
        """Asked of the real model. A pair's source vocabulary is left out."""
        sizes = {"source": 1, "target": max(1, vocab_size)}
        blank: Vocabulary = {side: MissingTokenizer([""] * size) for side, size in sizes.items()}
        return count_parameters(lambda: cls.build_model(settings, blank))

    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return token_loss(outputs, targets)

    @property
    def baseline(self) -> tuple[str, float]:
        """The loss of knowing nothing, and its name."""
        return "ln(vocab)", math.log(self.vocab_size)

    @cached_property
    def baselines(self) -> dict[str, float]:
        """That, and the unigram and bigram baselines."""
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
        tally = Tally(self.vocabulary["target"], self.eos_id)
        tokens = sum(count_targets(targets) for _, targets in tally.counting(self.validation()))
        return max(1, tally.characters) / tokens

    @classmethod
    def datasets(cls, settings: Settings) -> list[Dataset]:
        """The files of `data`, and then those of `val_data` if it has any."""
        if not settings.data:
            raise UserError(f"This config has no corpus of its own. Pass --data {cls.data_hint}.")
        return cls._open(settings)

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

    def novelty(self) -> float:
        """The share of the training split, or of its start, that is not there twice."""
        return novelty(self.target_ids(NOVELTY_FROM)[0])

    def copy_finder(self) -> CopyFinder:
        """For what a sample has from the training split."""
        train, _ = self.target_ids(MOST_CORPUS_TOKENS)
        return CopyFinder(self.vocabulary["target"].decode(train[:].tolist()), self._known_items())

    def training_text(self) -> CodedText:
        return CodedText.of("")

    def texts_to_recite(self, most: int) -> tuple[list[str], list[str]]:
        """About `most` characters of the training split, and any held-out items to judge by."""
        return list(self.training_text().passages(most)), []

    def in_words(self) -> str:
        """For a page that others read: how much there is, and nothing of what."""
        return f"a text of {round(self.training_size * self.characters_per_token):,} characters"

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
        task = self._copy()
        task.left_out, task.seen = copies, seen
        if copies:
            task._drop(copies)
        return task

    @cached_property
    def held_out(self) -> dict[str, Any]:
        """For the log. Two losses are of the same text if their digests are equal."""
        return {
            "digest": self._validation_digest(),
            "left_out": size_of(self.left_out),
            "of": self.held_out_size,
            "unit": self.held_out_unit,
            "seen": self.seen,
        }

    def _copy(self) -> Self:
        task = copy(self)
        vars(task).pop("held_out", None)
        return task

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
        return evenly_spaced(items, len(items) * most // self.validation_size) if most else items


def stored_copies(kept: dict[str, Tensor], text: CodedText) -> Overlap:
    if "text_hashes" in kept:
        one_in = int(kept["text_hashes_one_in"])
        return find_stored_copies(kept["text_hashes"].numpy(), text, one_in)
    if "passage_hashes" in kept:  # the starter's, which are public
        return find_stored_copies(kept["passage_hashes"].numpy(), text)
    return Overlap([], 0.0)


def vocab_size(vocabulary: Vocabulary) -> int:
    return vocabulary["target"].vocab_size if vocabulary else 0


def grow(known: Tokenizer | None, kind: str, tokens: Iterable[str]) -> Tokenizer:
    return (known or TOKENIZERS[kind]([])).extended(tokens)


def fingerprint_of(items: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(items).encode()).hexdigest()


# Counting a model's parameters by building it with no memory, since it may be too large -----------


def count_parameters(build: Callable[[], nn.Module]) -> int:
    """If the model can't be built without values, the count is of those made until then."""
    made: list[Tensor] = []
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("meta"),
        _SkipInitialisation(),
        register_module_parameter_registration_hook(lambda _, __, weight: made.append(weight)),
    ):
        try:
            made[:] = build().parameters()
        except RuntimeError:  # it reads a value, or one of its sizes overflows
            made[:] = set(made)
    return sum(weight.numel() for weight in made)


class _SkipInitialisation(TorchFunctionMode):
    """On the meta device these import torch's compiler, which takes seconds. None sets a shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        if func is torch.randn:
            return torch.empty(*args or [kwargs["size"]])
        if func in (Tensor.mul, Tensor.mul_) and isinstance(args[1], int | float):
            return args[0]
        return func(*args, **kwargs)


# The loss that counting alone reaches: what a model has to beat -----------------------------------


def ngram_losses(train: np.ndarray, validation: np.ndarray, vocab_size: int) -> dict[str, float]:
    """Counted on the training ids, with one pseudo-count, and scored on the validation ids."""
    train, validation = train.astype(np.int64), validation.astype(np.int64)
    counts = np.bincount(train, minlength=vocab_size)
    unigram = (counts + 1) / (len(train) + vocab_size)
    pairs, pair_counts = np.unique(train[:-1] * vocab_size + train[1:], return_counts=True)
    before, after = validation[:-1], validation[1:]
    wanted = before * vocab_size + after
    found = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    seen = np.where(pairs[found] == wanted, pair_counts[found], 0)
    bigram = (seen + unigram[after]) / (counts[before] + 1)
    return {"unigram": -np.log(unigram[after]).mean(), "bigram": -np.log(bigram).mean()}
