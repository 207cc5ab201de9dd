"""Reading a pretrained GPT-2 or Llama, named as `hf:NAME` on the hub or as `hf:FOLDER`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from chargpt import parity
from chargpt.corpus.tokenizers import BpeTokenizer
from chargpt.errors import UserError, needs_extra
from chargpt.formats.textbook import (
    GPT2_ACTIVATIONS,
    LLAMA_FORM,
    from_gpt2_names,
    imported_settings,
    llama_names,
)
from chargpt.inference.stock import StockGPT
from chargpt.restoring import with_stock_reference
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint
from chargpt.tasks import least_parameters
from chargpt.training.machine import memory_size

HUB, EXAMPLE = "hf:", "HuggingFaceTB/SmolLM2-135M"
LONGEST_CONTEXT = 1024  # of a model with rotary positions, whose own may be too slow for a laptop
LOADING_BYTES = 12  # for each parameter: transformers' float32 copy, the checkpoint's and ours
ACTIVATIONS = {theirs: ours for ours, theirs in GPT2_ACTIVATIONS.items()}
ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh"}


def is_pretrained(settings: Settings) -> bool:
    return (settings.name, settings.tokenizer) == ("imported", "bpe")


def name_or_folder(source: str) -> str:
    return os.path.expanduser(source.removeprefix(HUB))


def pretrained_settings(source: str) -> Settings:
    """From its config alone, so that what can't be run is refused before it is downloaded."""
    with _transformers(source) as (transformers, name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not (read := {"gpt2": _gpt2, "llama": _llama}.get(config.model_type)):
        raise UserError(
            f"{source} is a {config.model_type} model, and only the shapes of GPT-2 and Llama are "
            f"read. Try {HUB}{EXAMPLE}."
        )
    shape, as_usual = read(config)
    if unusual := [key for key, holds in as_usual.items() if not holds]:
        raise UserError(f"model.py can't reproduce the {', '.join(unusual)} of {source}.")
    settings = imported_settings(**shape, tie_head=config.tie_word_embeddings, tokenizer="bpe")
    parameters = least_parameters(settings, config.vocab_size)
    if (needed := LOADING_BYTES * parameters) > memory_size():
        raise UserError(
            f"{source} has {parameters:,} parameters, and loading it takes {needed / 1e9:,.1f} GB "
            f"of memory. This computer has {memory_size() / 1e9:,.1f} GB. Take a smaller model."
        )
    return settings


def _gpt2(config: Any) -> tuple[dict[str, Any], dict[str, bool]]:
    shape = {name: getattr(config, name) for name in ("n_layer", "n_head", "n_embd")} | {
        "ffn_dim": config.n_inner or 0,
        "block_size": config.n_positions,
        "activation": ACTIVATIONS.get(config.activation_function),
        "bias": True,
    }
    return shape, {
        "activation_function": config.activation_function in ACTIVATIONS,
        "layer_norm_epsilon": config.layer_norm_epsilon == 1e-5,
        "scale_attn_weights": config.scale_attn_weights,
        "scale_attn_by_inverse_layer_idx": not config.scale_attn_by_inverse_layer_idx,
        "add_cross_attention": not config.add_cross_attention,
    }


def _llama(config: Any) -> tuple[dict[str, Any], dict[str, bool]]:
    shape = LLAMA_FORM | {
        "n_layer": config.num_hidden_layers,
        "n_head": config.num_attention_heads,
        "n_kv_head": config.num_key_value_heads,
        "n_embd": config.hidden_size,
        "ffn_dim": config.intermediate_size,
        "block_size": min(config.max_position_embeddings, LONGEST_CONTEXT),
        "rotary_base": config.rope_parameters["rope_theta"],
        "rms_gain": True,
        "rms_epsilon": config.rms_norm_eps,
    }
    return shape, {
        "hidden_act": config.hidden_act == "silu",
        "rope_scaling": config.rope_parameters["rope_type"] == "default",
        "head_dim": config.head_dim * config.num_attention_heads == config.hidden_size,
        "attention_bias": not config.attention_bias,
        "mlp_bias": not config.mlp_bias,
    }


@torch.no_grad()
def import_pretrained(source: str) -> Checkpoint:
    """Only if the unedited model.py makes transformers' own logits of its weights."""
    settings = pretrained_settings(source)
    with _transformers(source) as (transformers, name):
        tokenizer = _tokenizer(transformers, name, source)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):  # transformers has made those up
        raise UserError(f"{source} lacks weights, such as {missing[0]}.")
    if (size := tokenizer.vocab_size) > model.config.vocab_size:
        raise UserError(f"{source} has more tokens in its tokenizer than in its model.")

    weights = _our_weights(model.state_dict(), model.config.model_type, settings)
    for key in weights.keys() & {"embedding.tokens.weight", "head.weight"}:
        weights[key] = weights[key][:size]  # rows may be padded, for speed
    ids = parity.random_ids(size, min(settings.block_size, parity.SHORTEST_TRIAL))
    if parity.mismatch(StockGPT(settings, weights).logits(ids), model(ids).logits[..., :size]):
        raise UserError(f"model.py can't reproduce {source}: it makes other logits of its weights.")
    return with_stock_reference(Checkpoint(settings, {"target": tokenizer}, weights))


def _our_weights(theirs: dict[str, Tensor], kind: str, settings: Settings) -> dict[str, Tensor]:
    if kind == "gpt2":  # it stores its layers as [in, out]
        turned = {
            key: w.T.contiguous() for key, w in theirs.items() if ".c_" in key and w.ndim == 2
        }
        return from_gpt2_names(theirs | turned, settings)
    return {
        ours: torch.cat([theirs[name] for name in names]) if names[1:] else theirs[names[0]]
        for ours, names in llama_names(settings.n_layer).items()
        if not (ours == "head.weight" and settings.tie_head)
    }


def _tokenizer(transformers: Any, name: str, source: str) -> BpeTokenizer:
    words = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    definition = json.loads(words.backend_tokenizer.to_str())
    byte_level = (definition["decoder"] or {}).get("type") == "ByteLevel"
    if definition["model"]["type"] != "BPE" or not byte_level or len(words) < 256:
        raise UserError(f"{source} lacks a byte-level BPE tokenizer, such as GPT-2 has.")
    return BpeTokenizer(definition | {"truncation": None, "padding": None})


@contextmanager
def _transformers(source: str) -> Iterator[tuple[Any, str]]:
    with needs_extra("hf", source):
        import transformers
    try:
        yield transformers, name_or_folder(source)
    except UserError:
        raise
    except Exception as error:  # the hub and a damaged file raise errors of many kinds
        raise UserError(
            f"Could not read {source}. After {HUB} comes a model's folder, or its name on the hub, "
            f"such as {EXAMPLE}. {str(error).partition(chr(10))[0]}"
        ) from None
