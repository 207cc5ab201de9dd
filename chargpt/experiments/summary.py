"""From a comparison's run folders to its figures, table, plot and page."""

import json
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from chargpt.cli import counted, quiet
from chargpt.errors import UserError
from chargpt.experiments.arms import Arm
from chargpt.experiments.edits import BASELINE
from chargpt.experiments.ranking import MEASURE_NAMES, judge_arms, mean_and_std, ranked
from chargpt.inference.scoring import bits, perplexity
from chargpt.loaded import load
from chargpt.migrations.comparisons import as_of_today
from chargpt.monitor.plots import figure, optional
from chargpt.ownership import METRICS, PLAN, SUMMARY, holds_run, is_ours
from chargpt.page.report import comparison_data, report_data
from chargpt.storage.metrics import Record, held_out_of, read_records, series, without_rough
from chargpt.storage.status import find_runs, parameters_of, saved_status

TERMINAL_WIDTH = 100
MEASURES = {  # each one's heading and number format
    "bits_per_char": ("bits per character", ".4f"),
    "best_val_loss": ("best val loss", ".4f"),
    "final_val_loss": ("final val loss", ".4f"),
    "perplexity": ("perplexity", ".3f"),
    "half_budget_loss": ("loss at half the budget", ".4f"),
    "steps_to_target": ("steps to target", ".0f"),
    "seconds_to_target": ("seconds to target", ".1f"),
    "chars_per_second": ("chars/s", ",.0f"),
    "dead_units": ("dead units", ".1%"),
}
PER_TOKEN = ("best_val_loss", "final_val_loss", "perplexity")


def first_reaching(curve: list[tuple[float, float]], target: float | None) -> float | None:
    """Where the curve first falls to the target, interpolated between evaluations."""
    if target is None:
        return None
    if curve[0][1] <= target:
        return curve[0][0]
    for (x0, y0), (x1, y1) in pairwise(curve):
        if y1 <= target:
            return x0 + (x1 - x0) * (y0 - target) / (y0 - y1)
    return None


def judged_curve(folder: Path, arm: Arm, against: str) -> list[tuple[float, float]]:
    """The validation loss, in the unit that the arms are compared in."""
    log, scale = read_records(folder / METRICS), 1.0
    if arm.judged_in_bits:
        scale = _bits_per_char(folder, log[-1]) / (log[-1]["best_val_loss"] or 1)
    return [(x, scale * loss) for x, loss in series(without_rough(log), "val_loss", against)]


def _bits_per_char(folder: Path, last: Record) -> float:
    if "best_bits_per_char" in last:
        return last["best_bits_per_char"]
    return bits(last["best_val_loss"]) / load(folder).training_task().characters_per_token


def measure_run(folder: Path, arm: Arm, target: float | None) -> dict[str, Any]:
    """Empty for a run that diverged."""
    if saved_status(folder) == "diverged":
        return {}
    logged = read_records(folder / METRICS)
    last, speeds = logged[-1], series(logged, "chars_per_second")
    by_step, by_second = (judged_curve(folder, arm, key) for key in ("step", "train_seconds"))
    halfway, budget_curve = arm.values["max_iters"] / 2, by_step
    if arm.values["max_minutes"]:
        halfway, budget_curve = last["train_seconds"] / 2, by_second
    return {
        "bits_per_char": _bits_per_char(folder, last) if arm.judged_in_bits else None,
        "train_seconds": last["train_seconds"],
        "best_val_loss": last["best_val_loss"],
        "final_val_loss": last["val_loss"],
        "perplexity": perplexity(last["best_val_loss"]) if arm.has_tokens else None,
        "half_budget_loss": float(np.interp(halfway, *np.array(budget_curve).T)),
        "steps_to_target": first_reaching(by_step, target),
        "seconds_to_target": first_reaching(by_second, target),
        "chars_per_second": statistics.median(speed for _, speed in speeds) if speeds else None,
        "dead_units": statistics.fmean(dead.values()) if (dead := last["dead_units"]) else None,
    }


def summarise(
    arms: Sequence[Arm], runs: Sequence[list[Path]], target: float | None, look: int = 0
) -> Record:
    """`runs[i]` are the folders of `arms[i]`, one for each seed. For `look`, see ranking.py."""
    entries: list[Record] = []
    measure = "bits_per_char" if arms[0].judged_in_bits else "best_val_loss"
    for arm, folders in zip(arms, runs, strict=True):
        measured = [measure_run(folder, arm, target) for folder in folders]
        entries.append(
            {
                "name": arm.name,
                "varied": arm.varied,
                "settings": arm.values,
                "parameters": parameters_of(folders[0]) or 0,
                "cheats": any(_cheats(arm, folder) for folder in folders),
                "validation": held_out_of(read_records(folders[0] / METRICS)),
                "train_seconds": [run.get("train_seconds") for run in measured],
                "val_losses": [run.get("best_val_loss") for run in measured],
                "scores": [run.get(measure) for run in measured],
                "diverged": [not run for run in measured],
                "runs": [folder.name for folder in folders],
            }
            | {key: mean_and_std([run.get(key) for run in measured]) for key in MEASURES}
        )
    judgement = judge_arms(entries, measure, look)
    return {
        "target_loss": target,
        "reference": judgement["reference"],
        "measure": measure,
    } | judgement


