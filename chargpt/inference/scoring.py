"""What an evaluation reports, and the error rates of translations."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chargpt.corpus.batches import IGNORE, SCORING_TOKENS, Batch, Ids, in_groups, next_token_batch
from chargpt.corpus.reading import normalise
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.monitor.display import with_progress
from chargpt.parity import evaluating
from chargpt.training.hardware import Hardware
from chargpt.training.train_state import Loss, as_arguments, count_targets

UNICODE = 0x110000  # characters


@dataclass(frozen=True)
class Score:
    loss: float  # mean cross-entropy in nats
    tokens: int  # how many were scored
    unknown: dict[str, int] = field(default_factory=dict)  # tokens that it lacks, and how often
    extra: dict[str, float] = field(default_factory=dict)  # such as exact_match
    characters: int = 0  # that those tokens spell; 0 stands for one each
    validation: dict[str, Any] = field(default_factory=dict)  # of that split: see Task.held_out

    def __float__(self) -> float:
        return self.loss

    @property
    def bits_per_char(self) -> float:
        return bits(self.loss) * (self.tokens / self.characters if self.characters else 1)

    @property
    def perplexity(self) -> float:
        return perplexity(self.loss)

    def to_json(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "bits_per_char": self.bits_per_char,
            "perplexity": self.perplexity,
            "tokens": self.tokens,
            "characters": self.characters or self.tokens,
            "unknown": sum(self.unknown.values()),
            "unknown_tokens": self.unknown,
            **self.extra,
            **{key: self.validation[key] for key in ("left_out", "seen") if self.validation},
        }

    def charged_for(self, unknown: Iterable[str], vocab_size: int) -> "Score":
        """With tokens that the model lacks, each at the cost of guessing it blindly.

        Left out, they would be free, and gibberish would score well.
        """
        if not (counts := Counter(unknown)):
            return self
        number, characters = counts.total(), sum(len(token) * n for token, n in counts.items())
        nats = sum(n * blind_guess(token, vocab_size) for token, n in counts.items())
        nats += self.loss * self.tokens if self.tokens else 0
        return replace(
            self,
            loss=nats / (self.tokens + number),
            tokens=self.tokens + number,
            characters=(self.characters or self.tokens) + characters,
            unknown=dict(counts.most_common()),
        )


def blind_guess(token: str, vocab_size: int) -> float:
    """In nats: that a token is none of the model's, and then each of its characters."""
    return math.log(vocab_size) + len(token) * math.log(UNICODE)


class Tally:
    """Counts the characters that the targets of passing batches spell."""

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None = None) -> None:
        self.lengths, self.characters = tokenizer.lengths.copy(), 0
        if eos_id is not None:  # an item's end counts as one, however its token is spelled
            self.lengths[eos_id] = 1

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for inputs, targets in batches:
            self.characters += int(self.lengths[targets[targets != IGNORE].numpy()].sum())
            yield inputs, targets


def bits(nats: float) -> float:
    return nats / math.log(2)


def perplexity(loss: float) -> float:
    return loss if loss == math.inf else math.exp(min(loss, 700))  # a float overflows soon after


def edit_distance(a: Sequence[str], b: Sequence[str]) -> int:
    row = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        above, row = row, [i]
        for j, right in enumerate(b):
            row.append(min(above[j] + (left != right), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rates(
    outputs: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]
) -> dict[str, float]:
    """Each output is judged against the closest of its references."""
    closest = [
        min((edit_distance(output, reference), len(reference)) for reference in accepted)
        for output, accepted in zip(outputs, references, strict=True)
    ]
    return {
        "exact_match": sum(edits == 0 for edits, _ in closest) / len(closest),
        "token_error_rate": sum(edits for edits, _ in closest) / sum(size for _, size in closest),
        "sources": len(closest),
    }


# The loss of a GPT on runs of ids, one by one or all together -------------------------------------


class Passage(NamedTuple):
    ids: Ids  # the first is context, and the others are scored
    unknown: Sequence[str] = ()  # the tokens that have no ids
    given: int = 0  # so many more are context too, as a question is
    unknown_at: Sequence[int] = ()  # for each unknown token, how many ids come before it

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, before: list[int], prompt: str, text: str, eos_id: int | None
    ) -> "Passage":
        """Only the text is scored, with its end if it is an item."""
        given, ids = (tokenizer.encode(part, skip_unknown=True) for part in (prompt, text))
        end = [eos_id] if given + ids and eos_id is not None else []
        unknown = tokenizer.unknown(prompt + text)
        places = [len(before + given + ids)] * len(unknown)  # among subwords they have no place
        if unknown and tokenizer.kind == "char":
            found = (at for at, c in enumerate(normalise(prompt + text)) if c not in tokenizer.ids)
            places = [len(before) + at - earlier for earlier, at in enumerate(found)]
        return cls(np.array(before + given + ids + end), unknown, len(given), places)


class _Window(NamedTuple):
    passage: int
    start: int
    length: int  # in targets
    known: int  # of those, how many are given, or have been scored with more context


