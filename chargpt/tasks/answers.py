"""Lists of questions with their answers, such as 12+34=46. Only the answers count in the loss."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from chargpt.cli import counted
from chargpt.corpus.batches import IGNORE, SCORING_TOKENS, Batch, in_groups, next_token_batch
from chargpt.corpus.items import EncodedItems
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.inference.scoring import Passage, Scorer
from chargpt.model import GPT
from chargpt.settings import Settings
from chargpt.tasks.base import GetBatch, Recipe, Task, fingerprint_of
from chargpt.tasks.copies import Overlap, alike_items, item_overlap
from chargpt.tasks.lines import LinesTask
from chargpt.training.train_state import Loss

log = logging.getLogger(__name__)

SHOWN = 4  # questions in an evaluation's sample


def question_of(item: str, mark: str) -> str:
    """Up to the end of its first mark; or nothing, if no answer follows one."""
    question, _, answer = item.partition(mark)
    return question + mark if answer else ""


def with_answers(items: Sequence[str], mark: str) -> list[str]:
    kept = [item for item in items if question_of(item, mark)]
    if len(kept) < len(items):
        first = next(item for item in items if not question_of(item, mark))
        lacking = f"no answer after {mark!r}, such as {first[:40]!r}"
        if not kept:
            raise UserError(f"The items have {lacking}. Check --answer-after.")
        log.warning(f"Leaving out {counted(len(items) - len(kept), 'item')} with {lacking}.")
    return kept


def asked(item: str, mark: str, tokenizer: Tokenizer) -> str:
    """The part that is encoded as a prompt. A subword holds the space before it."""
    question = question_of(item, mark)
    return question.removesuffix(" ") if tokenizer.kind == "bpe" else question


def exact_match(scorer: Scorer, passages: Sequence[Passage]) -> dict[str, float]:
    """A question is answered right if the likeliest tokens spell one of its answers, and end."""
    right: dict[bytes, bool] = {}
    for passage, hits in zip(passages, scorer.greedy_hits(passages), strict=True):
        question, answer = passage.ids[: passage.given + 1].tobytes(), hits[passage.given + 1 :]
        right[question] = right.get(question, False) or bool(answer.all() and not passage.unknown)
    return {"exact_match": sum(right.values()) / len(right), "questions": len(right)}


class AnswersTask(LinesTask):
    data_hint = "with a text file that has a question and its answer on each line"
    unit, eos_id = "answer tokens", 0

    def _take(self, settings: Settings) -> None:
        if self.longest_item > settings.block_size:
            raise UserError(
                f"A question and its answer must fit in block_size {settings.block_size} together. "
                f"Pass --block-size {self.longest_item}, or take out the longest."
            )
        super()._take(settings)

    def objective(self, recipe: Recipe) -> tuple[GetBatch, Loss]:
        def get_batch(task: Task, step: int, progress: float) -> Batch:
            inputs, targets = recipe.get_batch(task, step, progress)
            numbers = self.epochs.take(step * self.examples_per_step, self.examples_per_step)
            return inputs, _answers_only(targets, self._train.given[numbers].tolist())

        return get_batch, recipe.get_loss

    def validation(self, most: int = 0) -> Iterator[Batch]:
        by_length = sorted(self._subset(self.held_out_passages(), most), key=lambda p: len(p.ids))
        for group in in_groups(by_length, max(1, SCORING_TOKENS // self.longest)):
            inputs, targets = next_token_batch([passage.ids[:] for passage in group])
            yield inputs, _answers_only(targets, [passage.given for passage in group])

    def held_out_passages(self) -> list[Passage]:
        pairs = zip(self._val, self._val.given.tolist(), strict=True)
        return [Passage(ids, given=given) for ids, given in pairs]

    def metrics(self, model: GPT, most: int = 0) -> dict[str, float]:
        passages = self._subset(self.held_out_passages(), most)
        return exact_match(Scorer(model, self.tokenizer, self.eos_id), passages)

    def final_metrics(self, model: GPT) -> dict[str, float]:
        return self.metrics(model)

    def sample(self, model: GPT) -> str:
        """Its answers to some held-out questions."""
        shown, length = [], min(self.settings.sample_tokens, self.longest_item)
        for item in self.val_items[:SHOWN]:
            question, greedy = self._question(item), Sampling(temperature=0)
            steps = stream_text(model, self.tokenizer, question, length, greedy, eos_id=self.eos_id)
            (answer,), wanted = joined(steps), item.removeprefix(question)
            shown.append(question + answer + ("" if answer == wanted else f"   (not {wanted})"))
        return self.shown(shown)

    def longer_sample(self, model: GPT) -> tuple[str, str]:
        return self.sample(model), "It was not trained on these questions."

    @cached_property
    def baselines(self) -> dict[str, float]:
        """Counts of whole items would be of other tokens than the loss is."""
        return dict([self.baseline])

    def overlap_with(self, trained: Task) -> Overlap:
        """An answer is no test if its question was trained on."""
        theirs, ours = (map(self._question, i) for i in (trained._known_items(), self.val_items))
        is_copy = alike_items(theirs, list(ours))
        for start, end in super().overlap_with(trained).copies:
            is_copy[start:end] = True
        return item_overlap(is_copy)

    def _question(self, item: str) -> str:
        return question_of(item, self.settings.answer_after)

    def _fitting(self, parts: list[list[str]]) -> list[list[str]]:
        self.fingerprint = fingerprint_of([self.fingerprint, self.settings.answer_after])
        return [with_answers(items, self.settings.answer_after) for items in parts]

    def _divide_items(self, parts: list[list[str]], count: int) -> tuple[list[str], list[str]]:
        train, held_out = self._split(parts, self._question, "distinct questions")
        return [i for group in train for i in group], [i for group in held_out for i in group]

    def _encoded(self, items: Sequence[str]) -> EncodedItems:
        prompts = [asked(item, self.settings.answer_after, self.tokenizer) for item in items]
        return EncodedItems(items, self.tokenizer, prompts)

    def _validation_digest(self) -> str:
        return fingerprint_of([super()._validation_digest(), self.settings.answer_after])


def _answers_only(targets: Tensor, given: Sequence[int]) -> Tensor:
    """`given` is how many of each row's targets are its question's."""
    in_question = torch.arange(targets.size(1)) < torch.tensor(given)[:, None]
    return targets.masked_fill(in_question, IGNORE)
