"""Timing the loop of train.py itself, edits and all, on a model that is then thrown away."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from chargpt.cli import quiet
from chargpt.monitor.progress import Display
from chargpt.run.assembly import build_trainer
from chargpt.run.memory import check_memory
from chargpt.run.recorder import Recorder
from chargpt.run.state import RunState
from chargpt.run.timing import StepTimer
from chargpt.run.training import Training
from chargpt.tasks.base import Task
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import MakeOptimizer
from chargpt.training.processes import Group

Loop = Callable[[Training], None]

TIMED_SECONDS, TIMED_STEPS = 0.25, 3
SLOW_STEP = 1.5  # seconds: two such steps are enough to time


class Rehearsal(Training):
    """To the loop it is a run of a few steps, in which no evaluation is ever due."""

    timer: StepTimer

    def steps(self) -> Iterator[int]:
        timer = self.timer = StepTimer()
        while not (
            timer.has_timed(TIMED_STEPS, TIMED_SECONDS) or timer.has_timed(2, 2 * SLOW_STEP)
        ):
            began = time.monotonic()
            yield 0  # always one batch: a new shape would be slow, for the first time only
            self.trainer.step_loss.item()  # which waits for a GPU
            timer.add(time.monotonic() - began)

    def end_step(self) -> None:
        pass

    def evaluation_due(self) -> bool:
        return False


def time_a_step(
    loop: Loop, make_optimizer: MakeOptimizer, task: Task, hardware: Hardware, processes: int = 1
) -> float:
    """In seconds, late in a run: on whole windows."""
    decided = replace(task.settings, choose=())  # which checks what the user gave against it
    check_memory(decided, task.vocab_size, task.longest, hardware, processes)
    task = task.with_settings(replace(task.settings, tensorboard=False, short_context_fraction=0))
    with quiet():  # the run itself will give any notice
        trainer = build_trainer(task, None, hardware, Group(), make_optimizer)
    with tempfile.TemporaryDirectory(prefix="chargpt-") as scratch:
        recorder, state = Recorder(Path(scratch), task, trainer, None), RunState(task.fingerprint)
        loop(rehearsal := Rehearsal(task, trainer, state, recorder, Display(), time.monotonic()))
    return rehearsal.timer.usual() / processes
