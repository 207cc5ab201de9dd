"""Around the loop of sample.py: the KV cache, a context of any length, and text in and out."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import torch
from torch import Tensor

from chargpt import limits, parity, sample
from chargpt.corpus.reading import normalise
from chargpt.corpus.tokenizers import BpeTokenizer, Tokenizer
from chargpt.errors import DivergedError, UserError
from chargpt.inference.bans import Ban, RepeatBan, TextBan
from chargpt.inference.filters import HOTTEST, Sampling
from chargpt.model import GPT, KVCache
from chargpt.shortcuts import cache_agrees, lean_twin

log = logging.getLogger(__name__)


MOST_SAMPLES = limits.SAMPLES
SHORTEST_SAMPLE = 20  # tokens, from a pretrained model


class Decoder:
    """Feeds ids to a GPT and gives the logits for the next one.

    When the context is full, the cache is refilled from its newer half. The model then always
    sees between half and all of block_size, at a cost of one prefill every half context.
    Without `cache`, or where that would change the logits, it sees the same ids, and reads them
    all again for each new one.
    """

    def __init__(self, model: GPT, most_tokens: int | None = None, cache: bool = True) -> None:
        self.config, self.block_size = model.config, model.config.block_size
        self.device = next(model.parameters()).device
        self.cache = KVCache(min(self.block_size, most_tokens or self.block_size))
        self.context: list[Tensor] = []
        twin, trial = lean_twin(model), parity.trial_ids(model, self.cache.capacity)
        self.cached = cache and cache_agrees(model, twin, trial)
        self.model = twin if self.cached else model
        self._seen = torch.empty(0, 0, dtype=torch.long)

    def __call__(self, ids: Tensor) -> Tensor:
        """In the model's place: a text's latest ids [B, T] -> its last logits [B, 1, V].

        They come on the CPU, so that a seed means the same on every device.
        """
        seen, self._seen, length = self._seen, ids, ids.size(1)
        grown = length == min(seen.size(1) + 1, self.block_size) and length <= self.cache.capacity
        if grown and torch.equal(ids[:, :-1], seen[:, seen.size(1) + 1 - length :]):
            ids = ids[:, -1:]
        elif self.context or length > self.cache.capacity:  # an edited loop has another text
            self.context, self.cache = [], KVCache(self.block_size)
        # Moved and then cast: on MPS, both in one call turn half precision into garbage.
        logits = self.feed(ids).cpu().float()
        if not math.isfinite(logits.max()):
            raise DivergedError("This model's logits are not finite: its training diverged.")
        return logits

    @torch.inference_mode()
    def feed(self, ids: Tensor) -> Tensor:
        """[B, T] -> [B, 1, V]"""
        self.context.append(ids)
        if self.cache.length + ids.size(1) > self.block_size:
            keep = min(self.block_size, max(ids.size(1), self.block_size // 2))
            ids = torch.cat(self.context, dim=1)[:, -keep:]
            self.context, self.cache = [ids], KVCache(self.block_size)
        if self.cached:
            return self.model(ids.to(self.device), self.cache)[:, -1:]
        self.cache.length += ids.size(1)  # it only counts
        return self.model(torch.cat(self.context, dim=1).to(self.device))[:, -1:]


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """What to begin from when there is no prompt: a line break if the vocabulary has one."""
    line_break, space = (tokenizer.encode(text, skip_unknown=True) for text in "\n ")
    return line_break or space or [0]


def is_of_a_pretrained_model(tokenizer: Tokenizer) -> bool:
    """Subwords that were learnt here from running text have no token for its end."""
    return tokenizer.kind == "bpe" and tokenizer.stop_id is not None


def stream_text(
    model: GPT,
    tokenizer: Tokenizer,
    prompt: str,
    max_new_tokens: int,
    sampling: Sampling,
    *,
    num_samples: int = 1,
    stop: Sequence[str] = (),
    ban: Sequence[str] = (),
    seed: int | None = None,
    cache: bool = True,
    eos_id: int | None = None,
    when_cut_off: Callable[[set[int]], None] | None = None,
) -> Iterator[list[str]]:
    """At each step, the next piece of every sample. Bad arguments are refused at the call.

    `eos_id` is the id that begins and ends an item of a list. `when_cut_off` is told of the samples
    that had not ended by max_new_tokens, if there are any.
    """
    if max_new_tokens < 0 or not 1 <= num_samples <= MOST_SAMPLES:
        raise UserError(
            f"max_new_tokens must be 0 or more, and num_samples from 1 to {MOST_SAMPLES:,}."
        )
    typed, end = tokenizer.encode(prompt), tokenizer.stop_id if eos_id is None else eos_id
    space = _LastSpace(tokenizer, typed)
    context = space.rest if eos_id is None else [eos_id, *space.rest]
    # Cut before it is copied for every sample: the model would see no more of it.
    context = context[-model.config.block_size :] or start_ids(tokenizer)
    filters = [StopFilter([normalise(text) for text in stop]) for _ in range(num_samples)]
    decoders = [tokenizer.stream_decoder() for _ in range(num_samples)]
    bans: list[Ban] = []
    # A model that has learnt from the web may write nothing but blank lines, or end at once.
    pretrained = eos_id is None and is_of_a_pretrained_model(tokenizer)
    ban, steps = [*ban, *["\n\n\n\n"] * pretrained], count()
    if ban:
        before = tokenizer.decode(space.rest)
        bans.append(TextBan(list(map(normalise, ban)), tokenizer, before, num_samples, end))
    if sampling.no_repeat:
        bans.append(RepeatBan(sampling.no_repeat, space.rest, num_samples, end))
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)

    def adjust(logits: Tensor, ids: Tensor) -> Tensor:
        logits = space.owe(logits)
        if pretrained and next(steps) < SHORTEST_SAMPLE:
            logits = logits.index_fill(1, torch.tensor([end]), -math.inf)
        for each in bans:
            logits = each(logits)
        return sampling.adjust(logits, ids)

    def piece(row: int, token: int) -> str:
        for each in bans:
            if row in each.cornered and not filters[row].stopped:
                log.warning(f"A sample ends early: {each.dead_end}.")
                return filters[row].finish()
        if token == end:
            return filters[row].finish()
        return filters[row].feed(decoders[row](token).removeprefix(space.owed))

    def pieces() -> Iterator[list[str]]:
        decoder = Decoder(model, len(context) + max_new_tokens, cache)
        ids = torch.tensor([context]).expand(num_samples, -1)
        heat = min(sampling.temperature, HOTTEST)
        for drawn in sample.generate(decoder, ids, max_new_tokens, heat, adjust, generator):
            tokens = [token for (token,) in drawn.tolist()]
            yield [piece(row, token) for row, token in enumerate(tokens)]
            space.owed = ""
            if all(stops.stopped for stops in filters):
                break
            for each in bans:
                each.note(tokens)
        cut_off = {row for row, stops in enumerate(filters) if not stops.stopped}
        if cut_off and when_cut_off:
            when_cut_off(cut_off)
        yield [stops.finish() for stops in filters]

    return pieces()


class _LastSpace:
    """A subword holds the space before it, so a model has hardly seen one alone, as in "Bob: ".

    That space is taken off the prompt, and the first token drawn must begin with it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._pieces = tokenizer.pieces if isinstance(tokenizer, BpeTokenizer) else []
        alone = bool(self._pieces and prompt) and self._pieces[prompt[-1]] == b" "
        self.owed, self.rest = (" ", prompt[:-1]) if alone else ("", prompt)

    def owe(self, logits: Tensor) -> Tensor:
        if not self.owed:
            return logits
        others = torch.tensor([not piece.startswith(b" ") for piece in self._pieces])
        return logits.masked_fill(others, -math.inf)


def joined(steps: Iterator[list[str]]) -> list[str]:
    """Each sample's whole text."""
    return ["".join(pieces) for pieces in zip(*steps, strict=True)]


# Ending streamed text at a stop string, without ever showing part of one --------------------------


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise UserError("A stop string can't be empty.")
        self.stops = sorted(stops, key=len, reverse=True)
        self.stopped = False
        self._held = ""  # the longest tail that may yet become a stop string

    def feed(self, text: str) -> str:
        """The part of the text so far that is now safe to show."""
        if not self.stops:
            return "" if self.stopped else text
        shown = ""
        for character in text:
            if self.stopped:
                break
            self._held += character
            if found := next((stop for stop in self.stops if self._held.endswith(stop)), None):
                self._held = self._held.removesuffix(found)
                return shown + self.finish()
            while not any(stop.startswith(self._held) for stop in self.stops):
                shown, self._held = shown + self._held[0], self._held[1:]
        return shown

    def finish(self) -> str:
        """End the text, and give up what was held back."""
        held, self._held, self.stopped = self._held, "", True
        return held
