"""Text to ids and back."""

import codecs
import json
import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from chargpt.corpus.batches import Ids
from chargpt.corpus.reading import normalise
from chargpt.corpus.stream import CodedText, Renumbered, collected, passages_of
from chargpt.errors import UserError, needs_extra

log = logging.getLogger(__name__)

MULTILINE_EOS = "\ufdd0"  # ends items that have line breaks; Unicode keeps it for such uses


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
        return self.ids.get(MULTILINE_EOS)

    def word_starts(self) -> tuple[int, ...]:
        """The ids of the tokens that can't go on with a word, for model.py's Words."""
        return tuple(i for i in range(self.vocab_size) if _starts_a_word(self.decode([i])))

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

    def spelling(self, index: int) -> str:
        """A token as a person reads it. No two are spelled alike."""
        return self.tokens[index]

    def stream_decoder(self) -> Callable[[int], str]:
        """A function that gives each id's text in turn: none while a character is incomplete."""
        return self.tokens.__getitem__

    def extended(self, tokens: Iterable[str]) -> "Tokenizer":
        """A tokenizer that also knows these tokens. The old ones keep their ids."""
        return type(self)([*self.tokens, *sorted(set(tokens) - self.ids.keys())])

    def without_eos(self) -> "Tokenizer":
        if MULTILINE_EOS not in self.ids:
            return self
        return type(self)([token for token in self.tokens if token != MULTILINE_EOS])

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

    def spelling(self, index: int) -> str:
        return self.pieces[index].decode(errors="backslashreplace") or self.tokens[index]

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

    split = decode = spelling = stream_decoder = extended = _refuse

    def word_starts(self) -> tuple[int, ...]:
        return ()


def _starts_a_word(token: str) -> bool:
    """A Chinese character is about a word by itself, and no spaces mark longer ones."""
    if not token or unicodedata.name(token[0], "").startswith("CJK"):
        return True
    part_of_a_character = token[0] == "\ufffd"
    return not (unicodedata.category(token[0])[0] in "LMN" or part_of_a_character)


def name_tokens(tokens: Iterable[str], most: int = 8) -> str:
    """Distinct tokens for a message. Code points show what a terminal may not."""
    names = [_named(t) if len(t) == 1 else repr(t) for t in dict.fromkeys(tokens)]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _named(character: str) -> str:
    """One that leaves no mark of its own goes by its name in Unicode."""
    name, code = unicodedata.name(character, ""), f"U+{ord(character):04X}"
    invisible = unicodedata.category(character)[0] in "CZM" or name.endswith(("FILLER", "BLANK"))
    return f"{name} ({code})" if name and invisible else f"{character!r} ({code})"


# Subwords: byte-level BPE, as GPT-2 has it, through the `tokenizers` library ----------------------


END_OF_TEXT = "<|endoftext|>"  # GPT-2 has it
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>")  # and other pretrained models these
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
        self._lacking = set(range(256)) - {piece[0] for piece in self.pieces if len(piece) == 1}

    @classmethod
    def learn(
        cls, known: Tokenizer | None, train: CodedText, alphabet: Iterable[str], size: int
    ) -> Tokenizer:
        if known:
            if lacking := known.unknown("".join(alphabet)):
                log.warning(f"The model can't spell {name_tokens(lacking)}, so that is left out.")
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
        return next((self.ids[token] for token in END_TOKENS if token in self.ids), None)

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
        """Some pretrained ones lack the bytes of a few control characters."""
        if not self._lacking:
            return []
        odd = {c for c in set(text) if self._lacking.intersection(c.encode(errors="replace"))}
        return [character for character in text if character in odd] if odd else []

    def encode(self, text: str, *, skip_unknown: bool = False) -> list[int]:
        if not skip_unknown and (lacking := self.unknown(text)):
            raise UserError(f"The model can't spell {name_tokens(lacking)}. Leave that out.")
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


# Every kind of tokenizer, by the name that settings and checkpoints give it -----------------------

TOKENIZERS: dict[str, type[Tokenizer]] = {
    kind.kind: kind
    for kind in (Tokenizer, WhitespaceTokenizer, ByteTokenizer, BpeTokenizer, MissingTokenizer)
}


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    return TOKENIZERS[stored["kind"]].from_json(stored)


Vocabulary = dict[str, Tokenizer]  # "target" is what the model predicts; pairs add "source"
