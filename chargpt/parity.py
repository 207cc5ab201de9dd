"""Whether two ways of running a model give the same logits.

Whatever stands in for model.py (the KV cache, a fused kernel, a GPU, another program's format) is
compared with it here. A list of known differences could not see an edit that is made tomorrow.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chargpt.model import KVCache

# Tolerances are shares of the largest logit.
ROUNDING = 1e-3  # machines round float32 differently, by far less
FINE_ROUNDING = 5e-5  # between two float32 kernels on one CPU
COARSE_ROUNDING = {torch.float16: 0.05, torch.bfloat16: 0.1, torch.float32: 0.02}  # as TF32


Module = TypeVar("Module", bound=nn.Module)


def defect(a: Tensor, b: Tensor) -> float:
    """The largest absolute difference between two tensors of one shape."""
    if a.shape != b.shape:
        raise ValueError(f"shapes differ: {list(a.shape)} and {list(b.shape)}")
    return (a.detach() - b.detach()).abs().max().item()


def allowance(reference: Tensor, tolerance: float = ROUNDING) -> float:
    """The largest defect that is put down to rounding."""
    return tolerance * _finite(reference).abs().max().item() + 1e-6


def mismatch(result: Tensor, reference: Tensor, tolerance: float = ROUNDING) -> float:
    """The defect between the two, or 0 if rounding explains it."""
    if not torch.equal(result.isfinite(), reference.isfinite()):
        return math.inf
    distance = defect(_finite(result), _finite(reference))
    return distance if distance > allowance(reference, tolerance) else 0.0


def rounding_of(logits: Tensor) -> float:
    """The tolerance that suits their precision and their device."""
    exact = logits.is_cpu and logits.dtype.itemsize >= 4
    return ROUNDING if exact else COARSE_ROUNDING.get(logits.dtype, ROUNDING)


def trial_ids(model: Any, most: int | None = None) -> Tensor:
    """[1, T] random ids. An edit may only show far into a text, so T is all that will be used."""
    shape = 1, min(most or model.config.block_size, model.config.block_size)
    ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids.to(next(model.parameters()).device)


def through_cache(forward: Callable[[Tensor, KVCache], Tensor], ids: Tensor) -> Tensor:
    """The logits of ids [B, T] as sampling gets them: some ids together, some one at a time."""
    length = ids.size(1)
    cache, cuts = KVCache(length), {length // 3, length // 3 + 1, length - 1} - {0, length}
    pieces = ids.tensor_split(sorted(cuts), dim=1)
    return torch.cat([forward(piece, cache) for piece in pieces], dim=1)


def changed_from(ids: Tensor, position: int, vocab_size: int) -> Tensor:
    return torch.cat((ids[:, :position], (ids[:, position:] + 1) % vocab_size), dim=1)


@torch.no_grad()
def randomised(model: Module) -> Module:
    """Weights that start at zero would let every check pass, whatever the bug."""
    for parameter in model.parameters():
        width = parameter.size(-1) if parameter.ndim else 1
        parameter.add_(torch.randn_like(parameter) * 0.5 * width**-0.5)
    return model.eval()


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().nan_to_num(0, 0, 0)
