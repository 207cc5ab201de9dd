"""Faster CPU equivalents of a few PyTorch operations, swapped in while `CpuKernels` is active.

Only torch's own operations are replaced, never a function of model.py, so an edit there always
runs. Each substitute returns None for a call that it can't improve, and the original runs.
"""

import math
import os
import platform
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from chargpt.shortcuts import NEGLIGIBLE

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
LARGE_VOCABULARY = 512
TINY_EPSILON = 1e-8  # a larger one is seldom negligible


def onednn_may_use(*extensions: str) -> bool:
    """False if the environment holds oneDNN to instructions that are older than all of these."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    return any(word in cap.upper() for word in ("ALL", "DEFAULT", "AVX10", *extensions))


@cache
def onednn_multiplies_faster() -> bool:
    """Only on an AMD with AVX-512, which oneDNN uses and MKL does not. Elsewhere MKL is ahead.

    The choice is not timed, so that one machine always gives the same weights.
    """
    cpu = torch.cpu.get_capabilities()
    wide_amd = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    return HAS_ONEDNN and wide_amd and onednn_may_use("AVX512")


def _in_bfloat16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def embedding(*args: Any, **kwargs: Any) -> Tensor | None:
    """Starting in bfloat16 keeps the residual stream there, which halves its memory traffic."""
    return F.embedding(*args, **kwargs).bfloat16() if _in_bfloat16() else None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """A 1x1 convolution goes to oneDNN, whose float32 products can be twice as fast as MKL's."""
    plain_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = input.numel() >= 32768 and weight.ndim == 2
    if not (onednn_multiplies_faster() and plain_float32 and large):
        return None
    image = input.reshape(1, -1, 1, input.size(-1)).permute(0, 3, 1, 2)  # channels last: no copy
    product = F.conv2d(image, weight[:, :, None, None], bias)
    return product.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    """Weight normalisation is the same but for epsilon, and has a fused kernel. This has none."""
    if weight is not None:  # torch's own would not take one of another type than the input's
        plain = rms_norm(input, normalized_shape, eps=eps)
        plain = F.rms_norm(input, normalized_shape, eps=eps) if plain is None else plain
        return plain * weight.type_as(input)
    fusable = input.dtype in (torch.float32, torch.bfloat16) and input.numel()
    if eps is None or eps > TINY_EPSILON or len(normalized_shape) != 1 or not fusable:
        return None
    width = input.size(-1)
    rows = input.reshape(-1, width).contiguous()
    wanted = rows.new_full((len(rows), 1), math.sqrt(width))
    normalised, lengths = torch._weight_norm_interface(rows, wanted, 0)
    if not lengths.detach().min().item() ** 2 / width > eps / NEGLIGIBLE:
        return None  # some row is so small that epsilon counts
    return normalised.view(input.shape)


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Drawing a fresh mask costs more than the layer. A random slice of a stored one is free."""
    if not training or inplace or not 0 < p < 1 or input.numel() > 1 << 23:
        return None
    masks = _masks(p, input.dtype, 2 << max(17, input.numel().bit_length()))
    start = int(torch.randint(len(masks) - input.numel(), ()))
    return input * masks[start : start + input.numel()].view(input.shape)


@lru_cache(maxsize=8)
def _masks(p: float, dtype: torch.dtype, size: int) -> Tensor:
    draws = torch.rand(size, generator=torch.Generator().manual_seed(size))
    return draws.ge_(p).div_(1 - p).to(dtype)


def conv1d(input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """Catches token shift's convolution: one plain filter for each channel."""
    channels = len(weight)
    if args or options != {"groups": channels} or input.ndim != 3 or input.size(1) != channels:
        return None
    mixed = token_shift(input.mT, weight[:, 0].T)
    return None if mixed is None else mixed.mT


def token_shift(history: Tensor, shares: Tensor) -> Tensor | None:
    """In two dimensions a convolution can take its channels last, which saves two copies."""
    if not HAS_ONEDNN or (len(history) == 1 and history.numel() < 32768):
        return None
    image = history[:, None].permute(0, 3, 1, 2)  # [B, C, 1, 2 + T], channels last
    mixed = F.conv2d(image, shares.T.contiguous()[:, None, None], groups=shares.size(1))
    return mixed.permute(0, 2, 3, 1).squeeze(1)


def cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """For training over a large vocabulary, skip the float32 copies of the logits."""
    if input.dtype != torch.bfloat16 or not input.requires_grad or input.ndim != 2:
        return None
    plain = options.get("reduction") == "mean" and not options.get("label_smoothing")
    if not plain or options.get("weight") is not None or target.is_floating_point():
        return None
    if input.size(1) < LARGE_VOCABULARY:
        return None
    counted = target != options["ignore_index"]
    chosen = input.log_softmax(1).gather(1, (target * counted)[:, None]).squeeze(1)
    return -(chosen.float() * counted).sum() / counted.sum()


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.embedding: embedding,
    F.linear: linear,
    F.rms_norm: rms_norm,
    F.dropout: dropout,
    F.cross_entropy: cross_entropy,
    F.conv1d: conv1d,
}


class CpuKernels(TorchFunctionMode):
    """Stored masks are the one substitute that changes what is computed, so they can be refused."""

    def __init__(self, stored_masks: bool = True) -> None:
        super().__init__()
        self.spared = None if stored_masks else F.dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        substitute = None if func is self.spared else SUBSTITUTES.get(func)
        result = substitute(*args, **kwargs) if substitute else None
        return func(*args, **kwargs) if result is None else result
