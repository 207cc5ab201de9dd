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
    "unmatched": ("did not match", "loosen --match, or give the start as --prompt"),
    "known": ("were in the training file", "raise --temperature, or train on more items"),
    "repeated": (
        "were empty, or had been drawn already",
        "raise --temperature, or shorten the prompt",
    ),
    "cut off": ("had not ended by --max-new-tokens", "raise that"),
}


@dataclass(frozen=True)
class Wish:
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


def search(
    draw: Draw, prompt: str, wish: Wish, seed: int | None, parameters: int, greedy: bool
) -> list[str]:
    """What follows the prompt in each sample that is kept. It says so if they are too few."""
    if not 1 <= (wanted := wish.count) <= limits.SAMPLES:
        raise UserError(f"num_samples must be from 1 to {limits.SAMPLES:,}.")
    pattern, kept, seen, faults = wish.pattern(), list[str](), {""}, Counter[str]()

    def fault_of(end: str | None, new: bool) -> str | None:
        if end is None:
            return "cut off"
        if not pattern.search(prompt + end):
            return "unmatched"
        if wish.is_new and (prompt + end).strip() in seen:
            return "repeated"
        return None if new else "known"

    most_tries = max(FEWEST_TRIES, TRIES_EACH * wanted)
    largest = max(1, min(LARGEST_ROUND, int(ROUND_PARAMETERS / parameters)))
    if greedy:  # every sample would be the same
        most_tries = largest = 1 if wish.is_new else wanted
    tries, rounds, last_find = 0, 0, time.monotonic()
    with tqdm(desc="Found", total=wanted, unit="", leave=False, delay=1, disable=None) as bar:
        while len(kept) < wanted and tries < most_tries:
            count = min(wanted << min(rounds, 9), largest, most_tries - tries)
            ends = _ends(draw, count, None if seed is None else seed + rounds * SEED_GAP, wish)
            texts = [prompt + (end or "") for end in ends]
            novelty = wish.is_new(texts) if wish.is_new else [True] * len(ends)
            for end, text, new in zip(ends, texts, novelty, strict=True):
                if fault := fault_of(end, new):
                    faults[fault] += 1
                elif len(kept) < wanted:
                    kept.append(end or "")
                    seen.add(text.strip())
                    last_find = time.monotonic()
            tries, rounds = tries + len(ends), rounds + 1
            bar.set_postfix_str(f"{tries:,} tried", refresh=False)
            bar.update(len(kept) - bar.n)
            if time.monotonic() - last_find > PATIENCE_SECONDS:
                break
    if len(kept) < wanted:
        shortfall = _shortfall(len(kept), wanted, tries, faults, greedy)
        if not kept:
            raise UserError(shortfall)
        log.warning(shortfall)
    return kept


def _ends(draw: Draw, count: int, seed: int | None, wish: Wish) -> list[str | None]:
    """None stands for an item that was cut off."""
    cut_off: set[int] = set()
    ends = joined(draw(num_samples=count, seed=seed, when_cut_off=cut_off.update))
    return [None if wish.whole and row in cut_off else end for row, end in enumerate(ends)]


def _shortfall(found: int, wanted: int, tries: int, faults: Counter[str], greedy: bool) -> str:
    ranked = [(*FAULTS[fault], count) for fault, count in faults.most_common()]
    reasons = ", ".join(f"{count:,} {reason}" for reason, _, count in ranked)
    cure = "Greedy sampling has one answer: raise --temperature, and leave out --top-k 1"
    cure = cure if greedy or not ranked else f"For more, {ranked[0][1]}"
    tried = counted(tries, "sample")
    return f"Found {found:,} of {wanted:,} in {tried}{': ' * bool(reasons)}{reasons}. {cure}."
