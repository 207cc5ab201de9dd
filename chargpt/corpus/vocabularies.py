"""Every kind of tokenizer, by the name that settings and checkpoints give it."""

from typing import Any

from chargpt.corpus.bpe import BpeTokenizer
from chargpt.corpus.tokenizers import (
    ByteTokenizer,
    MissingTokenizer,
    Tokenizer,
    WhitespaceTokenizer,
)

TOKENIZERS: dict[str, type[Tokenizer]] = {
    kind.kind: kind
    for kind in (Tokenizer, WhitespaceTokenizer, ByteTokenizer, BpeTokenizer, MissingTokenizer)
}


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    return TOKENIZERS[stored["kind"]].from_json(stored)
