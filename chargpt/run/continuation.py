"""Starting from earlier work: resuming a run, or fine-tuning a checkpoint."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from chargpt.cli import command_line
from chargpt.corpus.reading import ruled_out_by
from chargpt.errors import UserError
from chargpt.formats.hub import HUB, import_pretrained, is_pretrained, pretrained_settings
from chargpt.migrations.checkpoints import READING, corrections_since, for_other_files, on_resuming
from chargpt.options import (
    DEFAULT_PRESET,
    absolute_paths,
    is_cut_short,
    preset_names,
    read_config,
    without_given_choices,
)
from chargpt.ownership import BEST, CONFIG, LAST, METRICS, is_ours
from chargpt.run.progress import RunState
from chargpt.settings import ARCHITECTURE, FIELDS, Settings
from chargpt.storage.checkpoint import (
    OTHER_COPY,
    Checkpoint,
    load_checkpoint,
    read_settings,
    saved_step,
)
from chargpt.storage.folders import (
    STARTER,
    find_checkpoint,
    going_on_in,
    is_overwriting,
    newest_run,
)
from chargpt.storage.metrics import read_records
from chargpt.storage.private import WITHHELD
from chargpt.tasks.base import Task

log = logging.getLogger(__name__)

HIGHEST_PRETRAINED_RATE, HIGHEST_STARTER_RATE = 0.002, 0.005
THE_SPLIT = ("val_fraction", "val_split", "val_items", "eval_tokens")
FIXED_ON_RESUME = (*ARCHITECTURE, "vocab_size", "task", "optimizer", "answer_after", *THE_SPLIT)
ABOUT_THE_FILES: tuple[str, ...] = ("encoding", "header", "column", "separator", "raw", "val_data")
ABOUT_THE_FILES += ("template", "whole_files", "answer_after")
FIXED_ON_FINE_TUNING = (*(name for name in ARCHITECTURE if name != "block_size"), "vocab_size")


def resolve_settings(config: str | None, flags: dict[str, Any], resume: bool = False) -> Settings:
    """Flags win over the config, and the config over the run or checkpoint that is continued."""
    values = read_config(config) if config else {}
    values, flags = _without_none(values), _without_none(flags)
    if resume:
        folder = going_on_in(_folder_to_resume(config, values | flags))
        saved = saved_settings(folder)
        if config in preset_names():
            if saved.get("name") != config:
                log.warning(f"{folder} goes on with its own settings, not those of {config}.")
            values = {}  # a preset would undo the flags that the run was started with
        values = saved | _edits(folder, saved) | values
        flags = flags | {"out_dir": str(folder)}
    elif parent := flags.get("init_from", values.get("init_from")):
        values = _for_fine_tuning(values, flags, parent)
    elif not config:
        values = read_config(DEFAULT_PRESET)
    if not resume and flags.get("template") and values.get("task") == "text":
        del values["task"]  # only --task text itself joins a template's records
    if not resume and flags.keys() & {"data", *ABOUT_THE_FILES}:
        values = for_other_files(values)
    if resume and flags.get("max_minutes") and flags["max_minutes"] == _planned_minutes(folder):
        flags = flags | {"max_minutes": 0.0}  # the command that began it, with --resume added
    if "max_iters" in flags:
        values["max_minutes"] = 0.0  # steps asked for by flag outrank a stored time budget
    settings = Settings.from_values(without_given_choices(values | flags))
    if flags.get("vocab_size") and "tokenizer" not in flags and settings.tokenizer != "bpe":
        raise UserError("vocab_size only matters with --tokenizer bpe. Pass that too.")
    for flag, paths in (("--data", settings.data), ("--val-data", settings.val_data)):
        if WITHHELD in paths:
            raise UserError(
                f"Outside its run's folder, a checkpoint can't find its text. Pass {flag}."
            )
    absolute = {
        "data": absolute_paths(settings.data),
        "val_data": absolute_paths(settings.val_data),
    }
    parent = os.path.expanduser(settings.init_from)
    found = {"init_from": os.path.abspath(parent)} if os.path.exists(parent) and not resume else {}
    return Settings.from_values(asdict(settings) | absolute | found)


def _without_none(given: dict[str, Any]) -> dict[str, Any]:
    """An empty flag is hard to type in some shells. A run that is called none still counts."""
    is_none = given.get("init_from") == "none" and not os.path.exists("none")
    return given | {"init_from": ""} if is_none else given


def _for_fine_tuning(values: dict[str, Any], flags: dict[str, Any], parent: Any) -> dict[str, Any]:
    """A config's values, with the parent's model. Without a config, its training too."""
    parent = os.fspath(parent) if isinstance(parent, os.PathLike) else str(parent)
    hub = parent.startswith(HUB)
    theirs = pretrained_settings(parent) if hub else read_settings(find_checkpoint(parent))
    inherited = asdict(theirs)
    if is_pretrained(theirs):  # its own training and context would not suit a laptop
        values = values or read_config("finetune")
        wanted = values.get("block_size", theirs.block_size)
        inherited["block_size"] = min(wanted, theirs.block_size) if type(wanted) is int else wanted
    elif values.get("init_from") == parent:  # as a run's own config.toml, which must repeat it
        inherited["block_size"] = values.get("block_size", theirs.block_size)
    elif parent == STARTER:
        values = values or read_config("auto")
    inherited |= {"name": f"{inherited['name']}-tuned", "out_dir": "", "pace": ()}
    if "data" in flags:  # these described the old files
        inherited |= {name: FIELDS[name].default for name in ABOUT_THE_FILES}
    inherited |= ruled_out_by(flags)
    fixed = {name: inherited[name] for name in (*FIXED_ON_FINE_TUNING, "block_size")}
    if values.get("init_from") == parent and any(
        values.get(name, value) != value for name, value in fixed.items() if name != "block_size"
    ):
        log.warning(f"{parent} is now another model than this config's, so the run will differ.")
    if parent == STARTER and "block_size" in values.get("choose", ()):
        del fixed["block_size"]  # as when auto takes it unasked
    return (values or inherited) | fixed


def _folder_to_resume(config: str | None, given: dict[str, Any]) -> Path:
    if given.get("out_dir"):
        return Path(os.path.expanduser(str(given["out_dir"])))
    if config and Path(config).name == CONFIG and Path(config).with_name(LAST).exists():
        return Path(config).parent
    return newest_run(given.get("name"), begun=True)


def _planned_minutes(folder: Path) -> float:
    """The budget of a run that auto planned, which its settings hold as steps."""
    saved = _load_last(folder) if (folder / LAST).exists() else None
    planned = saved and not saved.settings.max_minutes
    return round(saved.state.get("budget_seconds", 0) / 60, 9) if saved and planned else 0


def _edits(folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """What the run's config.toml says, and its checkpoint does not."""
    path = folder.absolute() / CONFIG
    if not ((folder / LAST).exists() and is_ours(path)):
        return {}
    if is_cut_short(path, Settings.from_values(saved)):
        return {}
    try:
        written = read_config(path)
    except UserError as error:
        cure = "Mend it, or delete it: the checkpoint has the settings too."
        raise UserError(f"{error} {cure}") from None
    unedited = {"out_dir"} | ({"name"} if written["name"] == path.stem else set())
    if written.get("pace") and written["pace"][-1:] == [written.get("max_iters")]:
        unedited |= {"pace", "max_iters"}  # auto has changed its pace since the last save
    stored = json.loads(json.dumps(saved))
    absent = stored.keys() - written.keys() - unedited - set(READING)
    if lacking := [name for name in absent if saved[name] != FIELDS[name].default]:
        raise UserError(
            f"{path} no longer has {', '.join(sorted(lacking))}. Give that a value, or delete the "
            "file: the checkpoint has the settings too."
        )
    edits = {k: v for k, v in written.items() if k not in unedited and v != stored.get(k)}
    return ({"max_minutes": 0.0} if "max_iters" in edits else {}) | edits


