"""List your runs, the newest first."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from chargpt.cli import Parser, say
from chargpt.errors import UserError
from chargpt.files import RUNS, command_line
from chargpt.monitor.metrics import Record, best_loss, read_records
from chargpt.options import read_config
from chargpt.ownership import CONFIG, METRICS, holds_run, read_starts
from chargpt.storage.code import changed_files, kept_code
from chargpt.storage.provenance import parameters_of
from chargpt.storage.runs import run_status

DEPTH = 2  # a comparison keeps its runs one folder further down
HEADINGS = ("folder", "date", "data", "parameters", "steps", "best loss", "status")


def find_runs(folder: Path, depth: int = DEPTH) -> Iterator[Path]:
    if holds_run(folder):
        yield folder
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
        "steps": records[-1]["step"] if records else 0,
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


def _row(run: Record) -> list[str]:
    names = [Path(path).name for path in run["data"] or ["-"]]
    return [
        run["folder"],
        run["date"][:16].replace("T", " "),
        names[0] + (f" and {len(names) - 1} more" if names[1:] else ""),
        "-" if run["parameters"] is None else f"{run['parameters']:,}",
        f"{run['steps']:,}",
        "-" if run["best_val_loss"] is None else f"{run['best_val_loss']:.4f}",
        run["status"]
        + (f"; other {', '.join(run['changed_since'])}" if run["changed_since"] else ""),
    ]


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__, usage="%(prog)s [FOLDER ...] [--json]")
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="FOLDER", help=f"Where to look. (default: {RUNS})")
    add("--json", action="store_true", help="Print a JSON list, with commands and versions too.")
    arguments = parser.parse_args(argv)
    for folder in arguments.folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
    places = arguments.folders or [RUNS]
    runs = [describe(folder) for place in places for folder in find_runs(place)]
    runs.sort(key=lambda run: datetime.fromisoformat(run["date"]), reverse=True)
    if arguments.json:
        print(json.dumps(runs, indent=2))
    elif not runs:
        train = command_line("train", "--config", "quick")
        say(f"There are no runs in {', '.join(map(str, places))}. Train one with `{train}`.")
    else:
        rows = [HEADINGS, *map(_row, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(map(str.ljust, row, widths)).rstrip())
