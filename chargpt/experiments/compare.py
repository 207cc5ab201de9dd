"""Judge your edit against the last commit, or with --vary compare settings, on the same seeds."""

import argparse
import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from chargpt import limits
from chargpt.cli import Parser, quiet, say
from chargpt.corpus.sources import describe
from chargpt.errors import DivergedError, Interrupted, UserError
from chargpt.experiments.arms import Arm, make_arms, parse_grid
from chargpt.experiments.edits import CodeArm, code_arms
from chargpt.experiments.plans import find_folder
from chargpt.experiments.summary import (
    MEASURE_NAMES,
    format_table,
    judge_edit,
    plot_curves,
    ranked,
    ranking_rows,
    summarise,
)
from chargpt.experiments.versions import find_baseline, working_copy
from chargpt.files import write_atomically
from chargpt.monitor.metrics import EXPLODED, Record, read_records
from chargpt.monitor.progress import Display, ProgressBar
from chargpt.options import add_setting_flags, flag_values
from chargpt.ownership import (
    COMPARISON_FILES,
    CURVES,
    DIVERGED,
    METRICS,
    PLAN,
    REPORT,
    SUMMARY,
    refuse_to_replace_others,
)
from chargpt.page.document import render
from chargpt.page.live import LivePage
from chargpt.page.report import comparison_data
from chargpt.settings import Settings
from chargpt.storage.runs import locked, numbered

SEEDS, EDIT_SEEDS, EDIT_PRESET = 3, 5, "quick"


class Overall(Display):
    """One bar for all the runs that remain, and perhaps one live page."""

    def __init__(self, runs: int, page: LivePage | None = None) -> None:
        self.bar, self.runs, self.done, self.label, self.page = ProgressBar(), runs, 0, "", page

    def begin(self, folder: Path, baselines: Callable[[], dict[str, float]]) -> None:
        if self.page:
            self.page.baselines[folder] = baselines()

    def show(self, record: Record, progress: float, unit: str) -> None:
        share, run = (
            (self.done + progress) / self.runs,
            f"run {self.done + 1}/{self.runs} {self.label}",
        )
        self.bar.update(share, f"{run}, step {record['step']}")
        if self.page:
            self.page.advance(share, run)


