"""Saying, before a run, that its validation split is not unseen."""

from contextlib import suppress

from chargpt.cli import quiet
from chargpt.corpus.locations import is_at_hand
from chargpt.errors import UserError
from chargpt.storage.checkpoint import Checkpoint
from chargpt.tasks import load_task
from chargpt.tasks.base import Task
from chargpt.tasks.lines import LinesTask

NOTABLE_SHARE = 0.05
TOO_GOOD = "so the validation loss will look better than it is."


def leak_warning(task: Task, parent: Checkpoint | None = None) -> str | None:
    """`parent` is the checkpoint that is being fine-tuned."""
    if (share := task.seen_share(task)) >= NOTABLE_SHARE:
        return (
            f"Warning: {share:.0%} of the validation split is in the training split too, "
            f"{TOO_GOOD} Take out what is there twice, or pass --val-data with other text."
        )
    if parent and (share := _seen_by(parent, task)) >= NOTABLE_SHARE:
        return (
            f"Warning: {share:.0%} of the validation split was in the data of the model that is "
            f"being fine-tuned, {TOO_GOOD} Pass --val-data with text that it has not seen."
        )
    return None


def _seen_by(parent: Checkpoint, task: Task) -> float:
    """0 where that can't be told, because its corpus has moved or changed."""
    if parent.settings.task != task.settings.task or "fingerprint" not in parent.state:
        return 0.0
    with suppress(UserError), quiet():
        if all(map(is_at_hand, (*parent.settings.data, *parent.settings.val_data))):
            theirs = load_task(parent.settings, parent.vocabulary)
            if theirs.fingerprint == parent.state["fingerprint"]:
                return task.seen_share(theirs)
    return task.share_known_to(parent.data) if isinstance(task, LinesTask) else 0.0
