"""What the loop in train.py calls on: the budget, the batches, evaluations, the log and saves."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from chargpt.corpus.batches import IGNORE, Batch
from chargpt.errors import DivergedError, Interrupted
from chargpt.monitor.advice import new_warnings
from chargpt.monitor.metrics import Record, best_loss
from chargpt.monitor.progress import Display
from chargpt.run import messages
from chargpt.run.auto.pacing import Pacer
from chargpt.run.forecast import Forecast
from chargpt.run.interrupts import deferred_signals
from chargpt.run.meter import Meter
from chargpt.run.recorder import Recorder
from chargpt.run.state import RunState
from chargpt.run.validation import Validator, early_evaluations
from chargpt.settings import Settings
from chargpt.storage.status import status_after
from chargpt.tasks.base import Task
from chargpt.training.hardware import map_tensors
from chargpt.training.schedule import Schedule
from chargpt.training.trainer import BaseTrainer, Piece


class Training:
    """A run in progress. Inside its `with` block, a signal waits for the step to end."""

    def __init__(
        self,
        task: Task,
        trainer: BaseTrainer,
        state: RunState,
        recorder: Recorder,
        display: Display,
        started: float,
    ) -> None:
        self.task, self.trainer, self.state = task, trainer, state
        self._settings = task.settings
        self.recorder, self.display = recorder, display
        self.group = trainer.group
        self.schedule = Schedule(self.settings, state.first_step, state.first_second)
        self.meter, self.validator = Meter(trainer, state), Validator(task, trainer)
        self.forecast = Forecast(self.settings, self.validator, state)
        self.pacer = Pacer(state, self.validator)
        self.early_evaluations = early_evaluations(self.settings, task.steps_per_pass)
        self.clock_zero = started - state.elapsed
        self.signals: list[int] = []
        self._evaluated_at = state.step
        self._exit = ExitStack()

        # The parts of a step, under the names that the loop knows them by.
        self.model, self.optimizer, self.loss = trainer.forward, trainer.optimizer, task.loss
        self.precision, self.note_loss = trainer.precision, trainer.note_loss
        self.clip_gradients = trainer.clip_gradients

    @property
    def settings(self) -> Settings:
        """The run's settings now. The task keeps those that it began with."""
        return self._settings

    @property
    def folder(self) -> Path:
        return self.recorder.folder

    def __enter__(self) -> Self:
        self.signals = self._exit.enter_context(deferred_signals())
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._exit:
            if error and error in (Interrupted, DivergedError):
                self.recorder.note_end(status_after(error))
            if not error and self._evaluated_at != self.state.step:  # the loop was left by `break`
                self.evaluate()

    def steps(self) -> Iterator[int]:
        """The number of each step to take. After a signal it saves, and raises Interrupted."""
        state = self.state
        self._begin()
        while not (signal := self.synchronise(self.signals)) and not state.finished:
            # Dropout then depends on the step alone, whatever was sampled or resumed before it.
            torch.manual_seed(hash((self.settings.seed, state.step, self.group.rank)))
            self.meter.begin_step()
            yield (step := state.step)
            # An edited loop may skip these, and must still come to an end.
            if state.step == step:
                self.end_step()
            if state.progress == 1 and not state.finished:
                self.evaluate()
        if signal:
            self.save()
            self._score_at_stop()
            message = messages.interrupted(self.folder, state.step, self.display.flags)
            raise Interrupted(message, signal)

    def windows(self, step: int) -> Tensor:
        return self.task.rows(step, self.state.progress)

    def batch(self, step: int) -> Batch:
        return self.task.batch(step, self.state.progress)

    def pieces(self, batch: Batch) -> Iterator[Piece]:
        inputs, targets = map_tensors(Tensor.contiguous, batch)
        if self.settings.task == "lines":  # padding counts in no loss, but must be a valid id
            inputs = map_tensors(lambda ids: ids.masked_fill(ids == IGNORE, 0), inputs)
        return self.trainer.pieces((inputs, targets))

    def lr_factor(self, step: int) -> float:
        return self.schedule.lr_factor(step, self.state.progress)

    def end_step(self) -> None:
        """Count the step, and log and save if it is time."""
        seconds = self.meter.end_step()
        self.state.step += 1
        if forecast := self.forecast.after_step(self.state.step, seconds):
            self.display.say(forecast)
        self._keep_pace(seconds)
        self._reserve_time()
        self._after_step()

    def evaluation_due(self) -> bool:
        early = self.state.step in self.early_evaluations
        return self.state.progress == 1 or early or self.due(self.settings.eval_interval)

    def evaluate(self, record: Record | None = None) -> None:
        """`record` is the training figures to log with it: by default, those not yet logged."""
        state, began = self.state, time.monotonic()
        record = (record or self.training_record()) | self.validator.evaluate()
        self._evaluated_at = state.step
        self._log_evaluation(record)
        for warning in new_warnings(self.recorder.records):
            self.display.say(warning)

        if state.note_evaluation(record["val_loss"]):
            self._save_if_best()
        if out_of_patience := 0 < self.settings.patience <= state.stale_evaluations:
            self.display.say(f"Stopping early: no new best since step {state.best_step}.")
        state.finished = out_of_patience or state.progress == 1
        self.save()
        self.validator.note_time(time.monotonic() - began, not state.stale_evaluations)
        self._reserve_time()

    def log(self, record: Record) -> None:
        state = self.state
        state.elapsed = time.monotonic() - self.clock_zero
        times = {"elapsed": round(state.elapsed, 3), "train_seconds": round(state.train_seconds, 3)}
        record = {"step": state.step} | times | record
        self.recorder.log(record)
        if self.display.folder not in (None, self.folder):
            self.display.move(self.folder)
        self._expect()
        self.display.show(record, state.progress, self.task.unit)

    def save(self) -> None:
        self.require_finite(self.meter.collect())
        self.recorder.save_last(self.state, self.settings)

    def training_record(self) -> Record:
        self.require_finite(self.meter.collect())
        record = self.meter.record()
        if record and self.task.unit == "chars":  # the meter counts tokens
            record["chars_per_second"] *= self.task.characters_per_token
        return record

    def due(self, interval: int) -> bool:
        return interval > 0 and self.state.step % interval == 0

    def synchronise(self, signals: list[int]) -> int:
        """The leader's clock sets everyone's progress. Returns a signal that any process got."""
        state = self.state
        state.elapsed = time.monotonic() - self.clock_zero
        progress = self.schedule.progress(state.step, state.elapsed) if self.group.leads else 0
        state.progress, signal = self.group.largest(progress, signals[0] if signals else 0)
        return int(signal)

    def require_finite(self, finite: bool) -> None:
        if not finite:
            raise DivergedError(messages.diverged(self.folder, self.state.step))

    def _begin(self) -> None:
        state = self.state
        self.display.say(
            messages.opening(self.folder, self.task, self.trainer, self.schedule, state.step)
        )
        self.synchronise(self.signals)
        self._expect()
        if state.val_loss is None:  # a new run: show the loss before the first step
            self.evaluate({"baselines": self.task.baselines})
            state.first_second = self.schedule.first_second = state.elapsed
        else:  # a resumed run may have a new budget, which must outlive a crash
            if not state.finished:
                self.recorder.note_extension()
            self.save()

    def _score_at_stop(self) -> None:
        """So that the best weights so far are kept. What a resumed run goes by is left as it is."""
        state = self.state
        if state.step == self._evaluated_at or state.best_loss is None:
            return
        self.display.say(f"Saved. Scoring step {state.step:,}, in case it is the best so far.")
        self._log_evaluation(record := self.validator.evaluate() | self.validator.cheating())
        if record["val_loss"] < state.best_loss:
            self._save_if_best()

    def _save_if_best(self) -> None:
        """The log may hold a lower loss than the state does, from an interruption."""
        records = self.recorder.records
        if self.group.on_leader(
            lambda: records[-1]["val_loss"] <= (best_loss(records) or math.inf)
        ):
            self.recorder.save_best(self.state, self.settings)

    def _expect(self) -> None:
        self.display.expect(self.state.progress, self.forecast.seconds_left(self.settings))

    def _reserve_time(self) -> None:
        """The step that crosses the deadline is finished too."""
        step_seconds = self.state.train_seconds / max(1, self.state.step)
        self.schedule.reserve_time(self.validator.seconds_to_finish + step_seconds)

    def _keep_pace(self, step_seconds: float) -> None:
        """The one place where a run's settings change once it has begun."""
        if self.state.budget_seconds:
            self.pacer.timer.add(step_seconds)
        if self.pacer.due(self.settings):
            elapsed = time.monotonic() - self.clock_zero
            pace = self.group.on_leader(lambda: self.pacer.next_pace(self.settings, elapsed))
            self._settings = replace(self.settings, pace=pace, max_iters=pace[-1])
            self.schedule = replace(self.schedule, settings=self.settings)
            self.recorder.note_pace(self.settings)

    def _after_step(self) -> None:
        self.synchronise(self.signals)
        if self.evaluation_due():
            return  # it will do both
        if self._glimpse_due():
            self._log_evaluation(self.training_record() | self.validator.glimpse())
        elif self.due(self.settings.log_interval):
            self.log(self.training_record())
        if self.due(self.settings.checkpoint_interval):
            self.save()

    def _glimpse_due(self) -> bool:
        """The loss falls fastest before the first evaluation: look at steps 1, 2, 4, 8..."""
        step = self.state.step
        return step.bit_count() == 1 and 1.5 * step <= self.settings.eval_interval

    def _log_evaluation(self, record: Record) -> None:
        self.require_finite(math.isfinite(record["val_loss"]))
        self.log(record)
