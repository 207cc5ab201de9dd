"""Subwords: byte-level BPE, as GPT-2 has it, through the `tokenizers` library."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from chargpt.corpus.batches import Ids
from chargpt.corpus.encoded import CodedText, Renumbered, collected, passages_of
from chargpt.corpus.tokenizers import BytePieces, Tokenizer
from chargpt.errors import needs_extra

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"  # GPT-2 has it
USUAL_SIZE = 1024
LEARNT_FROM = 20_000_000  # characters, spread through a longer text


def _spelled_bytes() -> dict[int, int]:
    """A token is stored with a printable character for each byte. This table undoes that."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {256 + place: byte for place, byte in enumerate(others)}


class BpeTokenizer(BytePieces):
    """Starts from the 256 bytes, so it knows every text, and joins the commonest neighbours."""

    kind = "bpe"
    unit = "token"
    broken_bytes = "ignore"  # a token may end inside a character that the model never finishes

    def __init__(self, definition: dict[str, Any]) -> None:
        """`definition` is the content of the library's tokenizer.json."""
        self.definition, table = definition, _spelled_bytes()
        learnt = {index: token for token, index in definition["model"]["vocab"].items()}
        by_id = {token["id"]: token["content"] for token in definition["added_tokens"]} | learnt
        super().__init__([by_id[index] for index in range(len(by_id))])
        self.pieces = [
            token.translate(table).encode("latin-1") if index in learnt else token.encode()
            for index, token in enumerate(self.tokens)
        ]

    @classmethod
    def learn(
        cls, known: Tokenizer | None, train: CodedText, alphabet: Iterable[str], size: int
    ) -> Tokenizer:
        if known:
            return known
        with needs_extra("bpe", "--tokenizer bpe"):
            import tokenizers
        from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

        library, size = tokenizers.Tokenizer(models.BPE()), size or USUAL_SIZE
        line_ends = normalizers.Replace(tokenizers.Regex("\r\n?"), "\n")
        library.normalizer = normalizers.Sequence([line_ends, normalizers.NFC()])
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        library.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        library.train_from_iterator(train.passages(LEARNT_FROM), trainer)
        if (found := library.get_vocab_size()) < size:
            log.warning(f"The text has only enough repeats for {found:,} of the {size:,} tokens.")
        return cls(json.loads(library.to_str()))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Tokenizer:
        return cls(stored["definition"])

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "definition": self.definition}

    @property
    def stop_id(self) -> int | None:
        return self.ids.get(END_OF_TEXT)

    def with_end_token(self) -> "BpeTokenizer":
        if self.stop_id is not None:
            return self
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        token = {"id": self.vocab_size, "content": END_OF_TEXT, "special": True} | flags
        added = [*self.definition["added_tokens"], token]
        return BpeTokenizer(self.definition | {"added_tokens": added})

    @property
    def merges(self) -> list[str]:
        pairs = self.definition["model"]["merges"]
        return [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]

    def split(self, text: str) -> Sequence[str]:
        return [self.tokens[index] for index in self.encode(text)]

    def unknown(self, text: str) -> list[str]:
        return []

    def encode(self, text: str, *, skip_unknown: bool = False) -> list[int]:
        passages = passages_of(text.encode(errors="replace").decode())
        return [index for ids in self._encode_each(passages) for index in ids]

    def encode_corpus(self, text: CodedText) -> Ids:
        ids = collected(self._encode_each(text.passages()), self.vocab_size, len(text))
        return Renumbered(ids, np.arange(self.vocab_size))  # which widens them as they are read

    def _encode_each(self, passages: Iterable[str]) -> Iterator[list[int]]:
        return (self._library.encode(text, add_special_tokens=False).ids for text in passages)

    @cached_property
    def _library(self) -> Any:
        with needs_extra("bpe", "A model of subwords"):
            import tokenizers
        return tokenizers.Tokenizer.from_str(json.dumps(self.definition))
