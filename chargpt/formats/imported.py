"""Reading a character-level nanoGPT checkpoint, without running code from it."""

import io
import json
import pickle
from pathlib import Path
from typing import NoReturn

import torch

from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.formats.textbook import from_gpt2_names, imported_settings
from chargpt.storage.checkpoint import Checkpoint

SHAPE = ("n_layer", "n_head", "n_embd", "block_size")


def import_nanogpt(path: Path, meta: Path | None) -> Checkpoint:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors and plain data, and loading it could run code. "
            "A checkpoint from nanoGPT's train.py does not."
        ) from None
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(f"{path} is damaged, or not a PyTorch file: {error}") from None
    try:
        shape = {name: saved["model_args"][name] for name in SHAPE}
        theirs = {k.removeprefix("_orig_mod."): v.float() for k, v in saved["model"].items()}
        table = theirs["transformer.wte.weight"]
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a nanoGPT checkpoint: it lacks {error}.") from None
    if meta is None:
        raise UserError(
            "A nanoGPT checkpoint holds no vocabulary. Pass --meta with its data set's meta.pkl, "
            "such as data/shakespeare_char/meta.pkl. Only character-level models have one."
        )

    head = theirs.get("lm_head.weight", table)
    settings = imported_settings(
        **shape,
        activation="gelu",
        bias="transformer.ln_f.bias" in theirs,
        tie_head=head.equal(table),
    )
    weights = from_gpt2_names(theirs, settings)
    return Checkpoint(settings, {"target": read_vocabulary(meta, len(table))}, weights)


# Reading the vocabulary of an imported model: a JSON list of characters, or nanoGPT's meta.pkl ----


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
