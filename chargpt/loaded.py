"""Trained models, ready to use from Python: what `chargpt.load` returns."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from chargpt import limits
from chargpt.cli import quiet
from chargpt.corpus.batches import Batch, in_groups
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.items import eos_id_of, eos_token_of
from chargpt.corpus.readers.source import Pair
from chargpt.corpus.reading import normalise, ruled_out_by, split_at, trimmed
from chargpt.corpus.tokenizers import END_OF_TEXT, MULTILINE_EOS, Tokenizer, name_tokens
from chargpt.errors import UserError
from chargpt.formats.hub import HUB, import_pretrained
from chargpt.inference.beam import translate_ids
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, start_ids, stream_text
from chargpt.inference.inspection import attention_of, sees_the_future
from chargpt.inference.scoring import Passage, Score, Scorer, Tally, blind_guess, mean_loss
from chargpt.inference.search import Criteria, Draw, search
from chargpt.inference.stand_ins import with_stand_ins
from chargpt.migrations.checkpoints import corrections_since
from chargpt.monitor.display import with_progress
from chargpt.ownership import CORPUS
from chargpt.restoring import restore_model
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import find_checkpoint
from chargpt.storage.private import WITHHELD
from chargpt.tasks import load_task
from chargpt.tasks.answers import asked, exact_match, with_answers
from chargpt.tasks.base import Task
from chargpt.tasks.leaks import as_it_was_scored
from chargpt.tasks.lines import item_hashes
from chargpt.tasks.pairs import (
    PairsTask,
    fitting_pairs,
    scoring_batches,
    translation_errors,
    without_stress,
)
from chargpt.tasks.points import PointsTask
from chargpt.tasks.text import TextTask, needs_an_opening
from chargpt.training.hardware import choose_device
from chargpt.training.train_state import token_loss

log = logging.getLogger(__name__)

USUAL_LENGTH, LONGEST_ITEM = 500, 20_000  # tokens in a sample, unless a length is asked for
SCORED_TOGETHER = 4096  # lines of `score_each`


class LoadedModel:
    """What every kind of trained model has: `model`, `settings`, and a split to score."""

    scoring_options: tuple[str, ...] = ()  # that `score_files` and `score_validation` take

    def __init__(self, path: Path, checkpoint: Checkpoint, model: Any) -> None:
        self.path, self.checkpoint, self.settings = path, checkpoint, checkpoint.settings
        self.model = model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.vocabulary["target"]

    def training_task(self, **moved: Any) -> Task:
        """The data that the model was trained on, if it is still there and unchanged.

        `moved` is `data` or `val_data`, if that is now somewhere else.
        """
        cure = "Pass --data to score another file."
        if not (fingerprint := self.checkpoint.state.get("fingerprint")):
            raise UserError(
                f"{self.path} came without its data, so it has no validation split. {cure}"
            )
        settings = replace(self.settings, **moved)
        if WITHHELD in (*settings.data, *settings.val_data):
            raise UserError(
                f"{self.path} has no {CORPUS} beside it to say where its text is. {cure}"
            )
        try:
            task = load_task(settings, self.checkpoint.vocabulary, fingerprint)
        except UserError as error:
            raise UserError(f"The model's own corpus can't be read: {error}") from None
        if task.fingerprint != fingerprint:
            names, since = ", ".join(self.settings.data), corrections_since(self.settings)
            raise UserError(f"The text of {names} has changed since training.{since} {cure}")
        return as_it_was_scored(task, self.checkpoint)

    def score_validation(self) -> Score:
        return self._score(with_progress(self.training_task().validation()))

    def figures(self, score: Score) -> dict[str, Any]:
        """What `chargpt eval` prints."""
        return score.to_json()

    @cached_property
    def _reads_the_answer(self) -> bool:
        return sees_the_future(self.model)

    def _refuse_to_score_a_cheat(self) -> None:
        if self._reads_the_answer:
            raise UserError(
                "This model sees the token that it is asked to predict, so a loss would mean "
                "nothing. Train one without --causal false, or the edit that lets it."
            )

    def score_files(self, paths: Sequence[str], encoding: str = "auto") -> Score:
        raise UserError("This model reads no files. Leave out --data.")

    def _dataset(
        self, paths: Sequence[str], encoding: str, given: dict[str, Any], items: bool = False
    ) -> Dataset:
        """Files are read as the model's own were, unless `given` says otherwise."""
        usual: dict[str, Any] = {"encoding": encoding, "header": "auto"} | ruled_out_by(given)
        reading = replace(self.settings, **usual | given).reading
        strict = any(map(given.get, ("column", "template")))
        dataset = Dataset(
            list(map(str, paths)), replace(reading, strict=strict, items=items or reading.items)
        )
        what, cure = f"{dataset.name} has {{}} bytes to score", "Score a part of it."
        limits.require_at_most(limits.SCORED_BYTES, dataset.size, what, cure)
        dataset.announce()
        dataset.drop_unreadable()
        return dataset

    def _score(self, batches: Iterable[Batch], unknown: Iterable[str] = ()) -> Score:
        self._refuse_to_score_a_cheat()
        tally = Tally(self.tokenizer)
        loss, tokens = mean_loss(self.model, token_loss, tally.counting(batches))
        score = Score(loss, tokens, characters=tally.characters)
        return score.charged_for(unknown, self.tokenizer.vocab_size)