def saved_settings(folder: Path) -> dict[str, Any]:
    if (folder / LAST).exists():
        with _advising_best(folder):
            return asdict(read_settings(folder / LAST))
    if is_ours(folder / CONFIG):  # killed before its first save
        return read_config(os.path.abspath(folder / CONFIG))
    raise UserError(
        f"{folder} holds no run to resume. If one was stopped there as it began, start it again "
        "without --resume. For another run, pass its --out-dir."
    )


def _load_last(folder: Path) -> Checkpoint:
    with _advising_best(folder):
        return load_checkpoint(folder / LAST)


@contextmanager
def _advising_best(folder: Path) -> Iterator[None]:
    """The best checkpoint holds no optimizer, so it can be gone on from, but not resumed."""
    try:
        yield
    except UserError as error:
        if OTHER_COPY not in str(error):
            raise
        cure = "Put back a copy of it"
        if saved_step(folder / BEST):
            cure += f", or go on from the best weights:\n  {_going_on_from(folder / BEST)}"
        raise UserError(str(error).replace(OTHER_COPY, cure)) from None


def _going_on_from(checkpoint: Path) -> str:
    return command_line("train", "--init-from", checkpoint)


def checkpoint_to_resume(settings: Settings, folder: Path) -> Checkpoint | None:
    if not (folder / LAST).exists():
        if (folder / BEST).exists() and load_checkpoint(folder / BEST).state.get("step"):
            raise UserError(f"{folder} has no {LAST} to resume from. Use --init-from {folder}.")
        if steps := max((record["step"] for record in read_records(folder / METRICS)), default=0):
            raise UserError(
                f"{folder} has logged {steps:,} steps, but its checkpoints are gone, so it can't "
                "be resumed. Put them back, or start again with --overwrite for --resume."
            )
        return None
    checkpoint = _load_last(folder)
    _note_later_best(checkpoint.state, folder)
    if not checkpoint.optimizer:
        raise UserError(f"{folder / LAST} holds no optimizer state. Use --init-from {folder}.")
    _refuse_changes(checkpoint.settings, settings, FIXED_ON_RESUME, "resume")
    settings = on_resuming(settings, checkpoint.settings)
    if changes := _changes(checkpoint.settings, settings, [n for n in FIELDS if n != "out_dir"]):
        log.warning(f"Resuming with other settings: {changes}.")
    return checkpoint


