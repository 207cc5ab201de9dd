"""Trained models, ready to use from Python: what `chargpt.load` returns."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from chargpt import limits
from chargpt.compat.migrations import corrections_since
from chargpt.corpus.batches import Batch, in_groups, next_token_batch, scoring_windows
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.readers.source import Pair
from chargpt.corpus.reading import normalise, split_at
from chargpt.corpus.tokenizers import Tokenizer, name_tokens
from chargpt.errors import UserError
from chargpt.inference.attention import attention_of
from chargpt.inference.beam import translate_ids
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import stream_text
from chargpt.inference.scoring import Score, Tally
from chargpt.monitor.progress import with_progress
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import find_checkpoint
from chargpt.storage.reference_outputs import disagreement
from chargpt.tasks import TASKS, load_task
from chargpt.tasks.base import SCORING_TOKENS, Task
from chargpt.tasks.lines import boundary_of, item_hashes
from chargpt.tasks.pairs import (
    PairsTask,
    fitting_pairs,
    scoring_batches,
    translation_errors,
    without_stress,
)
from chargpt.training.devices import choose_device
from chargpt.training.evaluation import mean_loss


class LoadedModel:
    """What every kind of trained model has: `model`, `settings`, and a split to score."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path, self.checkpoint, self.settings = path, checkpoint, checkpoint.settings
        self.model = checkpoint.build_model()

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.vocabulary["target"]

    @cached_property
    def is_of_other_code(self) -> bool:
        """Whether today's model.py makes other logits of these weights than their own did."""
        return bool(self.checkpoint.witness and disagreement(self.model, self.checkpoint.witness))

    def training_task(self) -> Task:
        """The data that the model was trained on, if it is still there and unchanged."""
        cure = "Pass --data to score another file."
        if "fingerprint" not in self.checkpoint.state:
            raise UserError(f"{self.path} was imported, so it has no validation split. {cure}")
        try:
            task = load_task(self.settings, self.checkpoint.vocabulary)
        except UserError as error:
            raise UserError(f"The model's own corpus can't be read: {error}") from None
        if task.fingerprint != self.checkpoint.state["fingerprint"]:
            names, since = ", ".join(self.settings.data), corrections_since(self.settings)
            raise UserError(f"The text of {names} has changed since training.{since} {cure}")
        return task

    def score_validation(self) -> Score:
        return self._score(with_progress(self.training_task().validation()))

    def score_files(self, paths: Sequence[str], encoding: str = "auto") -> Score:
        raise UserError("This model reads no files. Leave out --data.")

    def _dataset(self, paths: Sequence[str], encoding: str, given: dict[str, Any]) -> Dataset:
        """Files are read as the model's own were, unless `given` says otherwise."""
        usual: dict[str, Any] = {"encoding": encoding, "header": "auto"}
        if given.get("raw") or given.get("column"):  # each rules the other out
            usual |= {"raw": False, "column": ()}
        reading = replace(self.settings, **usual | given).reading
        dataset = Dataset(list(map(str, paths)), replace(reading, strict="column" in given))
        what, cure = f"{dataset.name} has {{}} bytes to score", "Score a part of it."
        limits.require_at_most(limits.SCORED_BYTES, dataset.size, what, cure)
        dataset.announce()
        dataset.drop_unreadable()
        return dataset

    def _score(self, batches: Iterable[Batch], unknown: Iterable[str] = ()) -> Score:
        tally = Tally(self.tokenizer)
        loss, tokens = mean_loss(self.model, Task.loss, tally.counting(batches))
        unknown = dict(Counter(unknown).most_common())
        return Score(loss, tokens, unknown, characters=tally.characters)


class PointsModel(LoadedModel):
    """A Transformer over generated sets of points. Call its `model` on your own."""

    def _score(self, batches: Iterable[Batch], unknown: Iterable[str] = ()) -> Score:
        return Score(*mean_loss(self.model, TASKS["points"].loss, batches))