class PointsModel(LoadedModel):
    """A Transformer over generated sets of points. Call its `model` on your own."""

    def _score(self, batches: Iterable[Batch], unknown: Iterable[str] = ()) -> Score:
        return Score(*mean_loss(self.model, PointsTask.loss, batches))

    def figures(self, score: Score) -> dict[str, Any]:
        """A squared error has no bits or perplexity."""
        return {"loss": score.loss, "baseline_loss": self.training_task().baseline[1]}


class LanguageModel(LoadedModel):
    """A GPT of running text.

    Options for sampling are the flags of sample.py: `temperature`, `top_k`, `top_p`, `min_p`,
    `no_repeat`, `ban`, `stop`, `seed`, `cache`, `echo`, `match` and, for a list, `only_new`.
    """

    scoring_options = ("stride",)
    eos_id: int | None = None  # in a list, it ends an item and is the BOS of the next
    usual_length, longest_item = USUAL_LENGTH, 0  # in tokens

    @property
    def item_limit(self) -> int:
        """Every item that it learnt has fewer tokens than this."""
        return max(self.settings.block_size, self.longest_item)

    def generate(self, prompt: str = "", max_new_tokens: int | None = None, **options: Any) -> str:
        """The text that follows the prompt."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self, prompt: str = "", max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[str]:
        steps = self.stream_batch(prompt, 1, max_new_tokens, **options)
        return (piece for (piece,) in steps if piece)

    def samples(self, num_samples: int, prompt: str = "", **options: Any) -> list[str]:
        """What sample.py prints: each begins with the prompt, unless `echo` is False."""
        options.setdefault("echo", True)
        return joined(self.stream_batch(self.as_typed(prompt), num_samples, **options))

    def as_typed(self, prompt: str) -> str:
        """A prompt from a person, as the model will read it."""
        return with_stand_ins(prompt, self.tokenizer)

    def stream_batch(
        self,
        prompt: str,
        num_samples: int,
        max_new_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        ban: str | Sequence[str] = (),
        seed: int | None = None,
        cache: bool = True,
        echo: bool = False,
        only_new: bool = False,
        match: str | re.Pattern[str] | None = None,
        **sampling: Any,
    ) -> Iterator[list[str]]:
        """At each step, a list of the next piece of every sample.

        With `only_new` or `match` they come whole, in one step, and there may be fewer.
        """
        prompt, rules = with_stand_ins(prompt, self.tokenizer), Sampling(**sampling)
        stops = [with_stand_ins(text, self.tokenizer) for text in _listed(stop)]
        bans = list(map(self._as_banned, _listed(ban)))
        length = self.usual_length if max_new_tokens is None else max_new_tokens
        context = prompt or self._opening
        draw = partial(stream_text, self.model, self.tokenizer, context, length, rules)
        draw = partial(draw, stop=stops, ban=bans, cache=cache, eos_id=self.eos_id)
        if only_new and self.eos_id is None:
            raise UserError("--only-new is for a list, and this is a model of running text.")
        if only_new and stops:
            raise UserError("--only-new judges whole items, so it takes no --stop.")
        if only_new or match is not None:
            criteria = Criteria(
                num_samples, match, self.is_new if only_new else None, self.eos_id is not None
            )
            found = self._search(draw, prompt, criteria, seed, rules)
            steps, num_samples = iter([found]), len(found)
        else:
            unasked = self.eos_id is not None and max_new_tokens is None
            warn = partial(_warn_of_cut_items, length) if unasked else None
            steps = draw(num_samples=num_samples, seed=seed, when_cut_off=warn)
        return chain([[prompt] * num_samples], steps) if echo else steps

    @torch.no_grad()
    def next_probs(self, prompt: str = "") -> dict[str, float]:
        """Each token's probability of coming next, the likeliest first."""
        self._refuse_to_score_a_cheat()
        ids = self.tokenizer.encode(with_stand_ins(prompt, self.tokenizer) or self._opening)
        ids = (ids or start_ids(self.tokenizer)) if self.eos_id is None else [self.eos_id, *ids]
        device = next(self.model.parameters()).device
        logits = self.model(torch.tensor([ids[-self.settings.block_size :]], device=device))
        probs, order = logits[0, -1].cpu().double().softmax(-1).sort(descending=True, stable=True)
        return dict(zip(map(self._spelling, order.tolist()), probs.tolist(), strict=True))

    def log_probs(
        self, texts: Sequence[str] | None = None, stride: int | None = None
    ) -> Iterator[tuple[str, float]]:
        """Each token that a score counts, with the natural logarithm of its probability.

        `texts` are one running text or a list's items; by default, the validation split.
        """
        scorer, size = self._scorer(stride), self.tokenizer.vocab_size
        passages = (
            self.training_task().held_out_passages() if texts is None else self._passages(texts)
        )
        for passage, logs in zip(passages, scorer.log_probs(passages), strict=True):
            ids, lacking = passage.ids[:].tolist(), defaultdict(list)
            for token, place in zip(passage.unknown, passage.unknown_at, strict=True):
                lacking[place].append((token, -blind_guess(token, size)))
            for place in range(len(ids) + 1):
                yield from lacking.get(place, ())
                if passage.given < place < len(ids):
                    yield self._spelling(ids[place]), float(logs[place])

    def attention(self, text: str) -> torch.Tensor:
        """[layers that attend, heads, T, T]: how much each token (row) looks at each (column).

        For a list, the first token is the BOS.
        """
        ids = self.tokenizer.encode(with_stand_ins(text, self.tokenizer))
        ids, most = ids if self.eos_id is None else [self.eos_id, *ids], self.settings.block_size
        if not 1 <= len(ids) <= most:
            raise UserError(f"This model attends over 1 to {most} tokens, not {len(ids):,}.")
        return torch.stack(list(attention_of(self.model, torch.tensor([ids])).values()))

    @property
    def knows_its_items(self) -> bool:
        return "item_hashes" in self.checkpoint.data

    def is_new(self, items: Sequence[str]) -> list[bool]:
        """For a model of a list: which of these items its file did not have."""
        if self.eos_id is None:
            raise UserError("Only a model of a list knows which items it has seen.")
        if not self.knows_its_items:
            raise UserError(f"{self.path} has no {CORPUS} beside it to tell new items from old.")
        hashes = item_hashes(trimmed(normalise(item)) for item in items)
        return (~torch.isin(hashes, self.checkpoint.data["item_hashes"])).tolist()

    def score(self, text: str, stride: int | None = None) -> Score:
        """The loss on a text, measured as validation is. An unknown character costs a blind guess.

        With a `stride`, windows start that many tokens apart, so that each has more context.
        """
        return self._score_texts([text], stride)

    def score_validation(self, stride: int | None = None) -> Score:
        scorer, task = self._scorer(stride), self.training_task()
        return replace(self._together(scorer, task.held_out_passages()), validation=task.held_out)

    def score_files(
        self,
        paths: Sequence[str],
        encoding: str = "auto",
        stride: int | None = None,
        **reading: Any,
    ) -> Score:
        """`reading` is any of `column`, `template`, `header`, `separator`, `whole_files`, `raw`."""
        return self._score_texts(self.texts_in(paths, encoding, **reading), stride)

    def texts_in(self, paths: Sequence[str], encoding: str = "auto", **reading: Any) -> list[str]:
        """What `score_files` scores: the files' one running text, or for a list their items."""
        if self.eos_id is not None:
            return self.items_in(paths, encoding, **reading)
        dataset, cure = self._dataset(paths, encoding, reading), "Score a part of it."
        chunks = limits.bounded(dataset.chunks(), limits.SCORED_BYTES, dataset.name, cure)
        return ["".join(chunks)]

    def score_each(self, texts: Iterable[str], stride: int | None = None) -> Iterator[Score]:
        """Each as a line or an item of its own, in order. An unknown character makes a loss inf."""
        if isinstance(texts, str):
            raise UserError("score_each takes a list of texts. For one, call score.")
        scorer = self._scorer(stride)
        before = start_ids(self.tokenizer) if self.eos_id is None else [self.eos_id]
        groups = in_groups(
            (self._passage(trimmed(text), before) for text in texts), SCORED_TOGETHER
        )
        return chain.from_iterable(map(scorer.each, groups))

    def items_in(self, paths: Sequence[str], encoding: str = "auto", **reading: Any) -> list[str]:
        """The lines, records or items of some files, read as `score_files` reads them."""
        items = self._dataset(paths, encoding, reading, items=True).items()
        if len(items) == 1 and self.settings.whole_files and not reading:
            log.warning("That file is one item, as in training. --whole-files false cuts it up.")
        return items

    def copied_share(self, texts: Sequence[str]) -> float:
        """How much of these samples lies in long stretches that the training text has too."""
        return self.training_task().copy_finder().share(texts)

    def _search(
        self, draw: Draw, prompt: str, criteria: Criteria, seed: int | None, rules: Sampling
    ) -> list[str]:
        if lacking := self.tokenizer.unknown(criteria.letters()):
            log.warning(f"--match has {name_tokens(lacking)}, which this model never writes.")
        parameters = sum(weight.numel() for weight in self.model.parameters())
        return search(draw, prompt, criteria, seed, parameters, rules.is_greedy)

    def _scorer(self, stride: int | None) -> Scorer:
        self._refuse_to_score_a_cheat()
        return Scorer(self.model, self.tokenizer, self.eos_id, stride)

    @cached_property
    def _opening(self) -> str:
        """What a fine-tuned model may read in place of no prompt, if its text is there."""
        if self.settings.task == "text" and needs_an_opening(self.settings, self.tokenizer):
            with suppress(UserError), quiet():
                if isinstance(task := self.training_task(), TextTask):
                    return task.opening()
        return ""

    def _as_banned(self, text: str) -> str:
        """Another quote or dash is the same to a reader. An e for an é is not."""
        lacks_a_letter = any(map(str.isalpha, self.tokenizer.unknown(text)))
        return text if lacks_a_letter else with_stand_ins(text, self.tokenizer)

    def _spelling(self, index: int) -> str:
        return self.tokenizer.spelling(index).replace(MULTILINE_EOS, END_OF_TEXT)

    def _together(self, scorer: Scorer, passages: Sequence[Passage]) -> Score:
        answers = exact_match(scorer, passages) if self.settings.answer_after else {}
        return replace(scorer.together(passages), extra=answers)

    def _passages(self, texts: Iterable[str]) -> list[Passage]:
        if mark := self.settings.answer_after:
            texts = with_answers(list(texts), mark)
        before = [] if self.eos_id is None else [self.eos_id]
        passages = [self._passage(text, before) for text in texts]
        if all(len(passage.ids) < 2 for passage in passages):
            unknown = [token for passage in passages for token in passage.unknown]
            lacking = f" It has no {name_tokens(unknown)}." if unknown else ""
            raise UserError(f"Scoring needs 2 characters that the model knows.{lacking}")
        return passages

    def _passage(self, text: str, before: list[int]) -> Passage:
        question = ""
        if mark := self.settings.answer_after:
            question = asked(text, mark, self.tokenizer)
        return Passage.of(self.tokenizer, before, question, text[len(question) :], self.eos_id)

    def _score_texts(self, texts: Iterable[str], stride: int | None) -> Score:
        return self._together(self._scorer(stride), self._passages(texts))


