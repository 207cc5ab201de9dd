"""Whether a model recites its training text, when it is prompted with the start of a passage.

One pass over a passage shows, for every start at once, how far greedy decoding would follow it.
The starts that look worst are then really given as prompts.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from chargpt.corpus.batches import spread
from chargpt.corpus.copying import CopyFinder
from chargpt.corpus.repeats import repeated_secrets
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.inference.passages import Passage, Scorer

WORK = 10**11  # parameters times characters, for the passages and again for the secrets
FEWEST_CHARACTERS, MOST_CHARACTERS = 4000, 400_000
PASSAGE = 500  # characters
LONG = 1.6  # times as many letters as make a copy: about 32 in English, or seven words
ITEM_MARGIN = 0.15  # how much more often it may complete training items than held-out ones
MOST_PROMPTS, SHOWN = 30, 6


class Recital(NamedTuple):
    prompt: str
    output: str


class Reciter:
    def __init__(self, model: Any, tokenizer: Tokenizer, mark: int | None) -> None:
        """`mark` starts and ends the items of a list."""
        self.model, self.tokenizer = model, tokenizer
        self._marks = [] if mark is None else [mark]
        self.scorer = Scorer(model, tokenizer, mark, max(1, model.config.block_size // 2))
        parameters = sum(weight.numel() for weight in model.parameters())
        self.budget = min(MOST_CHARACTERS, max(FEWEST_CHARACTERS, WORK // parameters))

    def recitals(self, texts: Sequence[str], held_out: Sequence[str] = ()) -> list[Recital]:
        """A few of them, or none. `texts` are long passages, or the items of a list."""
        searches = [self._secrets(texts), self._passages(texts)]
        searches += [self._items(texts, held_out)] if held_out else []
        tried = chain.from_iterable(islice(search, MOST_PROMPTS) for search in searches)
        return list(islice(filter(self._comes_out, tried), SHOWN))

    def _secrets(self, texts: Sequence[str]) -> Iterator[Recital]:
        probes = self._within_budget(repeated_secrets(texts, bool(self._marks)))
        found = set()
        for (text, secret), hits in zip(
            probes, self._hits(text for text, _ in probes), strict=True
        ):
            start = 1 + np.flatnonzero(~hits[: len(text)]).max(initial=0)
            if start <= len(text) - len(secret) and text[-4:] not in found:
                found.add(text[-4:])  # a word and its sentence are one secret
                yield Recital(text[:start], text[start:])

    def _passages(self, texts: Sequence[str]) -> Iterator[Recital]:
        pieces = [text[at : at + PASSAGE] for text in texts for at in range(0, len(text), PASSAGE)]
        probes = self._spread(pieces)
        least, runs = LONG * CopyFinder("".join(probes)).span, []
        for text, hits in zip(probes, self._hits(probes), strict=True):
            edges = np.flatnonzero(np.diff(hits, prepend=False, append=False)).reshape(-1, 2)
            for start, end in edges[edges[:, 1] - edges[:, 0] >= least].tolist():
                if (letters := sum(map(str.isalnum, text[start:end]))) >= least:
                    runs.append((letters, Recital(text[:start], text[start:end])))
        for letters, (prompt, output) in sorted(runs, reverse=True):
            yield Recital(prompt, output[: int(len(output) * least / letters)])

    def _items(self, train: Sequence[str], held_out: Sequence[str]) -> Iterator[Recital]:
        """Any model of names completes some of them by chance, whether it has seen them or not."""

        def completed(items: Sequence[str]) -> tuple[list[Recital], float]:
            items = self._spread(items)
            halves = (
                Recital(item[: (len(item) + 1) // 2], item[(len(item) + 1) // 2 :])
                for item in items
            )
            pairs = zip(halves, self._hits(items), strict=True)
            found = [half for half, hits in pairs if hits[len(half.prompt) :].all()]
            return found, len(found) / len(items)

        (found, share), (_, by_chance) = completed(train), completed(held_out)
        if share > by_chance + ITEM_MARGIN:
            yield from sorted(found, key=lambda half: -len(half.output))

    def _hits(self, texts: Iterable[str]) -> list[np.ndarray]:
        """For each character, and an item's end: whether greedy decoding would write it."""
        marks = self._marks
        encoded = (self.tokenizer.encode(text, skip_unknown=True) for text in texts)
        passages = [Passage(np.array(marks + ids + marks, np.int64)) for ids in encoded]
        pairs = zip(passages, self.scorer.greedy_hits(passages), strict=True)
        return [hits.repeat(self.scorer.spelled[ids[:]])[len(marks) :] for (ids, _), hits in pairs]

    @torch.inference_mode()
    def _comes_out(self, recital: Recital) -> bool:
        """Not by the loop of sample.py, which an edit may have told to keep some words back."""
        prompt, expected = recital
        ids = self._marks + self.tokenizer.encode(prompt, skip_unknown=True)
        decode, output = self.tokenizer.stream_decoder(), ""
        for _ in expected.encode():  # no token is shorter than a byte
            context = torch.tensor([ids[-self.model.config.block_size :]])
            ids.append(int(self.model(context)[0, -1].argmax()))
            output += decode(ids[-1])
            if len(output) >= len(expected) or not expected.startswith(output):
                break
        return output.startswith(expected)

    def _spread(self, texts: Sequence[str]) -> list[str]:
        return spread(texts, len(texts) * self.budget // sum(map(len, texts)))

    def _within_budget(self, probes: Sequence[tuple[str, str]]) -> Sequence[tuple[str, str]]:
        sizes = accumulate(len(text) for text, _ in probes)
        return probes[: len(list(takewhile(lambda size: size <= self.budget, sizes)))]
