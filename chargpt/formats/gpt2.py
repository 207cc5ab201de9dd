"""Reading a pretrained GPT-2: `hf:NAME` from the Hugging Face hub, or `hf:FOLDER`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chargpt.corpus.bpe import BpeTokenizer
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
