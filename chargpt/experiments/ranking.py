"""Which arms of a comparison can be ranked, and what can be said of their differences."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from chargpt.storage.metrics import Record

MEASURE_NAMES = {"best_val_loss": "best validation loss", "bits_per_char": "bits per character"}
# For runs that did not log what they were scored on, as before format 4.
CHOOSE_THE_TEXT = {"task", "data", "val_fraction", "val_items", "val_data", "val_split"}
CHOOSE_THE_TEXT |= {"column", "separator", "raw", "template", "whole_files"}


def judge_arms(measured: Sequence[Record], measure: str, look: int = 0) -> Record:
    """The part of summary.json that follows from each arm's figures."""
    arms = [{key: arm[key] for key in arm if key != "difference"} for arm in measured]
    unranked = _mark_ranked(arms)
    judged = [arm for arm in arms if arm["ranked"] and not all(arm["diverged"])]
    reference, verdicts = (judged or arms)[0], []
    for arm in arms:
        if failures := sum(arm["diverged"]):
            verdicts.append(f"{arm['name']} diverged on {failures} of {len(arm['runs'])} seeds.")
        if arm in judged[1:]:
            difference = paired_difference(
                arm["scores"], reference["scores"], len(judged) - 1, look
            )
            arm["difference"] = difference | (
                {"identical": True} if _identical(arm, reference) else {}
            )
            verdicts.append(verdict(arm["name"], reference["name"], arm["difference"]))
    if unranked and len(judged) < 2:
        winner = "There is no winner."
    else:
        winner = _name_winner(ranked(judged, measure), measure, look)
    return {
        "reference": reference["name"],
        "arms": arms,
        "unranked": unranked,
        "verdicts": verdicts,
        "winner": winner,
    }


def ranked(arms: Sequence[Record], measure: str = "best_val_loss") -> list[Record]:
    """Lowest mean loss first, then those that diverged on a seed, then the unranked as given."""
    fair = [arm for arm in arms if arm["ranked"]]
    fair.sort(key=lambda arm: (sum(arm["diverged"]), arm[measure]["mean"] or 0))
    return fair + [arm for arm in arms if not arm["ranked"]]


def _mark_ranked(arms: Sequence[Record]) -> list[str]:
    """Returns the reasons why some are not."""
    reasons = []
    for arm in arms:
        flaw = ""
        if arm["cheats"]:
            flaw = "it can see the future, so its loss means nothing"
        elif arm.get("validation", {}).get("seen"):
            flaw = "it was trained on its validation text, so its loss is no test"
        arm["ranked"] = not flaw
        reasons += [f"{arm['name']} is not ranked: {flaw}."] if flaw else []
    if not _scored_alike([arm for arm in arms if arm["ranked"] and not all(arm["diverged"])]):
        for arm in arms:
            arm["ranked"] = False
        reasons.append(
            "The arms are not ranked, since their losses are of different validation texts. Give "
            "them one --val-data, which none of them is trained on."
        )
    return reasons


def _scored_alike(arms: Sequence[Record]) -> bool:
    logged = [arm.get("validation", {}) for arm in arms]
    if all(logged):
        return len({each["digest"] for each in logged}) <= 1
    chosen = {str([arm["varied"].get(name) for name in CHOOSE_THE_TEXT]) for arm in arms}
    return len(chosen) == 1 and not any(each.get("left_out") for each in logged)


def _identical(arm: Record, other: Record) -> bool:
    """The last losses too, since two runs that learn nothing share their best."""
    return all(arm[key] == other[key] for key in ("scores", "final_val_loss"))


def _name_winner(finished: Sequence[Record], measure: str, look: int) -> str:
    if not finished:
        return "Every run diverged, so there is no winner."
    best, *others = finished
    claim = f"{best['name']} has the lowest {MEASURE_NAMES[measure]}, {best[measure]['mean']:.4f}"
    if not others:
        return f"{claim}: no other arm finished."
    if _identical(best, second := others[0]):
        return f"{claim}, and {second['name']} is identical to it."
    claim += f" against {second[measure]['mean']:.4f} for {second['name']}"
    leads = [paired_difference(best["scores"], arm["scores"], len(others), look) for arm in others]
    if not (lead := leads[0])["interval"]:
        return f"{claim}: it leads, but one seed can't tell that from noise."
    claim += f" ({in_figures(lead)})"
    pairs = zip(others, leads, strict=True)
    close = [arm["name"] for arm, lead in pairs if lead["interval"] and lead["interval"][1] >= 0]
    if not close:
        return f"{claim}: that is beyond noise, so it wins."
    if close[0] != second["name"]:
        return f"{claim}: it leads, but its lead over {close[0]} is within noise."
    if abs(lead["mean"]) > lead["std"]:
        doubt = f"{lead['seeds']} seeds are too few to show that this is beyond noise"
        return f"{claim}: it leads, but {doubt}."
    return f"{claim}: it leads, but that is within noise."


