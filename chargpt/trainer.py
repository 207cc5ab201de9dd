"""`chargpt.Trainer`: the step of train.py, for a model and batches of your own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chargpt import train
from chargpt.errors import UserError
from chargpt.settings import OptimizerSettings
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import AdamW, Muon
from chargpt.training.processes import Group
from chargpt.training.train_state import Loss, TrainState, as_arguments

NAMED = {"muon": Muon, "adamw": AdamW}
SAFER_DEFAULTS = {"learning_rate": 1e-3, "weight_decay": 0.0}  # than a run's, for an unknown model


class Trainer(TrainState):
    """`batch_fn(step)` gives a whole step's `(inputs, targets)`.

    Inputs are a tensor, or a tuple or dict of arguments for the model. `loss(outputs, targets)`
    gives a mean. With accumulation, every tensor is cut along its first dimension. `optimizer` is
    "adamw", "muon" or a torch optimizer of the model's parameters. Further keyword arguments are a
    run's settings for the first two, such as `learning_rate`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        batch_fn: Callable[[int], tuple[Any, Any]],
        *,
        optimizer: str | torch.optim.Optimizer = "adamw",
        grad_clip: float = 1.0,
        accumulation: int = 1,
        compile: bool = False,
        hardware: Hardware | None = None,
        **optimizer_settings: Any,
    ) -> None:
        hardware = hardware or Hardware(next(model.parameters()).device)
        made = _make_optimizer(model.to(hardware.device), optimizer, optimizer_settings, hardware)
        super().__init__(model, made, grad_clip, accumulation, hardware, Group())
        self.wrapped_model = partial(_call, self.wrapped_model)
        self.loss, self.batch_fn, self.steps_taken = loss, batch_fn, 0
        if compile:
            self.try_compiling(loss, self._next_batch())

    def step(self, lr_factor: float = 1.0) -> Tensor:
        """Take one step, at this share of the learning rate. Returns the loss before it."""
        if not self.model.training:
            self.model.train()
        loss = train.train_step(self, self._next_batch(), self.loss, lr_factor)
        self.steps_taken += 1
        return loss

    def _next_batch(self) -> tuple[Any, Any]:
        inputs, targets = self.batch_fn(self.steps_taken)
        return (inputs,), targets  # as the one argument of _call


def _call(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*as_arguments(inputs))


def _make_optimizer(
    model: nn.Module, given: Any, settings: dict[str, Any], hardware: Hardware
) -> Any:
    if isinstance(given, torch.optim.Optimizer):
        if settings:
            unused = ", ".join(sorted(settings))
            raise UserError(f"A torch optimizer has its own settings. Leave out {unused}.")
        return BorrowedOptimizer(model, given)
    if not isinstance(given, str) or given.lower() not in NAMED:
        raise UserError(
            f"There is no optimizer {given!r}. Name {' or '.join(NAMED)}, or pass one of torch's, "
            "such as torch.optim.SGD(model.parameters(), lr=0.1)."
        )
    chosen: dict[str, Any] = SAFER_DEFAULTS | settings | {"optimizer": given.lower()}
    return NAMED[given.lower()](model, OptimizerSettings(**chosen), hardware.dtype)


class BorrowedOptimizer:
    """One of torch's optimizers, stepping as ours does. Its own rates are the peak ones."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        theirs = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if theirs.isdisjoint(model.parameters()):
            raise UserError("The optimizer has none of this model's parameters. Give it those.")
        self.optimizer = optimizer
        self.found_inf: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def step(self, lr_factor: float = 1.0) -> None:
        if self.found_inf:
            return
        peaks = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] = group["lr"] * lr_factor
        try:
            self.optimizer.step()
        finally:
            for group, peak in zip(self.param_groups, peaks, strict=True):
                group["lr"] = peak
