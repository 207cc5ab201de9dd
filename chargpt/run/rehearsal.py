"""Timing the loop of train.py itself, edits and all, on a model that is then thrown away."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from chargpt.monitor.progress import Display
from chargpt.run.recorder import Recorder
from chargpt.run.state import RunState
from chargpt.run.timing import StepTimer
from chargpt.run.training import Training
from chargpt.tasks.base import Task
from chargpt.training.trainer import BaseTrainer

Loop = Callable[[Training], None]

TIMED_SECONDS, TIMED_STEPS = 0.1, 2
SLOW_STEP = 1.0  # seconds: one such step is enough to time


class Rehearsal(Training):
    """To the loop it is a run of a few steps, in which no evaluation is ever due."""

    timer: StepTimer

    def steps(self) -> Iterator[int]:
        timer = self.timer = StepTimer()
        while not (timer.has_timed(TIMED_STEPS, TIMED_SECONDS) or timer.has_timed(1, SLOW_STEP)):
            began = time.monotonic()
            yield self.state.step
            self.trainer.step_loss.item()  # which waits for a GPU
            timer.add(time.monotonic() - began)
            self.state.step += 1

    def end_step(self) -> None:
        pass

    def evaluation_due(self) -> bool:
        return False


def time_a_step(loop: Loop, task: Task, trainer: BaseTrainer) -> float:
    """In seconds, late in a run: on whole windows."""
    task = task.with_settings(replace(task.settings, tensorboard=False, short_context_fraction=0))
    with tempfile.TemporaryDirectory(prefix="chargpt-") as scratch:
        recorder, state = Recorder(Path(scratch), task, trainer, None), RunState(task.fingerprint)
        loop(rehearsal := Rehearsal(task, trainer, state, recorder, Display(), time.monotonic()))
    return rehearsal.timer.take()