class LanguageModel(LoadedModel):
    """A GPT of running text.

    Options for sampling: `temperature`, `top_k`, `top_p`, `min_p`, `stop`, `seed` and `cache`.
    """

    def __new__(
        cls, path: Path | None = None, checkpoint: Checkpoint | None = None, *_: Any, **__: Any
    ) -> Self:
        """A list's checkpoint gives a ListModel, even where this class is called by name."""
        kind: Any = KINDS[checkpoint.settings.task] if checkpoint else cls
        return super().__new__(kind if issubclass(kind, cls) else cls)

    def generate(self, prompt: str = "", max_new_tokens: int = 500, **options: Any) -> str:
        """The text that follows the prompt."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(self, prompt: str = "", max_new_tokens: int = 500, **options: Any) -> Iterator[str]:
        steps = self.stream_batch(prompt, 1, max_new_tokens, **options)
        return (piece for (piece,) in steps if piece)

    def stream_batch(
        self,
        prompt: str,
        num_samples: int,
        max_new_tokens: int = 500,
        *,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        cache: bool = True,
        **sampling: Any,
    ) -> Iterator[list[str]]:
        """At each step, a list of the next piece of every sample."""
        prompt, stops = self._framed(prompt, [stop] if isinstance(stop, str) else list(stop))
        return stream_text(
            self.model,
            self.tokenizer,
            prompt,
            max_new_tokens,
            Sampling(**sampling),
            num_samples=num_samples,
            stop=stops,
            seed=seed,
            cache=cache,
        )

    def attention(self, text: str) -> torch.Tensor:
        """[layers that attend, heads, T, T]: how much each token (row) looks at each (column).

        For a list, the first token is the mark that starts an item.
        """
        ids, most = self.tokenizer.encode(self._framed(text, [])[0]), self.settings.block_size
        if not 1 <= len(ids) <= most:
            raise UserError(f"This model attends over 1 to {most} tokens, not {len(ids):,}.")
        return attention_of(self.model, ids)

    def is_new(self, items: Sequence[str]) -> list[bool]:
        """For a model of a list: which of these items its file did not have."""
        if "item_hashes" not in self.checkpoint.data:
            raise UserError("Only a model of a list knows which items it has seen.")
        hashes = item_hashes(normalise(item).strip() for item in items)
        return (~torch.isin(hashes, self.checkpoint.data["item_hashes"])).tolist()

    def score(self, text: str) -> Score:
        """The loss on a text, measured as validation is. Unknown characters are left out."""
        return self._score_passages([text])

    def score_files(self, paths: Sequence[str], encoding: str = "auto", **reading: Any) -> Score:
        """`reading` is any of `column`, `header`, `separator` and `raw`."""
        dataset = self._dataset(paths, encoding, reading)
        cure = "Score a part of it."
        return self.score(
            "".join(limits.bounded(dataset.chunks(), limits.SCORED_BYTES, dataset.name, cure))
        )

    def copied_share(self, texts: Sequence[str]) -> float:
        """How much of these samples lies in long stretches that the training text has too."""
        return self.training_task().copy_finder().share(texts)

    def _score_passages(self, passages: list[str]) -> Score:
        tokenizer, block_size = self.tokenizer, self.settings.block_size
        unknown = [token for passage in passages for token in tokenizer.unknown(passage)]
        encoded = (tokenizer.encode(passage, skip_unknown=True) for passage in passages)
        windows = [w for ids in encoded for w in scoring_windows(np.array(ids), block_size)]
        if not windows:
            left_out = f" It has no {name_tokens(unknown)}." if unknown else ""
            raise UserError(f"Scoring needs 2 characters that the model knows.{left_out}")
        groups = list(in_groups(windows, max(1, SCORING_TOKENS // block_size)))
        return self._score(map(next_token_batch, with_progress(groups)), unknown)

    def _framed(self, prompt: str, stops: list[str]) -> tuple[str, list[str]]:
        return prompt, stops


class ListModel(LanguageModel):
    """A GPT of a list. Each sample is one item, and a text is scored item by item."""

    def score(self, text: str) -> Score:
        separator = self.settings.separator or boundary_of(self.tokenizer)
        return self._score_items(split_at(normalise(text), separator))

    def score_files(self, paths: Sequence[str], encoding: str = "auto", **reading: Any) -> Score:
        return self._score_items(self._dataset(paths, encoding, reading).items())

    def _score_items(self, items: Iterable[str]) -> Score:
        mark = boundary_of(self.tokenizer)
        return self._score_passages([f"{mark}{item}{mark}" for item in items])

    def _framed(self, prompt: str, stops: list[str]) -> tuple[str, list[str]]:
        mark = boundary_of(self.tokenizer)
        return f"{mark}{prompt}", [*stops, mark]


class Translator(LoadedModel):
    """An encoder-decoder of source-target pairs."""

    @property
    def source_tokenizer(self) -> Tokenizer:
        return self.checkpoint.vocabulary["source"]

    def generate(self, prompt: str, max_new_tokens: int | None = None, beam_size: int = 1) -> str:
        return self.translate([prompt], beam_size, max_new_tokens)[0]

    def translate(
        self,
        sources: Sequence[str],
        beam_size: int = 1,
        max_new_tokens: int | None = None,
        cache: bool = True,
    ) -> list[str]:
        """One output for each source; a blank source gives a blank one."""
        encoded = [self._encode_source(text, line) for line, text in enumerate(sources, 1)]
        not_blank = [ids for ids in encoded if ids]
        outputs = iter(translate_ids(self.model, not_blank, beam_size, max_new_tokens, cache))
        return [self.tokenizer.decode(next(outputs)) if ids else "" for ids in encoded]

    def score(self, pairs: Iterable[tuple[str, str]], beam_size: int = 1) -> Score:
        """The loss on the targets, with `exact_match` and `token_error_rate` in `.extra`."""
        vocabulary, given = self.checkpoint.vocabulary, [Pair(*map(normalise, p)) for p in pairs]
        kept = fitting_pairs(given, vocabulary, self.settings.block_size)
        unknown = [
            token
            for source, target in kept
            for token in self.source_tokenizer.unknown(source) + self.tokenizer.unknown(target)
        ]
        errors = translation_errors(self.model, kept, vocabulary, beam_size)
        return replace(self._score(scoring_batches(kept, vocabulary), unknown), extra=errors)

    def score_validation(self, beam_size: int = 1) -> Score:
        task = self.training_task()
        assert isinstance(task, PairsTask)
        return self.score(task.val_pairs, beam_size)

    def score_files(
        self, paths: Sequence[str], encoding: str = "auto", beam_size: int = 1, **reading: Any
    ) -> Score:
        pairs = self._dataset(paths, encoding, reading).pairs()
        return self.score(without_stress(pairs) if self.settings.strip_stress else pairs, beam_size)

    def _encode_source(self, text: str, line: int) -> list[int]:
        try:
            ids = self.source_tokenizer.encode(text.strip())
        except UserError as error:
            raise UserError(f"Source on line {line}: {error}") from None
        if len(ids) >= self.settings.block_size:
            raise UserError(
                f"The source on line {line} has {len(ids)} tokens, and this model takes at most "
                f"{self.settings.block_size - 1}. Shorten or split it."
            )
        return ids


KINDS: dict[str, type[LanguageModel | Translator | PointsModel]] = {
    "text": LanguageModel,
    "lines": ListModel,
    "pairs": Translator,
    "points": PointsModel,
}


def load(
    checkpoint: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> LanguageModel | Translator | PointsModel:
    """Open a checkpoint file, a run folder's best checkpoint, or by default the newest run's."""
    path = find_checkpoint(checkpoint)
    stored = load_checkpoint(path)
    loaded = KINDS[stored.settings.task](path, stored)
    loaded.model.to(dtype).to(choose_device(str(device), dtype))
    return loaded
