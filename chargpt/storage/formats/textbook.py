"""What the foreign formats have in common: each holds some form of the textbook GPT."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from chargpt.model import sinusoids
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint

# The mask, and none of the fast form's additions. No foreign format has a place for others.
PLAIN = {
    "qk_norm": False,
    "token_shift": False,
    "attention_every": 1,
    "ngram_rows": 0,
    "causal": True,
}
GPT2_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
FINE_TUNING = {"optimizer": "adamw", "learning_rate": 1e-3, "warmup_iters": 50, "init": "gpt2"}


def imported_settings(**architecture: Any) -> Settings:
    textbook = {"name": "imported", "norm": "layer", "position": "learned"}
    return Settings.from_values(PLAIN | FINE_TUNING | textbook | architecture)


def obstacles(settings: Settings, allowed: Mapping[str, tuple[Any, ...]]) -> list[str]:
    """The settings that a format can't express, each with what it would have to be."""
    allowed = {name: (value,) for name, value in PLAIN.items()} | dict(allowed)
    return [
        f"{name} = {getattr(settings, name)} (needs {' or '.join(map(str, values))})"
        for name, values in allowed.items()
        if getattr(settings, name) not in values
    ]


def explicit_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The weights with what is implied spelled out: a tied head, sinusoids, gains and biases."""
    settings, weights = checkpoint.settings, dict(checkpoint.build_model().state_dict())
    weights.setdefault("head.weight", weights["embedding.tokens.weight"].clone())
    if settings.position == "sinusoidal":
        table = sinusoids(0, settings.block_size, settings.n_embd, torch.device("cpu"))
        weights["embedding.positions.weight"] = table
    sublayers = [
        f"blocks.{index}.{kind}."
        for index in range(settings.n_layer)
        for kind in ("attention", "feed_forward")
    ]
    for prefix in ["", *sublayers]:
        weights.setdefault(f"{prefix}norm.weight", torch.ones(settings.n_embd))
    for name, weight in list(weights.items()):
        if name.startswith(("blocks", "norm")) and name.endswith(".weight"):
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weight)))
    return weights


def gpt2_names(n_layer: int) -> dict[str, str]:
    """Our modules' names to GPT-2's, which nanoGPT uses too."""
    in_block = {
        "attention.norm": "ln_1",
        "attention.layer.qkv": "attn.c_attn",
        "attention.layer.out": "attn.c_proj",
        "feed_forward.norm": "ln_2",
        "feed_forward.layer.up": "mlp.c_fc",
        "feed_forward.layer.out": "mlp.c_proj",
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
