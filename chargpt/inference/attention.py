"""The attention weights that a GPT uses on a text."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chargpt.model import GPT, Attention, Context, attention_mask, attention_weights


@torch.no_grad()
def attention_of(model: GPT, ids: list[int]) -> Tensor:
    """[layers that attend, H, T, T], on the CPU."""
    found: dict[Attention, Tensor] = {}

    def observe(layer: Attention, _module: Any, _inputs: Any, weights: Tensor) -> None:
        found[layer] = weights

    def make_up_for_fused(layer: Attention, inputs: tuple[Tensor, Context], _output: Any) -> None:
        if layer not in found:  # the fused kernel never stores them
            query, key, _ = layer.project(*inputs)
            found[layer] = attention_weights(query, key, attention_mask(query, key, inputs[1]))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Attention):
                hooks.enter_context(layer.observed.register_forward_hook(partial(observe, layer)))
                hooks.enter_context(layer.register_forward_hook(make_up_for_fused))
        model(torch.tensor([ids], device=next(model.parameters()).device))
    return torch.cat(list(found.values())).cpu().float()