class Scorer:
    """Windows start `stride` tokens apart: by default, side by side."""

    def __init__(
        self, model: Any, tokenizer: Tokenizer, eos_id: int | None, stride: int | None = None
    ) -> None:
        self.model, self.block_size = model, model.config.block_size
        self.vocab_size = tokenizer.vocab_size
        self.spelled = Tally(tokenizer, eos_id).lengths
        self.stride = self.block_size if stride is None else stride
        if not 1 <= self.stride <= self.block_size:
            raise UserError(
                f"stride must be from 1 to the model's block_size, {self.block_size}, not {stride}."
            )

    def each(self, passages: Sequence[Passage]) -> list[Score]:
        """In order, to be ranked. With an unknown token a loss is inf, and with no token nan."""
        scores = map(self._score, self._sums(passages), (one.unknown for one in passages))
        return [replace(score, loss=math.inf) if score.unknown else score for score in scores]

    def together(self, passages: Sequence[Passage]) -> Score:
        unknown = [token for passage in passages for token in passage.unknown]
        return self._score(self._sums(passages).sum(0), unknown)

    def _score(self, sums: np.ndarray, unknown: Sequence[str]) -> Score:
        nats, tokens, characters = sums.tolist()
        score = Score(
            nats / tokens if tokens else math.nan, int(tokens), characters=int(characters)
        )
        return score.charged_for(unknown, self.vocab_size)

    def greedy_hits(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        """For each id, whether it is the model's first choice after those before it."""
        hits = [np.zeros(len(passage.ids), bool) for passage in passages]
        for group, logits, targets in self._passes(passages):
            for w, row in zip(group, (logits.argmax(-1).cpu() == targets).numpy(), strict=True):
                hits[w.passage][w.start + 1 : w.start + 1 + w.length] |= row[: w.length]
        return hits

    def log_probs(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        """For each id, the natural logarithm of its probability; 0 for one that is context."""
        found = [np.zeros(len(passage.ids)) for passage in passages]
        for group, logits, targets in self._passes(passages):
            for w, row in zip(group, self._nats(logits, targets), strict=True):
                found[w.passage][w.start + 1 : w.start + 1 + w.length] -= row[: w.length]
        return found

    def _nats(self, logits: Tensor, targets: Tensor) -> np.ndarray:
        wanted = targets.flatten().to(self._device)
        nats = F.cross_entropy(logits.flatten(0, 1), wanted, reduction="none")
        return nats.cpu().view_as(targets).numpy()

    def _sums(self, passages: Sequence[Passage]) -> np.ndarray:
        """[passages, 3]: nats, tokens and characters."""
        sums = np.zeros((len(passages), 3))
        for group, logits, targets in self._passes(passages):
            counted = (targets != IGNORE).numpy()
            characters = self.spelled[targets.clamp_min(0).numpy()] * counted
            parts = np.stack((self._nats(logits, targets), counted, characters), -1)
            np.add.at(sums, [window.passage for window in group], parts.sum(1))
        return sums

    def _passes(
        self, passages: Sequence[Passage]
    ) -> Iterator[tuple[list[_Window], Tensor, Tensor]]:
        """Windows, their logits [B, T, V] and their targets [B, T], of which each comes once."""
        hardware = Hardware(self._device)
        by_length = sorted(range(len(passages)), key=lambda number: -len(passages[number].ids))
        windows = (w for number in by_length for w in self._windows(number, passages[number]))
        longest = min(self.block_size, max((len(one.ids) for one in passages), default=1))
        size = max(1, SCORING_TOKENS // max(1, longest))
        count = sum(len(self._starts(passage.ids)) for passage in passages)
        for group in with_progress(in_groups(windows, size), math.ceil(count / size)):
            rows = [passages[w.passage].ids[w.start : w.start + w.length + 1] for w in group]
            inputs, targets = next_token_batch(rows)
            known = torch.tensor([window.known for window in group])
            targets[torch.arange(targets.size(1)) < known[:, None]] = IGNORE
            with evaluating(self.model), hardware.autocast():
                logits = self.model(inputs.to(self._device)).float()
            yield group, logits, targets

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _starts(self, ids: Ids) -> range:
        """The last window is the first that reaches the end."""
        beyond_the_first = max(0, len(ids) - 1 - self.block_size)
        return range(0, beyond_the_first + self.stride if len(ids) > 1 else 0, self.stride)

    def _windows(self, number: int, passage: Passage) -> Iterator[_Window]:
        for start in self._starts(passage.ids):
            length = min(self.block_size, len(passage.ids) - 1 - start)
            known = max(passage.given - start, self.block_size - self.stride if start else 0)
            yield _Window(number, start, length, known)


def mean_loss(model: nn.Module, loss: Loss, batches: Iterable[Batch]) -> tuple[float, int]:
    """Of a loaded model on whole batches, with the number of targets that it is a mean of."""
    hardware, total, count = Hardware(next(model.parameters()).device), 0.0, 0
    with evaluating(model), hardware.autocast():
        for inputs, targets in map(hardware.move, batches):
            terms = count_targets(targets)
            total += terms * loss(model(*as_arguments(inputs)), targets).item()
            count += terms
    return total / count, count
