"""Ending a run: scoring the whole validation split, keeping the best, and saying how it went."""

import itertools
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chargpt.cli import command_line, counted
from chargpt.errors import DivergedError
from chargpt.files import move_files, reporting_write_errors
from chargpt.inference.inspection import sampling_flaw
from chargpt.inference.scoring import Score, bits
from chargpt.monitor.differences import changes, previous_run, traits_of
from chargpt.monitor.display import Display
from chargpt.monitor.plots import text_curve
from chargpt.monitor.verdict import verdict_on
from chargpt.ownership import METRICS, all_kept
from chargpt.run.continuation import ABOUT_THE_FILES
from chargpt.run.recorder import Recorder
from chargpt.run.validation import Validator
from chargpt.settings import FIELDS, Settings
from chargpt.storage.code import remove_empty_folders
from chargpt.storage.folders import STARTER, files_of_run, is_overwriting, locked, stage_of
from chargpt.storage.metrics import Record, read_records
from chargpt.tasks.base import Task


def settle_best(recorder: Recorder, validator: Validator, display: Display) -> None:
    """Everything is saved by now, so this can be interrupted, and done again on resuming."""
    model, task, state = validator.model, validator.task, recorder.schedule.state
    last_loss = validator.whole_loss(display) if validator.on_subset else state.val_loss
    assert last_loss is not None
    results: Record = {"val_loss": last_loss, "val_scope": "whole"}
    if not recorder.records:  # the log was lost
        recorder.log({"step": state.step, "elapsed": state.elapsed} | results)
    if validator.on_subset:
        results["subset_val_loss"] = state.val_loss

    best, best_loss = recorder.snapshot(), last_loss
    last_is_best = not state.stale_evaluations and state.best_step == state.step
    # The state knows nothing of a best that was scored at an interruption.
    if not (last_is_best and recorder.best_step() == state.step) and (
        earlier := recorder.load_best()
    ):
        # A subset can mislead, so both are scored on the whole.
        best.model = {name: weight.clone() for name, weight in best.model.items()}
        model.load_state_dict(earlier.model)
        if (earlier_loss := validator.whole_loss(display)) < last_loss:
            best, best_loss = earlier, earlier_loss
        model.load_state_dict(best.model)
        now = recorder.snapshot()  # as scored: the code may have changed since
        best.reference, best.state["code"] = now.reference, now.state["code"]

    best.state["val_loss"] = best_loss
    results |= {"best_val_loss": best_loss, "best_step": best.state["step"]}
    results["passes"] = state.step / task.steps_per_pass
    if state.most_steps:
        results["most_steps"] = state.useful_steps or state.most_steps
    if task.vocabulary:
        results["best_bits_per_char"] = bits(best_loss) / task.characters_per_token
    recorder.save_results(best, results | validator.cheating() | validator.final_metrics())


def say_how_it_went(recorder: Recorder, display: Display) -> None:
    task, model, sample = recorder.task, recorder.train_state.model.eval(), ""
    if recorder.schedule.state.most_steps and task.settings.sample_tokens:  # auto planned it
        text, copied = task.longer_sample(model)
        shown = textwrap.indent(text.strip("\n"), "    | ", lambda _: True)
        sample = f"\n{shown}\n\n{copied}"
    display.say(_closing_message(recorder.folder, task, recorder.records, sample))
    if not recorder.records[-1].get("sees_the_future") and (flaw := sampling_flaw(model)):
        display.say(f"\n{flaw}")


