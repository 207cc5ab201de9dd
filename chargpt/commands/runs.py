"""List your runs, the newest first."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from chargpt.cli import Parser, command_line, resume_command, say
from chargpt.errors import UserError
from chargpt.files import RUNS
from chargpt.monitor.differences import labels, traits_of
from chargpt.monitor.verdict import Verdict, verdict_on
from chargpt.storage.metrics import Record
from chargpt.storage.status import describe, find_runs

HEADINGS = (
    "folder",
    "date",
    "data",
    "what differs",
    "parameters",
    "steps",
    "best loss",
    "verdict",
    "status",
)


def _row(run: Record) -> list[str]:
    names = [Path(path).name for path in run["data"] or ["-"]]
    return [
        run["folder"],
        run["date"][:16].replace("T", " "),
        names[0] + (f" and {len(names) - 1} more" if names[1:] else ""),
        run["differs"],
        "-" if run["parameters"] is None else f"{run['parameters']:,}",
        f"{run['steps']:,}",
        "-" if run["best_val_loss"] is None else f"{run['best_val_loss']:.4f}",
        run["verdict"]["kind"],
        run["status"]
        + (f"; other {', '.join(run['changed_since'])}" if run["changed_since"] else ""),
    ]


def _note_differences(runs: list[Record]) -> None:
    """Among the runs on each text."""
    by_text = defaultdict(list)
    for run in reversed(runs):
        by_text[str(run["data"])].append(run)
    for alike in by_text.values():
        traits = [traits_of(Path(run["folder"])) for run in alike]
        for run, label in zip(alike, labels(traits), strict=True):
            run["differs"] = label


def make_parser() -> Parser:
    parser = Parser(__doc__, usage="%(prog)s [FOLDER ...] [--json]")
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="FOLDER", help=f"Where to look. (default: {RUNS})")
    add(
        "--json",
        action="store_true",
        help="Print a JSON list, with reasons, commands and versions.",
    )
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)
    for folder in arguments.folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
    places = arguments.folders or [RUNS]
    runs = [describe(folder) for place in places for folder in find_runs(place)]
    for run in runs:
        run["verdict"] = verdict_on(Path(run["folder"]))._asdict()
    runs.sort(key=lambda run: datetime.fromisoformat(run["date"]), reverse=True)
    _note_differences(runs)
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
        say(f"\nThe newest, {runs[0]['folder']}:\n{Verdict(**runs[0]['verdict'])}")
        if runs[0]["verdict"]["kind"] == "stopped early":
            say(f"Resume:  {resume_command(Path(runs[0]['folder']))}")
