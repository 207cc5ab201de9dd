"""Text to ids and back."""

import codecs
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from chargpt.corpus.batches import Ids
from chargpt.corpus.encoded import CodedText, Renumbered, collected
from chargpt.corpus.reading import normalise
from chargpt.errors import UserError


class Tokenizer:
    """One id for each character. Subclasses cut text in other ways."""

    kind = "char"
    unit = "character"
    separator = ""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def learn(
        cls, known: "Tokenizer | None", train: CodedText, alphabet: Iterable[str], size: int
    ) -> "Tokenizer":
        """One for a corpus. `alphabet` has both splits' characters, and `known`'s ids stay."""
        return (known or cls([])).extended(alphabet)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tokenizer":
        tokens = stored["tokens"]
        if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
            raise ValueError("the vocabulary is not a list of strings")
        return cls(tokens)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def lengths(self) -> np.ndarray:
        """How many characters each id stands for. A mark that ends an item counts as one."""
        return np.ones(self.vocab_size, np.int64)

    @property
    def stop_id(self) -> int | None:
        """An id that ends generation wherever it appears."""
        return None

    def split(self, text: str) -> Sequence[str]:
        return text

    def unknown(self, text: str) -> list[str]:
        """Every token of the text that has no id, repeats included."""
        return [token for token in self.split(normalise(text)) if token not in self.ids]

    def encode(self, text: str, *, skip_unknown: bool = False) -> list[int]:
        tokens = self.split(normalise(text))
        ids = [self.ids[token] for token in tokens if token in self.ids]
        if len(ids) < len(tokens) and not skip_unknown:
            raise UserError(
                f"The model's vocabulary has no {name_tokens(self.unknown(text))}. Leave that "
                "out, or fine-tune with --init-from on text that has it."
            )
        return ids

    def encode_corpus(self, text: CodedText) -> Ids:
        return Renumbered(text.ids, np.array([self.ids[token] for token in text.alphabet]))

    def decode(self, ids: Iterable[int]) -> str:
        return self.separator.join(map(self.tokens.__getitem__, ids))

    def stream_decoder(self) -> Callable[[int], str]:
        """A function that gives each id's text in turn: none while a character is incomplete."""
        return self.tokens.__getitem__

    def extended(self, tokens: Iterable[str]) -> "Tokenizer":
        """A tokenizer that also knows these tokens. The old ones keep their ids."""
        return type(self)([*self.tokens, *sorted(set(tokens) - self.ids.keys())])

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "tokens": self.tokens}


class WhitespaceTokenizer(Tokenizer):
    """One id for each run of non-space characters, such as a phoneme."""

    kind = "whitespace"
    unit = "token"
    separator = " "

    def split(self, text: str) -> Sequence[str]:
        return text.split()

    @cached_property
    def lengths(self) -> np.ndarray:
        """With the space after each; the last space stands in for the end mark."""
        return np.array([len(token) + bool(token) for token in self.tokens])


class BytePieces(Tokenizer):
    """Each id stands for some bytes of UTF-8, which may be a part of a character."""

    pieces: Sequence[bytes]
    broken_bytes = "replace"  # what a stream shows of bytes that make no character

    @cached_property
    def lengths(self) -> np.ndarray:
        """A character counts where it begins."""
        return np.array([sum(byte & 0xC0 != 0x80 for byte in piece) for piece in self.pieces])

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[index] for index in ids).decode(errors="replace")

    def stream_decoder(self) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")(self.broken_bytes)
        return lambda index: decoder.decode(self.pieces[index])

    def extended(self, tokens: Iterable[str]) -> Tokenizer:
        return self  # it can spell anything


class ByteTokenizer(BytePieces):
    """UTF-8 bytes after four special ids, as in the miniLLM course."""

    kind = "byte"
    unit = "byte"
    SPECIALS = ("<PAD>", "<UNK>", "<BOS>", "<EOS>")
    pieces = (b"", "\ufffd".encode(), b"", b"", *(bytes([byte]) for byte in range(256)))

    def __init__(self, tokens: Sequence[str] = ()) -> None:
        super().__init__([*self.SPECIALS, *map(chr, range(256))])

    @property
    def stop_id(self) -> int:
        return self.ids["<EOS>"]

    def split(self, text: str) -> Sequence[str]:
        return text.encode(errors="replace").decode("latin-1")

    def encode_corpus(self, text: CodedText) -> Ids:
        parts = (np.frombuffer(passage.encode(), np.uint8) for passage in text.passages())
        return Renumbered(collected(parts, 256, len(text)), len(self.SPECIALS) + np.arange(256))


class MissingTokenizer(Tokenizer):
    """Stands in for the vocabulary that an imported model came without."""

    kind = "missing"

    def _refuse(self, *_: object, **__: object) -> Any:
        raise UserError(
            f"This model was imported without a vocabulary for its {self.vocab_size} ids, so it "
            "can't read or write text. Import it again with --meta and a JSON list of its "
            "characters, or call chargpt.load(...).model on ids."
        )

    split = decode = stream_decoder = extended = _refuse


def name_tokens(tokens: Iterable[str], most: int = 8) -> str:
    """Distinct tokens for a message. Code points show what a terminal may not."""
    names = [_named(t) if len(t) == 1 else repr(t) for t in dict.fromkeys(tokens)]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _named(character: str) -> str:
    """One that leaves no mark of its own goes by its name in Unicode."""
    name, code = unicodedata.name(character, ""), f"U+{ord(character):04X}"
    invisible = unicodedata.category(character)[0] in "CZM" or name.endswith(("FILLER", "BLANK"))
    return f"{name} ({code})" if name and invisible else f"{character!r} ({code})"
