"""Comparisons that an earlier release began or finished, whose plan and summary say less."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from chargpt.cli import quiet
from chargpt.errors import UserError
from chargpt.experiments.arms import Arm
from chargpt.experiments.ranking import judge_arms
from chargpt.loaded import load
from chargpt.migrations.checkpoints import READING
from chargpt.ownership import BEST
from chargpt.settings import Settings
from chargpt.storage.code import edited_files
from chargpt.storage.metrics import Record


def earlier_comparison(
    folder: Path, begun: Record, arms: list[Arm], plan_of: Callable[[list[Arm]], Record]
) -> tuple[list[Arm], Record] | None:
    """The arms and the plan to go on with, if the runs begun in the folder are of these arms."""
    if all("code" in arm and not _may_be_older(arm) for arm in begun.values()):
        return None
    readings = [arms]
    for name in reversed(READING):
        if all(arm.get(name, True) for arm in begun.values()):
            older: Record = {name: True}
            readings.append([Arm(arm.varied, replace(arm.settings, **older)) for arm in arms])
    for candidates in readings:
        with suppress(UserError):
            with quiet():
                plan = plan_of(candidates)
            if _fits(folder, begun, plan):
                return candidates, plan
    return None


def _may_be_older(arm: Record) -> bool:
    return any(arm.get(name, True) for name in READING)


def _fits(folder: Path, begun: Record, plan: Record) -> bool:
    newer = json.loads(json.dumps(asdict(Settings())))  # for what an earlier release did not note
    today = next(iter(plan.values()))
    newer |= {"legacy_reading": True} | {key: today[key] for key in ("code", "legacy_folders")}
    if not all(plan.get(run) == newer | arm for run, arm in begun.items()):
        return False
    unknown = [folder / run for run, arm in begun.items() if "code" not in arm]
    # Of runs that did not note their code, all that can be known is that it gives the same logits.
    return not (unknown and edited_files()) and all(map(_has_todays_model, unknown))


def _has_todays_model(run: Path) -> bool:
    try:
        with quiet():
            return not (run / BEST).exists() or bool(load(run))
    except UserError:
        return False


# The summary.json of a comparison that an earlier release finished --------------------------------


def as_of_today(summary: Record) -> Record:
    """The first release had one measure. All of them ranked arms that can't be compared."""
    if "unranked" in summary:
        return summary
    arms = [
        {"scores": arm["val_losses"], "cheats": not arm["settings"].get("causal", True)} | arm
        for arm in summary["arms"]
    ]
    measure = summary.get("measure", "best_val_loss")
    today = judge_arms(arms, measure)
    if "diff" in summary and not today["unranked"]:  # its sentence names the baseline
        today["winner"] = summary["winner"]
    return summary | today | {"measure": measure}
