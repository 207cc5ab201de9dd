"""plan.json: what a comparison's runs depend on, and so whether a folder's can be used again."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from chargpt.compat.comparisons import earlier_comparison
from chargpt.errors import UserError
from chargpt.experiments.arms import Arm
from chargpt.experiments.edits import FOLDER_NAME, CodeArm
from chargpt.files import write_atomically
from chargpt.monitor.metrics import Record
from chargpt.ownership import (
    COMPARISON_FILES,
    PLAN,
    holds_run,
    is_ours,
    refuse_to_replace_others,
)
from chargpt.run.place import Place
from chargpt.run.start import as_private_as_its_sources
from chargpt.storage.folders import locked, numbered

Found = tuple[Path, list[Arm], Record]  # a folder, with the arms and the plan that go on there


@contextmanager
def comparison_folder(arms: list[Arm], out_dir: str | None) -> Iterator[tuple[Place, list[Arm]]]:
    """Lock the folder in which these arms begin or go on, and write their plan there."""
    name = "-".join(["compare", arms[0].settings.name, *arms[0].varied])
    candidates = [Path(os.path.expanduser(out_dir))] if out_dir else numbered(name)
    if not (found := _find_folder(arms, candidates)):
        if out_dir and _has_lost_its_plan(folder := Path(os.path.expanduser(out_dir))):
            raise UserError(
                f"{folder / PLAN} is damaged or gone, so there is no telling what the runs there "
                "are of. Put it back, or pass another --out-dir. Each run still opens."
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
