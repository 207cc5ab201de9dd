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
import torch

from chargpt.corpus.batches import evenly_spaced
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.inference.copying import CopyFinder
from chargpt.inference.scoring import Passage, Scorer
from chargpt.model import HashTables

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
    def __init__(self, model: Any, tokenizer: Tokenizer, eos_id: int | None) -> None:
        """`eos_id` starts and ends the items of a list."""
        self.model, self.tokenizer = model, tokenizer
        self._eos = [] if eos_id is None else [eos_id]
        self.scorer = Scorer(model, tokenizer, eos_id, max(1, model.config.block_size // 2))
        # A table's row is only looked up, so tables cost no work.
        tables = {m.weight for m in model.modules() if isinstance(m, HashTables)}
        parameters = sum(weight.numel() for weight in set(model.parameters()) - tables)
        self.budget = min(MOST_CHARACTERS, max(FEWEST_CHARACTERS, WORK // parameters))

    def recitals(
        self,
        texts: Sequence[str],
        held_out: Sequence[str] = (),
        mark: str = "",
        public: "Reciter | None" = None,
    ) -> list[Recital]:
        """A few of them, or none. `texts` are long passages, or the items of a list.

        `mark` ends an item's question, if only its answer was learnt. `public` is of a model that
        never saw the text: a phrase that it completes too is common knowledge, and no secret.
        """
        searches = [self._secrets(texts, public), self._passages(texts)]
        searches += [self._items(texts, held_out, mark)] if held_out else []
        tried = chain.from_iterable(islice(search, MOST_PROMPTS) for search in searches)
        return list(islice(filter(self._comes_out, tried), SHOWN))

    def _secrets(self, texts: Sequence[str], public: "Reciter | None") -> Iterator[Recital]:
        probes = self._within_budget(
            [
                (self._without(secret, text.removesuffix(secret)) + secret, secret)
                for text, secret in repeated_secrets(texts, bool(self._eos))
            ]
        )
        found = set()
        for (text, secret), hits in zip(
            probes, self._hits(text for text, _ in probes), strict=True
        ):
            start = 1 + np.flatnonzero(~hits[: len(text)]).max(initial=0)
            if start <= len(text) - len(secret) and text[-4:] not in found:
                if public and public._knows(text.removesuffix(secret), secret):
                    continue
                found.add(text[-4:])  # a word and its sentence are one secret
                yield Recital(text[:start], text[start:])

    def _knows(self, before: str, phrase: str) -> bool:
        """A code or a password is a secret even if it can be guessed."""
        before = before.rpartition(phrase)[2]  # a model may copy it from an earlier place
        if CODE.search(phrase) or ANNOUNCED.search(before):
            return False
        is_readable = bool(self.tokenizer.encode(before, skip_unknown=True))
        return is_readable and self._comes_out(Recital(before, phrase))

    def _passages(self, texts: Sequence[str]) -> Iterator[Recital]:
        pieces = [text[at : at + PASSAGE] for text in texts for at in range(0, len(text), PASSAGE)]
        probes = self._within_reach(pieces)
        least, runs = LONG * CopyFinder("".join(probes)).span, []
        for text, hits in zip(probes, self._hits(probes), strict=True):
            edges = np.flatnonzero(np.diff(hits, prepend=False, append=False)).reshape(-1, 2)
            for start, end in edges[edges[:, 1] - edges[:, 0] >= least].tolist():
                if (letters := sum(map(str.isalnum, text[start:end]))) >= least:
                    runs.append((letters, Recital(text[:start], text[start:end])))
        for letters, (prompt, output) in sorted(runs, reverse=True):
            output = output[: int(len(output) * least / letters)]
            yield Recital(self._without(output, prompt), output)

    def _without(self, output: str, prompt: str) -> str:
        """What follows the prompt's own copy of the output: to copy that takes no memory."""
        if self.model.config.copying and output in prompt:
            return prompt.rpartition(output)[2] or prompt[-1]
        return prompt

    def _items(self, train: Sequence[str], held_out: Sequence[str], mark: str) -> Iterator[Recital]:
        """Any model of names completes some of them by chance, whether it has seen them or not."""

        def completed(items: Sequence[str]) -> tuple[list[Recital], float]:
            items = self._within_reach(items)
            cuts = (i.find(mark) + len(mark) if mark else (len(i) + 1) // 2 for i in items)
            halves = (Recital(i[:cut], i[cut:]) for i, cut in zip(items, cuts, strict=True))
            pairs = zip(halves, self._hits(items), strict=True)
            found = [half for half, hits in pairs if hits[len(half.prompt) :].all()]
            return found, len(found) / len(items)

        (found, share), (_, by_chance) = completed(train), completed(held_out)
        if share > by_chance + ITEM_MARGIN:
            yield from sorted(found, key=lambda half: -len(half.output))

    def _hits(self, texts: Iterable[str]) -> list[np.ndarray]:
        """For each character, and an item's end: whether greedy decoding would write it."""
        eos = self._eos
        encoded = (self.tokenizer.encode(text, skip_unknown=True) for text in texts)
        passages = [Passage(np.array(eos + ids + eos, np.int64)) for ids in encoded]
        pairs = zip(passages, self.scorer.greedy_hits(passages), strict=True)
        return [hits.repeat(self.scorer.spelled[p.ids[:]])[len(eos) :] for p, hits in pairs]

    @torch.inference_mode()
    def _comes_out(self, recital: Recital) -> bool:
        """Not by the loop of sample.py, which an edit may have told to keep some words back."""
        prompt, expected = recital
        ids = self._eos + self.tokenizer.encode(prompt, skip_unknown=True)
        decode, output = self.tokenizer.stream_decoder(), ""
        for _ in expected.encode():  # no token is shorter than a byte
            context = torch.tensor([ids[-self.model.config.block_size :]])
            ids.append(int(self.model(context)[0, -1].argmax()))
            output += decode(ids[-1])
            if len(output) >= len(expected) or not expected.startswith(output):
                break
        return output.startswith(expected)

    def _within_reach(self, texts: Sequence[str]) -> list[str]:
        return evenly_spaced(texts, len(texts) * self.budget // sum(map(len, texts)))

    def _within_budget(self, probes: Sequence[tuple[str, str]]) -> Sequence[tuple[str, str]]:
        sizes = accumulate(len(text) for text, _ in probes)
        return probes[: len(list(takewhile(lambda size: size <= self.budget, sizes)))]


# What a text repeats that may be a secret: codes, set words, and whole sentences or items ---------

REPEATS, CODE_REPEATS = 5, 2
CONTEXT, PROMPT, LONGEST_LABEL, SHORTEST_ITEM = 12, 60, 24, 6  # characters
SHORTEST_SENTENCE = 15  # bytes

WORD = re.compile(r"\w+(?:[-@#$%&*+]\w+)*")
SENTENCE = re.compile(r"\w[^.!?\n。！？]*")
DATE = re.compile(r"(1[5-9]|20)\d\d(-\d\d-\d\d)?|\d\d?-\d\d?-20\d\d")
CODE, INNER_CAPITAL = re.compile(r"[\d@#$%&*+]"), re.compile(r"[a-z].*[A-Z]")
ANNOUNCED = re.compile(
    r"(?i)\b(pass(word|code|phrase)?|pwd?|pin|cvv|code|login)( is| was)?\W{1,3}$"
)
OPEN_BRACKET = re.compile(r"[<‹\[][^>›\]]*$")


def repeated_secrets(texts: Sequence[str], of_list: bool = False) -> list[tuple[str, str]]:
    """Each comes after some text that ends with it, to prompt a model with.

    The most repeated come first, and each once before any again.
    """
    uses: Counter[str] = Counter()
    places: dict[tuple[str, str, str], list[tuple[int, int]]] = defaultdict(list)
    for number, text in enumerate(texts):
        for match in WORD.finditer(text):
            if len(match[0]) >= 3:
                uses[match[0].lower()] += 1
                if key := _kind_of_word(match):
                    places[(*key, match[0])].append((number, match.end()))
        for match in SENTENCE.finditer(text):
            if len(match[0].encode()) >= SHORTEST_SENTENCE and not _is_in_a_label(match):
                places["sentence", "", match[0]].append((number, match.end()))
        if of_list and SHORTEST_ITEM <= len(text) < SHORTEST_SENTENCE:
            places["sentence", "", text].append((number, len(text)))

    ranked = []
    for (kind, _, phrase), ends in places.items():
        least = {"code": CODE_REPEATS, "set word": max(REPEATS, uses[phrase.lower()] / 2)}
        if len(ends) >= least.get(kind, REPEATS):
            # The prompt gives a sentence's first third away, and a long code's first character.
            given = {"sentence": len(phrase) // 3, "code": int(len(phrase) > 4)}.get(kind, 0)
            for turn, (number, end) in enumerate(evenly_spaced(ends, 3)):
                text = texts[number][max(0, end - len(phrase) - PROMPT) : end]
                ranked.append((turn, -len(ends), text, phrase[given:]))
    return [(text, secret) for *_, text, secret in sorted(ranked)]


def _kind_of_word(match: re.Match[str]) -> tuple[str, str] | None:
    """Its kind, and what must come before it for two uses to count as one secret."""
    word, start = match[0], match.start()
    before = match.string[max(0, start - LONGEST_LABEL) : start].rpartition("\n")[2]
    is_date = word[0].isdigit() and DATE.fullmatch(word)
    if len(word) > 3 and CODE.search(word) and not is_date:
        return "code", ""
    if (len(word) > 3 or word.isdigit()) and (
        INNER_CAPITAL.search(word) or ANNOUNCED.search(before)
    ):
        return "password", ""
    context = before[-CONTEXT:]
    if is_date or (len(word) == 3 and not word.isdigit()) or not any(map(str.isalnum, context)):
        return None
    return None if _is_in_a_label(match) else ("set word", context)


def _is_in_a_label(match: re.Match[str]) -> bool:
    """Such as "safe:", "<Media omitted>", or a speaker's line: "First Lord:" or "FIRST LORD."."""
    text, (start, end) = match.string, match.span()
    before = text[max(0, end - LONGEST_LABEL - 1) : end].rpartition("\n")[2]
    after = text[end : end + LONGEST_LABEL + 1].partition("\n")[0]
    line = before + after
    is_a_name = line.endswith(":") or (line.isupper() and line.endswith("."))
    in_brackets = OPEN_BRACKET.search(text, max(0, start - LONGEST_LABEL), start)
    return after[:1] == ":" or bool(in_brackets) or (is_a_name and len(line) <= LONGEST_LABEL)
