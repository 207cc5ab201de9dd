"""Train a model: python train.py --config shakespeare"""

import math
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch

from chargpt.cli import Parser, launch
from chargpt.errors import DivergedError, Interrupted
from chargpt.monitor.advice import new_warnings
from chargpt.monitor.meter import Meter
from chargpt.monitor.metrics import Record
from chargpt.monitor.progress import Display, Terminal
from chargpt.options import add_setting_flags, flag_values
from chargpt.settings import Settings
from chargpt.storage import continuation, messages
from chargpt.storage.conclusion import conclude
from chargpt.storage.recorder import Recorder
from chargpt.storage.runs import claim_folder
from chargpt.tasks import load_task
from chargpt.tasks.validation import Validator
from chargpt.training.hardware import choose_hardware
from chargpt.training.interrupts import deferred_signals
from chargpt.training.memory import check_memory
from chargpt.training.optimizers import OptimizerConfig
from chargpt.training.processes import join_group
from chargpt.training.schedule import Schedule
from chargpt.training.state import RunState
from chargpt.training.trainer import Trainer


def run(
    settings: Settings,
    *,
    resume: bool = False,
    overwrite: bool = False,
    display: Display | None = None,
    startup_seconds: float = 0.0,
) -> Path:
    """Train to the end, and return the run's folder."""
    started = time.monotonic() - startup_seconds
    hardware = choose_hardware(settings.device, settings.dtype, settings.fast_kernels)
    with (
        join_group(hardware.device, settings.batch_size) as group,
        claim_folder(settings.out_dir, settings.name, resume or overwrite, group) as folder,
    ):
        saved = continuation.checkpoint_to_resume(settings, folder) if resume else None
        parent = saved or continuation.checkpoint_to_fine_tune(settings, folder)
        task = load_task(settings, parent.vocabulary if parent else None)
        state = continuation.resumed_state(saved, task) if saved else RunState(task.fingerprint)
        check_memory(settings, task.vocab_size, task.longest, hardware, group.size)

        torch.manual_seed(settings.seed)
        model = task.build_model(settings, task.vocabulary)
        if parent:
            continuation.inherit_weights(model, parent)
        trainer = Trainer(
            model,
            task.loss,
            lambda step: task.batch(step, state.progress),
            grad_clip=settings.grad_clip,
            accumulation=settings.gradient_accumulation_steps,
            compile=settings.compile,
            hardware=hardware,
            group=group,
            **{field.name: getattr(settings, field.name) for field in fields(OptimizerConfig)},
        )
        if saved:
            continuation.restore_trainer(trainer, saved)

        display = (display or Terminal()) if group.leads else Display()
        with Recorder(folder, task, trainer, state.step if saved else None) as recorder, display:
            Loop(recorder, state, display, started).train()
            conclude(recorder, state, display)
        if group.leads:
            display.say(messages.closing(folder, task, recorder.records))
    return folder


class Loop:
    """Step, evaluate, log and save, until the budget is spent or a signal arrives."""

    def __init__(
        self, recorder: Recorder, state: RunState, display: Display, started: float
    ) -> None:
        self.recorder, self.state, self.display = recorder, state, display
        self.trainer, self.task = recorder.trainer, recorder.task
        self.settings, self.group = self.task.settings, self.trainer.group
        self.schedule = Schedule(self.settings, state.first_step, state.first_second)
        self.meter, self.validator = Meter(self.trainer, state), Validator(self.task, self.trainer)
        self.clock_zero = started - state.elapsed

    def train(self) -> None:
        settings, state = self.settings, self.state
        self.display.say(
            messages.opening(self.recorder.folder, self.task, self.trainer, self.schedule)
        )
        with deferred_signals() as signals:
            self.synchronise(signals)
            if state.val_loss is None:  # a new run: show the loss before the first step
                self.evaluate({})
                state.first_second = self.schedule.first_second = state.elapsed
            else:  # a resumed run may have a new budget, which must outlive a crash
                self.save()
            while not (signal := self.synchronise(signals)) and not state.finished:
                self.step()
                self.synchronise(signals)
                if state.progress == 1 or self.due(settings.eval_interval):
                    self.evaluate(self.training_record())
                    continue
                if self.due(settings.log_interval):
                    self.log(self.training_record())
                if self.due(settings.checkpoint_interval):
                    self.save()
            if signal:
                self.save()
                raise Interrupted(messages.interrupted(self.recorder.folder, state.step), signal)

    def step(self) -> None:
        state = self.state
        # Dropout then depends on the step alone, whatever was sampled or resumed before it.
        torch.manual_seed(hash((self.settings.seed, state.step, self.group.rank)))
        with self.meter.timing():
            loss = self.trainer.step(self.schedule.lr_factor(state.step, state.progress))
        self.meter.losses.append(loss)
        state.step += 1

    def evaluate(self, record: Record) -> None:
        state = self.state
        record |= self.validator.evaluate()
        self.require_finite(math.isfinite(record["val_loss"]))
        self.schedule.reserve_time(self.validator.seconds_to_finish)
        self.log(record)
        for warning in new_warnings(self.recorder.records):
            self.display.say(warning)

        if state.note_evaluation(record["val_loss"]):
            self.recorder.save_best(state)
        if out_of_patience := 0 < self.settings.patience <= state.stale_evaluations:
            self.display.say(f"Stopping early: no new best since step {state.best_step}.")
        state.finished = out_of_patience or state.progress == 1
        self.save()

    def log(self, record: Record) -> None:
        state = self.state
        state.elapsed = time.monotonic() - self.clock_zero
        times = {"elapsed": round(state.elapsed, 3), "train_seconds": round(state.train_seconds, 3)}
        record = {"step": state.step} | times | record
        self.recorder.log(record)
        self.display.show(record, state.progress, self.task.unit)

    def save(self) -> None:
        self.require_finite(self.meter.collect())
        self.recorder.save_last(self.state)

    def training_record(self) -> Record:
        self.require_finite(self.meter.collect())
        return self.meter.record()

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
            folder, step = self.recorder.folder, self.state.step
            raise DivergedError(messages.diverged(folder, self.settings, step))


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="Continue --out-dir or newest run.")
    existing.add_argument("--overwrite", action="store_true", help="Replace the run in --out-dir.")
    add_setting_flags(parser)
    arguments, unknown = parser.parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    settings = continuation.resolve_settings(arguments.config, flags, arguments.resume)
    age = time.process_time()  # so far the process has only imported, which is all CPU time
    run(settings, resume=arguments.resume, overwrite=arguments.overwrite, startup_seconds=age)


if __name__ == "__main__":
    launch(main)
