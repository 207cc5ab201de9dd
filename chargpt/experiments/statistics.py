"""Means, spreads and paired comparisons over seeds."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

CONFIDENCE = 0.95


def mean_and_spread(values: Sequence[float | None]) -> dict[str, Any]:
    """Of the values that exist. The spread is the sample standard deviation."""
    present = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(present) if present else None,
        "std": statistics.stdev(present) if len(present) > 1 else None,
        "values": list(values),
    }


def t_critical(confidence: float, degrees: int) -> float:
    """The t that Student's distribution stays within, either side, with this probability."""
    # With t = sqrt(degrees) * tan(angle), the density is cos(angle) ** (degrees - 1), scaled.
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.concatenate(([0], np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))))
    return math.sqrt(degrees) * math.tan(np.interp(confidence, mass / mass[-1], edges))


def paired_difference(
    values: Sequence[float | None], reference: Sequence[float | None], comparisons: int = 1
) -> dict[str, Any]:
    """values - reference, seed by seed. The intervals of all `comparisons` hold together."""
    pairs = zip(values, reference, strict=True)
    differences = [a - b for a, b in pairs if a is not None and b is not None]
    summary = mean_and_spread(differences)
    interval = None
    if len(differences) > 1:
        critical = t_critical(1 - (1 - CONFIDENCE) / comparisons, len(differences) - 1)
        margin = critical * summary["std"] / math.sqrt(len(differences))
        interval = [summary["mean"] - margin, summary["mean"] + margin]
    return {"mean": summary["mean"], "interval": interval, "seeds": len(differences)}


def verdict(name: str, reference: str, difference: dict[str, Any]) -> str:
    if difference["mean"] is None:
        return f"{name} and {reference} can't be compared: no seed finished in both."
    if difference["interval"] is None:
        return (
            f"{name} differs from {reference} by {difference['mean']:+.4f}, but one seed can't "
            "tell a difference from noise. Use --seeds 3 or more."
        )
    low, high = difference["interval"]
    figures = f"{difference['mean']:+.4f}, {CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f}"
    if low <= 0 <= high:
        return f"{name} against {reference}: within noise ({figures})."
    return f"{name} is {'better' if high < 0 else 'worse'} than {reference} ({figures})."
