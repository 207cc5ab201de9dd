"""What an evaluation measures during a run, and at its end."""

import math
import time
from collections.abc import Iterable

from chargpt.corpus.batches import Batch
from chargpt.monitor.activations import ActivationMonitor, gradient_norms
from chargpt.monitor.metrics import Record
from chargpt.monitor.progress import Display
from chargpt.tasks.base import Task
from chargpt.training.evaluation import evaluating, mean_loss
from chargpt.training.trainer import Trainer


class Validator:
    def __init__(self, task: Task, trainer: Trainer) -> None:
        self.task, self.trainer, self.model = task, trainer, trainer.model
        self.on_subset = 0 < task.settings.eval_tokens < task.validation_size
        self.seconds_to_finish = 0.0  # an estimate: one more evaluation, and the final one

    def evaluate(self) -> Record:
        task, settings, began = self.task, self.task.settings, time.monotonic()
        monitor = ActivationMonitor(self.model, task.real_positions)
        batches = task.validation(settings.eval_tokens if self.on_subset else 0)
        loss, scored = self._loss(monitor.watch(batches))
        again = task.validation_size / scored if self.on_subset else 0
        self.seconds_to_finish = (time.monotonic() - began) * (1 + again)

        record: Record = {"val_loss": loss, "val_scope": "subset" if self.on_subset else "whole"}
        record |= monitor.statistics()
        total_norm = self.trainer.grad_norm.item()
        record["grad_norms"] = gradient_norms(self.model, total_norm, settings.grad_clip)
        if settings.sample_tokens and self.trainer.group.leads and math.isfinite(loss):
            with evaluating(self.model):
                record["sample"] = task.sample(self.model)
        return record

    def whole_loss(self, display: Display) -> float:
        return self._loss(display.scoring(self.task.validation(), self.task.validation_size))[0]

    def final_metrics(self) -> Record:
        with evaluating(self.model):
            return self.task.final_metrics(self.model) if self.trainer.group.leads else {}

    def _loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        trainer = self.trainer
        return mean_loss(self.model, self.task.loss, batches, trainer.hardware, trainer.group)
