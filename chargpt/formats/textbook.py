"""What the foreign formats have in common: each holds some form of the textbook GPT."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from chargpt import model as model_py
from chargpt.errors import EditedModelError
from chargpt.inference.stock import StockGPT
from chargpt.model import GPT
from chargpt.settings import Settings

# The mask, and none of the fast form's additions. No foreign format has a place for others.
PLAIN = {
    "n_kv_head": 0,
    "qk_norm": False,
    "token_shift": False,
    "attention_every": 1,
    "attention_window": 0,
    "ngram_rows": 0,
    "word_rows": 0,
    "copying": False,
    "causal": True,
}
GPT2_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
FINE_TUNING = {"optimizer": "adamw", "learning_rate": 1e-3, "warmup_iters": 50, "init": "gpt2"}


def imported_settings(**architecture: Any) -> Settings:
    textbook = {"name": "imported", "norm": "layer", "position": "learned"}
    return Settings.from_values(PLAIN | FINE_TUNING | textbook | architecture)


def obstacles(settings: Settings, allowed: Mapping[str, tuple[Any, ...]]) -> list[str]:
    """The settings that a format can't express, each with what it would have to be.

    No values at all stand for any.
    """
    allowed = {name: (value,) for name, value in PLAIN.items()} | dict(allowed)
    return [
        f"{name} = {getattr(settings, name)} (needs {' or '.join(map(str, values))})"
        for name, values in allowed.items()
        if values and getattr(settings, name) not in values
    ]


def explicit_weights(settings: Settings, model: GPT) -> dict[str, Tensor]:
    """The weights with what is implied spelled out: a tied head, sinusoids, gains and biases.

    Raises EditedModelError unless the textbook's arithmetic makes the model's logits of them.
    """
    ours = {name: weight.float() for name, weight in model.state_dict().items()}
    if settings.tie_head and "embedding.tokens.weight" in ours:
        ours.setdefault("head.weight", ours["embedding.tokens.weight"].clone())
    if settings.position == "sinusoidal":
        table = model_py.sinusoids(0, settings.block_size, settings.n_embd, torch.device("cpu"))
        ours["embedding.positions.weight"] = table
        settings = replace(settings, position="learned")

    weights = {}
    for module, shape, biased in _modules(settings, model.config.vocab_size, ours):
        weight = ours.get(f"{module}.weight", torch.ones(shape) if len(shape) == 1 else None)
        if weight is None or weight.shape != shape:
            raise _edited(f"it has no {module}.weight of shape {list(shape)}")
        weights[f"{module}.weight"] = weight
        if module.startswith(("blocks", "norm")):
            bias = ours.get(f"{module}.bias") if biased else None
            weights[f"{module}.bias"] = torch.zeros(shape[0]) if bias is None else bias
    if difference := StockGPT(settings, weights).difference(model):
        extra = [name for name in ours if name not in weights]
        raise _edited(difference + (f"; there is no place for {extra[0]}" if extra else ""))
    return weights


def hidden_dim(weights: Mapping[str, Tensor]) -> int:
    """The feed-forward's real width, which an edit may have made other than the settings'."""
    return len(weights.get("blocks.0.feed_forward.up.weight", ()))


def kv_dim(settings: Settings) -> int:
    return settings.n_embd // settings.n_head * (settings.n_kv_head or settings.n_head)


def _modules(
    settings: Settings, vocab_size: int, ours: Mapping[str, Tensor]
) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each module that a format holds, the shape of its weight, and whether it holds a bias."""
    width, hidden = settings.n_embd, hidden_dim(ours) or settings.hidden_dim
    in_norms, in_attention = settings.norm == "layer", settings.bias and settings.attention_bias
    yield "embedding.tokens", (vocab_size, width), False
    if settings.position == "learned":
        yield "embedding.positions", (settings.block_size, width), False
    for block in (f"blocks.{index}" for index in range(settings.n_layer)):
        yield f"{block}.attention_norm", (width,), in_norms
        yield f"{block}.attention.qkv", (width + 2 * kv_dim(settings), width), in_attention
        yield f"{block}.attention.out", (width, width), in_attention
        yield f"{block}.feed_forward_norm", (width,), in_norms
        for name in ("up", "gated") if settings.activation == "swiglu" else ("up",):
            yield f"{block}.feed_forward.{name}", (hidden, width), settings.bias
        yield f"{block}.feed_forward.out", (width, hidden), settings.bias
    yield "norm", (width,), in_norms
    yield "head", (vocab_size, width), False


def _edited(how: str) -> EditedModelError:
    return EditedModelError(f"model.py has been edited, and this format can't follow: {how}.")


def gpt2_names(n_layer: int) -> dict[str, str]:
    """Our modules' names to GPT-2's, which nanoGPT uses too."""
    in_block = {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.out": "mlp.c_proj",
    }
    return {
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "norm": "transformer.ln_f",
    } | {
        f"blocks.{index}.{ours}": f"transformer.h.{index}.{theirs}"
        for index in range(n_layer)
        for ours, theirs in in_block.items()
    }


def from_gpt2_names(theirs: Mapping[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    weights = {
        f"{ours}.{kind}": theirs[f"{name}.{kind}"]
        for ours, name in gpt2_names(settings.n_layer).items()
        for kind in ("weight", "bias")
        if f"{name}.{kind}" in theirs
    }
    return weights if settings.tie_head else weights | {"head.weight": theirs["lm_head.weight"]}


# Our Llama-shaped GPT under Llama's names, for Hugging Face and GGUF alike ------------------------

LLAMA_FORM = {"norm": "rms", "position": "rotary", "activation": "swiglu", "bias": False}
LLAMA = {name: (value,) for name, value in LLAMA_FORM.items()} | {"n_kv_head": ()}
IN_A_BLOCK = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "feed_forward_norm": ["post_attention_layernorm"],
    "feed_forward.up": ["mlp.gate_proj"],
    "feed_forward.gated": ["mlp.up_proj"],
    "feed_forward.out": ["mlp.down_proj"],
}


def llama_names(n_layer: int) -> dict[str, list[str]]:
    """Each of our weights is these of Llama's, one under another."""
    return {
        "embedding.tokens.weight": ["model.embed_tokens.weight"],
        "norm.weight": ["model.norm.weight"],
        "head.weight": ["lm_head.weight"],
    } | {
        f"blocks.{index}.{ours}.weight": [f"model.layers.{index}.{name}.weight" for name in theirs]
        for index in range(n_layer)
        for ours, theirs in IN_A_BLOCK.items()
    }


def llama_weights(settings: Settings, model: GPT) -> dict[str, Tensor]:
    ours, weights = explicit_weights(settings, model), dict[str, Tensor]()
    qkv = settings.n_embd, kv_dim(settings), kv_dim(settings)
    for name, theirs in llama_names(settings.n_layer).items():
        weights |= zip(theirs, ours[name].split(qkv) if theirs[1:] else [ours[name]], strict=True)
    return weights


def llama_hidden_dim(weights: dict[str, Tensor]) -> int:
    return len(weights["model.layers.0.mlp.up_proj.weight"])
