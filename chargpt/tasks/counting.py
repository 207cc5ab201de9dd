"""Counting a model's parameters by building it with no memory, since it may be too large."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode


def count_parameters(build: Callable[[], nn.Module]) -> int:
    """If the model can't be built without values, the count is of those made until then."""
    made: list[Tensor] = []
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("meta"),
        _SkipInitialisation(),
        register_module_parameter_registration_hook(lambda _, __, weight: made.append(weight)),
    ):
        try:
            made[:] = build().parameters()
        except RuntimeError:  # it reads a value, or one of its sizes overflows
            made[:] = set(made)
    return sum(weight.numel() for weight in made)


class _SkipInitialisation(TorchFunctionMode):
    """On the meta device these import torch's compiler, which takes seconds. None sets a shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        if func is torch.randn:
            return torch.empty(*args or [kwargs["size"]])
        if func in (Tensor.mul, Tensor.mul_) and isinstance(args[1], int | float):
            return args[0]
        return func(*args, **kwargs)
