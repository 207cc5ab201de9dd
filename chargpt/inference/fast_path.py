"""Cutting the call overhead that is nearly all of the cost of sampling from a small model."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Up to this size, a copy by columns is worth having: one row times it is faster.
SMALL_MATRIX = 1 << 18


def fast_twin(module: nn.Module) -> Any:
    """A twin that runs the same `forward` on the same weights, without nn.Module's bookkeeping.

    Calls skip the search for hooks, and weights and sub-modules are plain attributes. A module
    that has hooks, or a `forward` of its own, is left as it is.
    """
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return module
    if type(module) is nn.RMSNorm and module.weight is None and len(module.normalized_shape) == 1:
        return _fast_rms_norm(module)
    twin: Any = object.__new__(_directly_callable(type(module), type(module).forward))  # type: ignore[arg-type]
    children = {name: child and fast_twin(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), **module._parameters, **module._buffers, **children)
    vars(twin)["_modules"] = children
    if type(module) is nn.Linear and module.weight.is_cpu and module.weight.numel() <= SMALL_MATRIX:
        vars(twin)["weight"] = module.weight.detach().T.contiguous().T
    if vars(twin).get("activation") is F.gelu:
        twin.activation = _fast_gelu
    return twin


def _fast_rms_norm(norm: nn.RMSNorm) -> Callable[[Tensor], Tensor]:
    """The same in half the time: on a CPU, torch's own is made of many small operations."""
    if norm.eps is None:
        return norm
    (width,) = norm.normalized_shape
    root = torch.tensor(width**0.5)
    floor = root * norm.eps**0.5

    def normalise(x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32:
            return norm(x)
        return x * (root / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot(floor))

    return normalise


def _fast_gelu(x: Tensor) -> Tensor:
    """In float32 torch hands GELU to oneDNN, which takes longer to start than one row to finish."""
    one_row = x.is_cpu and x.dtype == torch.float32 and x.numel() == x.size(-1)
    return F.gelu(x.double()).float() if one_row else F.gelu(x)


@cache
def _directly_callable(kind: type[nn.Module], forward: Callable[..., Any]) -> Any:
    """Kept by `forward` too, since a notebook may replace that on the class."""
    return type(kind.__name__, (kind,), {"__call__": forward})
