"""Text to ids and back."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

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

    def decode(self, ids: Iterable[int]) -> str:
        return self.separator.join(self.tokens[index] for index in ids)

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


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes after four special ids, as in the miniLLM course."""

    kind = "byte"
    unit = "byte"
    SPECIALS = ("<PAD>", "<UNK>", "<BOS>", "<EOS>")
    _BYTES = (b"", "\ufffd".encode(), b"", b"", *(bytes([byte]) for byte in range(256)))

    def __init__(self, tokens: Sequence[str] = ()) -> None:
        super().__init__([*self.SPECIALS, *map(chr, range(256))])

    @property
    def stop_id(self) -> int:
        return self.ids["<EOS>"]

    def split(self, text: str) -> Sequence[str]:
        return text.encode(errors="replace").decode("latin-1")

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self._BYTES[index] for index in ids).decode(errors="replace")

    def stream_decoder(self) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda index: decoder.decode(self._BYTES[index])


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


TOKENIZERS: dict[str, type[Tokenizer]] = {
    kind.kind: kind for kind in (Tokenizer, WhitespaceTokenizer, ByteTokenizer, MissingTokenizer)
}


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    tokens = stored["tokens"]
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise ValueError("the vocabulary is not a list of strings")
    return TOKENIZERS[stored["kind"]](tokens)


def name_tokens(tokens: Iterable[str], most: int = 8) -> str:
    """Distinct tokens for a message. Code points show what a terminal may not."""
    names = [
        f"{token!r} (U+{ord(token):04X})" if len(token) == 1 else repr(token)
        for token in dict.fromkeys(tokens)
    ]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
