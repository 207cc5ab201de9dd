"""Train a model: python train.py --config shakespeare"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from chargpt.cli import Parser, launch
from chargpt.errors import DivergedError, Interrupted
from chargpt.monitor.activations import ActivationMonitor, gradient_norms
from chargpt.monitor.advice import new_warnings
from chargpt.monitor.metrics import Record
from chargpt.monitor.progress import Display, Terminal
from chargpt.options import add_setting_flags, flag_values
from chargpt.settings import Settings
from chargpt.storage import continuation, messages
from chargpt.storage.recorder import Recorder
from chargpt.storage.runs import RunState, claim_folder
from chargpt.tasks import load_task
from chargpt.tasks.base import Task
from chargpt.training.evaluation import evaluating, mean_loss
from chargpt.training.hardware import choose_hardware
from chargpt.training.interrupts import deferred_signals
from chargpt.training.memory import check_memory
from chargpt.training.optimizers import OptimizerConfig
from chargpt.training.processes import join_group
from chargpt.training.schedule import Schedule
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
        schedule = Schedule(settings, state.first_step, state.first_second)
        with Recorder(folder, task, trainer, state.step if saved else None) as recorder, display:
            display.say(messages.opening(folder, task, trainer, schedule))
            loop = Loop(task, trainer, schedule, state, recorder, display, started - state.elapsed)
            loop.train(fresh=saved is None)
            loop.conclude()
        if group.leads:
            display.say(messages.closing(folder, task, recorder.records))
    return folder


@dataclass
class Loop:
    task: Task
    trainer: Trainer
    schedule: Schedule
    state: RunState
    recorder: Recorder
    display: Display
    clock_zero: float

    def __post_init__(self) -> None:
        self.settings, self.model, self.group = (
            self.task.settings,
            self.trainer.model,
            self.trainer.group,
        )
        self.subset = self.settings.eval_tokens * (
            self.settings.eval_tokens < self.task.validation_size
        )
        self.losses: list[torch.Tensor] = []  # left on the device until they are logged
        self.speed_mark = (0, self.state.train_seconds)

    def train(self, fresh: bool) -> None:
        """Step, evaluate, log and save, until the budget is spent or a signal arrives."""
        settings, state = self.settings, self.state
        with deferred_signals() as signals:
            signal = self.synchronise(signals)
            if fresh:
                self.evaluate({})
                state.first_second = self.schedule.first_second = state.elapsed
                signal = self.synchronise(signals)
            while not (state.finished or signal):
                self.step()
                signal = self.synchronise(signals)
                if state.progress == 1 or self.due(settings.eval_interval):
                    self.evaluate(self.training_record())
                    continue
                if self.due(settings.log_interval):
                    self.log(self.training_record())
                if signal or self.due(settings.checkpoint_interval):
                    self.save()
        if signal:
            raise Interrupted(messages.interrupted(self.recorder.folder, state.step), signal)

    def step(self) -> None:
        state, began = self.state, time.monotonic()
        # Dropout then depends on the step alone, whatever was sampled or resumed before it.
        torch.manual_seed(hash((self.settings.seed, state.step, self.group.rank)))
        self.losses.append(self.trainer.step(self.schedule.lr_factor(state.step, state.progress)))
        state.step += 1
        state.train_seconds += time.monotonic() - began

    def evaluate(self, record: Record) -> None:
        settings, state, began = self.settings, self.state, time.monotonic()
        monitor = ActivationMonitor(self.model, self.task.real_positions)
        batches = monitor.watch(self.task.validation(self.subset))
        loss, scored = mean_loss(
            self.model, self.task.loss, batches, self.trainer.hardware, self.group
        )
        self.require_finite(math.isfinite(loss))
        self.schedule.reserve_time(time.monotonic() - began, self.task.validation_size / scored)

        record |= {"val_loss": loss, "val_scope": "subset" if self.subset else "whole"}
        record |= monitor.statistics()
        record["grad_norms"] = gradient_norms(
            self.model, record.get("grad_norm", 0), settings.grad_clip
        )
        if settings.sample_tokens and self.task.vocabulary and self.group.leads:
            with evaluating(self.model):
                record["sample"] = self.task.sample(self.model)
        self.log(record)
        for warning in new_warnings(self.recorder.records):
            self.display.say(warning)

        if state.note_evaluation(loss):
            self.recorder.save_best(state)
        out_of_patience = 0 < settings.patience <= state.stale_evaluations
        if out_of_patience:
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
        self.collect_losses()
        self.recorder.save_last(self.state)

    def conclude(self) -> None:
        """Score the last and the best weights on the whole validation split."""
        best, last_loss = self.recorder.load_best(), self.state.val_loss
        results: Record = {"val_scope": "whole", "best_step": self.state.best_step}
        if self.subset:
            results |= {"val_loss": self.whole_loss(), "subset_val_loss": last_loss}
        results["best_val_loss"] = results.get("val_loss", last_loss)
        if self.state.best_step != self.state.step:
            self.model.load_state_dict(best.model)
            results["best_val_loss"] = self.whole_loss()
        if self.group.leads:
            with evaluating(self.model):
                self.recorder.conclude(best, results | self.task.final_metrics(self.model))

    def whole_loss(self) -> float:
        batches = self.display.scoring(self.task.validation(), self.task.validation_size)
        return mean_loss(self.model, self.task.loss, batches, self.trainer.hardware, self.group)[0]

    def due(self, interval: int) -> bool:
        return interval > 0 and self.state.step % interval == 0

    def synchronise(self, signals: list[int]) -> int:
        """The leader's clock sets everyone's progress. Returns a signal that any process got."""
        state = self.state
        state.elapsed = time.monotonic() - self.clock_zero
        progress = self.schedule.progress(state.step, state.elapsed) if self.group.leads else 0
        state.progress, signal = self.group.largest(progress, signals[0] if signals else 0)
        return int(signal)

    def training_record(self) -> Record:
        state, targets_seen = self.state, self.trainer.targets_seen
        self.collect_losses()
        losses, state.unlogged_losses = state.unlogged_losses, []
        (targets, seconds), self.speed_mark = self.speed_mark, (targets_seen, state.train_seconds)
        return {
            "train_loss": sum(losses) / len(losses),
            "learning_rate": self.settings.learning_rate * self.trainer.lr_factor,
            "grad_norm": self.trainer.grad_norm.item(),
            "chars_per_second": (targets_seen - targets) / max(1e-9, state.train_seconds - seconds),
        }

    def collect_losses(self) -> None:
        """The one place that waits for the device. Every log line and every save comes after it."""
        began = time.monotonic()
        broken, *losses = self.group.total(not self.trainer.all_finite, *map(float, self.losses))
        self.require_finite(not broken)
        self.state.unlogged_losses += losses
        self.state.train_seconds += time.monotonic() - began
        self.losses.clear()

    def require_finite(self, finite: bool) -> None:
        if not finite:
            raise DivergedError(
                messages.diverged(self.recorder.folder, self.settings, self.state.step)
            )


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="Continue --out-dir, or the newest run."
    )
    existing.add_argument("--overwrite", action="store_true", help="Replace the run in --out-dir.")
    add_setting_flags(parser)
    arguments, unknown = parser.parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    settings = continuation.resolve_settings(arguments.config, flags, arguments.resume)
    # So far the process has done nothing but import, so its CPU time is about its age.
    run(
        settings,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        startup_seconds=time.process_time(),
    )


if __name__ == "__main__":
    launch(main)
