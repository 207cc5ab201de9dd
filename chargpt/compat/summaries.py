"""The summary.json of a comparison that an earlier release finished."""

from chargpt.experiments.ranking import judge_arms
from chargpt.monitor.metrics import Record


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