class ListModel(LanguageModel):
    """A GPT of a list. Each sample is one item, and a text is scored item by item."""

    def __init__(self, path: Path, checkpoint: Checkpoint, model: Any) -> None:
        super().__init__(path, checkpoint, model)
        self.eos_id, kept = eos_id_of(self.tokenizer), checkpoint.data
        # Earlier releases kept neither, and learnt no item that was longer than the context.
        self.multiline = bool(kept.get("multiline", eos_token_of(self.tokenizer) == MULTILINE_EOS))
        self.longest_item = int(kept.get("longest_item", 0))
        context = self.settings.attention_window or self.settings.block_size
        self.usual_length = max(USUAL_LENGTH, context, min(2 * self.longest_item, LONGEST_ITEM))

    def as_typed(self, prompt: str) -> str:
        """A line break at its end would end an item of one line."""
        prompt = prompt.lstrip("\n") if self.multiline else prompt.strip("\n")
        if (mark := self.settings.answer_after) not in prompt:
            if not (prompt.strip() and prompt.endswith(mark.rstrip())):
                raise UserError(f"This model answers questions. End the --prompt with {mark!r}.")
            prompt = prompt.removesuffix(mark.rstrip()) + mark
        return super().as_typed(prompt)

    def score(self, text: str, stride: int | None = None) -> Score:
        separator = self.settings.separator or (MULTILINE_EOS if self.multiline else "\n")
        return self._score_texts(split_at(normalise(text), separator), stride)


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _warn_of_cut_items(length: int, rows: set[int]) -> None:
    log.warning(
        f"{len(rows):,} of these had not ended after {length:,} tokens, and are cut off. "
        "--max-new-tokens allows more."
    )


