"""One optimizer step for any model, loss and source of batches."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from chargpt.corpus.batches import IGNORE
from chargpt.training.hardware import Hardware, map_tensors
from chargpt.training.optimizers import Optimizer, OptimizerConfig
from chargpt.training.processes import Group

log = logging.getLogger(__name__)

Loss = Callable[[Any, Any], Tensor]


def call(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def count_targets(targets: Any) -> int:
    """How many terms a mean loss has: the ids that are not padding, or else the examples."""
    if not isinstance(targets, Tensor):
        return count_targets(next(iter(targets.values() if isinstance(targets, dict) else targets)))
    return len(targets) if targets.is_floating_point() else int((targets != IGNORE).sum())


class Trainer:
    """`batch_fn(step)` gives a whole step's `(inputs, targets)`, the same in every process.

    Inputs are a tensor, or a tuple or dict of arguments for the model. `loss(outputs, targets)`
    gives a mean. With accumulation or several processes, every tensor is cut along its first
    dimension. Further keyword arguments are fields of `OptimizerConfig`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        batch_fn: Callable[[int], tuple[Any, Any]],
        *,
        grad_clip: float = 1.0,
        accumulation: int = 1,
        compile: bool = False,
        hardware: Hardware | None = None,
        group: Group | None = None,
        **optimizer_options: Any,
    ) -> None:
        hardware = hardware or Hardware(next(model.parameters()).device)
        self.hardware = replace(hardware, fast_kernels=False) if compile else hardware
        self.group = group or Group()
        self.model, self.loss, self.batch_fn = model.to(hardware.device), loss, batch_fn
        self.grad_clip, self.accumulation = grad_clip, accumulation
        self.optimizer = Optimizer(model, OptimizerConfig(**optimizer_options), hardware.dtype)
        self.scaler = torch.GradScaler(
            hardware.device.type, enabled=hardware.dtype == torch.float16
        )
        self.steps_taken, self.targets_seen, self.lr_factor = 0, 0, 1.0
        # These stay on the device: reading them would make every step wait for a GPU.
        self.grad_norm = torch.zeros((), device=hardware.device)
        self.all_finite = torch.ones((), dtype=torch.bool, device=hardware.device)

        self._parallel = DistributedDataParallel(model) if self.group.size > 1 else None
        self._forward: Callable[..., Any] = self._parallel or model
        if compile:
            self._try_compiling(hardware)

    def step(self, lr_factor: float = 1.0) -> Tensor:
        """Take one step. Returns the loss before it; with several processes, this one's share."""
        if not self.model.training:
            self.model.train()
        for parameter in self.optimizer.names:
            parameter.grad = None
        batch = self.batch_fn(self.steps_taken)
        loss = self._accumulate_gradients(batch)

        optimizer: Any = self.optimizer
        self.scaler.unscale_(optimizer)
        self._clip_gradients()
        self.scaler.step(optimizer, lr_factor)
        self.scaler.update()

        self.all_finite &= loss.isfinite()
        if not self.scaler.is_enabled():  # in float16 an overflow is routine: the scale adapts
            self.all_finite &= self.grad_norm.isfinite()
        self.steps_taken += 1
        self.targets_seen += count_targets(batch[1])
        self.lr_factor = lr_factor
        return loss

    def _clip_gradients(self) -> None:
        parameters: list[Any] = [p for p in self.optimizer.names if p.grad is not None]
        foreach = True if self.hardware.device.type == "cpu" else None  # None lets torch choose
        self.grad_norm = nn.utils.get_total_norm([p.grad for p in parameters], foreach=foreach)
        if self.grad_clip:
            nn.utils.clip_grads_with_norm_(parameters, self.grad_clip, self.grad_norm, foreach)

    def _accumulate_gradients(self, batch: tuple[Any, Any]) -> Tensor:
        pieces, whole = self.accumulation * self.group.size, count_targets(batch[1])
        total = torch.zeros((), device=self.hardware.device)
        for turn in range(self.accumulation):
            inputs, targets = _piece(batch, turn * self.group.size + self.group.rank, pieces)
            # Weighing by targets makes padding and uneven pieces add up to the whole batch's mean.
            share = count_targets(targets) / max(1, whole)
            inputs, targets = self.hardware.move((inputs, targets))
            last = turn == self.accumulation - 1
            with self._parallel.no_sync() if self._parallel and not last else nullcontext():
                with self.hardware.forward_pass():
                    loss = self.loss(call(self._forward, inputs), targets) * share
                self.scaler.scale(loss * self.group.size).backward()  # DDP takes the mean
            total += loss.detach()
        return total

    def _try_compiling(self, eager_hardware: Hardware) -> None:
        """Compilation happens, and may fail, in the first forward and backward pass."""
        eager = self._forward
        try:
            self._forward = torch.compile(eager)
            self._accumulate_gradients(self.batch_fn(0))
        except Exception as error:  # a missing compiler, an unsupported Python or device...
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            log.warning(f"Warning: torch.compile failed, so training runs eagerly. ({reason})")
            self._forward, self.hardware = eager, eager_hardware


def _piece(batch: Any, index: int, pieces: int) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        if len(tensor) < pieces:
            raise ValueError(f"a batch of {len(tensor)} can't be cut into {pieces} pieces")
        return tensor.tensor_split(pieces)[index]

    return batch if pieces == 1 else map_tensors(cut, batch)
