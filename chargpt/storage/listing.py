"""Finding the runs in a folder, and what there is to say of each."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from chargpt.errors import UserError
from chargpt.monitor.metrics import Record, best_loss, read_records
from chargpt.options import read_config
from chargpt.ownership import CONFIG, LAST, METRICS, OVERWRITING, holds_run, read_starts
from chargpt.storage.checkpoint import saved_step
from chargpt.storage.code import changed_files, kept_code
from chargpt.storage.folders import finish_replacing
from chargpt.storage.provenance import parameters_of
from chargpt.storage.status import run_status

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
