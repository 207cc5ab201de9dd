"""From settings to a run that is ready for its first step, and from its last step to its end."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

from chargpt.cli import counted
from chargpt.corpus.locations import paths_of
from chargpt.errors import DivergedError, Interrupted, UserError
from chargpt.files import RUNS, as_private_as
from chargpt.migrations.checkpoints import on_resuming
from chargpt.monitor.display import Display, Terminal
from chargpt.monitor.verdict import describe_copies, verdict_on
from chargpt.ownership import BEST, LAST, REPORT
from chargpt.restoring import restore_model
from chargpt.run.assembly import build_train_state, check_disk
from chargpt.run.auto import Planner
from chargpt.run.continuation import (
    checkpoint_to_fine_tune,
    checkpoint_to_resume,
    resolve_settings,
    resumed_state,
)
from chargpt.run.ending import replacing_if_sound, say_how_it_went, settle_best
from chargpt.run.progress import RunState, Schedule
from chargpt.run.recorder import Recorder
from chargpt.run.training import Training
from chargpt.run.validation import Validator
from chargpt.settings import Settings
from chargpt.storage.code import refuse_stale_code
from chargpt.storage.folders import claim_folder, find_checkpoint
from chargpt.tasks import load_task
from chargpt.tasks.base import Recipe, Task
from chargpt.tasks.leaks import as_it_was_scored, leaving_out_copies, lineage_of
from chargpt.training.hardware import choose_hardware
from chargpt.training.machine import sharing_cores
from chargpt.training.optimizers import choose_optimizer
from chargpt.training.processes import Group, join_group
from chargpt.training.train_state import TrainState

log = logging.getLogger(__name__)


FAR = 6  # times more text than a config suits, or less


@contextmanager
def open_run(
    settings: Settings,
    recipe: Recipe,
    *,
    resume: bool = False,
    overwrite: bool = False,
    current_code: bool = False,
    display: Display | None = None,
    startup_seconds: float = 0.0,
) -> Iterator[Training]:
    """Claim a folder, read the data, and build or restore the model. Leaving ends the run."""
    started = time.monotonic() - startup_seconds
    choose_optimizer(settings.optimizer, recipe.optimizers)  # before a folder is made
    if hasattr(sys, "ps1"):  # at a prompt or in a notebook
        refuse_stale_code()
    hardware = choose_hardware(settings.device, settings.dtype, settings.fast_kernels)
    place, reuse = Path(settings.out_dir or RUNS / settings.name), resume or overwrite
    with (
        sharing_cores(),
        join_group() as group,
        as_private_as_its_sources([settings], place, overwrite),
        claim_folder(settings.out_dir, settings.name, reuse, group, overwrite) as folder,
    ):
        display = (display or Terminal()) if group.is_main else Display()
        if resume and settings.choose:  # the run has made its choices
            made = partial(resolve_settings, None, {"out_dir": str(folder)}, resume=True)
            settings = group.on_main(made)
        saved = group.on_main(partial(checkpoint_to_resume, settings, folder)) if resume else None
        parent = saved or checkpoint_to_fine_tune(settings, folder)
        if parent:
            restore_model(parent, check=not current_code)  # which refuses one of other code

        if saved:
            settings = on_resuming(settings, saved.settings)
            task = load_task(settings, saved.vocabulary, saved.state["fingerprint"])
            state, task = resumed_state(saved, task), as_it_was_scored(task, saved)
        else:
            if settings.choose:
                planner = Planner(recipe, hardware, group, started)
                task, state = planner.plan(settings, parent, display)
                parent = parent or checkpoint_to_fine_tune(task.settings, folder)  # the starter
            else:
                task = load_task(settings, parent.vocabulary if parent else {})
                state = RunState(task.fingerprint)
                if not parent and (advice := misfit(task)):
                    log.warning(advice)
            state.parent = lineage_of(parent) if parent else ""
            task = leaving_out_copies(task, parent)
            _require_one_text(task, group)

        if group.size > 1:
            task = task.shared_by(group.size)
        if task.batch_size < group.size:
            raise UserError(
                f"batch_size is a total, and must be at least the {group.size} processes."
            )
        train_state = build_train_state(task, recipe, hardware, group, parent)
        group.on_main(partial(check_disk, task, folder))
        if settings.compile:
            get_batch, get_loss = task.objective(recipe)
            train_state.try_compiling(get_loss, get_batch(task, 0, state.progress))
        if saved:
            train_state.optimizer.load_state_dict(saved.optimizer)
            if saved.state["loss_scaler"]:
                train_state.scaler.load_state_dict(saved.state["loss_scaler"])
        resumed_at = state.step if saved else None
        del saved, parent  # their tensors have been copied

        schedule, validator = Schedule(task.settings, state), Validator(task, train_state, recipe)
        recorder = Recorder(folder, task, train_state, schedule, resumed_at, keep_config=resume)
        with recorder, _judged(recorder, display), display, replacing_if_sound(recorder, display):
            display.begin(folder, lambda: task.baselines)
            with Training(recorder, validator, display, started) as training:
                display.say(_opening_message(folder, task, train_state, schedule))
                yield training
            settle_best(recorder, validator, display)
        if group.is_main:
            say_how_it_went(recorder, display)


def _require_one_text(task: Task, group: Group) -> None:
    differs = group.on_main(lambda: task.fingerprint) != task.fingerprint
    if any(group.all_reduce_max(differs)):
        raise UserError("The machines read different texts. Give each a copy of the first one's.")


def as_private_as_its_sources(
    runs: Sequence[Settings], folder: Path, overwrite: bool = False
) -> AbstractContextManager[None]:
    folder = folder.expanduser()
    sources: list[str | Path] = [folder / BEST, folder / LAST] if overwrite else []
    for settings in runs:
        sources += paths_of((*settings.data, *settings.val_data))
        with suppress(UserError):  # it is on the hub, or has gone since the run began
            sources += [find_checkpoint(settings.init_from)] if settings.init_from else []
    return as_private_as(sources, folder / LAST)


@contextmanager
def _judged(recorder: Recorder, display: Display) -> Iterator[None]:
    """A run that stops short gets its verdict too, and a saved page of it is kept up to date."""
    try:
        yield
    except (Interrupted, DivergedError):
        if recorder.records:
            display.say(f"\n{verdict_on(recorder.folder, ended=True)}")
        raise
    finally:
        if recorder.records and (recorder.folder / REPORT).exists():
            from chargpt.page.report import refresh_report  # here, to keep start-up quick

            refresh_report(recorder.folder)


def _opening_message(folder: Path, task: Task, train_state: TrainState, schedule: Schedule) -> str:
    settings, (baseline, loss) = task.settings, task.baseline
    step = schedule.state.step
    parameters = sum(parameter.numel() for parameter in train_state.model.parameters())
    vocabulary = f"vocabulary {task.vocab_size:,}, " if task.vocabulary else ""
    processes = f", {train_state.group.size} processes" if train_state.group.size > 1 else ""
    budget = (
        f"{settings.max_minutes:g} minutes"
        if settings.max_minutes
        else counted(settings.max_iters, "step")
    )
    if settings.pace and not settings.max_minutes:
        budget = f"about {budget}"
    if schedule.warmup_steps < settings.warmup_iters:
        budget += f" (warm-up cut to {schedule.warmup_steps} to fit)"
    if step:
        budget += f", resuming at step {step:,}"
    start = (
        f"Start   {settings.init_from}, which has learnt from other text, so the first loss is "
        f"not {baseline}\n"
    )
    copies = f"        {said}\n" if (said := describe_copies(task.held_out)) else ""
    return (
        f"Data    {task.summary}\n"
        f"{copies}"
        f"Model   {parameters:,} parameters, {vocabulary}{baseline} = {loss:.4f}\n"
        f"{start if settings.init_from and not step else ''}"
        f"Device  {train_state.hardware}{processes}\n"
        f"Run     {folder}, {budget}"
    )


def misfit(task: Task) -> str | None:
    """Advice, if the config was tuned on a very different amount of text."""
    size, tuned = round(task.training_size * task.characters_per_token), task.settings.tuned_size
    if not (size and tuned) or tuned / FAR <= size <= tuned * FAR:
        return None
    return (
        f"This config suits about {tuned:,} characters, and here are {size:,} to train on. "
        "--config auto fits the model to the text, and will likely do better."
    )
