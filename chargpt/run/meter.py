"""The training loss and speed between two lines of the log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from chargpt.monitor.metrics import Record
from chargpt.run.state import RunState
from chargpt.training.trainer import BaseTrainer


class Meter:
    def __init__(self, trainer: BaseTrainer, state: RunState) -> None:
        self.trainer, self.state = trainer, state
        self.losses: list[Tensor] = []  # left on the device until they are needed
        self._targets, self._seconds = 0, state.train_seconds  # at the line before
        self._step_began, self._counted = 0.0, state.train_seconds

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self) -> float:
        """Returns the seconds that it took, with any wait for the device since the last one."""
        self.state.train_seconds += time.monotonic() - self._step_began
        seconds, self._counted = self.state.train_seconds - self._counted, self.state.train_seconds
        self.losses.append(self.trainer.step_loss)
        return seconds

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.state.train_seconds += time.monotonic() - began

    def collect(self) -> bool:
        """Wait for the device, and return whether every step so far was finite."""
        with self.timing():
            broken = not self.trainer.all_finite
            broken_anywhere, *losses = self.trainer.group.total(broken, *map(float, self.losses))
        self.state.unlogged_losses += losses
        self.losses.clear()
        return not broken_anywhere

    def record(self) -> Record:
        """The figures since the line before, if there has been a step. Call `collect` first."""
        trainer, state = self.trainer, self.state
        losses, state.unlogged_losses = state.unlogged_losses, []
        if not losses:
            return {}
        speed = (trainer.targets_seen - self._targets) / (state.train_seconds - self._seconds or 1)
        self._targets, self._seconds = trainer.targets_seen, state.train_seconds
        return {
            "train_loss": sum(losses) / len(losses),
            "learning_rate": trainer.optimizer.config.learning_rate * trainer.optimizer.lr_factor,
            "grad_norm": trainer.grad_norm.item(),
            "chars_per_second": speed,
        }
