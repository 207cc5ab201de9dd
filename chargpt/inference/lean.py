"""Cutting the call overhead that is nearly all of the cost of sampling from a small model."""

from functools import cache
from typing import Any

from torch import nn


def lean(module: nn.Module) -> Any:
    """A twin that runs the same `forward` on the same weights, without nn.Module's bookkeeping.

    Calls skip the search for hooks, and weights and sub-modules are plain attributes. A module
    that has hooks is left as it is, so they still fire.
    """
    if module._forward_hooks or module._forward_pre_hooks:
        return module
    twin: Any = object.__new__(_directly_callable(type(module)))  # type: ignore[arg-type]
    children = {name: child and lean(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), **module._parameters, **module._buffers, **children)
    vars(twin)["_modules"] = children
    return twin


@cache
def _directly_callable(kind: type[nn.Module]) -> Any:
    return type(kind.__name__, (kind,), {"__call__": kind.forward})
