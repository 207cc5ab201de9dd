"""From settings to a run that is ready for its first step, and from its last step to its end."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

from chargpt.compat import migrations
from chargpt.corpus.locations import path_of
from chargpt.errors import DivergedError, Interrupted, UserError
from chargpt.files import RUNS, as_private_as
from chargpt.inference.sanity_checks import sampling_flaw
from chargpt.monitor.progress import Display, Terminal
from chargpt.ownership import BEST, LAST, REPORT
from chargpt.run import continuation, messages, overwriting, placement
from chargpt.run.assembly import build_trainer
from chargpt.run.auto.outcome import describe_outcome
from chargpt.run.auto.planning import plan_run
from chargpt.run.conclusion import settle_best
from chargpt.run.leaks import as_it_was_scored, leaving_out_copies, lineage_of
from chargpt.run.memory import check_memory
from chargpt.run.recorder import Recorder
from chargpt.run.rehearsal import Loop, time_a_step
from chargpt.run.state import RunState
from chargpt.run.training import Training
from chargpt.run.verdict import verdict_on
from chargpt.settings import Settings
from chargpt.storage.code import refuse_stale_code
from chargpt.storage.folders import claim_folder, find_checkpoint
from chargpt.tasks import load_task
from chargpt.training.hardware import choose_hardware
from chargpt.training.optimizers import MakeOptimizer, choose_optimizer
from chargpt.training.processes import join_group
from chargpt.training.threads import sharing_cores

log = logging.getLogger(__name__)


@contextmanager
def open_training(
    settings: Settings,
    resume: bool,
    overwrite: bool,
    display: Display | None,
    startup_seconds: float,
    optimizers: Mapping[str, MakeOptimizer],
    loop: Loop,
    current_code: bool = False,
) -> Iterator[Training]:
    """Claim a folder, read the data, and build or restore the model. Leaving ends the run.

    `loop` is what the caller will train with. auto times a few steps of it, to make its plan.
    """
    started = time.monotonic() - startup_seconds
    choose_optimizer(settings.optimizer, optimizers)  # before a folder is made
    if hasattr(sys, "ps1"):  # at a prompt or in a notebook
        refuse_stale_code()
    hardware = choose_hardware(settings.device, settings.dtype, settings.fast_kernels)
    with (
        sharing_cores(),
        join_group(hardware.device, settings.batch_size) as group,
        as_private_as_its_sources(
            [settings], Path(settings.out_dir or RUNS / settings.name), overwrite
        ),
        claim_folder(
            settings.out_dir, settings.name, resume or overwrite, group, overwrite
        ) as folder,
    ):
        display = (display or Terminal()) if group.leads else Display()
        if resume and settings.choose:  # the run has made its choices
            settings = continuation.resolve_settings(None, {"out_dir": str(folder)}, resume=True)
        saved = continuation.checkpoint_to_resume(settings, folder) if resume else None
        settings = migrations.on_resuming(settings, saved.settings) if saved else settings
        parent = saved or continuation.checkpoint_to_fine_tune(settings, folder)
        parent = parent.under_current_code() if parent and current_code else parent
        known = parent.vocabulary if parent else {}
        make_optimizer = choose_optimizer(settings.optimizer, optimizers)
        if settings.choose:
            task, state = plan_run(
                settings, known, hardware, group, started, display, make_optimizer, loop, parent
            )
            parent = parent or continuation.checkpoint_to_fine_tune(task.settings, folder)
        else:
            task = load_task(settings, known, saved.state["fingerprint"] if saved else "")
            state = continuation.resumed_state(saved, task) if saved else RunState(task.fingerprint)
            if not parent and (misfit := messages.misfit(task)):
                log.warning(misfit)
        if parent and not saved:
            state.parent = lineage_of(parent)
        task = as_it_was_scored(task, saved) if saved else leaving_out_copies(task, parent)
        if saved and state.device == "cpu" and settings.device == "auto":
            hardware = placement.on_cpu(settings)
        elif not saved and len(rivals := placement.contenders(settings, hardware)) > 1:
            hardware = placement.fastest(rivals, partial(time_a_step, loop, make_optimizer, task))
            state.device = hardware.device.type
        check_memory(task.settings, task.vocab_size, task.longest, hardware, group.size)
        trainer = build_trainer(task, parent, hardware, group, make_optimizer)
        if settings.compile:
            trainer.try_compiling(task.loss, task.batch(0, state.progress))
        if saved:
            continuation.restore_optimizer(trainer, saved)
        resumed_at = state.step if saved else None
        del saved, parent  # their tensors have been copied

        recorder = Recorder(folder, task, trainer, resumed_at, keep_config=resume)
        with recorder, _ending(recorder, display), display, overwriting.ending(recorder, display):
            display.begin(folder, lambda: task.baselines)
            with Training(task, trainer, state, recorder, display, started) as training:
                yield training
            settle_best(recorder, training.validator, state, display, training.settings)
        if group.leads:
            model, last = trainer.model.eval(), recorder.records[-1]
            outcome = describe_outcome(task, model, state, last) if state.most_steps else ""
            display.say(messages.closing(recorder.folder, task, recorder.records, outcome))
            if not last.get("sees_the_future") and (flaw := sampling_flaw(model)):
                display.say(f"\n{flaw}")


def as_private_as_its_sources(
    runs: Sequence[Settings], folder: Path, overwrite: bool = False
) -> AbstractContextManager[None]:
    folder = folder.expanduser()
    sources: list[str | Path] = [folder / BEST, folder / LAST] if overwrite else []
    for settings in runs:
        sources += map(path_of, (*settings.data, *settings.val_data))
        with suppress(UserError):  # it is on the hub, or has gone since the run began
            sources += [find_checkpoint(settings.init_from)] if settings.init_from else []
    return as_private_as(sources, folder / LAST)


@contextmanager
def _ending(recorder: Recorder, display: Display) -> Iterator[None]:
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
