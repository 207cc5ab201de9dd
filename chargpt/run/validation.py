"""What an evaluation measures during a run, and at its end."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chargpt.corpus.batches import Batch
from chargpt.inference.inspection import sees_the_future
from chargpt.model import Block
from chargpt.monitor.display import Display
from chargpt.parity import evaluating
from chargpt.settings import Settings
from chargpt.storage.metrics import ROUGH, Record
from chargpt.tasks.base import Recipe, Task
from chargpt.training.train_state import TrainState, count_targets

ROUGH_TOKENS = 2048


def early_evaluations(settings: Settings, steps_per_pass: float) -> set[int]:
    """A small text is learnt, and then overfitted, long before `eval_interval` comes round.

    These steps are `eval_passes` apart, and later a fifth of the steps so far.
    """
    steps, step = set(), 0
    if settings.eval_passes:
        least_gap = max(1, settings.eval_passes * steps_per_pass)
        while (gap := max(least_gap, step / 5)) < settings.eval_interval / 2:
            steps.add(step := round(step + gap))
    return steps


class Validator:
    """An evaluation is `batches`, then train.py's `evaluate` on them, and then `record`."""

    def __init__(self, task: Task, train_state: TrainState, recipe: Recipe) -> None:
        self.task, self.train_state, self.model = task, train_state, train_state.model
        self.loss_on = lambda batches: recipe.evaluate(train_state, batches, task.loss)
        self.on_subset = 0 < task.settings.eval_tokens < task.validation_size
        self.seconds_each = 0.0  # of the latest evaluation
        self.seconds_to_finish = 0.0  # an estimate: one more evaluation, and the final one
        self._seconds_for_whole = 0.0
        self._monitor = ActivationMonitor(self.model, task.real_positions)
        self._began, self._scored, self._most = time.monotonic(), 0, 0

    def batches(self, most: int = 0) -> Iterator[Batch]:
        """Of about `most` targets; by default, as `eval_tokens` says."""
        self._monitor = ActivationMonitor(self.model, self.task.real_positions)
        self._began, self._scored = time.monotonic(), 0
        self._most = most or self.on_subset * self.task.settings.eval_tokens
        for batch in self._monitor.watch(self.task.validation(self._most)):
            self._scored += count_targets(batch[1])
            yield batch

    def record(self, loss: float) -> Record:
        again = self.task.validation_size / max(1, self._scored) if self.on_subset else 0
        self._seconds_for_whole = (time.monotonic() - self._began) * again
        return self._record(loss, "subset" if self.on_subset else "whole")

    def rough_record(self) -> Record:
        """A cheap evaluation, for watching only: too rough to choose the best checkpoint by."""
        most = min(ROUGH_TOKENS, self.task.settings.eval_tokens or ROUGH_TOKENS)
        return self._record(self.loss_on(self.batches(most)), ROUGH)

    def note_time(self, is_best: bool) -> None:
        """Of an evaluation with its sample and saves. The end has as much again: a save, checks."""
        self.seconds_each = seconds = time.monotonic() - self._began
        self.seconds_to_finish = 2 * seconds + self._seconds_for_whole * (1 if is_best else 2)

    def whole_loss(self, display: Display) -> float:
        return self.loss_on(display.scoring(self.task.validation(), self.task.validation_size))

    def cheating(self) -> Record:
        with evaluating(self.model):
            return {"sees_the_future": True} if sees_the_future(self.model) else {}

    def final_metrics(self) -> Record:
        with evaluating(self.model):
            return self.task.final_metrics(self.model) if self.train_state.group.is_main else {}

    def _record(self, loss: float, scope: str) -> Record:
        settings, grad_norm = self.task.settings, self.train_state.grad_norm.item()
        record: Record = {"val_loss": loss, "val_scope": scope, **self._monitor.statistics()}
        record["grad_norms"] = gradient_norms(self.model, grad_norm, settings.grad_clip)
        if self.train_state.group.is_main and math.isfinite(loss):
            with evaluating(self.model):
                record |= self.task.metrics(self.model, self._most)
                record |= {"sample": self.task.sample(self.model)} if settings.sample_tokens else {}
        return record


# Per-layer health: dead feed-forward units, negative pre-activations and gradient norms -----------
# A unit fires when its pre-activation (for SwiGLU, its gate's) is positive. That is where every
# activation here passes its input on, so "never fires" means the same for all of them.

WATCHED_POSITIONS = 16384  # per layer, from the start of the validation sample
UNITS = "feed_forward.up"  # a block that has been edited to have none is not watched


def blocks_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Block)}


class ActivationMonitor:
    """Rides along with an evaluation, so that it costs no forward pass of its own."""

    def __init__(self, model: nn.Module, real_positions: Callable[[Batch, str], Tensor]) -> None:
        self.blocks, self.real_positions = blocks_of(model), real_positions
        self.peaks: dict[str, Tensor] = {}  # each unit's largest pre-activation
        self.negatives = dict.fromkeys(self.blocks, 0)
        self.positions = dict.fromkeys(self.blocks, 0)

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the batches on, observing the model as it runs on each."""
        for batch in batches:
            hooks = [
                units.register_forward_hook(partial(self._see, name, batch))
                for name, block in self.blocks.items()
                if self.positions[name] < WATCHED_POSITIONS
                if (units := dict(block.named_modules()).get(UNITS)) is not None
            ]
            try:
                yield batch
            finally:
                for hook in hooks:
                    hook.remove()

    def _see(self, name: str, batch: Batch, _module: Any, _inputs: Any, output: Tensor) -> None:
        real = self.real_positions(batch, name)
        if output.shape[:-1] != real.shape:  # an edit shows it only some, as an expert sees them
            return
        values = output.flatten(0, 1) if real.all() else output[real.to(output.device)]
        peak = values.amax(0)
        self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
        self.negatives[name] += int((values < 0).count_nonzero())
        self.positions[name] += len(values)

    def dead_units(self) -> dict[str, Tensor]:
        """For each layer, True at the units that never fired."""
        return {name: peak <= 0 for name, peak in self.peaks.items()}

    def statistics(self) -> dict[str, dict[str, float]]:
        return {
            "dead_units": {
                name: dead.float().mean().item() for name, dead in self.dead_units().items()
            },
            "negative_share": {
                name: self.negatives[name] / (self.positions[name] * len(peak))
                for name, peak in self.peaks.items()
            },
        }


def gradient_norms(model: nn.Module, total_norm: float, clip: float) -> dict[str, float]:
    """Each layer's gradient norm in the latest step, as it was before clipping."""
    unclip = max(1.0, total_norm / clip) if clip else 1.0
    return {
        name: unclip * nn.utils.get_total_norm(grads).item()
        for name, block in blocks_of(model).items()
        if (grads := [p.grad for p in block.parameters() if p.grad is not None])
    }
