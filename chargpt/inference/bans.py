"""Ruling out tokens while a text is drawn: those that would repeat it, or spell a banned text."""

import codecs
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from chargpt.corpus.tokenizers import BytePieces, Tokenizer
from chargpt.errors import UserError

KEPT_MASKS = 1024


class Ban(ABC):
    """It follows a batch of texts. The token `end` is never ruled out."""

    dead_end: str  # why a text that no token may follow ends there

    def __init__(self, end: int | None) -> None:
        self._end = end
        self.cornered: set[int] = set()  # the rows of such texts

    @abstractmethod
    def note(self, drawn: Sequence[int]) -> None:
        """Each text's newest token."""

    @abstractmethod
    def _banned(self, vocab_size: int) -> Tensor:
        """[B, V]: True for a token that may not come next."""

    def __call__(self, logits: Tensor) -> Tensor:
        allowed = logits.masked_fill(self._banned(logits.size(1)), -math.inf)
        if self._end is not None:
            allowed[:, self._end] = logits[:, self._end]
        cornered = allowed.amax(-1, keepdim=True).isneginf()
        self.cornered.update(cornered.nonzero()[:, 0].tolist())
        return torch.where(cornered, logits, allowed)


class TextBan(Ban):
    """Rules out each token that would complete one of `texts`, in any letter case.

    Which those are depends only on how much of a banned text has just been written, so each such
    state's mask is made once.
    """

    dead_end = "any token would complete a text of --ban"

    def __init__(
        self, texts: Sequence[str], tokenizer: Tokenizer, prompt: str, rows: int, end: int | None
    ) -> None:
        super().__init__(end)
        if "" in texts:
            raise UserError("A banned text can't be empty.")
        folded = {_folded(text) for text in texts}
        self._anywhere = re.compile("|".join(map(re.escape, folded)))
        self._rests: dict[str, list[str]] = defaultdict(list)  # by the start that they complete
        for text in folded:
            for cut in range(1, len(text)):
                self._rests[text[:cut]].append(text[cut:])
        self._longest = max(map(len, folded))

        if isinstance(tokenizer, BytePieces):
            self._pieces = tokenizer.pieces
        else:
            self._pieces = [token.encode() for token in tokenizer.tokens]
        self._texts = [_folded(piece.decode(errors="ignore")) for piece in self._pieces]
        self._going_on = [i for i, piece in enumerate(self._pieces) if b"\x80" <= piece < b"\xc0"]
        self._after = lru_cache(KEPT_MASKS)(self._mask_after)
        self._by_themselves = torch.tensor([bool(self._anywhere.search(t)) for t in self._texts])
        self._decoders = [codecs.getincrementaldecoder("utf-8")("ignore") for _ in range(rows)]
        self._tails = [self._begun(_folded(prompt))] * rows

    def note(self, drawn: Sequence[int]) -> None:
        self._tails = [
            self._begun(tail + _folded(decoder.decode(self._pieces[token])))
            for tail, decoder, token in zip(self._tails, self._decoders, drawn, strict=True)
        ]

    def _banned(self, vocab_size: int) -> Tensor:
        half_characters = (decoder.getstate()[0] for decoder in self._decoders)
        return torch.stack(list(map(self._after, self._tails, half_characters)))

    def _begun(self, text: str) -> str:
        """Its longest end that is the start of a banned text."""
        ends = (text[-size:] for size in range(min(len(text), self._longest), 0, -1))
        return next((end for end in ends if end in self._rests), "")

    def _mask_after(self, tail: str, half_character: bytes) -> Tensor:
        rests = tuple(rest for at in range(len(tail)) for rest in self._rests.get(tail[at:], ()))
        if not half_character:
            return self._by_themselves | torch.tensor([t.startswith(rests) for t in self._texts])
        mask = self._after(tail, b"").clone()
        for token in self._going_on:
            text = _folded((half_character + self._pieces[token]).decode(errors="ignore"))
            mask[token] = text.startswith(rests) or bool(self._anywhere.search(text))
        return mask


def _folded(text: str) -> str:
    """casefold would make ß two letters. Lower case has another sigma at the end of a word."""
    return text.lower().replace("ς", "σ")


class RepeatBan(Ban):
    """Rules out each token that would end a run of `length` tokens that its text has already.

    It remembers all of a text, which the model does not.
    """

    def __init__(self, length: int, prompt: Sequence[int], rows: int, end: int | None) -> None:
        super().__init__(end)
        self.dead_end = f"any token would repeat a run of {length}"
        self._prompt = _Runs(length - 1, ())
        for token in prompt:
            self._prompt.add(token)
        self._texts = [_Runs(length - 1, self._prompt.latest) for _ in range(rows)]

    def note(self, drawn: Sequence[int]) -> None:
        for text, token in zip(self._texts, drawn, strict=True):
            text.add(token)

    def _banned(self, vocab_size: int) -> Tensor:
        places = [
            row * vocab_size + token
            for row, text in enumerate(self._texts)
            for runs in (self._prompt, text)
            for token in runs.followers.get(text.key, ())
        ]
        banned = torch.zeros(len(self._texts), vocab_size, dtype=torch.bool)
        banned.view(-1)[places] = True
        return banned


class _Runs:
    """What has followed each run of `length` tokens in a text. A run goes by its hash."""

    def __init__(self, length: int, before: Sequence[int]) -> None:
        self.latest = deque(before, maxlen=length)
        self.key = hash(tuple(self.latest))
        self.followers: dict[int, set[int]] = {}

    def add(self, token: int) -> None:
        self.followers.setdefault(self.key, set()).add(token)
        self.latest.append(token)
        self.key = hash(tuple(self.latest))
