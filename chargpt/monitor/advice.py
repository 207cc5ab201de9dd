"""Plain words for what the numbers of an evaluation show."""

from chargpt.monitor.metrics import Record, series, without_glimpses

MANY_DEAD = 0.2
OVERFIT_RISE = 0.01  # as a share of the best validation loss, and at least that many nats


def new_warnings(records: list[Record]) -> list[str]:
    """What holds at the latest evaluation and did not at the one before."""
    evaluations = [record for record in without_glimpses(records) if "val_loss" in record]
    return [
        warning
        for check in (_overfitting, _dying_units)
        if (warning := check(evaluations)) and not check(evaluations[:-1])
    ]


def describe_copies(held_out: Record) -> str:
    """Of `Task.held_out`: nothing, if the whole split is new to the model."""
    if held_out.get("seen"):
        return (
            "The model was trained on the validation text, or much of it, so its loss is no test."
        )
    if not held_out.get("left_out"):
        return ""
    count, size = held_out["left_out"], held_out["of"]
    return (
        f"{count:,} of the {size:,} validation {held_out['unit']} ({count / size:.1%}) are "
        "copied from text that the model was trained on, and are left out of the score."
    )


def overfitted_since(records: list[Record]) -> Record | None:
    """The best evaluation, if the training loss has fallen since, and the validation loss risen."""
    trained = [r for r in without_glimpses(records) if "val_loss" in r and r["step"]]
    losses = [loss for _, loss in series(trained, "val_loss")]
    if not losses or losses[-1] <= min(losses) + OVERFIT_RISE * max(1, min(losses)):
        return None
    best = trained[losses.index(min(losses))]
    training = series(records, "train_loss")
    then = [loss for step, loss in training if step <= best["step"]]
    return best if then and training[-1][1] < then[-1] else None


def _overfitting(evaluations: list[Record]) -> str | None:
    if not (best := overfitted_since(evaluations)):
        return None
    return (
        f"Warning: the model is beginning to overfit. Since step {best['step']} the training "
        "loss has fallen but the validation loss has risen. More "
        "text or --dropout may help, and --patience 3 stops such a run early."
    )


def _dying_units(evaluations: list[Record]) -> str | None:
    """Those silent from the start don't count: a short text wakes few of a trained model's."""
    if not (evaluations and (dead := evaluations[-1].get("dead_units"))):
        return None
    at_first = evaluations[0].get("dead_units", {})
    died = {block: share - at_first.get(block, 0) for block, share in dead.items()}
    worst = max(died, key=died.__getitem__)
    if died[worst] <= MANY_DEAD:
        return None
    return (
        f"Warning: {dead[worst]:.0%} of the feed-forward units in {worst} are dead "
        "(they never fire on the validation sample). A lower --learning-rate may help."
    )
