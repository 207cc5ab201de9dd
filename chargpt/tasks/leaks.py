"""Keeping out of a run's validation split what its model has been trained on."""

from collections.abc import Iterator
from contextlib import suppress

from chargpt.cli import quiet
from chargpt.corpus.batches import Span
from chargpt.corpus.locations import is_at_hand
from chargpt.errors import UserError
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import find_checkpoint
from chargpt.tasks import load_task
from chargpt.tasks.base import Task, fingerprint_of
from chargpt.tasks.copies import merged, size_of

NEARLY_ALL, ENOUGH = 0.9, 1000  # past this share of copies, the rest must be this long to score
NOTABLE_SHARE = 0.05
MOST_ANCESTORS = 20  # a run may have been overwritten by one of its own descendants


def leaving_out_copies(task: Task, parent: Checkpoint | None = None) -> Task:
    """For a new run. `parent` is the checkpoint that it fine-tunes."""
    own, size = task.overlap_with(task), task.held_out_size

    def leaves_too_little(share: float) -> bool:
        return share >= NEARLY_ALL and (1 - share) * size < ENOUGH

    if leaves_too_little(own.share) and not own.is_repetitive:
        raise UserError(
            f"{own.share:.0%} of the validation split is copied from the training split, so it "
            "can't test the model. Take out what is there twice, or pass --val-data with other "
            "text."
        )
    copies = merged([*own.copies, *_known_to(parent, task)])
    if leaves_too_little(max(own.share, size_of(copies) / max(1, size))):
        return task.leaving_out([], seen=True)
    return task.leaving_out(copies)


def as_it_was_scored(task: Task, saved: Checkpoint) -> Task:
    """A run goes on being scored as it began, or its losses could not be compared."""
    if "left_out" in saved.data:
        spans = [(start, end) for start, end in saved.data["left_out"].tolist()]
        return task.leaving_out(spans, seen=bool(saved.data["seen"]))
    # Before format 4, copies were scored.
    copied = size_of(merged([*task.overlap_with(task).copies, *_known_to(parent_of(saved), task)]))
    return task.leaving_out([], seen=copied > NOTABLE_SHARE * task.held_out_size)


def lineage_of(checkpoint: Checkpoint) -> str:
    """A digest of all the corpora that it learnt from. Its path may come to hold another model."""
    return fingerprint_of([checkpoint.state.get(name, "") for name in ("fingerprint", "parent")])


def parent_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """What it was fine-tuned from, if that is at hand. Before format 4, only its path was kept."""
    with suppress(UserError):
        if source := checkpoint.settings.init_from:
            parent = load_checkpoint(find_checkpoint(source))
            return (
                parent if checkpoint.state.get("parent", "") in ("", lineage_of(parent)) else None
            )
    return None


def ancestors(checkpoint: Checkpoint | None) -> Iterator[Checkpoint]:
    """The checkpoint, the one that it was fine-tuned from, and so on while they are at hand."""
    for _ in range(MOST_ANCESTORS):
        if not checkpoint:
            return
        yield checkpoint
        checkpoint = parent_of(checkpoint)


def own_task(checkpoint: Checkpoint) -> Task | None:
    """What it was trained on, unless that has moved or changed."""
    settings, fingerprint = checkpoint.settings, checkpoint.state.get("fingerprint")
    if fingerprint and all(map(is_at_hand, (*settings.data, *settings.val_data))):
        with suppress(UserError), quiet():
            task = load_task(settings, checkpoint.vocabulary, fingerprint)
            return task if task.fingerprint == fingerprint else None
    return None


def _known_to(parent: Checkpoint | None, task: Task) -> Iterator[Span]:
    for checkpoint in ancestors(parent):
        if theirs := own_task(checkpoint):
            yield from task.overlap_with(theirs).copies
        else:  # hashes miss a passage here and there, which is no sign that it is new
            overlap = task.overlap_with_stored(checkpoint.data)
            yield from [(0, task.held_out_size)] if overlap.share >= NEARLY_ALL else overlap.copies
