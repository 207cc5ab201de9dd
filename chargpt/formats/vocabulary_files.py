"""Reading the vocabulary of an imported model: a JSON list of characters, or nanoGPT's meta.pkl."""

import io
import json
import pickle
from pathlib import Path
from typing import NoReturn

from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError


class _PlainDataUnpickler(pickle.Unpickler):
    """A pickle can only run code through a name that it looks up. This one finds none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run code: {module}.{name}")


def read_vocabulary(path: Path, vocab_size: int) -> Tokenizer:
    content = path.read_bytes()
    try:
        if content.startswith((b"\x80", b"(d", b"}")):
            by_id = _PlainDataUnpickler(io.BytesIO(content)).load()["itos"]
            tokens = [by_id[index] for index in range(len(by_id))]
        else:
            tokens = json.loads(content)
        if not isinstance(tokens, list) or not all(
            isinstance(t, str) and len(t) == 1 for t in tokens
        ):
            raise ValueError("its tokens are not single characters")
        if len(set(tokens)) < len(tokens):
            raise ValueError("a character appears twice")
    except Exception as error:  # a malformed pickle can raise nearly anything
        raise UserError(
            f"{path} is not a character vocabulary ({error}). --meta takes nanoGPT's meta.pkl "
            "or a JSON list of characters."
        ) from None
    if len(tokens) != vocab_size:
        raise UserError(
            f"{path} has {len(tokens)} characters, but the model has {vocab_size} ids. "
            "Pass --meta with the vocabulary that it was trained with."
        )
    return Tokenizer(tokens)
