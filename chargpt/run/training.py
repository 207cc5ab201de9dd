"""What goes on around the loop of train.py: the budget, the log, the saves and Ctrl-C."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from torch import Tensor

from chargpt.cli import resume_command
from chargpt.corpus.batches import Batch
from chargpt.errors import DivergedError, Interrupted
from chargpt.monitor.display import Display
from chargpt.monitor.verdict import new_warnings
from chargpt.parity import reseed
from chargpt.run.interrupts import deferred_signals
from chargpt.run.progress import Forecast, RunState, StepTimer
from chargpt.run.recorder import Recorder
from chargpt.run.validation import Validator, early_evaluations
from chargpt.storage.metrics import Record, best_loss
from chargpt.storage.status import status_after
from chargpt.training.train_state import TrainState


class Training:
    """A run in progress. Inside its `with` block, a signal waits for the step to end."""

    def __init__(
        self, recorder: Recorder, validator: Validator, display: Display, started: float
    ) -> None:
        self.task, self.train_state = recorder.task, recorder.train_state
        self.schedule, self.state = recorder.schedule, recorder.schedule.state
        self.settings, self.group = self.task.settings, self.train_state.group
        self.recorder, self.validator, self.display = recorder, validator, display
        self._meter = Meter(self.train_state, self.state)
        self._forecast, self._pace_timer = Forecast(self.schedule, validator), StepTimer()
        self._early_evaluations = early_evaluations(self.settings, self.task.steps_per_pass)
        self._clock_zero = started - self.state.elapsed
        self._evaluated_at = self.state.step
        self._signals: list[int] = []
        self._exit = ExitStack()

    @property
    def folder(self) -> Path:
        return self.recorder.folder

    def __enter__(self) -> Self:
        self._signals = self._exit.enter_context(deferred_signals())
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._exit:
            if error and error in (Interrupted, DivergedError):
                self.recorder.note_end(status_after(error))
            if not error and self._evaluated_at != self.state.step:  # the loop was left by `break`
                self._evaluate()

    def steps(self) -> Iterator[int]:
        """The number of each step to take. After a signal it saves, and raises Interrupted."""
        state = self.state
        self._begin()
        while not (signal := self._synchronise()) and not state.finished:
            # Dropout then depends on the step alone, whatever was sampled or resumed before it.
            reseed(hash((self.settings.seed, state.step, self.group.rank)))
            self._meter.begin_step()
            yield (step := state.step)
            # An edited loop may skip these, and must still come to an end.
            if state.step == step:
                self.end_step(None)
            if state.progress == 1 and not state.finished:
                self._evaluate()
        if signal:
            self._save()
            self._score_at_stop()
            resume = resume_command(self.folder, *self.display.flags)
            message = f"Interrupted, and saved at step {state.step}. To continue:\n  {resume}"
            raise Interrupted(message, signal)

    def end_step(self, loss: Tensor | None) -> None:
        """Count the step, and log and save if it is time."""
        seconds = self._meter.end_step(loss)
        self.state.step += 1
        if forecast := self._forecast.after_step(seconds):
            self.display.say(forecast)
        self._keep_pace(seconds)
        self._reserve_time()
        self._synchronise()
        if self.evaluation_due():
            return  # that logs and saves
        if self._rough_evaluation_due():
            self._log_evaluation(self._training_record() | self.validator.rough_record())
        elif self._due(self.settings.log_interval):
            self._log(self._training_record())
        if self._due(self.settings.checkpoint_interval):
            self._save()

    def evaluation_due(self) -> bool:
        early = self.state.step in self._early_evaluations
        return self.state.progress == 1 or early or self._due(self.settings.eval_interval)

    def validation_batches(self) -> Iterator[Batch]:
        self._require_finite(self._meter.collect())
        return self.validator.batches()

    def end_evaluation(self, val_loss: float) -> None:
        """Log the loss with a sample, and save the run, as the best too if it is that."""
        state = self.state
        first = {"baselines": self.task.baselines} if state.val_loss is None else {}
        self._log_evaluation(first | self._training_record() | self.validator.record(val_loss))
        self._evaluated_at = state.step
        for warning in new_warnings(self.recorder.records):
            self.display.say(warning)
        if state.note_evaluation(val_loss):
            self._save_if_best()
        if out_of_patience := 0 < self.settings.patience <= state.stale_evaluations:
            self.display.say(f"Stopping early: no new best since step {state.best_step}.")
        state.finished = out_of_patience or state.progress == 1
        self._save()
        self.validator.note_time(is_best=not state.stale_evaluations)
        self._reserve_time()

    def _begin(self) -> None:
        self._synchronise()
        self.display.expect(self.state.progress, self._forecast.seconds_left())
        if self.state.val_loss is None:  # a new run: show the loss before the first step
            _ = self.task.baselines  # counted now, so as not to be timed as an evaluation
            self._evaluate()
            self.state.first_second = self.state.elapsed
        else:  # a resumed run may have a new budget, which must outlive a crash
            if not self.state.finished:
                self.recorder.note_extension()
            self._save()

    def _evaluate(self) -> None:
        self.end_evaluation(self.validator.loss_on(self.validation_batches()))

    def _score_at_stop(self) -> None:
        """So that the best weights so far are kept. What a resumed run goes by is left as it is."""
        state, validator = self.state, self.validator
        if state.step == self._evaluated_at or state.best_loss is None:
            return
        self.display.say(f"Saved. Scoring step {state.step:,}, in case it is the best so far.")
        loss = validator.loss_on(validator.batches())
        self._log_evaluation(validator.record(loss) | validator.cheating())
        if loss < state.best_loss:
            self._save_if_best()

    def _log(self, record: Record) -> None:
        state = self.state
        state.elapsed = time.monotonic() - self._clock_zero
        times = {"elapsed": round(state.elapsed, 3), "train_seconds": round(state.train_seconds, 3)}
        record = {"step": state.step} | times | record
        self.recorder.log(record)
        if self.display.folder not in (None, self.folder):
            self.display.move(self.folder)
        self.display.expect(state.progress, self._forecast.seconds_left())
        self.display.show(record, state.progress, self.task.unit)

    def _log_evaluation(self, record: Record) -> None:
        self._require_finite(math.isfinite(record["val_loss"]))
        self._log(record)

    def _training_record(self) -> Record:
        self._require_finite(self._meter.collect())
        record = self._meter.record()
        if record and self.task.unit == "chars":  # the meter counts tokens
            record["chars_per_second"] *= self.task.characters_per_token
        return record

    def _save(self) -> None:
        self._require_finite(self._meter.collect())
        self.recorder.save_last()

    def _save_if_best(self) -> None:
        """The log may hold a lower loss than the state does, from an interruption."""
        records = self.recorder.records
        if self.group.on_main(lambda: records[-1]["val_loss"] <= (best_loss(records) or math.inf)):
            self.recorder.save_best()

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise DivergedError(
                f"Training diverged by step {self.state.step}: a loss or gradient is not finite. "
                f"The checkpoints in {self.folder} are from before that."
            )

    def _synchronise(self) -> int:
        """Rank 0's clock sets everyone's progress. Returns a signal that any process got."""
        self.state.elapsed = time.monotonic() - self._clock_zero
        progress = self.schedule.measure_progress() if self.group.is_main else 0
        self.state.progress, signal = self.group.all_reduce_max(
            progress, next(iter(self._signals), 0)
        )
        return int(signal)

    def _reserve_time(self) -> None:
        """The step that crosses the deadline is finished too."""
        step_seconds = self.state.train_seconds / max(1, self.state.step)
        self.schedule.reserve_time(self.validator.seconds_to_finish + step_seconds)

    def _keep_pace(self, step_seconds: float) -> None:
        if self.state.budget_seconds:
            self._pace_timer.add(step_seconds)
        if self.schedule.pace_is_due():
            self.state.elapsed = time.monotonic() - self._clock_zero
            timings = self._pace_timer.take(), self.validator.seconds_to_finish
            self.schedule.set_pace(self.group.on_main(lambda: self.schedule.next_pace(*timings)))
            self.recorder.note_pace()

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.state.step % interval == 0

    def _rough_evaluation_due(self) -> bool:
        """The loss falls fastest before the first evaluation: look at steps 1, 2, 4, 8..."""
        step = self.state.step
        return step.bit_count() == 1 and 1.5 * step <= self.settings.eval_interval


class Meter:
    """The training loss and speed between two lines of the log."""

    def __init__(self, train_state: TrainState, state: RunState) -> None:
        self.train_state, self.state = train_state, state
        self._losses: list[Tensor] = []  # left on the device until they are needed
        self._targets, self._seconds = 0, state.train_seconds  # at the line before
        self._step_began, self._counted = 0.0, state.train_seconds

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self, loss: Tensor | None) -> float:
        """Returns the seconds that it took, with any wait for the device since the last one."""
        self.state.train_seconds += time.monotonic() - self._step_began
        seconds, self._counted = self.state.train_seconds - self._counted, self.state.train_seconds
        self._losses += [] if loss is None else [loss.detach()]
        return seconds

    def collect(self) -> bool:
        """Wait for the device, and return whether every step so far was finite."""
        began, group = time.monotonic(), self.train_state.group
        broken, *sums = group.all_reduce_sum(
            not self.train_state.all_finite, *map(float, self._losses)
        )
        self.state.train_seconds += time.monotonic() - began
        self.state.unlogged_losses += [total / group.size for total in sums]
        self._losses.clear()
        return not broken and all(map(math.isfinite, self.state.unlogged_losses))

    def record(self) -> Record:
        """The figures since the line before, if there has been a step. Call `collect` first."""
        state, optimizer = self.state, self.train_state.optimizer
        seen = self.train_state.targets_seen
        losses, state.unlogged_losses = state.unlogged_losses, []
        if not losses:
            return {}
        speed = (seen - self._targets) / (state.train_seconds - self._seconds or 1)
        self._targets, self._seconds = seen, state.train_seconds
        return {
            "train_loss": sum(losses) / len(losses),
            "learning_rate": optimizer.config.learning_rate * optimizer.lr_factor,
            "grad_norm": self.train_state.grad_norm.item(),
            "chars_per_second": speed,
        }