def _note_later_best(state: dict[str, Any], folder: Path) -> None:
    """A run that was killed between its two saves has a best that its last knows nothing of."""
    if saved_step(folder / BEST) > state.get("step", 0):
        with suppress(UserError):
            best = load_checkpoint(folder / BEST).state
            state |= {"best_loss": best["best_loss"], "best_step": best["step"]}


def checkpoint_to_fine_tune(settings: Settings, folder: Path) -> Checkpoint | None:
    if not settings.init_from:
        return None
    checkpoint = _parent(settings.init_from, folder)
    if "learning_rate" not in settings.choose and (better := _gentler_preset(settings, checkpoint)):
        log.warning(
            "Warning: this learning rate suits a new model, and will wreck a pretrained one. "
            f"Use --config {better}."
        )
    both_gpts = {checkpoint.settings.task, settings.task} == {"text", "lines"}
    fixed = FIXED_ON_FINE_TUNING if both_gpts else (*FIXED_ON_FINE_TUNING, "task")
    _refuse_changes(checkpoint.settings, settings, fixed, "fine-tune")
    return checkpoint


def _gentler_preset(settings: Settings, parent: Checkpoint) -> str | None:
    """If the rate is too high for a parent that took long to train."""
    matrices = max(1, settings.muon_lr_scale * (settings.optimizer == "muon"))
    if settings.init_from == STARTER:
        return "auto" if settings.learning_rate * matrices > HIGHEST_STARTER_RATE else None
    rate = settings.learning_rate * max(matrices, settings.embedding_lr_scale)
    return "finetune" if is_pretrained(parent.settings) and rate > HIGHEST_PRETRAINED_RATE else None


def _parent(source: str, folder: Path) -> Checkpoint:
    if source.startswith(HUB):
        return import_pretrained(source)
    path = find_checkpoint(source)
    folder = folder.parent if is_overwriting(folder) else folder
    if path.parent.resolve() == folder.resolve() and path.name in (BEST, LAST):
        raise UserError(f"Fine-tuning into {folder} would destroy {path}. Pass another --out-dir.")
    return load_checkpoint(path)


def _changes(old: Settings, new: Settings, names: Sequence[str]) -> str:
    return "; ".join(
        f"{name} is {getattr(old, name)} in the checkpoint, but {getattr(new, name)} now"
        for name in names
        if getattr(old, name) != getattr(new, name)
    )


def _refuse_changes(old: Settings, new: Settings, names: Sequence[str], action: str) -> None:
    if changes := _changes(old, new, names):
        anew = "start a new run" if action == "resume" else "pass --init-from none for a new model"
        raise UserError(f"Can't {action}: {changes}. Undo that, or {anew}.")


def resumed_state(saved: Checkpoint, task: Task) -> RunState:
    """Where the run stood. A finished run with a larger budget starts a new schedule."""
    state, old, settings = RunState(**saved.state), saved.settings, task.settings
    if task.fingerprint != state.fingerprint:
        raise UserError(
            "Can't resume: the corpus has changed, or is read differently. The run was trained on "
            f"{', '.join(old.data)} with sha256 {state.fingerprint[:12]}; the data now has "
            f"{task.fingerprint[:12]}, {task.summary}.{corrections_since(old)} Pass "
            "--data with the original if you have it, or go on from its weights:\n  "
            + _going_on_from(saved.origin or Path(LAST))
        )
    if (settings.max_iters, settings.max_minutes) != (old.max_iters, old.max_minutes):
        out_of_time = state.elapsed >= 60 * settings.max_minutes
        if out_of_time if settings.max_minutes else state.step >= settings.max_iters:
            raise UserError(
                f"The run has already taken {state.step} steps in {state.elapsed / 60:.2f} "
                "minutes. --max-iters and --max-minutes are totals: pass a larger one."
            )
        state.budget_seconds = 0  # the new budget takes the place of auto's
        if state.finished:
            log.warning("The run had finished, so it goes on with a new warm-up and decay.")
            state.first_step, state.first_second = state.step, state.elapsed
            state.finished, state.progress, state.stale_evaluations = False, 0.0, 0
    elif settings.patience != old.patience and state.progress < 1:
        state.finished = False
    elif state.finished:
        log.warning("This run has finished. A larger --max-iters or --max-minutes extends it.")
    return state