class Translator(LoadedModel):
    """An encoder-decoder of source-target pairs."""

    scoring_options = ("beam_size",)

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
        score = self._score(scoring_batches(kept, vocabulary), unknown)
        errors = translation_errors(self.model, kept, vocabulary, beam_size)
        return replace(score, extra=errors | {"too_long": len(given) - len(kept)})

    def score_validation(self, beam_size: int = 1) -> Score:
        task = self.training_task()
        assert isinstance(task, PairsTask)
        score = self.score(task.val_pairs, beam_size)
        return replace(
            score, extra=score.extra | {"too_long": task.too_long}, validation=task.held_out
        )

    def score_files(
        self, paths: Sequence[str], encoding: str = "auto", beam_size: int = 1, **reading: Any
    ) -> Score:
        pairs = self._dataset(paths, encoding, reading).pairs()
        return self.score(without_stress(pairs) if self.settings.strip_stress else pairs, beam_size)

    def _encode_source(self, text: str, line: int) -> list[int]:
        try:
            ids = self.source_tokenizer.encode(with_stand_ins(text.strip(), self.source_tokenizer))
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
    current_code: bool = False,
) -> LanguageModel | Translator | PointsModel:
    """Open a checkpoint file, a run folder's best checkpoint, or by default the newest run's.

    `hf:NAME` is a pretrained model. Weights that today's model.py runs differently from their own
    are refused, unless `current_code` asks for that.
    """
    where, given = choose_device(str(device), dtype), os.fspath(checkpoint or "")
    path = Path(given) if given.startswith(HUB) else find_checkpoint(checkpoint)
    stored = import_pretrained(given) if given.startswith(HUB) else load_checkpoint(path)
    model = restore_model(stored, where, check=not current_code)
    return KINDS[stored.settings.task](path, stored, model.to(dtype).to(where))
