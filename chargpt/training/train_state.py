"""What a training step works on: a model and its optimizer, on their hardware."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.architectures.pointwise import TokenTransformer
from chargpt.corpus.batches import IGNORE, Batch
from chargpt.model import GPT
from chargpt.shortcuts import collect_auxiliary_losses
from chargpt.training.hardware import Hardware, map_tensors
from chargpt.training.processes import Group

log = logging.getLogger(__name__)

Loss = Callable[[Any, Any], Tensor]  # from outputs and targets to a mean


class MicroBatch(NamedTuple):
    """As much of a batch as goes through the model at once."""

    inputs: tuple[Any, ...]  # the model's arguments
    targets: Any
    weight: float  # of its mean loss


class TrainState:
    """`wrapped_model` is what a step calls: perhaps compiled, or kept equal across ranks."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        grad_clip: float,
        accumulation: int,
        hardware: Hardware,
        group: Group,
    ) -> None:
        self.model, self.optimizer, self.hardware, self.group = model, optimizer, hardware, group
        self.grad_clip, self.accumulation = grad_clip, accumulation
        self.scaler = torch.GradScaler(
            hardware.device.type, enabled=hardware.dtype == torch.float16
        )
        self._parallel = DistributedDataParallel(model) if group.size > 1 else None
        self.wrapped_model: Callable[..., Any] = model if self._parallel is None else self._parallel
        self.targets_seen = 0
        # These stay on the device: reading them would make every step wait for a GPU.
        self.grad_norm = torch.zeros((), device=hardware.device)
        self.all_finite = torch.ones((), dtype=torch.bool, device=hardware.device)

    @property
    def parameters(self) -> list[Tensor]:
        return [p for each in self.optimizer.param_groups for p in each["params"]]

    def autocast(self) -> AbstractContextManager[None]:
        """The fastest arithmetic for the machine. Other people's models keep torch's dropout."""
        ours = isinstance(self.model, GPT | EncoderDecoder | TokenTransformer)
        return self.hardware.autocast(stored_masks=ours)

    def auxiliary_losses(self) -> AbstractContextManager[list[Tensor]]:
        return collect_auxiliary_losses()

    def micro_batches(self, batch: tuple[Any, Any]) -> Iterator[MicroBatch]:
        """This process's, on the device. Weighted, their losses add up to the batch's mean."""
        group, whole = self.group, count_targets(batch[1])
        self.targets_seen += whole
        for turn in range(self.accumulation):
            part = _part(batch, turn * group.size + group.rank, self.accumulation * group.size)
            share = count_targets(part[1]) / max(1, whole) * group.size  # ranks are averaged
            last = turn == self.accumulation - 1
            with nullcontext() if self._parallel is None or last else self._parallel.no_sync():
                yield self._on_device(part, share)

    def evaluation_batches(self, batches: Iterable[Batch]) -> Iterator[MicroBatch]:
        """This process's, on the device, each weighted by its number of targets."""
        for batch in islice(batches, self.group.rank, None, self.group.size):
            yield self._on_device(batch, count_targets(batch[1]))

    def unscaled_grad_norm(self) -> Tensor:
        """The size of all the gradients, once float16's scaling of them has been undone."""
        if gradients := [p.grad for p in self.parameters if p.grad is not None]:
            self.scaler.unscale_(self.optimizer)
            self.grad_norm = nn.utils.get_total_norm(gradients)
            if self.scaler.is_enabled():  # an overflow is routine: skip the step, and scale less
                self.optimizer.found_inf = ~self.grad_norm.isfinite()
                self.scaler.update()
            else:
                self.all_finite &= self.grad_norm.isfinite()
        return self.grad_norm

    def try_compiling(self, loss: Loss, batch: tuple[Any, Any]) -> None:
        """Compilation happens, and may fail, in the first forward and backward pass."""
        eager = self.wrapped_model, self.hardware
        try:
            self.wrapped_model = torch.compile(self.wrapped_model)
            self.hardware = replace(self.hardware, fast_kernels=False)
            for inputs, targets, _ in self.micro_batches(batch):
                with self.autocast():
                    trial = loss(self.wrapped_model(*inputs), targets)
                trial.backward()
        except Exception as error:  # a missing compiler, an unsupported Python or device...
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            log.warning(f"Warning: torch.compile failed, so training runs eagerly. ({reason})")
            self.wrapped_model, self.hardware = eager
        self.optimizer.zero_grad()
        self.targets_seen = 0

    def _on_device(self, batch: tuple[Any, Any], weight: float) -> MicroBatch:
        inputs, targets = self.hardware.move(batch)
        return MicroBatch(as_arguments(inputs), targets, weight)


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy in nats of logits [B, T, V], leaving out padding."""
    if not logits.requires_grad:  # it is a measurement, which a GPU's half precision would round
        logits = logits.float()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE)


def count_targets(targets: Any) -> int:
    """How many terms a mean loss has: the ids that are not padding, or else the examples."""
    if not isinstance(targets, Tensor):
        return count_targets(next(iter(targets.values() if isinstance(targets, dict) else targets)))
    return len(targets) if targets.is_floating_point() else int((targets != IGNORE).sum())


def _part(batch: Any, index: int, parts: int) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        if len(tensor) < parts:
            raise ValueError(f"a batch of {len(tensor)} can't be cut into {parts} micro-batches")
        return tensor.tensor_split(parts)[index]

    return batch if parts == 1 else map_tensors(cut, batch)