def _cheats(arm: Arm, folder: Path) -> bool:
    noted = any(record.get("sees_the_future") for record in read_records(folder / METRICS))
    return noted or not arm.values.get("causal", True)


def ranking_rows(summary: Record) -> list[list[str]]:
    """Headings, and then a row for each arm, best first."""
    arms = ranked(summary["arms"], summary["measure"])
    _, parameters, best, *others = table_rows(summary | {"arms": arms})
    seeds = [
        ", ".join("diverged" if loss is None else f"{loss:.4f}" for loss in arm["scores"])
        for arm in arms
    ]
    names = ["arm", *(arm["name"] + ("" if arm["ranked"] else " (not ranked)") for arm in arms)]
    return list(
        map(list, zip(names, best, ["each seed", *seeds], parameters, *others, strict=True))
    )


def table_rows(summary: Record) -> list[list[str]]:
    """A column for each arm, and a row for each measure."""
    arms = summary["arms"]
    rows = [["", *(arm["name"] for arm in arms)]]
    rows.append(["parameters", *(f"{arm['parameters']:,}" for arm in arms)])
    hidden = list(PER_TOKEN) if summary.get("measure") == "bits_per_char" else ["bits_per_char"]
    hidden += ["steps_to_target", "seconds_to_target"] if summary["target_loss"] is None else []
    for key, (heading, style) in MEASURES.items():
        if key not in hidden:
            heading = heading.replace("target", f"target loss {summary['target_loss']}")
            rows.append([heading, *(_cell(arm, key, style) for arm in arms)])
    return rows


def _cell(arm: Record, key: str, style: str) -> str:
    mean, std, values = arm[key]["mean"], arm[key]["std"], arm[key]["values"]
    if all(arm["diverged"]):
        return "diverged"
    if mean is None:
        return "not reached" if key.endswith("_to_target") else "-"
    text = f"{mean:{style}}" + ("" if std is None else f" ± {std:{style}}")
    missing = values.count(None)
    return f"{text} ({len(values) - missing} of {len(values)})" if missing else text


def format_table(rows: list[list[str]]) -> str:
    """Columns that don't fit go on in another block, beside the first column again."""
    first, *others = (
        [cell.ljust(max(map(len, column))) for cell in column] for column in zip(*rows, strict=True)
    )
    blocks = [first]
    for column in others:
        if blocks[-1] is not first and len(blocks[-1][0]) + 3 + len(column[0]) > TERMINAL_WIDTH:
            blocks.append(first)
        blocks[-1] = [f"{line}   {cell}" for line, cell in zip(blocks[-1], column, strict=True)]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks)


def plot_curves(path: Path, arms: Sequence[Arm], runs: Sequence[list[Path]]) -> None:
    """Each arm's mean validation loss, in a band from its lowest seed to its highest."""
    with optional(path.name), figure(path, 10, 4) as canvas:
        panels = canvas.subplots(1, 2, sharey=True)
        for arm, folders in zip(arms, runs, strict=True):
            name = arm.name.encode("ascii", "backslashreplace").decode()  # any font has that
            finished = [f for f in folders if saved_status(f) != "diverged"]
            for axes, against in zip(panels, ("step", "train_seconds"), strict=True):
                # Step 0 is the same for all, and would squeeze the part where they differ.
                curves = [judged_curve(folder, arm, against) for folder in finished]
                points = [np.array(curve[1:] or curve).T for curve in curves]
                if not points:
                    axes.plot([], [], label=f"{name} (diverged)")
                    continue
                x = np.linspace(max(p[0][0] for p in points), max(p[0][-1] for p in points), 200)
                y = np.array([np.interp(x, *p) for p in points])
                (line,) = axes.plot(x, y.mean(0), label=name, marker="o", markevery=[-1], ms=3)
                axes.fill_between(x, y.min(0), y.max(0), color=line.get_color(), alpha=0.2, lw=0)
        measure = "bits per character" if arms[0].judged_in_bits else "validation loss"
        panels[0].set(xlabel="step", ylabel=measure)
        panels[1].set(xlabel="seconds of training")
        panels[1].legend(frameon=False)


# A comparison's page, made from its summary.json and its runs -------------------------------------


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