def compare(
    arms: Sequence[Arm], seeds: int, folder: Path, target: float | None, watch: bool = False
) -> Record:
    """Train what is not yet trained, then write the summary, the plot and the report."""
    plans = [[_seeded(arm, index, folder) for index in range(seeds)] for arm in arms]
    runs = [[Path(settings.out_dir) for settings in plan] for plan in plans]
    # Seed by seed, so that a machine that slows down over time is fair to every arm.
    in_order = {
        plan[index].out_dir: (arm, plan[index])
        for index in range(seeds)
        for arm, plan in zip(arms, plans, strict=True)
    }
    waiting = [run for out_dir, run in in_order.items() if not _is_over(Path(out_dir))]
    size = f"{len(arms)} arms x {seeds} seeds"
    say(f"{size} in {folder}: {len(waiting)} runs to train")
    title = f"Comparing {' and '.join(arms[0].varied)}: {size}"

    with LivePage(title, runs) if watch else nullcontext() as page:
        _train_all(waiting, Overall(len(waiting), page))
        summary = summarise(arms, runs, target)
        if baseline := _sole_baseline(arms):
            summary["winner"] = judge_edit(summary, baseline, len(waiting) == len(in_order))
        write_atomically(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
        plot_curves(folder / CURVES, arms, runs)
        names = [arm.name for arm in arms]
        shown = {"table": ranking_rows(summary), "arms": names}
        shown |= {key: summary[key] for key in ("verdicts", "winner")}
        order = ranked(summary["arms"], summary["measure"])
        playable = [arm.is_todays_code for arm in arms]
        best = next(names.index(arm["name"]) for arm in order if playable[names.index(arm["name"])])
        with quiet():  # that the baseline's runs are of other code is no news
            data = comparison_data(title, runs, shown, best)
        write_atomically(folder / REPORT, render(data))
        if page:
            page.last_data = data
    return summary


def _sole_baseline(arms: Sequence[Arm]) -> str | None:
    """Its name, if all that is compared is an edit with its baseline."""
    return arms[0].version.label if len(arms) == 2 and isinstance(arms[0], CodeArm) else None


def _train_all(waiting: Sequence[tuple[Arm, Settings]], display: Overall) -> None:
    try:
        for done, (arm, settings) in enumerate(waiting):
            display.done, display.label = done, arm.label(settings.seed)
            say(f"{display.label}: {_train(arm, settings, display)}")
    except Interrupted as stop:
        message = "Interrupted, and saved. The same command continues the comparison."
        raise Interrupted(message, stop.signal_number) from None
    finally:
        display.bar.close()


def _seeded(arm: Arm, index: int, folder: Path) -> Settings:
    seed = arm.settings.seed + index
    return replace(arm.settings, seed=seed, out_dir=str(folder / arm.folder_name(seed)))


def _is_over(folder: Path) -> bool:
    records = read_records(folder / METRICS)
    return (folder / DIVERGED).exists() or (bool(records) and "best_val_loss" in records[-1])


def _train(arm: Arm, settings: Settings, display: Display) -> str:
    folder = Path(settings.out_dir)
    try:
        arm.train(settings, display)
        records = read_records(folder / METRICS)
        first, last = records[0], records[-1]
        if last["val_loss"] > EXPLODED * first["val_loss"]:
            raise DivergedError(f"The loss rose from {first['val_loss']} to {last['val_loss']}.")
    except DivergedError as error:
        refuse_to_replace_others(folder, [DIVERGED], "--out-dir")
        write_atomically(folder / DIVERGED, f"{error}\n")
        return "diverged"
    result = f"best val loss {last['best_val_loss']:.4f}"
    if "best_bits_per_char" in last:
        result += f" a token, {last['best_bits_per_char']:.4f} bits a character"
    return result


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Record]:
    parser = Parser(__doc__)
    add = parser.add_argument
    add(
        "--vary",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=A,B",
        help="Repeat for a grid.",
    )
    add(
        "--baseline",
        metavar="COMMIT|FOLDER|RUN",
        help="The code to judge yours against. A run's kept code is then run. (default without "
        f"--vary: the last commit, on --config {EDIT_PRESET})",
    )
    add(
        "--seeds", type=int, help=f"Runs of each arm. (default: {EDIT_SEEDS}; with --vary, {SEEDS})"
    )
    add("--target-loss", type=float, help="Report the steps and seconds taken to reach this.")
    add("--equal-width", action="store_true", help="Don't narrow SwiGLU to match parameters.")
    add("--watch", action="store_true", help="Follow the runs in a browser.")
    add_setting_flags(parser)
    arguments, unknown = parser.parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    if arguments.seeds is None:
        arguments.seeds = SEEDS if arguments.vary else EDIT_SEEDS
    if not (arguments.vary or arguments.config or "init_from" in flags):
        arguments.config = EDIT_PRESET
    if arguments.seeds < 1 or not math.isfinite(arguments.target_loss or 0):
        raise UserError("--seeds must be at least 1, and --target-loss a finite number.")
    return arguments, flags


def main(argv: Sequence[str]) -> None:
    arguments, flags = parse_arguments(argv)
    config, grid, out_dir = arguments.config, parse_grid(arguments.vary), flags.pop("out_dir", None)
    of_code = arguments.baseline is not None or not grid
    runs = arguments.seeds * math.prod(map(len, grid.values())) * (2 if of_code else 1)
    limits.require_at_most(limits.COMPARED_RUNS, runs, "That is {} runs", "Try fewer --seeds.")
    arms = make_arms(config, flags, grid, arguments.equal_width)
    with ExitStack() as stack:
        if of_code:
            baseline = find_baseline(arguments.baseline)
            changed = describe(working_copy().changed_from(baseline)) or "no file"
            say(f"Running {baseline.label} as the baseline. Yours differs in {changed}.")
            arms = stack.enter_context(
                code_arms(arms, baseline, config, flags, arguments.equal_width)
            )
        name = "-".join(["compare", arms[0].settings.name, *arms[0].varied])
        candidates = [Path(os.path.expanduser(out_dir))] if out_dir else numbered(name)
        if not (found := find_folder(arms, candidates)):
            raise UserError(
                f"{out_dir} holds a run, or a different comparison: of other settings, corpus or "
                "code. Change --out-dir. If only the preset has changed, pass the config.toml of "
                "one of its runs as --config."
            )
        folder, arms, plan = found
        stack.enter_context(locked(folder))
        refuse_to_replace_others(folder, COMPARISON_FILES, "--out-dir")
        write_atomically(folder / PLAN, json.dumps(plan, indent=2) + "\n")
        summary = compare(arms, arguments.seeds, folder, arguments.target_loss, arguments.watch)
    measure = MEASURE_NAMES[summary["measure"]].capitalize()
    verdicts = "\n  ".join([f"{measure}, paired by seed:", *summary["verdicts"]])
    wrote = f"Wrote {SUMMARY}, {CURVES} and {REPORT} in {folder}"
    parts = (
        [wrote, summary["winner"]] if _sole_baseline(arms) else [summary["winner"], verdicts, wrote]
    )
    say("\n" + "\n\n".join([format_table(ranking_rows(summary)), *parts]))
