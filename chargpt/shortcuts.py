"""Faster ways to run the model. Each is used only once parity.flaw_in has found no flaw in it.

Fused attention is for GPUs and long contexts. The KV cache and the lean twin are for sampling.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chargpt import model as model_py
from chargpt import parity
from chargpt.model import GPT, Attention, KVCache

LONGEST_PLAIN_ATTENTION = 512  # on a CPU; beyond it the [T, S] scores take too much memory
MOST_QUERIES = 1024  # in one pass of a trial of plain attention, whose memory is their square
SMALL_MATRIX = 1 << 18  # up to this size, one row times a copy by columns is faster
NEGLIGIBLE = 1e-5  # an epsilon that is under this share of a mean square can be left out


def fusing_pays(model: Any, device: torch.device) -> bool:
    config, keys = model.config, model.config.block_size
    if isinstance(model, GPT) and config.causal_window:
        keys = min(keys, 2 * config.causal_window)  # see attend_in_stretches
    return device.type != "cpu" or keys > LONGEST_PLAIN_ATTENTION


@torch.no_grad()
def fuse_attention(model: nn.Module, to_train: bool = False) -> bool:
    """Fuse the attention of a model on the CPU, if that changes nothing. Returns whether it did.

    A model that is yet to be trained is judged with random weights.
    """
    trial = model
    if to_train:
        trial = parity.seeded(lambda: parity.randomised(copy.deepcopy(model))).train()

    def outputs(fused: bool) -> list[Tensor]:
        set_fused(trial, fused)
        with collect_auxiliary_losses() as extras:
            return [_in_bounded_memory(trial), *extras]

    flaw = parity.flaw_in(partial(outputs, True), partial(outputs, False), parity.FINE_ROUNDING)
    set_fused(model, not flaw)
    return not flaw


def set_fused(model: nn.Module, fused: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, Attention):
            vars(layer).pop("attend", None)
            vars(layer).update({"attend": model_py.fused_attention} if fused else {})


@contextmanager
def attending_at_once(model: nn.Module) -> Iterator[None]:
    """For whatever must see one call of `attend` on the whole text, whatever its length."""
    layers = [layer for layer in model.modules() if getattr(layer, "in_stretches", False)]
    try:
        for layer in layers:
            vars(layer)["in_stretches"] = False
        yield
    finally:
        for layer in layers:
            vars(layer)["in_stretches"] = True


@contextmanager
def collect_auxiliary_losses() -> Iterator[list[Tensor]]:
    """Around a forward pass: what model.py's `add_loss` is given."""
    outside = model_py.auxiliary_losses.set([])
    try:
        yield model_py.auxiliary_losses.get()
    finally:
        model_py.auxiliary_losses.reset(outside)


def _in_bounded_memory(model: nn.Module) -> Tensor:
    inputs = parity.trial_inputs(model)
    if not isinstance(model, GPT) or inputs[0].size(1) <= MOST_QUERIES:
        return model(*inputs)
    cache = KVCache(model.config.block_size)
    return torch.cat([model(ids, cache) for ids in inputs[0].split(MOST_QUERIES, dim=1)], dim=1)


@torch.inference_mode()
def cache_agrees(
    model: nn.Module,
    cached: Callable[[Tensor, KVCache], Tensor],
    ids: Tensor,
    plain: Callable[[Tensor], Tensor] | None = None,
) -> bool:
    """Whether `cached`, given a few ids at a time, has the logits of the model or of `plain`."""
    with _without_hooks(model):
        return not parity.flaw_in(
            lambda: [parity.through_cache(cached, ids)], lambda: [(plain or model)(ids)]
        )


@contextmanager
def _without_hooks(model: nn.Module) -> Iterator[None]:
    """Someone who watches the model through hooks wants to see their own text, not a trial."""
    hooks = {m: (m._forward_hooks, m._forward_pre_hooks) for m in model.modules()}
    hooked = {module: pair for module, pair in hooks.items() if any(pair)}
    try:
        for module in hooked:
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
        yield
    finally:
        for module, pair in hooked.items():
            module._forward_hooks, module._forward_pre_hooks = pair


def lean_twin(module: nn.Module) -> Any:
    """A twin that runs the same `forward` on the same weights, without nn.Module's bookkeeping.

    That is nearly all of the cost of sampling from a small model. Calls skip the search for hooks,
    and weights and sub-modules are plain attributes. Torch's small linear layers, RMSNorm and GELU
    get quicker equivalents. A module that has hooks, or a `forward` of its own, is left as it is.
    """
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return module
    if type(module) is nn.Dropout and not module.training:
        return lambda x: x
    if type(module) is nn.RMSNorm and module.weight is None and len(module.normalized_shape) == 1:
        return _fast_rms_norm(module)
    forward = _fast_linear if _is_small_linear(module) else type(module).forward
    twin: Any = object.__new__(_directly_callable(type(module), forward))  # type: ignore[arg-type]
    children = {name: child and lean_twin(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), **module._parameters, **module._buffers, **children)
    vars(twin)["_modules"] = children
    if forward is _fast_linear:
        columns = twin.weight.detach().T.contiguous()
        vars(twin).update(weight=columns.T, columns=columns[None])
    if vars(twin).get("activation") is F.gelu:
        twin.activation = _fast_gelu
    return twin


def _is_small_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() <= SMALL_MATRIX


def _fast_linear(layer: Any, x: Tensor) -> Tensor:
    """For one row, F.linear spends longer on reshaping than on the product."""
    if layer.bias is None and x.shape == (1, 1, layer.in_features):
        return torch.bmm(x, layer.columns)
    return F.linear(x, layer.weight, layer.bias)


def _fast_rms_norm(norm: nn.RMSNorm) -> Callable[[Tensor], Tensor]:
    """The same in half the time: on a CPU, torch's own is made of many small operations."""
    if norm.eps is None:
        return norm
    (width,) = norm.normalized_shape
    root = width**0.5
    zero, floor = torch.zeros(()), torch.tensor(root * norm.eps**0.5)
    wanted, shortest = torch.full((1, 1, 1), root), root * (norm.eps / NEGLIGIBLE) ** 0.5

    def normalise(x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32:
            return norm(x)
        if x.shape == (1, 1, width):  # weight normalisation is one call, but has no epsilon
            normalised, length = torch._weight_norm_interface(x.contiguous(), wanted, 0)
            if length.item() > shortest:
                return normalised
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)
        return torch.addcdiv(zero, x, length, value=root)  # root * x / length

    return normalise


def _fast_gelu(x: Tensor) -> Tensor:
    """In float32 torch hands GELU to oneDNN, which takes longer to start than one row to finish."""
    one_row = x.is_cpu and x.dtype == torch.float32 and x.numel() == x.size(-1)
    return F.gelu(x.double()).float() if one_row else F.gelu(x)


@cache
def _directly_callable(kind: type[nn.Module], forward: Callable[..., Any]) -> Any:
    """Kept by `forward` too, since a notebook may replace that on the class."""
    return type(kind.__name__, (kind,), {"__call__": forward})
