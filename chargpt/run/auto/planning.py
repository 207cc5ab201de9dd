"""Timing the machine, so that the rule has what it needs, and saying what it chose."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from chargpt.cli import counted, quiet
from chargpt.errors import UserError
from chargpt.monitor.progress import Display
from chargpt.run.auto import rule
from chargpt.run.auto.material import may_be_list, read_corpus
from chargpt.run.auto.pacing import CLOSING_SECONDS, even_pace
from chargpt.run.auto.starter import familiarity_to, try_starter
from chargpt.run.forecast import rounded
from chargpt.run.placement import contenders
from chargpt.run.rehearsal import Loop, time_a_step
from chargpt.run.state import RunState
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import STARTER, STARTER_FILE
from chargpt.tasks import load_task
from chargpt.tasks.base import Task, Vocabulary
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import MakeOptimizer
from chargpt.training.processes import Group
from chargpt.training.schedule import Schedule

log = logging.getLogger(__name__)

SLOW_MACHINE = 5e9  # of rule.cost a second: timing the first size must not waste a short budget
FEWEST_STEPS_A_PASS, NEARLY_FREE = 50, 1.4  # the second: of a step's time, for twice the batch
EVALUATING = 0.05  # about this share of a run goes on evaluations, samples and saves


class Plan(NamedTuple):
    settings: Settings
    most_steps: int  # that are worth taking
    passes: float
    seconds: float


def plan_run(
    settings: Settings,
    known: Vocabulary,
    hardware: Hardware,
    group: Group,
    started: float,
    display: Display,
    make_optimizer: MakeOptimizer,
    loop: Loop,
    parent: Checkpoint | None,
) -> tuple[Task, RunState]:
    """The task, with settings that leave nothing to choose."""
    budget = 60 * settings.max_minutes
    if not budget and "max_iters" in settings.choose:
        raise UserError("auto needs a budget: pass --max-minutes above 0, or --max-iters.")
    with quiet("chargpt.corpus"):
        _parsed = Task.datasets(settings)  # while these are held, no file is parsed again
    task = read_corpus(settings, known)

    def step_seconds(trial: Task) -> float:
        rivals = contenders(settings, hardware)
        return min(time_a_step(loop, make_optimizer, trial, each, group.size) for each in rivals)

    def plan(trial: Task, text: rule.Text) -> Plan:
        # However little is left of the budget, train for a quarter of it.
        left = max(budget / 4, budget - (time.monotonic() - started) - CLOSING_SECONDS)
        seconds = left * (1 - EVALUATING) if budget else math.inf
        return _plan(trial, text, step_seconds, group.size, seconds, hardware.device.type != "cpu")

    best, start = group.on_leader(lambda: _best_start(task, parent, plan))
    if best.settings.warmup_iters < settings.warmup_iters:
        log.warning(f"The warm-up is cut to {best.settings.warmup_iters} steps, to fit the run.")
    display.say(_describe(best, settings, start))
    state = RunState(task.fingerprint, most_steps=best.most_steps, budget_seconds=budget)
    if best.settings.init_from == settings.init_from:
        return task.with_settings(best.settings), state
    with quiet("chargpt.corpus"):  # its notices have been given
        return load_task(best.settings, load_checkpoint(STARTER_FILE).vocabulary), state


def _best_start(
    task: Task, parent: Checkpoint | None, plan: Callable[[Task, rule.Text], Plan]
) -> tuple[Plan, str]:
    """A plan that starts from the starter or from nothing, and why."""

    def from_nothing(reason: str) -> tuple[Plan, str]:
        return plan(task, rule.text_of(task)), f"It starts from nothing: {reason}."

    if "init_from" not in task.settings.choose:
        return plan(task, rule.text_of(task, familiarity_to(parent, task) if parent else 0)), ""
    if isinstance(offer := try_starter(task), str):
        return from_nothing(offer)
    text = rule.text_of(task, offer.familiarity)
    if text.familiarity < min(start.least_familiarity for start in rule.HEAD_STARTS):
        return from_nothing("the starter knows too little of such text")
    if not (worthwhile := rule.passes_for_starter(text)):
        return from_nothing("with this much text, that does as well as the starter")
    tuned, (least, most) = plan(task.with_settings(offer.settings), text), worthwhile
    if "max_iters" not in task.settings.choose and tuned.settings.max_iters == tuned.most_steps:
        least = 0  # a new model's one advantage is that it takes more steps in the time
    if not least <= tuned.passes <= most:
        return from_nothing("in this time, that does as well as the starter")
    return tuned, (
        f"It starts from {STARTER}, which knows English (--init-from none starts from nothing)."
    )


def _plan(
    task: Task,
    text: rule.Text,
    step_seconds: Callable[[Task], float],
    processes: int,
    seconds: float,
    on_gpu: bool,
) -> Plan:
    given, began = task.settings, time.monotonic()
    step_limit = math.inf if "max_iters" in given.choose else given.max_iters
    if given.init_from:
        task = task.with_settings(rule.with_tuning_batch(given, text, processes))
        each = step_seconds(task)
    else:
        task, each = _largest_that_fits(task, step_seconds, processes, seconds, step_limit)
    if on_gpu and step_limit == math.inf:
        task, each = _filling_a_gpu(task, text, step_seconds, each, seconds)

    most = rule.most_steps(given, task.steps_per_pass, text.long_items)
    most = most if step_limit == math.inf else given.max_iters
    fitting = (seconds - (time.monotonic() - began)) / each
    steps = int(min(most, max(1, fitting)))
    settings = rule.with_training(task.settings, text, max(1, steps), task.steps_per_pass)
    evaluations = min(200, max(3, steps * each / 15))
    settings = rule.chosen(settings, eval_interval=max(1, math.ceil(steps / evaluations)))
    settings = replace(settings, max_iters=steps, max_minutes=0.0, choose=())
    settings = replace(
        settings,
        pace=even_pace(steps) if given.max_minutes else (),
        warmup_iters=Schedule(settings).warmup,  # cut now, if at all, and not as the pace changes
    )
    return Plan(settings, most, steps / task.steps_per_pass, steps * each / (1 - EVALUATING))


def _largest_that_fits(
    task: Task,
    step_seconds: Callable[[Task], float],
    processes: int,
    seconds: float,
    step_limit: float,
) -> tuple[Task, float]:
    """A larger model uses the machine better, so the size that looks best is timed in its turn."""
    given, text = task.settings, rule.text_of(task)
    timings: dict[rule.Size, float] = {}
    size = min(rule.FIRST_GUESS, rule.largest_size(text, seconds * SLOW_MACHINE, step_limit))
    while size not in timings:
        task = task.with_settings(rule.with_size(given, size, text, processes))
        timings[size] = step_seconds(task)
        step_tokens = task.training_size / task.steps_per_pass
        work = seconds / timings[size] * step_tokens * rule.cost(size, text)
        size = rule.largest_size(text, work, step_limit)
    return task.with_settings(rule.with_size(given, size, text, processes)), timings[size]


def _filling_a_gpu(
    task: Task, text: rule.Text, step_seconds: Callable[[Task], float], each: float, seconds: float
) -> tuple[Task, float]:
    """A GPU that waits for its launches takes a larger batch in about the same time.

    That is only worth having while time, and not text, is what ends the run.
    """
    while "batch_size" in task.settings.choose and task.steps_per_pass > 2 * FEWEST_STEPS_A_PASS:
        if seconds / each >= rule.most_steps(task.settings, task.steps_per_pass, text.long_items):
            break
        doubled = task.with_settings(
            replace(task.settings, batch_size=2 * task.settings.batch_size)
        )
        try:
            slower = step_seconds(doubled)
        except (UserError, torch.OutOfMemoryError):
            break
        if slower > NEARLY_FREE * each:
            break
        task, each = doubled, slower
    return task, each


def _describe(plan: Plan, given: Settings, start: str) -> str:
    settings = plan.settings
    if settings.task == "lines":
        kind, other = "a list, whose items stand alone", "--task text reads it as running text"
    else:
        kind, other = "running text", "--task lines reads each line as an item of a list"
    cut = settings.separator or settings.whole_files
    hint = f" ({other})" if may_be_list(given) and not cut else ""
    lines = (
        f"Plan    This is {kind}{hint}.",
        start,
        f"{counted(settings.n_layer, 'block')} of width {settings.n_embd}, context "
        f"{settings.block_size}, dropout {settings.dropout:g}, weight decay "
        f"{settings.weight_decay:g}.",
        f"About {counted(settings.max_iters, 'step')} of "
        f"{counted(settings.examples_per_step, 'example')}: "
        f"{plan.passes:.2g} passes over the text, in about {rounded(plan.seconds)}.",
    )
    return "\n        ".join(filter(None, lines))
