"""The parts of one optimizer step, and the Trainer, which puts them together for any model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.architectures.pointwise import TokenTransformer
from chargpt.errors import UserError
from chargpt.model import GPT, own_losses
from chargpt.settings import OptimizerSettings
from chargpt.training.hardware import Hardware, map_tensors
from chargpt.training.losses import Loss, count_targets
from chargpt.training.optimizers import BorrowedOptimizer, Optimizer, OptimizerConfig
from chargpt.training.processes import Group

log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """As much of a step's batch as goes through the model at once."""

    inputs: Any  # the model's arguments: a tuple or a dict
    targets: Any
    share: float | Tensor  # multiplies its loss: its part of the batch, and float16's loss scale


def call(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


class BaseTrainer:
    """A model and its optimizer on their hardware: what train.py and Trainer make a step of."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSettings | Optimizer | torch.optim.Optimizer,
        grad_clip: float,
        accumulation: int,
        hardware: Hardware,
        group: Group,
    ) -> None:
        self.model, self.hardware, self.group = model.to(hardware.device), hardware, group
        self.grad_clip, self.accumulation = grad_clip, accumulation
        self.optimizer: Any = optimizer
        if isinstance(optimizer, OptimizerSettings):
            self.optimizer = Optimizer(model, optimizer, hardware.dtype)
        elif not isinstance(optimizer, Optimizer):
            self.optimizer = BorrowedOptimizer(model, optimizer)
        self.scaler = torch.GradScaler(
            hardware.device.type, enabled=hardware.dtype == torch.float16
        )
        self._parallel = DistributedDataParallel(model) if group.size > 1 else None
        self.forward: Callable[..., Any] = model if self._parallel is None else self._parallel
        self.targets_seen, self._share = 0, 1.0
        # These stay on the device: reading them would make every step wait for a GPU.
        self.step_loss = torch.zeros((), device=hardware.device)  # this process's share of it
        self.grad_norm = torch.zeros((), device=hardware.device)
        self.all_finite = torch.ones((), dtype=torch.bool, device=hardware.device)

    def precision(self) -> AbstractContextManager[None]:
        """For the forward pass. Other people's models keep torch's own dropout."""
        ours = isinstance(self.model, GPT | EncoderDecoder | TokenTransformer)
        return self.hardware.forward_pass(stored_masks=ours)

    def pieces(self, batch: tuple[Any, Any]) -> Iterator[Piece]:
        """Once each has had its backward pass, the gradients are those of the batch's mean loss."""
        if not self.model.training:
            self.model.train()
        self.step_loss = torch.zeros_like(self.step_loss)
        yield from self._cut(batch)
        self.targets_seen += count_targets(batch[1])

        gradients: list[Any] = [parameter.grad for parameter in self._learning()]
        if not gradients:
            return
        self.scaler.unscale_(self.optimizer)
        self.grad_norm = nn.utils.get_total_norm(gradients, foreach=self._foreach)
        if not self.scaler.is_enabled():
            self.all_finite &= self.grad_norm.isfinite()
        else:  # in float16 an overflow is routine: skip the step, and scale less
            self.optimizer.found_inf = ~self.grad_norm.isfinite()
            self.scaler.update()

    def note_loss(self, loss: Tensor) -> None:
        """Add the present piece's loss to the step's."""
        self.step_loss += loss.detach() * self._share
        self.all_finite &= self.step_loss.isfinite()

    def clip_gradients(self) -> None:
        if self.grad_clip:
            parameters = self._learning()
            nn.utils.clip_grads_with_norm_(
                parameters, self.grad_clip, self.grad_norm, self._foreach
            )

    def try_compiling(self, loss: Loss, batch: tuple[Any, Any]) -> None:
        """Compilation happens, and may fail, in the first forward and backward pass."""
        eager = self.forward, self.hardware
        try:
            self.forward = torch.compile(self.forward)
            self.hardware = replace(self.hardware, fast_kernels=False)
            for inputs, targets, _ in self._cut(batch):
                with self.precision():
                    trial = loss(call(self.forward, inputs), targets)
                trial.backward()
        except Exception as error:  # a missing compiler, an unsupported Python or device...
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            log.warning(f"Warning: torch.compile failed, so training runs eagerly. ({reason})")
            self.forward, self.hardware = eager
        self.optimizer.zero_grad()

    def _cut(self, batch: tuple[Any, Any]) -> Iterator[Piece]:
        group, whole = self.group, count_targets(batch[1])
        for turn in range(self.accumulation):
            piece = _piece(batch, turn * group.size + group.rank, self.accumulation * group.size)
            # Weighing by targets makes padding and uneven pieces add up to the whole batch's mean.
            self._share = count_targets(piece[1]) / max(1, whole)
            share: float | Tensor = self._share * group.size  # the processes' mean is taken
            if self.scaler.is_enabled():
                share = self.scaler.scale(self.step_loss.new_ones(()) * share)
            inputs, targets = self.hardware.move(piece)
            arguments = inputs if isinstance(inputs, tuple | dict) else (inputs,)
            last = turn == self.accumulation - 1
            with nullcontext() if self._parallel is None or last else self._parallel.no_sync():
                yield Piece(arguments, targets, share)

    def _learning(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.grad is not None]

    @property
    def _foreach(self) -> bool | None:
        return True if self.hardware.device.type == "cpu" else None  # None lets torch choose


class Trainer(BaseTrainer):
    """`batch_fn(step)` gives a whole step's `(inputs, targets)`, the same in every process.

    Inputs are a tensor, or a tuple or dict of arguments for the model. `loss(outputs, targets)`
    gives a mean. With accumulation or several processes, every tensor is cut along its first
    dimension. `optimizer` is "adamw", "muon" or a torch optimizer of the model's parameters.
    Further keyword arguments are fields of `OptimizerConfig`.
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
        optimizer = _choose_optimizer(optimizer_options)
        hardware = hardware or Hardware(next(model.parameters()).device)
        super().__init__(model, optimizer, grad_clip, accumulation, hardware, group or Group())
        self.loss, self.batch_fn = loss, batch_fn
        self.steps_taken, self.lr_factor = 0, 1.0
        if compile:
            self.try_compiling(loss, batch_fn(0))

    def step(self, lr_factor: float = 1.0) -> Tensor:
        """Take one step. Returns the loss before it; with several processes, this one's share."""
        self.optimizer.zero_grad()
        for inputs, targets, share in self.pieces(self.batch_fn(self.steps_taken)):
            with self.precision(), own_losses() as extras:
                loss = self.loss(call(self.forward, inputs), targets)
            self.note_loss(loss)
            ((loss + sum(extras)) * share).backward()
        self.clip_gradients()
        self.optimizer.step(lr_factor)
        self.steps_taken += 1
        self.lr_factor = lr_factor
        return self.step_loss


def _choose_optimizer(options: dict[str, Any]) -> Any:
    given = options.get("optimizer")
    if not isinstance(given, Optimizer | torch.optim.Optimizer):
        return OptimizerConfig(**options)
    if unused := sorted(options.keys() - {"optimizer"}):
        raise UserError(f"A torch optimizer has its own settings. Leave out {', '.join(unused)}.")
    return given


def _piece(batch: Any, index: int, pieces: int) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        if len(tensor) < pieces:
            raise ValueError(f"a batch of {len(tensor)} can't be cut into {pieces} pieces")
        return tensor.tensor_split(pieces)[index]

    return batch if pieces == 1 else map_tensors(cut, batch)
