"""plan.json: what a comparison's runs depend on, and so whether a folder's can be used again."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from chargpt.cli import quiet
from chargpt.errors import UserError
from chargpt.experiments.arms import Arm
from chargpt.experiments.edits import FOLDER_NAME, CodeArm
from chargpt.loaded import load
from chargpt.monitor.metrics import Record
from chargpt.ownership import BEST, PLAN, holds_run, is_ours
from chargpt.settings import Settings

log = logging.getLogger(__name__)

Found = tuple[Path, list[Arm], Record]  # a folder, with the arms and the plan that go on there


def find_folder(arms: list[Arm], folders: Iterable[Path]) -> Found | None:
    """The first that is free, or whose runs belong to this comparison."""
    plan = _plan(arms)
    for folder in folders:
        if not is_ours(folder / PLAN):
            if not holds_run(folder):
                return folder, arms, plan
            continue
        with suppress(ValueError, OSError):
            if found := _going_on(folder, json.loads((folder / PLAN).read_bytes()), arms, plan):
                return found
    return None


def _plan(arms: Sequence[Arm]) -> Record:
    return {arm.folder_name(arm.settings.seed): arm.plan() for arm in arms}


def _going_on(folder: Path, earlier: Record, arms: list[Arm], plan: Record) -> Found | None:
    if isinstance(arms[0], CodeArm):  # whose runs are named by their plans, so edits can pile up
        of_edits = all(re.fullmatch(FOLDER_NAME, run) for run in earlier)
        return (folder, arms, earlier | plan) if of_edits else None
    begun = {run: arm for run, arm in earlier.items() if (folder / run).exists()}
    if _fits(folder, begun, plan):
        return folder, arms, plan
    if all(arm.get("legacy_reading", True) for arm in begun.values()):
        with suppress(UserError):  # a comparison of format-1 runs keeps their reading
            older = [Arm(arm.varied, replace(arm.settings, legacy_reading=True)) for arm in arms]
            with quiet():
                older_plan = _plan(older)
            if _fits(folder, begun, older_plan):
                return folder, older, older_plan
    return None


def _fits(folder: Path, begun: Record, plan: Record) -> bool:
    newer = json.loads(json.dumps(asdict(Settings())))  # for what an earlier release did not note
    newer |= {"legacy_reading": True, "code": next(iter(plan.values()))["code"]}
    if not all(plan.get(run) == newer | arm for run, arm in begun.items()):
        return False
    unknown = [folder / run for run, arm in begun.items() if "code" not in arm]
    if not all(map(_has_todays_model, unknown)):
        return False
    if unknown:
        log.warning(
            f"{folder} was begun by an earlier release, which did not note its code. It goes on. "
            "If you have edited the code since, pass another --out-dir."
        )
    return True


def _has_todays_model(run: Path) -> bool:
    try:
        with quiet():
            return not (run / BEST).exists() or not load(run).is_of_other_code
    except UserError:
        return False
