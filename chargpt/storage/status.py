"""How a run stands, and what else there is to say of it. Its status is decided here alone."""

import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from safetensors import SafetensorError, safe_open

from chargpt.errors import DivergedError, Interrupted, UserError
from chargpt.options import read_config
from chargpt.ownership import (
    CONFIG,
    DIVERGED,
    LAST,
    METRICS,
    OVERWRITING,
    holds_run,
    is_ours,
    read_starts,
)
from chargpt.storage.checkpoint import saved_step
from chargpt.storage.code import changed_files, kept_code
from chargpt.storage.folders import find_checkpoint, finish_replacing, is_locked
from chargpt.storage.metrics import Record, best_loss, read_records, without_rough

EXPLODED = 2  # a loss this many times the untrained one is a divergence, finite or not


def run_status(folder: Path, records: list[Record]) -> str:
    """finished, interrupted, running or diverged. A run that was killed counts as interrupted."""
    if is_locked(folder):
        return "running"
    return saved_status(folder, records).replace("unfinished", "interrupted")


def saved_status(folder: Path, records: list[Record] | None = None) -> str:
    """As far as its files tell, which can't tell a run that was killed from one that goes on."""
    if is_ours(folder / DIVERGED):
        return "diverged"
    return status_of(read_records(folder / METRICS) if records is None else records)


def status_of(records: list[Record]) -> str:
    """finished, interrupted, diverged, or unfinished: cut off, or still running."""
    losses = [record["val_loss"] for record in without_rough(records) if record.get("val_loss")]
    if losses and max(losses) > EXPLODED * losses[0] and losses[-1] > losses[0]:
        return "diverged"  # it blew up, and has not come back
    return ending_of(records)


def ending_of(records: list[Record]) -> str:
    """The status, whatever a finite loss did."""
    if _reached_its_end(records):
        return "finished"
    return records[-1].get("ended", "unfinished") if records else "unfinished"


def is_over(folder: Path) -> bool:
    """Whether resuming it would add nothing."""
    return is_ours(folder / DIVERGED) or _reached_its_end(read_records(folder / METRICS))


def status_after(error: type[BaseException]) -> str:
    """Of a run that this error has stopped."""
    if issubclass(error, Interrupted | KeyboardInterrupt):
        return "interrupted"
    return "diverged" if issubclass(error, DivergedError) else "failed"


def _reached_its_end(records: list[Record]) -> bool:
    return bool(records) and "best_val_loss" in records[-1] and "extended" not in records[-1]


# Finding the runs in a folder, and what there is to say of each -----------------------------------

DEPTH = 2  # a comparison keeps its runs one folder further down


def find_runs(folder: Path, depth: int = DEPTH) -> Iterator[Path]:
    finish_replacing(folder)
    if holds_run(folder):
        yield folder
        yield from filter(holds_run, [folder / OVERWRITING])
    elif depth:
        for child in sorted(folder.glob("*/")):
            yield from find_runs(child, depth - 1)


def describe(folder: Path) -> Record:
    """What a damaged or missing file would have told is None."""
    records, starts = read_records(folder / METRICS), read_starts(folder)
    first = starts[0] if starts and not starts[0].get("step") else {}
    changed = datetime.fromtimestamp(folder.stat().st_mtime).astimezone()
    run = {
        "folder": str(folder),
        "date": first.get("date", changed.isoformat(timespec="seconds")),
        "data": None,
        "parameters": parameters_of(folder),
        "steps": max(records[-1]["step"] if records else 0, saved_step(folder / LAST)),
        "best_val_loss": best_loss(records),
        "status": run_status(folder, records),
        "command": first.get("command"),
        "versions": first.get("versions"),
        "changed_since": changed_files(kept) if (kept := kept_code(folder)) else None,
    }
    with suppress(UserError):
        data = read_config(folder.resolve() / CONFIG).get("data", [])
        run["data"] = [str(path) for path in (data if isinstance(data, list) else [data])]
    return run


def parameters_of(folder: Path) -> int | None:
    """As the run's own model counted them. Of a run that did not say, the weights that it saved."""
    if counts := [start["parameters"] for start in read_starts(folder) if "parameters" in start]:
        return counts[-1]
    try:
        with safe_open(find_checkpoint(folder), "numpy") as file:
            weights = [name for name in file.keys() if name.startswith("model/")]  # noqa: SIM118
            return sum(math.prod(file.get_slice(name).get_shape()) for name in weights)
    except (UserError, SafetensorError, OSError):
        return None
