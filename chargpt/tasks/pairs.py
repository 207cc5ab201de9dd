"""Source-target pairs, for the encoder-decoder."""

import datetime
import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from chargpt.architectures.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from chargpt.corpus.batches import (
    EOS,
    IGNORE,
    SCORING_TOKENS,
    Batch,
    Epochs,
    Span,
    evenly_spaced,
    in_groups,
    pair_batch,
)
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.readers.source import Pair
from chargpt.corpus.tokenizers import TOKENIZERS, Vocabulary
from chargpt.errors import UserError
from chargpt.inference.beam import translate_ids
from chargpt.inference.scoring import error_rates
from chargpt.settings import Settings
from chargpt.tasks.base import GetBatch, Recipe, Task, fingerprint_of, grow
from chargpt.tasks.copies import Overlap, alike_items, item_overlap, outside
from chargpt.training.train_state import Loss

log = logging.getLogger(__name__)


FINAL_PAIRS = 1000  # translated when training ends; `chargpt eval` does them all


def without_stress(pairs: list[Pair]) -> list[Pair]:
    return [Pair(source, re.sub(r"(?<=\S)\d(?!\S)", "", target)) for source, target in pairs]


def fitting_pairs(pairs: list[Pair], vocabulary: Vocabulary, block_size: int) -> list[Pair]:
    source, target = vocabulary["source"], vocabulary["target"]
    needs = [1 + max(len(source.split(a)), len(target.split(b))) for a, b in pairs]
    fitting = [pair for pair, need in zip(pairs, needs, strict=True) if need <= block_size]
    if len(fitting) < len(pairs):
        message = (
            f"{len(pairs) - len(fitting):,} of {len(pairs):,} pairs are too long for block_size "
            f"{block_size}; training with --block-size {max(needs)} would hold them all."
        )
        if not fitting:
            raise UserError(message)
        log.warning(f"{message} They are left out.")
    return fitting


