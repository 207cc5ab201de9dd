"""What became of a run, and what to try next. It is decided here alone, from the run's log.

The terminal, the page, `runs`, a notebook and `export` all show it. A page may be shared, so a
verdict names no path. It says what the log shows, and names no cause that the log does not.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from chargpt.errors import UserError
from chargpt.options import read_config
from chargpt.ownership import CONFIG, METRICS
from chargpt.settings import Settings
from chargpt.storage.metrics import (
    Record,
    best_loss,
    held_out_of,
    read_records,
    series,
    without_rough,
)
from chargpt.storage.status import EXPLODED, ending_of, run_status, saved_status

LEAST_GAIN, LEAST_TUNING_GAIN = 0.01, 0.002  # as shares of the first loss
SOLVED = 0.01  # this share of the first loss leaves little to learn
FEW_PASSES = 4  # over the data: up to here, a longer run of the same model does better
LATE, LATE_FALL = 0.25, 0.005  # a loss that falls by this share in that last part is still falling
BY_HEART = 0.5  # a training loss under this share of the validation loss
POOR_RECOVERY = 0.6  # of the first loss, where the log has no baseline to go by
HIGHEST_ADVISED_RATE = 0.01

Kind = Literal[
    "learnt",
    "still improving",
    "overfitted",
    "untested",
    "cheated",
    "blew up",
    "recovered",
    "learnt nothing",
    "no gain",
    "stopped early",
    "under way",
    "unknown",
]


class Verdict(NamedTuple):
    kind: Kind
    reason: str
    advice: str  # the next thing to try

    def __str__(self) -> str:
        return f"Verdict: {self.kind}. {self.reason}" + f"\nNext:    {self.advice}" * bool(
            self.advice
        )


def verdict_on(folder: Path, ended: bool = False) -> Verdict:
    """`ended` is for the run's own process, which still holds the folder."""
    records, settings = read_records(folder / METRICS), {}
    with suppress(UserError):
        settings = read_config(folder.resolve() / CONFIG)
    return judge(records, settings, (saved_status if ended else run_status)(folder, records))


def judge(records: list[Record], settings: Record, status: str) -> Verdict:
    """`settings` are as in config.toml, and `status` is one of storage/status.py."""
    if not records and status != "running":
        return Verdict("unknown", "It has no log to judge it by.", "")
    kind, reason, advice = _outcome(records, settings, status)
    if kind != "untested" and (copies := describe_copies(held_out_of(records))):
        reason += f" {copies}"
    edited = {name for record in records for name in record.get("edited", ())} - {"sample.py"}
    if edited:  # then the usual advice may be beside the point
        reason += f" It ran with an edit to {' and '.join(sorted(edited))}."
        if kind not in ("untested", "cheated", "stopped early", "under way"):
            advice = "`chargpt compare` shows what the edit does, against the code without it."
    return Verdict(kind, reason, advice)


def _outcome(records: list[Record], settings: Record, status: str) -> Verdict:
    losses = [loss for _, loss in series(without_rough(records), "val_loss")]
    if status == "diverged" and _only_training_fell(records, losses):
        status = ending_of(records)
    if verdict := _blown_up(records, losses, settings, status) or _cheating(records, settings):
        return verdict
    if status == "finished" and held_out_of(records).get("seen"):
        advice = "To test it, train with --val-data that is new to it."
        return Verdict("untested", describe_copies(held_out_of(records)), advice)
    if status == "finished" and (verdict := _fruitless(records, losses, settings)):
        return verdict
    if verdict := _overfitted(records):
        return verdict
    if status == "running":
        return Verdict("under way", "It is still training.", "")
    if status != "finished":
        return _stopped(records)
    return _recovered(records, losses, settings) or _finished(records, losses)


