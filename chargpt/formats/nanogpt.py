"""Reading a character-level nanoGPT checkpoint, without running code from it."""

import pickle
from pathlib import Path

import torch

from chargpt.errors import UserError
from chargpt.formats.textbook import from_gpt2_names, imported_settings
from chargpt.formats.vocabulary_files import read_vocabulary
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