def _closing_message(folder: Path, task: Task, records: list[Record], sample: str) -> str:
    last = records[-1]
    score, (baseline, baseline_loss) = Score(last["best_val_loss"], 0), task.baseline
    if task.vocabulary:
        detail = (
            f"{score.loss:.4f} nats, {last['best_bits_per_char']:.3f} bits per character, "
            f"perplexity {score.perplexity:.2f}"
        )
    else:
        detail = f"{score.loss:.3g}, {100 * score.loss / baseline_loss:.3g}% of the {baseline}"
    lines = [
        "",
        text_curve(records),
        f"Best val loss {detail} (step {last['best_step']}, whole split)",
    ]
    if "exact_match" in last:
        asked = "sources" if "sources" in last else "questions"
        lines.append(f"Exact match {last['exact_match']:.2%} on {last[asked]:,} held-out {asked}")
    lines += [sample] if sample else []
    lines += ["", str(verdict_on(folder, ended=True)), ""]
    if previous := previous_run(folder):
        lines += [_against(previous, folder, score.loss), ""]
    lines.append(f"Saved in {folder} after {counted(last['step'], 'step')}")
    if task.vocabulary:
        how = ["--interactive"] if "source" in task.vocabulary else []
        how += ["--interactive", "--temperature", "0"] if task.settings.answer_after else []
        lines.append(f"Sample:  {command_line('sample', '--checkpoint', folder, *how)}")
    lines.append(f"Report:  {command_line('report', folder)}")
    if previous:
        lines.append(f"Both:    {command_line('report', previous, folder)}")
    if task.settings.init_from == STARTER and task.settings.task == "text":
        lines.append(
            "\nFor English that makes sense, start from a larger model. That takes up to ten "
            "minutes, the hf extra and a download of 270 MB:\n  "
            + command_line("train", "--config", "finetune", *_reading_flags(task.settings))
        )
    return "\n".join(lines)


def _reading_flags(settings: Settings) -> list[str]:
    """Those by which another run reads the same text."""
    words = []
    for name in ("data", *ABOUT_THE_FILES, *["task"] * bool(settings.template)):
        if (value := getattr(settings, name)) != FIELDS[name].default:
            parts = value if isinstance(value, tuple) else [str(value).replace("\n", "\\n")]
            words += [f"--{name.replace('_', '-')}", *parts]
    return words


def _against(previous: Path, folder: Path, loss: float) -> str:
    theirs = read_records(previous / METRICS)[-1]["best_val_loss"]
    gap = f"{abs(loss - theirs):.4f} {'lower' if loss < theirs else 'higher'}"
    result = "the same" if gap.startswith("0.0000") else gap
    changed = changes(traits_of(previous), traits_of(folder)) or "nothing changed"
    return (
        f"Before:  {previous}, the previous run on this text, reached {theirs:.4f}. "
        f"With {changed}, this one is {result}."
    )


# --overwrite: the new run trains in a folder inside the old one's, and moves up if it is sound ----

FAILED = "failed"  # a folder beside it, for one that is not
ENOUGH_STEPS = 10  # whoever asks for fewer expects no learning


@contextmanager
def replacing_if_sound(recorder: Recorder, display: Display) -> Iterator[None]:
    """Around a run. One that is stopped stays where it is, to be resumed."""
    group, diverged = recorder.train_state.group, None
    try:
        yield
    except DivergedError as error:
        diverged = error
    if not group.on_main(lambda: is_overwriting(recorder.folder)):
        if diverged:
            raise diverged
        return
    if recorder.metrics:
        recorder.metrics.close()
    sound = not diverged and group.on_main(lambda: _is_sound(recorder.folder))
    recorder.move(group.on_main(lambda: (_move_up if sound else _set_aside)(recorder.folder)))
    display.move(recorder.folder)
    if not sound:
        raise DivergedError(
            f"The new run made no sound model, so the old one stays in {recorder.folder.parent}. "
            f"The new one is in {recorder.folder}."
        )


def _is_sound(folder: Path) -> bool:
    last, kind = read_records(folder / METRICS)[-1], verdict_on(folder, ended=True).kind
    never_improved = last["step"] and not last["best_step"]
    failed_to_learn = kind == "learnt nothing" and last["step"] >= ENOUGH_STEPS
    return not (never_improved or failed_to_learn or kind in ("blew up", "cheated"))


def _move_up(new: Path) -> Path:
    with locked(folder := new.parent):
        kept = all_kept(folder)
        stage_of(folder).commit(files_of_run(folder))
        remove_empty_folders(kept)
    return folder


def _set_aside(new: Path) -> Path:
    names = itertools.chain([FAILED], (f"{FAILED}-{number}" for number in itertools.count(2)))
    folder = next(path for path in map(new.with_name, names) if not os.path.lexists(path))
    with reporting_write_errors(folder):
        folder.mkdir()
        move_files(new, folder)
    return folder
