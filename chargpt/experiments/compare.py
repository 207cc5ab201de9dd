"""Compare settings fairly: every combination of the varied values, on the same seeds."""

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

from chargpt import limits
from chargpt.cli import Parser, quiet, say
from chargpt.errors import DivergedError, Interrupted, UserError
from chargpt.experiments.arms import Arm, make_arms, parse_grid
from chargpt.experiments.summary import (
    MEASURE_NAMES,
    format_table,
    plot_curves,
    ranked,
    ranking_rows,
    summarise,
)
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
    holds_run,
    is_ours,
    refuse_to_replace_others,
)
from chargpt.page.document import render
from chargpt.page.live import LivePage
from chargpt.page.report import comparison_data
from chargpt.settings import Settings
from chargpt.storage.runs import locked, numbered
from chargpt.tasks import load_task
from chargpt.train import run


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
    in_order = [plan[index] for index in range(seeds) for plan in plans]
    waiting = [settings for settings in in_order if not _is_over(Path(settings.out_dir))]
    size = f"{len(arms)} arms x {seeds} seeds"
    say(f"{size} in {folder}: {len(waiting)} runs to train")
    title = f"Comparing {' and '.join(arms[0].varied)}: {size}"

    with LivePage(title, runs) if watch else nullcontext() as page:
        _train_all(waiting, Overall(len(waiting), page))
        summary = summarise(arms, runs, target)
        write_atomically(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
        plot_curves(folder / CURVES, arms, runs)
        names = [arm.name for arm in arms]
        shown = {"table": ranking_rows(summary), "arms": names}
        shown |= {key: summary[key] for key in ("verdicts", "winner")}
        best = ranked(summary["arms"], summary["measure"])[0]
        data = comparison_data(title, runs, shown, names.index(best["name"]))
        write_atomically(folder / REPORT, render(data))
        if page:
            page.last_data = data
    return summary


def _train_all(waiting: Sequence[Settings], display: Overall) -> None:
    try:
        for done, settings in enumerate(waiting):
            display.done, display.label = done, Path(settings.out_dir).name
            say(f"{display.label}: {_train(settings, display)}")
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


def _train(settings: Settings, display: Display) -> str:
    folder = Path(settings.out_dir)
    try:
        run(settings, resume=holds_run(folder), display=display)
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


def _plan(arms: Sequence[Arm]) -> Record:
    """What each arm's results depend on. Reading the data also finds a bad arm before any runs."""
    plan = {
        arm.folder_name(arm.settings.seed): asdict(arm.settings)
        | {"corpus": load_task(arm.settings).fingerprint}
        for arm in arms
    }
    return json.loads(json.dumps(plan))  # as it will read back


def _fits(folder: Path, plan: Record) -> bool:
    """Whether the folder is free, or all of its runs belong to this plan."""
    if not is_ours(folder / PLAN):
        return not holds_run(folder)
    with suppress(ValueError, OSError):
        earlier = json.loads((folder / PLAN).read_bytes())
        defaults = json.loads(json.dumps(asdict(Settings())))  # for settings that are newer
        defaults["legacy_reading"] = True
        begun = {run: defaults | arm for run, arm in earlier.items() if (folder / run).exists()}
        return all(plan.get(run) == arm for run, arm in begun.items())
    return False


def _find_folder(arms: list[Arm], folders: Iterable[Path]) -> tuple[Path, list[Arm], Record] | None:
    """The first that fits, with the arms and the plan that go on there."""
    plan = _plan(arms)
    for folder in folders:
        if _fits(folder, plan):
            return folder, arms, plan
        with suppress(UserError), quiet():  # a comparison of format-1 runs keeps their reading
            if is_ours(folder / PLAN) and '"legacy_reading": false' not in (
                folder / PLAN
            ).read_text("utf-8"):
                older = [
                    Arm(arm.varied, replace(arm.settings, legacy_reading=True)) for arm in arms
                ]
                if _fits(folder, older_plan := _plan(older)):
                    return folder, older, older_plan
    return None


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add(
        "--vary",
        action="extend",
        nargs="+",
        required=True,
        metavar="KEY=A,B",
        help="Repeat for a grid.",
    )
    add("--seeds", type=int, default=3, help="Runs of each arm. (default: 3)")
    add("--target-loss", type=float, help="Report the steps and seconds taken to reach this.")
    add("--equal-width", action="store_true", help="Don't narrow SwiGLU to match parameters.")
    add("--watch", action="store_true", help="Follow the runs in a browser.")
    add_setting_flags(parser)
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.seeds < 1 or not math.isfinite(arguments.target_loss or 0):
        raise UserError("--seeds must be at least 1, and --target-loss a finite number.")
    flags, grid = flag_values(arguments, unknown), parse_grid(arguments.vary)
    runs = arguments.seeds * math.prod(map(len, grid.values()))
    limits.require_at_most(limits.COMPARED_RUNS, runs, "That is {} runs", "Try fewer --seeds.")
    out_dir = flags.pop("out_dir", None)
    arms = make_arms(arguments.config, flags, grid, arguments.equal_width)

    name = "-".join(["compare", arms[0].settings.name, *grid])
    candidates = [Path(os.path.expanduser(out_dir))] if out_dir else numbered(name)
    if not (found := _find_folder(arms, candidates)):
        raise UserError(
            f"{out_dir} holds a run, or a different comparison or corpus. Change --out-dir. If "
            "only the preset has changed, pass the config.toml of one of its runs as --config."
        )
    folder, arms, plan = found
    with locked(folder):
        refuse_to_replace_others(folder, COMPARISON_FILES, "--out-dir")
        write_atomically(folder / PLAN, json.dumps(plan, indent=2) + "\n")
        summary = compare(arms, arguments.seeds, folder, arguments.target_loss, arguments.watch)
    say(f"\n{format_table(ranking_rows(summary))}\n\n{summary['winner']}\n")
    measure = MEASURE_NAMES[summary["measure"]].capitalize()
    say("\n  ".join([f"{measure}, paired by seed:", *summary["verdicts"]]))
    say(f"\nWrote {SUMMARY}, {CURVES} and {REPORT} in {folder}")
