"""Judge your edit against the last commit, or compare runs or settings, on the same seeds."""

import argparse
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from chargpt import limits
from chargpt.cli import Parser, say
from chargpt.corpus.locations import describe
from chargpt.errors import UserError
from chargpt.experiments.arms import arms_of_runs, make_arms, parse_grid
from chargpt.experiments.comparison import compare, comparison_folder, sole_baseline
from chargpt.experiments.edits import code_arms
from chargpt.experiments.ranking import MEASURE_NAMES
from chargpt.experiments.summary import format_table, ranking_rows
from chargpt.experiments.versions import find_baseline, working_copy
from chargpt.options import add_setting_flags, flag_values
from chargpt.ownership import CURVES, REPORT, SUMMARY
from chargpt.storage.metrics import Record

SEEDS, EDIT_SEEDS, EDIT_PRESET = 3, 5, "quick"


def make_parser() -> Parser:
    parser = Parser(__doc__, usage="%(prog)s [RUN RUN ...] [options]")
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="Runs whose settings to train again.")
    add(
        "--vary",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=A,B",
        help="Try each of these values of a setting. Several such flags make a grid.",
    )
    add(
        "--baseline",
        metavar="COMMIT|FOLDER|RUN",
        help="The code to judge yours against. Naming a run executes the code that it kept. "
        f"(default without --vary: the last commit, on --config {EDIT_PRESET})",
    )
    add(
        "--seeds",
        type=int,
        metavar="N",
        help=f"How many runs each version gets. (default: {SEEDS}; for an edit, {EDIT_SEEDS})",
    )
    add(
        "--target-loss",
        type=float,
        metavar="LOSS",
        help="Report the steps and seconds taken to reach this loss.",
    )
    add("--equal-width", action="store_true", help="Don't narrow SwiGLU to match parameters.")
    add("--watch", action="store_true", help="Follow the runs in a browser.")
    add_setting_flags(parser)
    return parser


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Record]:
    arguments, unknown = make_parser().parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    if arguments.runs and (arguments.vary or arguments.config or arguments.baseline):
        raise UserError(
            f"Unexpected argument '{arguments.runs[0]}'. Runs bring their own settings, so they "
            "can't be named with --vary, --config or --baseline."
        )
    if arguments.seeds is None:
        arguments.seeds = SEEDS if arguments.vary or arguments.runs else EDIT_SEEDS
    if not (arguments.vary or arguments.config or "init_from" in flags):
        arguments.config = EDIT_PRESET
    if arguments.seeds < 1 or not math.isfinite(arguments.target_loss or 0):
        raise UserError("--seeds must be at least 1, and --target-loss a finite number.")
    return arguments, flags


def main(argv: Sequence[str]) -> None:
    arguments, flags = parse_arguments(argv)
    config, grid, out_dir = arguments.config, parse_grid(arguments.vary), flags.pop("out_dir", None)
    of_code = arguments.baseline is not None or not (grid or arguments.runs)
    count = len(arguments.runs) or math.prod(map(len, grid.values())) * (2 if of_code else 1)
    runs = arguments.seeds * count
    limits.require_at_most(limits.COMPARED_RUNS, runs, "That is {} runs", "Try fewer --seeds.")
    if arguments.runs:
        arms = arms_of_runs(arguments.runs, flags)
    else:
        arms = make_arms(config, flags, grid, arguments.equal_width)
    with ExitStack() as stack:
        if of_code:
            baseline = find_baseline(arguments.baseline)
            changed = describe(working_copy().changed_from(baseline)) or "no file"
            say(f"Running {baseline.label} as the baseline. Yours differs in {changed}.")
            arms = stack.enter_context(
                code_arms(arms, baseline, config, flags, arguments.equal_width)
            )
        place, arms = stack.enter_context(comparison_folder(arms, out_dir))
        summary = compare(arms, arguments.seeds, place, arguments.target_loss, arguments.watch)
    measure = MEASURE_NAMES[summary["measure"]].capitalize()
    verdicts = "\n  ".join([f"{measure}, paired by seed:", *summary["verdicts"]])
    wrote = f"Wrote {SUMMARY}, {CURVES} and {REPORT} in {place.folder}"
    winner = "\n".join([*summary["unranked"], summary["winner"]])
    parts = [winner, verdicts, wrote] if summary["verdicts"] else [winner, wrote]
    parts = [wrote, winner] if sole_baseline(arms) else parts
    say("\n" + "\n\n".join([format_table(ranking_rows(summary)), *parts]))
