"""Means, spreads and paired comparisons over seeds."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

CONFIDENCE = 0.95  # that every interval holds, however many times seeds are added
FIRST_LOOK = 0.8  # this share of the error rate is spent on the first number of seeds
SEED_COUNTS = (*range(3, 11), 12, 15, 20, 30, 50)  # the numbers of seeds that may be advised


def mean_and_spread(values: Sequence[float | None]) -> dict[str, Any]:
    """Of the values that exist. The spread is the sample standard deviation."""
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
    summary = mean_and_spread(differences)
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
        "spread": summary["std"],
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
    if needed and abs(difference["mean"]) > difference["spread"]:
        return (
            f"{name} looks {side} than {reference}, but {difference['seeds']} seeds are too few "
            f"to show it ({figures}).{advice}"
        )
    return f"{name} against {reference}: within noise ({figures}).{advice}"