def scoring_batches(pairs: Sequence[Pair], vocabulary: Vocabulary) -> Iterator[Batch]:
    encoded = sorted(_encode(pairs, vocabulary), key=lambda pair: len(pair[0]))
    longest = max(len(source) + len(target) for source, target in encoded)
    return map(pair_batch, in_groups(encoded, max(1, 4 * SCORING_TOKENS // (longest + 1))))


def translation_errors(
    model: EncoderDecoder, pairs: Sequence[Pair], vocabulary: Vocabulary, beam_size: int = 1
) -> dict[str, float]:
    source, target = vocabulary["source"], vocabulary["target"]
    references = defaultdict(list)
    for pair in pairs:
        references[pair.source].append(target.split(pair.target))
    sources = [source.encode(text, skip_unknown=True) for text in references]
    outputs = [target.split(target.decode(ids)) for ids in translate_ids(model, sources, beam_size)]
    return error_rates(outputs, list(references.values()))


def _encode(pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[tuple[list[int], list[int]]]:
    source, target = vocabulary["source"], vocabulary["target"]
    return [
        (source.encode(a, skip_unknown=True), target.encode(b, skip_unknown=True)) for a, b in pairs
    ]


class PairsTask(Task):
    data_hint = "with a TSV or CSV file of pairs, or a pronouncing dictionary such as cmudict.dict"
    unit, held_out_unit = "tokens", "sources"
    _val_groups: list[list[Pair]]  # the pairs of one source, or of one date

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        super().__init__(settings, known)
        generated = settings.data == (DATES,)
        if generated and settings.val_data:
            raise UserError(f"{DATES} makes its own validation split. Leave out --val-data.")
        parts = [date_pairs()] if generated else [dataset.pairs() for dataset in self._read()]
        if settings.strip_stress and not generated:
            parts = [without_stress(part) for part in parts]
        self.fingerprint = fingerprint_of(parts if settings.val_data else parts[0])
        pairs = [pair for part in parts for pair in part]
        self.vocabulary = {}
        for side, kind in (("source", settings.tokenizer), ("target", settings.target_tokenizer)):
            split = TOKENIZERS[kind]([]).split
            tokens = {token for pair in pairs for token in split(getattr(pair, side))}
            self.vocabulary[side] = grow(known.get(side), kind, {"", *tokens})  # "" is EOS

        def group_of(pair: Pair) -> str:
            """A date is held out in every spelling; other sources with all of their targets."""
            return pair.target if generated else " ".join(pair.source.split())

        parts = [fitting_pairs(part, self.vocabulary, settings.block_size) for part in parts]
        self.too_long = len(pairs) - sum(map(len, parts))
        train, self._val_groups = self._split(parts, group_of, "distinct sources")
        self.train_pairs = [pair for group in train for pair in group]
        self.examples = len(self.train_pairs)
        self.held_out_size = len(self._val_groups)
        self._drop([])

        self._encoded = _encode(self.train_pairs, self.vocabulary)
        self._lengths = np.array([len(source) + len(target) for source, target in self._encoded])
        self.epochs = Epochs(len(self._encoded), settings.seed)
        self.longest = int(self._lengths.max()) + 2
        self.summary = (
            f"{len(self.train_pairs) + len(self.val_pairs):,} pairs ({len(self.train_pairs):,} to "
            f"train on, {len(self.val_pairs):,} to validate), like {pairs[0].source[:40]!r} -> "
            f"{pairs[0].target[:40]!r}"
        )

    def objective(self, recipe: Recipe) -> tuple[GetBatch, Loss]:
        return lambda _, step, __: self.batch(step), recipe.get_loss

    def batch(self, step: int) -> Batch:
        chosen = self.epochs.take_similar(step, self.examples_per_step, self._lengths)
        return pair_batch([self._encoded[index] for index in chosen])

    def validation(self, most: int = 0) -> Iterator[Batch]:
        return scoring_batches(self._subset(self.val_pairs, most), self.vocabulary)

    def sample(self, model: EncoderDecoder) -> str:
        sources = [group[0].source for group in self._val_groups[:3]]
        ids = [self.vocabulary["source"].encode(source) for source in sources]
        outputs = translate_ids(model, ids, most=min(self.settings.sample_tokens, self.longest))
        return "\n".join(
            f"{source} -> {self.vocabulary['target'].decode(output)}"
            for source, output in zip(sources, outputs, strict=True)
        )

    def final_metrics(self, model: EncoderDecoder) -> dict[str, float]:
        share = len(self._val_groups) * FINAL_PAIRS // len(self.val_pairs)
        pairs = [pair for group in evenly_spaced(self._val_groups, share) for pair in group]
        return translation_errors(model, pairs, self.vocabulary)

    def target_ids(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        train, validation = (
            np.array([EOS, *(i for _, target in pairs for i in (*target, EOS))][:most])
            for pairs in (self._encoded, _encode(self.val_pairs, self.vocabulary))
        )
        return train, validation

    def overlap_with(self, trained: Task) -> Overlap:
        theirs = trained.train_pairs if isinstance(trained, PairsTask) else []
        is_copy = alike_items(map("\0".join, theirs), list(map("\0".join, self.val_pairs)))
        firsts = np.cumsum([0, *map(len, self._val_groups[:-1])])
        return item_overlap(np.logical_or.reduceat(is_copy, firsts))

    def _drop(self, copies: Sequence[Span]) -> None:
        self._val_groups, split = outside(self._val_groups, copies), self.vocabulary["target"].split
        self.val_pairs = [pair for group in self._val_groups for pair in group]
        self.validation_size = sum(len(split(pair.target)) + 1 for pair in self.val_pairs)

    def _validation_digest(self) -> str:
        return fingerprint_of(sorted(self.val_pairs))

    def excerpts(self, tokens: int) -> list[str]:
        splits = self.train_pairs, self.val_pairs
        return ["\n".join(map(" -> ".join, pairs[:5]))[:tokens] for pairs in splits]

    @staticmethod
    def read_out(dataset: Dataset) -> Iterator[str]:
        return (f"{source}\t{target}\n" for source, target in dataset.pairs())

    def real_positions(self, batch: Batch, layer: str) -> Tensor:
        (_, _, source_valid), targets = batch
        return source_valid if layer.startswith("encoder") else targets != IGNORE

    @staticmethod
    def build_model(settings: Settings, vocabulary: Vocabulary) -> EncoderDecoder:
        sizes = {
            "source_vocab_size": vocabulary["source"].vocab_size,
            "vocab_size": vocabulary["target"].vocab_size,
        }
        return EncoderDecoder(settings.model_config(EncoderDecoderConfig, **sizes))


# A generated task that is easy to judge by eye: dates in many spellings, to ISO form --------------

DATES = "builtin:dates"
FIRST_DAY, LAST_DAY = datetime.date(1900, 1, 1), datetime.date(2099, 12, 31)
DATE_COUNT, SPELLINGS_PER_DATE = 20_000, 2
# Written out, because strftime's names follow the locale.
MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def spellings(date: datetime.date) -> list[str]:
    year, day = date.year, date.day
    month, weekday = MONTHS[date.month - 1], WEEKDAYS[date.weekday()]
    ordinal = f"{day}{'th' if 10 < day < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(day % 10, 'th')}"
    return [
        f"{month} {day}, {year}",
        f"{day} {month} {year}",
        f"{month[:3]} {day}, {year}",
        f"{day} {month[:3].lower()} {year}",
        f"{day:02}-{month[:3].upper()}-{year}",
        f"{month} {ordinal}, {year}",
        f"the {ordinal} of {month} {year}",
        f"{weekday}, {month} {day}, {year}",
        f"{weekday[:3]} {day} {month[:3]} {year}",
        f"{date.month}/{day}/{year}",  # slashes put the month first, dots the day
        f"{day:02}.{date.month:02}.{year}",
        f"{year}/{date.month}/{day}",
    ]


def date_pairs() -> list[Pair]:
    generator = random.Random(0)
    days = generator.sample(range(FIRST_DAY.toordinal(), LAST_DAY.toordinal() + 1), DATE_COUNT)
    return [
        Pair(spelling, date.isoformat())
        for date in map(datetime.date.fromordinal, days)
        for spelling in generator.sample(spellings(date), SPELLINGS_PER_DATE)
    ]
