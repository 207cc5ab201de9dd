"""Running text: predict each character from those before it."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from chargpt.corpus.batches import (
    SCORING_TOKENS,
    Batch,
    Ids,
    Span,
    Windows,
    divided,
    in_groups,
    next_token_batch,
    scoring_windows,
    spread_documents,
    spread_passages,
)
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.locations import describe
from chargpt.corpus.stream import CodedText, Stream, load_stream
from chargpt.corpus.tokenizers import TOKENIZERS, Tokenizer, Vocabulary
from chargpt.errors import UserError
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import is_of_a_pretrained_model, joined, stream_text
from chargpt.inference.scoring import Passage
from chargpt.model import GPT
from chargpt.settings import Settings
from chargpt.storage.folders import STARTER
from chargpt.tasks.base import Task, fingerprint_of, stored_copies
from chargpt.tasks.copies import MOST_CORPUS_TOKENS, Overlap, find_copies, within

LONGER_SAMPLE = 400  # characters
OPENING, OPENING_SUBWORDS = 1024, 64


def needs_an_opening(settings: Settings, tokenizer: Tokenizer) -> bool:
    """A model that has learnt from all kinds of text writes any of them, if it has no context."""
    return settings.init_from == STARTER or is_of_a_pretrained_model(tokenizer)


class TextTask(Task):
    """The text is split as characters, so that every tokenizer is scored on the same part."""

    held_out_unit = "characters"
    train_ids: Ids
    val_ids: Ids
    _texts: tuple[CodedText, CodedText]  # the two splits, before they are cut into tokens
    _held: list[Span]  # where the validation split lies, in the last stream

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        super().__init__(settings, known)
        datasets, self._known = self._read(), known.get("target")
        self._streams = [self._readable_stream(dataset) for dataset in datasets]
        by_document = settings.val_split == "spread" and not settings.val_data
        ends = np.fromiter(datasets[0].document_lengths() if by_document else (), np.int64).cumsum()
        self._document_ends = ends.clip(
            max=len(self._streams[0].ids)
        )  # the last may lack its break
        self._encode()
        self._take(settings)

    def _take(self, settings: Settings) -> None:
        other_split = settings.val_fraction != self.settings.val_fraction
        super()._take(settings)
        if other_split:
            self._encode()
        self._check_length()
        self.longest, self.validation_size = settings.block_size, len(self.val_ids) - 1
        if self._any_length_will_do:
            share = max(1, settings.batch_tokens // self.processes)
            room = self.longest if settings.batch_size else share
            self.longest = min(self.longest, room, max(1, len(self.train_ids) // 4))
        self._windows = Windows(self.train_ids, self.longest, settings.seed)
        self.examples, self.training_size = self._windows.epochs.count, len(self.train_ids)
        self.summary = (
            f"{len(self.train_ids) + len(self.val_ids):,} {self.tokenizer.unit}s "
            f"({len(self.train_ids):,} to train on, {len(self.val_ids):,} to validate)"
        )

    def windows(self, step: int, progress: float) -> Tensor:
        size, length = self.examples_per_step, self.longest
        rows = torch.from_numpy(self._windows.take(step * size, size).astype(np.int64))
        if progress < self.settings.short_context_fraction and length % 4 == 0:
            # Early on the model uses little context, and attention over less costs less.
            return rows.unfold(1, length // 4 + 1, length // 4).flatten(0, 1)
        return rows

    def validation(self, most: int = 0) -> Iterator[Batch]:
        block_size = self.settings.block_size
        windows = scoring_windows(self.val_ids, block_size, most)
        return map(next_token_batch, in_groups(windows, max(1, SCORING_TOKENS // block_size)))

    def passage(self, tokens: int) -> Batch:
        return next(self.validation())  # not a subset, whose windows don't follow one another

    def sample(self, model: GPT, length: int = 0) -> str:
        length, seed = length or self.settings.sample_tokens, self.settings.seed
        prompt = self.opening() if needs_an_opening(self.settings, self.tokenizer) else ""
        return joined(stream_text(model, self.tokenizer, prompt, length, Sampling(), seed=seed))[0]

    def opening(self) -> str:
        """Some held-out text, to stand in for a prompt."""
        ids = self.val_ids[: OPENING_SUBWORDS if self.tokenizer.kind == "bpe" else OPENING]
        start = self.tokenizer.decode(ids.tolist())
        return start[: start.rfind("\n", len(start) // 2) + 1] or start

    def longer_sample(self, model: GPT) -> tuple[str, str]:
        text = self.sample(model, math.ceil(LONGER_SAMPLE / self.characters_per_token))
        share = self.copy_finder().share([text])
        return text, f"{share:.0%} of this sample is copied from the training text."

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        return self.train_ids[:most], self.val_ids[:most]

    def held_out_passages(self) -> list[Passage]:
        return [Passage(self.val_ids)]

    def training_text(self) -> CodedText:
        return self._texts[0]

    def overlap_with(self, trained: Task) -> Overlap:
        return find_copies(trained.training_text(), self._texts[1])

    def overlap_with_stored(self, kept: dict[str, Tensor]) -> Overlap:
        stream = self._streams[-1]
        if len(stream.ids) > MOST_CORPUS_TOKENS:
            return stored_copies(kept, self._texts[1])
        # The hashes are too few to know a short part by, but they know the text around it.
        copies = stored_copies(kept, CodedText(stream.ids, stream.alphabet)).copies
        return Overlap.of(within(copies, self._held), self.held_out_size)

    def _drop(self, copies: Sequence[Span]) -> None:
        train, whole = self._texts
        self._texts = train, CodedText(divided(whole.ids, copies)[0], whole.alphabet)
        self.val_ids = self._encoder().encode_corpus(self._texts[1])
        self.validation_size = len(self.val_ids) - 1

    def _validation_digest(self) -> str:
        digest = hashlib.sha256()
        for passage in self._texts[1].passages():
            digest.update(passage.encode())
        return digest.hexdigest()

    def _readable_stream(self, dataset: Dataset) -> Stream:
        try:
            return self._stream(dataset)
        except UserError:
            if not dataset.drop_unreadable():
                raise
        return self._stream(dataset)

    def _stream(self, dataset: Dataset) -> Stream:
        return load_stream(dataset.sources, str(dataset.reading), shown=dataset.shown)

    def _encode(self) -> None:
        settings, first, last = self.settings, self._streams[0], self._streams[-1]
        train_ids, val_ids = self._divide()
        train, validation = CodedText(train_ids, first.alphabet), CodedText(val_ids, last.alphabet)
        self.tokenizer = TOKENIZERS[settings.tokenizer].learn(
            self._known, train, first.alphabet + last.alphabet, settings.vocab_size
        )
        self.vocabulary, self._texts = {"target": self.tokenizer}, (train, validation)
        self.train_ids, self.val_ids = map(self._encoder().encode_corpus, (train, validation))
        self.held_out_size = len(validation)

    def _encoder(self) -> Tokenizer:
        return self.tokenizer

    def _divide(self) -> tuple[Ids, Ids]:
        stream, fraction = self._streams[0], self.settings.val_fraction
        if self.settings.val_data:
            self.fingerprint = fingerprint_of([each.fingerprint for each in self._streams])
            self._held = [(0, len(self._streams[1].ids))]
            return stream.ids, self._streams[1].ids
        if self.settings.val_split == "spread":
            line_break = stream.alphabet.index("\n") if "\n" in stream.alphabet else None
            held = spread_documents(self._document_ends, fraction)
            held = held or spread_passages(stream.ids, line_break, fraction)
            self.fingerprint = fingerprint_of([stream.fingerprint, held])
            self._held = held
            return divided(stream.ids, held)
        self.fingerprint, cut = stream.fingerprint, int(len(stream.ids) * (1 - fraction))
        self._held = [(cut, len(stream.ids))]
        return stream.ids[:cut], stream.ids[cut:]

    @property
    def _any_length_will_do(self) -> bool:
        """Such a model treats all positions alike, so it can learn from shorter windows."""
        return self.settings.position == "rotary" and self.settings.attention_window > 0

    def _check_length(self) -> None:
        train, val, block_size = len(self.train_ids), len(self.val_ids), self.settings.block_size
        name, units = describe(self.settings.data), f"{self.tokenizer.unit}s"
        if self.settings.val_data and min(train, val) < 2:
            raise UserError(f"--data has {train} {units} and --val-data {val}; each needs 2.")
        if train + val < 4:
            size = f"has only {train + val} {units}" if train + val else "is empty (0 characters)"
            raise UserError(f"{name} {size}. Pass --data with at least a few pages of text.")
        cures = []
        if val < 2 or train < 2:
            cures, train = ["--val-fraction 0.5"], (train + val) // 2
        if train <= block_size and not self._any_length_will_do:
            cures.append(f"--block-size {max(1, train // 4)}")
        if cures:
            raise UserError(
                f"{name} is too short: its {len(self.train_ids) + val} {units} give "
                f"{len(self.train_ids)} to train on and {val} to validate, and block_size "
                f"{block_size} needs {block_size + 1} and 2. Add text, or pass {' '.join(cures)}."
            )