def _blown_up(
    records: list[Record], losses: list[float], settings: Record, status: str
) -> Verdict | None:
    advice = f"{_smaller_steps(settings)} Or a longer --warmup-iters, or --grad-clip 1."
    if not (rise := _spike(records, losses)):
        reason = "The loss, or a gradient, stopped being a finite number."
        return Verdict("blew up", reason, advice) if status == "diverged" else None
    first, best, bigram = losses[0], best_loss(records) or 0, _baselines(records).get("bigram")
    if status == "diverged" or best > first * (1 - LEAST_GAIN):
        return Verdict("blew up", f"{rise}, and did not recover.", advice)
    if best > (bigram or POOR_RECOVERY * first):
        beaten = f", worse than the bigram baseline of {bigram:.2f}" if bigram else ""
        return Verdict("blew up", f"{rise}, and came back only to {best:.2f}{beaten}.", advice)
    return None


def _recovered(records: list[Record], losses: list[float], settings: Record) -> Verdict | None:
    if not (rise := _spike(records, losses)):
        return None
    reason = f"{rise}, and came back to {best_loss(records):.3g}."
    return Verdict("recovered", reason, _smaller_steps(settings))


def _spike(records: list[Record], losses: list[float]) -> str | None:
    seen = [loss for key in ("val_loss", "train_loss") for _, loss in series(records, key)]
    if losses and max(seen) > EXPLODED * losses[0] and not _only_training_fell(records, losses):
        peak = f"{max(seen):,.0f}" if max(seen) < 1e9 else f"{max(seen):.0e}"
        return f"The loss shot up from {losses[0]:.3g} to {peak}"
    return None


def _only_training_fell(records: list[Record], losses: list[float]) -> bool:
    """Then it did not blow up, however high the validation loss has risen."""
    training = [loss for _, loss in series(records, "train_loss")]
    if not (training and losses) or max(training) > EXPLODED * losses[0]:
        return False
    return training[-1] < BY_HEART * losses[0] and losses[-1] > losses[0]


def _smaller_steps(settings: Record) -> str:
    rate = min(settings.get("learning_rate", Settings.learning_rate) / 10, HIGHEST_ADVISED_RATE)
    return f"Try --learning-rate {rate:g}."


def _cheating(records: list[Record], settings: Record) -> Verdict | None:
    unmasked = settings.get("causal") is False
    if not unmasked and not any(record.get("sees_the_future") for record in records):
        return None
    return Verdict(
        "cheated",
        "The model reads the answer: each position can see the very token that it is asked to "
        "predict. So its loss means nothing, and its samples are noise.",
        "Train again without --causal false."
        if unmasked
        else "Find the edit to model.py that lets a position see later ones.",
    )


def _fruitless(records: list[Record], losses: list[float], settings: Record) -> Verdict | None:
    if len(losses) < 2 and records[-1]["step"]:  # the start of the log is lost
        return None
    gain = 1 - min(losses) / (losses[0] or 1) if records[-1].get("best_step") else 0.0
    if settings.get("init_from") and gain < LEAST_TUNING_GAIN:
        return Verdict(
            "no gain",
            f"Fine-tuning gained nothing: the loss was {losses[0]:.3f} before the first step, and "
            "no later step did clearly better.",
            "Give it more text, or try a lower --learning-rate.",
        )
    if settings.get("init_from") or gain >= LEAST_GAIN:
        return None
    if _only_training_fell(records, losses):
        return Verdict(
            "learnt nothing",
            "The training loss fell, but the validation loss rose "
            f"{_change(losses[0], losses[-1])}.",
            "`chargpt data` shows the two splits: see that they are alike, and long enough.",
        )
    return Verdict(
        "learnt nothing",
        f"The loss began at {losses[0]:.3g}, and never fell by as much as {LEAST_GAIN:.0%}.",
        "Try more steps, or a preset's --learning-rate. `chargpt data` shows what was read.",
    )