def judge_edit(summary: Record, baseline: str, timed_together: bool) -> str:
    """One sentence on the second arm, which is the edit, against the first."""
    (old, new), measure = summary["arms"], summary["measure"]
    if failures := sum(new["diverged"]):
        theirs = sum(old["diverged"])
        kind = "is worse than" if failures > theirs else "can't be told from"
        return (
            f"The edit {kind} {baseline}: it diverged on {failures} of {len(new['runs'])} seeds, "
            f"and the baseline on {theirs}."
        )
    if summary["unranked"]:
        return f"The edit can't be judged against {baseline}."
    if all(old["diverged"]):
        return f"The edit is better than {baseline}, which diverged on every seed."
    difference = new["difference"]
    if difference.get("identical"):
        return (
            f"The edit and {baseline} are identical on every seed, so training never reaches it: "
            "is it behind a setting that is off, a default that the config overrides, or only in "
            "sampling?"
        )
    losses = (
        f"{MEASURE_NAMES[measure]} {new[measure]['mean']:.4f} against {old[measure]['mean']:.4f}"
    )
    low, high = difference["interval"] or (0, 0)
    kind = "better than" if high < 0 else "worse than" if low > 0 else "within noise of"
    needed = 3 if not difference["interval"] else difference["seeds_to_settle"]
    time = _time_taken(old, new) if timed_together else ""  # a machine's speed varies by the hour
    return (
        f"The edit is {kind} {baseline}: {losses} ({in_figures(difference)}), "
        f"with {_size(old, new)}{time}"
        + (f"; if that gap holds, --seeds {needed} may settle it." if needed else ".")
    )


def _size(old: Record, new: Record) -> str:
    if not (added := new["parameters"] - old["parameters"]):
        return "as many parameters"
    share = added / max(1, old["parameters"])
    return f"{abs(added):,} {'more' if added > 0 else 'fewer'} parameters ({share:+.1%})"


def _time_taken(old: Record, new: Record) -> str:
    before, after = (
        [math.log(each) if each else None for each in arm["train_seconds"]] for arm in (old, new)
    )
    difference = paired_difference(after, before)
    low, high = difference["interval"] or (0, 0)
    if low <= 0 <= high:
        return " and no clear difference in time"
    return f" and {math.exp(difference['mean']):.2f} times the training time"


# Means, standard deviations and paired comparisons over seeds -------------------------------------

CONFIDENCE = 0.95  # that every interval holds, however many times seeds are added
FIRST_LOOK = 0.8  # this share of the error rate is spent on the first number of seeds
SEED_COUNTS = (*range(3, 11), 12, 15, 20, 30, 50)  # the numbers of seeds that may be advised


def mean_and_std(values: Sequence[float | None]) -> dict[str, Any]:
    """Of the values that exist."""
    present = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(present) if present else None,
        "std": statistics.stdev(present) if len(present) > 1 else None,
        "values": list(values),
    }


@cache
def t_critical(confidence: float, degrees: int) -> float:
    """The t that Student's distribution stays within, either side, with this probability."""
    # With t = sqrt(degrees) * tan(angle), the density is cos(angle) ** (degrees - 1), scaled.
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.concatenate(([0], np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))))
    return math.sqrt(degrees) * math.tan(np.interp(confidence, mass / mass[-1], edges))


def error_rate(look: int) -> float:
    """Alpha spending. Each look at more seeds may err, so the rates of all looks must add up."""
    share = (1 - FIRST_LOOK) / (look * (look + 1)) if look else FIRST_LOOK
    return share * (1 - CONFIDENCE)


def paired_difference(
    values: Sequence[float | None],
    reference: Sequence[float | None],
    comparisons: int = 1,
    look: int = 0,
) -> dict[str, Any]:
    """values - reference, seed by seed. The intervals of all `comparisons` hold together.

    `look` is how many other numbers of seeds they have been judged on before.
    """
    pairs = zip(values, reference, strict=True)
    differences = [a - b for a, b in pairs if a is not None and b is not None]
    summary = mean_and_std(differences)
    mean, seeds = summary["mean"], len(differences)

    def margin(count: int, look: int) -> float:
        critical = t_critical(1 - error_rate(look) / comparisons, count - 1)
        return critical * summary["std"] / math.sqrt(count)

    if seeds < 2:
        return {"mean": mean, "interval": None, "seeds": seeds}
    enough = (n for n in SEED_COUNTS if n > seeds and margin(n, look + 1) < abs(mean))
    width = margin(seeds, look)
    return {
        "mean": mean,
        "interval": [mean - width, mean + width],
        "seeds": seeds,
        "std": summary["std"],
        "seeds_to_settle": next(enough, None) if width >= abs(mean) else None,
    }


def in_figures(difference: dict[str, Any]) -> str:
    if difference["interval"] is None:
        return f"{difference['mean']:+.4f}"
    low, high = difference["interval"]
    return f"{difference['mean']:+.4f}, {CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f}"


def verdict(name: str, reference: str, difference: dict[str, Any]) -> str:
    if difference["mean"] is None:
        return f"{name} and {reference} can't be compared: no seed finished in both."
    if difference.get("identical"):
        return f"{name} and {reference} are identical: what differs is never reached in training."
    if difference["interval"] is None:
        return (
            f"{name} differs from {reference} by {difference['mean']:+.4f}, but one seed can't "
            "tell a difference from noise. Use --seeds 3 or more."
        )
    (low, high), figures = difference["interval"], in_figures(difference)
    side, needed = (
        "better" if difference["mean"] < 0 else "worse",
        difference.get("seeds_to_settle"),
    )
    if not low <= 0 <= high:
        return f"{name} is {side} than {reference} ({figures})."
    advice = f" If that gap holds, --seeds {needed} may settle it." if needed else ""
    if needed and abs(difference["mean"]) > difference["std"]:
        return (
            f"{name} looks {side} than {reference}, but {difference['seeds']} seeds are too few "
            f"to show it ({figures}).{advice}"
        )
    return f"{name} against {reference}: within noise ({figures}).{advice}"
