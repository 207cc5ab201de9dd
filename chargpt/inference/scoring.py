"""What an evaluation reports, and the error rates of translations."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from chargpt.corpus.batches import IGNORE, Batch
from chargpt.corpus.tokenizers import Tokenizer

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
        nats = number * math.log(vocab_size) + characters * math.log(UNICODE)
        nats += self.loss * self.tokens if self.tokens else 0
        return replace(
            self,
            loss=nats / (self.tokens + number),
            tokens=self.tokens + number,
            characters=(self.characters or self.tokens) + characters,
            unknown=dict(counts.most_common()),
        )


class Tally:
    """Counts the characters that the targets of passing batches spell."""

    def __init__(self, tokenizer: Tokenizer, mark: int | None = None) -> None:
        self.lengths, self.characters = tokenizer.lengths.copy(), 0
        if mark is not None:  # an item's end counts as one, however its token is spelled
            self.lengths[mark] = 1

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
