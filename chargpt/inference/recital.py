"""Whether a model recites its training text, when it is prompted with the start of a passage.

One pass over a passage shows, for every start at once, how far greedy decoding would follow it.
The starts that look worst are then really given as prompts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from chargpt.corpus.batches import spread
from chargpt.corpus.copying import CopyFinder
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.inference.passages import Passage, Scorer

WORK = 10**11  # parameters times characters, for the passages and again for the secrets
FEWEST_CHARACTERS, MOST_CHARACTERS = 4000, 400_000
PASSAGE, PROMPT = 500, 60  # characters
LONG = 1.6  # times as many letters as make a copy: about 32 in English, or seven words
REPEATS, CONTEXT, SHORTEST_SENTENCE = 5, 12, 15  # of a secret; characters; bytes
ITEM_MARGIN = 0.15  # how much more often it may complete training items than held-out ones
MOST_PROMPTS, SHOWN = 20, 3

WORD = re.compile(r"\w[\w@]{3,}")
CODE = re.compile(r"(?!(1[5-9]|20)\d\d$).*[\d@]")  # a number, but not a year; or an address
LONGEST_LABEL = 24  # characters
SENTENCE = re.compile(r"\w[^.!?\n。！？]*")


class Recital(NamedTuple):
    prompt: str
    output: str


class Reciter:
    def __init__(self, model: Any, tokenizer: Tokenizer, mark: int | None) -> None:
        """`mark` starts and ends the items of a list."""
        self.model, self.tokenizer, self.mark = model, tokenizer, mark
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
        probes = self._within_budget(repeated_secrets(texts))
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
        marks = [] if self.mark is None else [self.mark]
        encoded = (self.tokenizer.encode(text, skip_unknown=True) for text in texts)
        passages = [Passage(np.array(marks + ids + marks, np.int64)) for ids in encoded]
        pairs = zip(passages, self.scorer.greedy_hits(passages), strict=True)
        return [hits.repeat(self.scorer.spelled[ids[:]])[len(marks) :] for (ids, _), hits in pairs]

    def _comes_out(self, recital: Recital) -> bool:
        prompt, expected = recital
        length = len(expected.encode())  # tokens are no shorter than a byte
        steps = stream_text(
            self.model, self.tokenizer, prompt, length, Sampling(temperature=0), mark=self.mark
        )
        return joined(steps)[0].startswith(expected)

    def _spread(self, texts: Sequence[str]) -> list[str]:
        return spread(texts, len(texts) * self.budget // sum(map(len, texts)))

    def _within_budget(self, probes: Sequence[tuple[str, str]]) -> Sequence[tuple[str, str]]:
        sizes = accumulate(len(text) for text, _ in probes)
        return probes[: len(list(takewhile(lambda size: size <= self.budget, sizes)))]


def _is_in_a_label(text: str, place: int) -> bool:
    """Such as a speaker's name: before a colon, or in a short line of capitals or with a colon."""
    before = text[max(0, place - LONGEST_LABEL - 1) : place].rpartition("\n")[2]
    after = text[place : place + LONGEST_LABEL + 1].partition("\n")[0]
    line = before + after
    return after[:1] == ":" or (len(line) <= LONGEST_LABEL and (line.isupper() or line[-1] == ":"))


def repeated_secrets(texts: Sequence[str]) -> list[tuple[str, str]]:
    """What may be secrets, each at the end of some text that leads up to it.

    They are codes, words that come mostly after the same words, and whole sentences.
    """
    words: Counter[str] = Counter()
    places: dict[tuple[str, str, str], list[tuple[int, int]]] = defaultdict(list)
    for number, text in enumerate(texts):
        for match in WORD.finditer(text):
            word, (start, end) = match[0], match.span()
            words[word.lower()] += 1
            context = text[max(0, start - CONTEXT) : start].rpartition("\n")[2]
            if not word.isalpha() and CODE.match(word):
                places["code", "", word].append((number, end))
            elif any(map(str.isalnum, context)) and not _is_in_a_label(text, end):
                places["word", context, word].append((number, end))
        for match in SENTENCE.finditer(text):
            is_label = _is_in_a_label(text, match.end())
            if len(match[0].encode()) >= SHORTEST_SENTENCE and not is_label:
                places["sentence", "", match[0]].append((number, match.end()))

    ranked = []
    for (kind, _, phrase), ends in places.items():
        least = {"code": 2, "word": max(REPEATS, words[phrase.lower()] / 2), "sentence": REPEATS}
        if len(ends) >= least[kind]:
            # Of a sentence, the first third is the prompt. Of a long code, the first character.
            given = len(phrase) // 3 if kind == "sentence" else kind == "code" and len(phrase) > 4
            for number, end in spread(ends, 3):
                text = texts[number][max(0, end - len(phrase) - PROMPT) : end]
                ranked.append((kind != "code", -len(ends), text, phrase[given:]))
    return [(text, secret) for *_, text, secret in sorted(ranked)]
