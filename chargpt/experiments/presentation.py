"""A comparison's page, made from its summary.json and its runs."""

import json
from pathlib import Path

from chargpt.cli import counted, quiet
from chargpt.compat.summaries import as_of_today
from chargpt.errors import UserError
from chargpt.experiments.edits import BASELINE
from chargpt.experiments.ranking import MEASURE_NAMES, ranked
from chargpt.experiments.summary import ranking_rows
from chargpt.monitor.metrics import Record
from chargpt.ownership import PLAN, SUMMARY, holds_run, is_ours
from chargpt.page.report import comparison_data, report_data
from chargpt.storage.listing import find_runs


def is_comparison(folder: Path) -> bool:
    return not holds_run(folder) and any(is_ours(folder / name) for name in (PLAN, SUMMARY))


def title_of(varied: Record, arms: int, seeds: int) -> str:
    return f"Comparing {' and '.join(varied)}: {counted(arms, 'arm')} x {counted(seeds, 'seed')}"


def comparison_page(folder: Path, moved: Record | None = None) -> Record:
    """One that has not come to its end is shown as the runs that it has so far."""
    if not is_ours(folder / SUMMARY):
        if not (begun := list(find_runs(folder))):
            raise UserError(f"The comparison in {folder} has not begun a run yet.")
        data = report_data(begun, moved)
        data["notices"].insert(0, "This comparison is unfinished. Its command goes on with it.")
        return data
    try:
        summary = as_of_today(json.loads((folder / SUMMARY).read_bytes()))
        shown, arms = _shown(summary), summary["arms"]
        runs = [[folder / Path(name).name for name in arm["runs"]] for arm in arms]
        order = [arms.index(arm) for arm in ranked(arms, summary["measure"])]
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{folder / SUMMARY} is damaged. The comparison's command writes it again."
        ) from None
    playable = next(index for index in order if arms[index]["varied"].get("code") != BASELINE)
    title = title_of(arms[0]["varied"], len(arms), len(runs[0]))
    with quiet():  # that the baseline's runs are of other code is no news
        return comparison_data(title, runs, shown | {"order": order}, playable, moved)


def _shown(summary: Record) -> Record:
    """A Comparison, as page/web/contract.js declares it."""
    arms = summary["arms"]
    return {
        "table": ranking_rows(summary),
        "arms": [arm["name"] for arm in arms],
        "unranked": summary["unranked"],
        "verdicts": summary["verdicts"],
        "winner": summary["winner"],
        "diff": summary.get("diff", ""),
        "sweep": {
            "measure": MEASURE_NAMES[summary["measure"]],
            "names": list(arms[0]["varied"]),
            "arms": [
                {"values": list(a["varied"].values()), "scores": a["scores"], "ranked": a["ranked"]}
                for a in arms
            ],
        },
    }