def _overfitted(records: list[Record]) -> Verdict | None:
    losses = dict(series(without_rough(records), "val_loss"))
    training, bigram = series(records, "train_loss"), _baselines(records).get("bigram", math.inf)
    if best := overfitted_since(records):
        reason = (
            f"After step {best['step']:,} the training loss kept falling, while the validation "
            f"loss rose {_change(losses[best['step']], losses[max(losses)])}."
        )
        if "best_step" in records[-1]:
            reason += f" The best checkpoint is of step {records[-1]['best_step']:,}."
    elif training and (lowest := best_loss(records) or 0) > max(bigram, training[-1][1] / BY_HEART):
        if training[-1][0] > max(losses):  # the validation loss may have fallen as far since
            return None
        reason = (  # the turn fell between two evaluations
            f"The training loss is {training[-1][1]:.2f}, but the validation loss is {lowest:.2f}, "
            f"worse than the bigram baseline of {bigram:.2f}."
        )
    else:
        return None
    advice = "Try more text, fewer steps, or more --dropout"
    advice += "." if "most_steps" in records[-1] else ". `--config auto` chooses both."
    return Verdict("overfitted", reason, advice)


def _stopped(records: list[Record]) -> Verdict:
    last = records[-1]
    how = "was interrupted, and saved," if "ended" in last else "was cut off"
    return Verdict(
        "stopped early",
        f"It {how} at step {last['step']:,}, before the end of its schedule.",
        "To go on, pass --resume, with its folder as --out-dir.",
    )


def _finished(records: list[Record], losses: list[float]) -> Verdict:
    last, bigram = records[-1], _baselines(records).get("bigram")
    best, steps = last["best_val_loss"], last["step"]
    if len(losses) < 2:  # the start of the log is lost
        reason = f"The validation loss is {best:.3g}"
    elif "subset_val_loss" in last:
        reason = (
            "On a fixed part of the validation split, the loss fell "
            f"{_change(losses[0], min(losses))}. On all of it, the loss is {best:.3g}"
        )
    else:
        reason = f"The validation loss fell {_change(losses[0], best)}"
    if bigram and bigram < losses[0]:  # a fine-tuned model may start below it
        reason += (
            f", {'better' if best < bigram else 'worse'} than the bigram baseline of {bigram:.2f}"
        )
    if steps >= last.get("most_steps", math.inf):
        return Verdict("learnt", f"{reason}.", "Try it out. More text may do better.")
    has_room = "most_steps" in last or last.get("passes", FEW_PASSES) < FEW_PASSES
    if has_room and best > SOLVED * losses[0] and _was_still_falling(records):
        budget = "--max-minutes or --max-iters" if "most_steps" in last else "--max-iters"
        reason += ". It was still falling at the end."
        return Verdict("still improving", reason, f"A larger {budget} may lower it further.")
    if has_room and best > (bigram or math.inf):
        return Verdict("learnt", f"{reason}.", "It has barely begun. Try a larger --max-iters.")
    advice = "Try it out. More data, or a larger model for longer, may do better."
    return Verdict("learnt", f"{reason}.", advice)


def _was_still_falling(records: list[Record]) -> bool:
    """The last step is the best, and clearly better than any before the last part of the run."""
    *earlier, (steps, last) = series(without_rough(records), "val_loss")
    before = [loss for step, loss in earlier if 0 < step <= (1 - LATE) * steps]
    if not before or records[-1].get("best_step") != steps:
        return False
    return last < (1 - LATE_FALL) * min(before) and last <= min(loss for _, loss in earlier)


def _change(before: float, after: float) -> str:
    """With as many digits as tell the two apart."""
    digits = next((n for n in range(3, 7) if f"{before:.{n}g}" != f"{after:.{n}g}"), 3)
    return f"from {before:.{digits}g} to {after:.{digits}g}"


def _baselines(records: list[Record]) -> dict[str, float]:
    """Logs of earlier releases have none."""
    return records[0].get("baselines", {})


# Plain words for what the numbers of an evaluation show -------------------------------------------

MANY_DEAD = 0.2
OVERFIT_RISE = 0.01  # as a share of the best validation loss, and at least that many nats


def new_warnings(records: list[Record]) -> list[str]:
    """What holds at the latest evaluation and did not at the one before."""
    evaluations = [record for record in without_rough(records) if "val_loss" in record]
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
    trained = [r for r in without_rough(records) if "val_loss" in r and r["step"]]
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
