"""Reading other programs' models: a pretrained GPT-2 (`hf:NAME`), and nanoGPT's checkpoints."""

import io
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch

from chargpt.corpus.tokenizers import BpeTokenizer, Tokenizer
from chargpt.errors import UserError, needs_extra
from chargpt.formats.textbook import GPT2_ACTIVATIONS, from_gpt2_names, imported_settings
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint

HUB = "hf:"
ACTIVATIONS = {theirs: ours for ours, theirs in GPT2_ACTIVATIONS.items()}
ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh"}
USUAL = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def gpt2_settings(source: str) -> Settings:
    """From its config alone."""
    with _transformers(source) as (transformers, name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != "gpt2":
        raise UserError(f"{source} is a {config.model_type} model, and only GPT-2's shape is read.")
    unusual = [key for key, value in USUAL.items() if getattr(config, key) != value]
    unusual += ["activation_function"] * (config.activation_function not in ACTIVATIONS)
    if unusual:
        raise UserError(f"{source} differs from GPT-2 in {', '.join(unusual)}, so it is not read.")
    return imported_settings(
        n_layer=config.n_layer,
        n_head=config.n_head,
        n_embd=config.n_embd,
        ffn_dim=config.n_inner or 0,
        block_size=config.n_positions,
        activation=ACTIVATIONS[config.activation_function],
        bias=True,
        tie_head=config.tie_word_embeddings,
        tokenizer="bpe",
    )


def import_gpt2(source: str) -> Checkpoint:
    settings = gpt2_settings(source)
    with _transformers(source) as (transformers, name):
        words = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        definition = json.loads(words.backend_tokenizer.to_str())
        byte_level = (definition["decoder"] or {}).get("type") == "ByteLevel"
        if definition["model"]["type"] != "BPE" or not byte_level or len(words) < 256:
            raise UserError(f"{source} lacks a byte-level BPE tokenizer, such as GPT-2 has.")
        model, report = transformers.GPT2LMHeadModel.from_pretrained(name, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers has made those up
        raise UserError(f"{source} lacks weights, such as {missing[0]}.")

    tokenizer = BpeTokenizer(definition | {"truncation": None, "padding": None})
    if tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(f"{source} has more tokens in its tokenizer than in its model.")
    theirs = {
        key: weight.float().T.contiguous() if ".c_" in key and weight.ndim == 2 else weight.float()
        for key, weight in model.state_dict().items()  # it stores its layers as [in, out]
    }
    for key in ("transformer.wte.weight", "lm_head.weight"):  # rows may be padded, for speed
        theirs[key] = theirs[key][: tokenizer.vocab_size]
    return Checkpoint(settings, {"target": tokenizer}, from_gpt2_names(theirs, settings))


def is_pretrained(settings: Settings) -> bool:
    return (settings.name, settings.tokenizer) == ("imported", "bpe")


@contextmanager
def _transformers(source: str) -> Iterator[tuple[Any, str]]:
    with needs_extra("hf", source):
        import transformers
    try:
        yield transformers, os.path.expanduser(source.removeprefix(HUB))
    except UserError:
        raise
    except Exception as error:  # the hub and a damaged file raise errors of many kinds
        raise UserError(
            f"Could not read {source}. After {HUB} comes a model's folder, or its name on the hub, "
            f"such as distilbert/distilgpt2. {str(error).partition(chr(10))[0]}"
        ) from None


# Reading a character-level nanoGPT checkpoint, without running code from it -----------------------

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
