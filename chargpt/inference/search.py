"""Drawing again and again, for samples that are new or that match a pattern."""

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from chargpt import limits
from chargpt.cli import counted
from chargpt.corpus.reading import normalise
from chargpt.errors import UserError
from chargpt.inference.generation import joined

log = logging.getLogger(__name__)

TRIES_EACH, FEWEST_TRIES, PATIENCE_SECONDS = 100, 2000, 30
LARGEST_ROUND, ROUND_PARAMETERS = 512, 2e8  # samples drawn at once; fewer from a large model
SEED_GAP = 1_000_003  # between rounds, so that seeds 1 and 2 share none

Draw = Callable[..., Iterator[list[str]]]  # stream_text, with a model and a prompt
FAULTS = {
    "unmatched": ("did not match", "loosen --match, or give more of the start as --prompt"),
    "known": ("were in the training file", "raise --temperature, or train on more items"),
    "repeated": (
        "were empty, or had been drawn already",
        "raise --temperature, or shorten the prompt",
    ),
    "cut off": ("had not ended by --max-new-tokens", "raise that"),
}


@dataclass(frozen=True)
class Criteria:
    count: int
    match: str | re.Pattern[str] | None = None  # searched for in the prompt and the sample together
    is_new: Callable[[Sequence[str]], list[bool]] | None = None  # then repeats are unwanted too
    whole: bool = False  # an item must come to its end

    def pattern(self) -> re.Pattern[str]:
        match = self.match or ""
        try:
            return re.compile(normalise(match) if isinstance(match, str) else match)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"--match {match!r} is no regular expression: {error}.") from None

    def letters(self) -> str:
        """Those that the pattern spells out: not its classes, escapes or flags."""
        pattern = self.pattern()
        plain = re.sub(r"\\(N\{.*?\}|[xuU]\w+|.)|\[.*?\]|\(\?(P<\w+|\w*)", "", pattern.pattern)
        return "" if pattern.flags & re.IGNORECASE else "".join(filter(str.isalpha, plain))


class SearchInterrupted(KeyboardInterrupt):
    def __init__(self, found: list[str]) -> None:
        self.found = found


def search(
    draw: Draw, prompt: str, criteria: Criteria, seed: int | None, parameters: int, greedy: bool
) -> list[str]:
    """What follows the prompt in each sample that is kept. It says so if they are too few."""
    if not 1 <= (wanted := criteria.count) <= limits.SAMPLES:
        raise UserError(f"num_samples must be from 1 to {limits.SAMPLES:,}.")
    most_tries = max(FEWEST_TRIES, TRIES_EACH * wanted)
    largest = max(1, min(LARGEST_ROUND, int(ROUND_PARAMETERS / parameters)))
    if greedy:  # every sample would be the same
        most_tries = largest = 1 if criteria.is_new else wanted
    sieve, rounds = _Sieve(prompt, criteria), 0
    try:
        with tqdm(desc="Found", total=wanted, unit="", leave=False, delay=1, disable=None) as bar:
            while len(sieve.kept) < wanted and sieve.tries < most_tries:
                count = min(wanted << min(rounds, 9), largest, most_tries - sieve.tries)
                sieve.add(
                    _ends(draw, count, None if seed is None else seed + rounds * SEED_GAP, criteria)
                )
                rounds += 1
                bar.set_postfix_str(f"{sieve.tries:,} tried", refresh=False)
                bar.update(len(sieve.kept) - bar.n)
                if time.monotonic() - sieve.last_find > PATIENCE_SECONDS:
                    break
    except KeyboardInterrupt:
        if not sieve.kept:
            raise
        raise SearchInterrupted(sieve.kept) from None
    if not sieve.kept:
        raise UserError(sieve.shortfall(greedy))
    if len(sieve.kept) < wanted:
        log.warning(sieve.shortfall(greedy))
    return sieve.kept


def _ends(draw: Draw, count: int, seed: int | None, criteria: Criteria) -> list[str | None]:
    """None stands for an item that was cut off."""
    cut_off: set[int] = set()
    ends = joined(draw(num_samples=count, seed=seed, when_cut_off=cut_off.update))
    return [None if criteria.whole and row in cut_off else end for row, end in enumerate(ends)]


class _Sieve:
    def __init__(self, prompt: str, criteria: Criteria) -> None:
        self.prompt, self.criteria, self.pattern = prompt, criteria, criteria.pattern()
        self.kept, self.seen, self.faults = list[str](), {""}, Counter[str]()
        self.tries, self.last_find = 0, time.monotonic()

    def add(self, ends: list[str | None]) -> None:
        texts = [self.prompt + (end or "") for end in ends]
        novelty = self.criteria.is_new(texts) if self.criteria.is_new else [True] * len(ends)
        for end, text, new in zip(ends, texts, novelty, strict=True):
            if end is None:
                self.faults["cut off"] += 1
            elif not self.pattern.search(text):
                self.faults["unmatched"] += 1
            elif self.criteria.is_new and text.strip() in self.seen:
                self.faults["repeated"] += 1
            elif not new:
                self.faults["known"] += 1
            elif len(self.kept) < self.criteria.count:
                self.kept.append(end)
                self.seen.add(text.strip())
                self.last_find = time.monotonic()
        self.tries += len(ends)

    def shortfall(self, greedy: bool) -> str:
        ranked = [(*FAULTS[fault], count) for fault, count in self.faults.most_common()]
        reasons = ", ".join(f"{count:,} {reason}" for reason, _, count in ranked)
        cure = "Greedy sampling has one answer: raise --temperature, and leave out --top-k 1"
        cure = cure if greedy or not ranked else f"For more, {ranked[0][1]}"
        tries = counted(self.tries, "sample")
        found = f"Found {len(self.kept):,} of {self.criteria.count:,} in {tries}"
        return f"{found}: {reasons}. {cure}." if reasons else f"{found}. {cure}."
