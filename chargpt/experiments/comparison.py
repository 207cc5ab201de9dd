"""Running a comparison: every arm on every seed, and then the summary, the plot and the page."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from chargpt.cli import counted, each_notice_once, say
from chargpt.errors import DivergedError, Interrupted, RunError, UserError
from chargpt.experiments.arms import Arm
from chargpt.experiments.edits import FOLDER_NAME, CodeArm
from chargpt.experiments.ranking import judge_edit
from chargpt.experiments.summary import comparison_page, plot_curves, summarise, title_of
from chargpt.experiments.versions import working_copy
from chargpt.files import write_atomically
from chargpt.migrations.comparisons import earlier_comparison
from chargpt.monitor.display import Display, ProgressBar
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
from chargpt.run.start import as_private_as_its_sources
from chargpt.storage.folders import Place, locked, numbered
from chargpt.storage.metrics import Record, read_records
from chargpt.storage.status import is_over, status_of


class Overall(Display):
    """One bar for all the runs, and perhaps one live page."""

    def __init__(
        self, runs: int, folders: Callable[[], list[list[Path]]], page: LivePage | None = None
    ) -> None:
        self.folders = folders  # of each arm's runs, wherever they are now
        self.bar, self.runs, self.done, self.label, self.page = ProgressBar(), runs, 0, "", page

    def show(self, record: Record, progress: float, unit: str) -> None:
        share = (self.done + progress) / self.runs
        run = f"run {self.done + 1}/{self.runs} {self.label}"
        self.bar.update(share, f"{run}, step {record['step']}")
        if self.page:
            self.page.arms = self.folders()
            self.page.advance(share, run)


def compare(
    arms: Sequence[Arm], seeds: int, place: Place, target: float | None, watch: bool = False
) -> Record:
    """Train what is not yet trained, then write the summary, the plot and the report."""

    def runs() -> list[list[Path]]:
        place.follow()
        return [[_folder(arm, index, place) for index in range(seeds)] for arm in arms]

    # Seed by seed, so that a machine that slows down over time is fair to every arm.
    in_order = {_folder(arm, index, place): (arm, index) for index in range(seeds) for arm in arms}
    waiting = [run for folder, run in in_order.items() if not is_over(folder)]
    size = f"{counted(len(arms), 'arm')} x {counted(seeds, 'seed')}"
    say(f"{size} in {place.folder}: {counted(len(waiting), 'run')} to train")
    title = title_of(arms[0].varied, len(arms), seeds)

    with LivePage(title, runs(), [arm.name for arm in arms]) if watch else nullcontext() as page:
        with each_notice_once():
            _train_all(waiting, place, Overall(len(in_order), runs, page))
        folders, folder = runs(), place.folder
        if lost := [run for arm in folders for run in arm if not is_over(run)]:
            raise RunError(f"{lost[0]} was moved or deleted. The same command trains it again.")
        looks = _looks_so_far(folder, folders)
        look = (
            max(looks[arm[0].name].index(seeds) for arm in folders[1:] or folders)
            if seeds > 1
            else 0
        )
        summary = summarise(arms, folders, target, look) | {"looks": looks}
        if baseline := sole_baseline(arms):
            summary["winner"] = judge_edit(summary, baseline, len(waiting) == len(in_order))
        if isinstance(arms[0], CodeArm):
            summary["diff"] = working_copy().diff_from(arms[0].version)
        write_atomically(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
        plot_curves(folder / CURVES, arms, folders)
        write_atomically(folder / REPORT, render(data := comparison_page(folder)))
        if page:
            page.last_data = data
    return summary


def _looks_so_far(folder: Path, runs: Sequence[list[Path]]) -> dict[str, list[int]]:
    """For each arm, by its first run: the numbers of seeds that it is judged on, in order."""
    looks: dict[str, list[int]] = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / SUMMARY).read_bytes())
        looks = earlier.get("looks") or {a["runs"][0]: [len(a["runs"])] for a in earlier["arms"]}
    for folders in runs:
        counts = [*looks.get(folders[0].name, ()), len(folders)]
        looks[folders[0].name] = [count for count in dict.fromkeys(counts) if count > 1]
    return looks


def sole_baseline(arms: Sequence[Arm]) -> str | None:
    """Its name, if all that is compared is an edit with its baseline."""
    return arms[0].version.label if len(arms) == 2 and isinstance(arms[0], CodeArm) else None


def _train_all(waiting: Sequence[tuple[Arm, int]], place: Place, display: Overall) -> None:
    try:
        for done, (arm, index) in enumerate(waiting, display.runs - len(waiting)):
            display.done, display.label = done, arm.label(arm.settings.seed + index)
            say(f"{display.label}: {_train(arm, index, place, display)}")
    except Interrupted as stop:
        message = "Interrupted, and saved. The same command continues the comparison."
        raise Interrupted(message, stop.signal_number) from None
    finally:
        display.bar.close()


def _folder(arm: Arm, index: int, place: Place) -> Path:
    return place.folder / arm.folder_name(arm.settings.seed + index)


def _train(arm: Arm, index: int, place: Place, display: Display) -> str:
    def folder() -> Path:
        place.follow()
        return _folder(arm, index, place)

    settings = replace(arm.settings, seed=arm.settings.seed + index, out_dir=str(folder()))
    try:
        arm.train(settings, display)
        if not (records := read_records(folder() / METRICS)):
            return "lost"
        first, last = records[0], records[-1]
        if status_of(records) == "diverged":
            raise DivergedError(f"The loss rose from {first['val_loss']} to {last['val_loss']}.")
    except DivergedError as error:
        refuse_to_replace_others(folder(), [DIVERGED], "--out-dir")
        write_atomically(folder() / DIVERGED, f"{error}\n")
        return "diverged"
    result = f"best val loss {last['best_val_loss']:.4f}"
    if "best_bits_per_char" in last:
        result += f" a token, {last['best_bits_per_char']:.4f} bits a character"
    return result


# plan.json: what a comparison's runs depend on, and so whether a folder's can be used again -------

Found = tuple[Path, list[Arm], Record]  # a folder, with the arms and the plan that go on there


@contextmanager
def comparison_folder(arms: list[Arm], out_dir: str | None) -> Iterator[tuple[Place, list[Arm]]]:
    """Lock the folder in which these arms begin or go on, and write their plan there."""
    name = "-".join(["compare", arms[0].settings.name, *arms[0].varied])
    candidates = [Path(os.path.expanduser(out_dir))] if out_dir else numbered(name)
    if not (found := _find_folder(arms, candidates)):
        if out_dir and _has_lost_its_plan(folder := Path(os.path.expanduser(out_dir))):
            raise UserError(
                f"{folder / PLAN} is damaged or gone, so the settings of the runs there are "
                "unknown. Put it back, or pass another --out-dir. Each run still opens."
            )
        raise UserError(
            f"{out_dir} holds a run, or a different comparison: of other settings, corpus or "
            "code. Change --out-dir. If only the preset has changed, pass the config.toml of "
            "one of its runs as --config."
        )
    folder, arms, plan = found
    with as_private_as_its_sources([arm.settings for arm in arms], folder), locked(folder):
        refuse_to_replace_others(folder, COMPARISON_FILES, "--out-dir")
        write_atomically(folder / PLAN, json.dumps(plan, indent=2) + "\n")
        yield Place(folder), arms


def _find_folder(arms: list[Arm], folders: Iterable[Path]) -> Found | None:
    """The first that is free, or whose runs belong to this comparison."""
    plan = _plan(arms)
    for folder in folders:
        if _has_lost_its_plan(folder):
            continue
        if not is_ours(folder / PLAN):
            if not holds_run(folder):
                return folder, arms, plan
            continue
        with suppress(ValueError, OSError):
            if found := _going_on(folder, json.loads((folder / PLAN).read_bytes()), arms, plan):
                return found
    return None


def _has_lost_its_plan(folder: Path) -> bool:
    with suppress(ValueError, OSError):
        if json.loads((folder / PLAN).read_bytes()):
            return False
    return any(map(holds_run, folder.glob("*-seed[0-9]*")))


def _plan(arms: Sequence[Arm]) -> Record:
    return {arm.folder_name(arm.settings.seed): arm.plan() for arm in arms}


def _going_on(folder: Path, earlier: Record, arms: list[Arm], plan: Record) -> Found | None:
    if isinstance(arms[0], CodeArm):  # whose runs are named by their plans, so edits can pile up
        of_edits = all(re.fullmatch(FOLDER_NAME, run) for run in earlier)
        return (folder, arms, earlier | plan) if of_edits else None
    begun = {run: arm for run, arm in earlier.items() if (folder / run).exists()}
    if all(plan.get(run) == arm for run, arm in begun.items()):
        return folder, arms, plan
    older = earlier_comparison(folder, begun, arms, _plan)
    return (folder, *older) if older else None
