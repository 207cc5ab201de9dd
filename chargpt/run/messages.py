"""What a run says about itself when it starts and when it ends."""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import counted
from chargpt.files import command_line, resume_command
from chargpt.inference.scoring import Score
from chargpt.monitor.advice import describe_copies
from chargpt.monitor.metrics import Record
from chargpt.monitor.plots import text_curve
from chargpt.run.verdict import verdict_on
from chargpt.storage.folders import STARTER
from chargpt.tasks.base import Task
from chargpt.training.schedule import Schedule
from chargpt.training.trainer import BaseTrainer

FAR = 6  # times more text, or less


def opening(
    folder: Path, task: Task, trainer: BaseTrainer, schedule: Schedule, step: int = 0
) -> str:
    settings, (baseline, loss) = task.settings, task.baseline
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    vocabulary = f"vocabulary {task.vocab_size:,}, " if task.vocabulary else ""
    processes = f", {trainer.group.size} processes" if trainer.group.size > 1 else ""
    budget = (
        f"{settings.max_minutes:g} minutes"
        if settings.max_minutes
        else counted(settings.max_iters, "step")
    )
    if settings.pace and not settings.max_minutes:
        budget = f"about {budget}"
    if schedule.warmup < settings.warmup_iters:
        budget += f" (warm-up cut to {schedule.warmup} to fit)"
    if step:
        budget += f", resuming at step {step:,}"
    start = (
        f"Start   {settings.init_from}, which has learnt from other text: so the first loss is "
        f"not {baseline}\n"
    )
    copies = f"        {said}\n" if (said := describe_copies(task.held_out)) else ""
    return (
        f"Data    {task.summary}\n"
        f"{copies}"
        f"Model   {parameters:,} parameters, {vocabulary}{baseline} = {loss:.4f}\n"
        f"{start if settings.init_from and not step else ''}"
        f"Device  {trainer.hardware}{processes}\n"
        f"Run     {folder}, {budget}"
    )


def misfit(task: Task) -> str | None:
    """Advice, if the config was tuned on a very different amount of text."""
    size, tuned = round(task.training_size * task.characters_per_token), task.settings.tuned_size
    if not (size and tuned) or tuned / FAR <= size <= tuned * FAR:
        return None
    return (
        f"This config suits about {tuned:,} characters, and here are {size:,} to train on. "
        "--config auto fits the model to the text, and will likely do better."
    )


def closing(folder: Path, task: Task, records: list[Record], outcome: str = "") -> str:
    last = records[-1]
    score, (baseline, baseline_loss) = Score(last["best_val_loss"], 0), task.baseline
    if task.vocabulary:
        detail = (
            f"{score.loss:.4f} nats, {last['best_bits_per_char']:.3f} bits per character, "
            f"perplexity {score.perplexity:.2f}"
        )
    else:
        detail = f"{score.loss:.3g}, {100 * score.loss / baseline_loss:.3g}% of the {baseline}"
    lines = [
        "",
        text_curve(records),
        f"Best val loss {detail} (step {last['best_step']}, whole split)",
    ]
    if "exact_match" in last:
        lines.append(
            f"Exact match {last['exact_match']:.2%} on {last['sources']:,} held-out sources"
        )
    lines += [outcome] if outcome else []
    lines += ["", str(verdict_on(folder, ended=True)), ""]
    lines.append(f"Saved in {folder} after {counted(last['step'], 'step')}")
    if task.vocabulary:
        needs_source = ["--interactive"] if "source" in task.vocabulary else []
        lines.append(f"Sample:  {command_line('sample', '--checkpoint', folder, *needs_source)}")
    lines.append(f"Report:  {command_line('report', folder)}")
    if task.settings.init_from == STARTER and task.settings.task == "text":
        lines.append(
            "For sense as well as spelling, --config finetune starts from GPT-2: a download, and "
            "slower."
        )
    return "\n".join(lines)


def interrupted(folder: Path, step: int, flags: Sequence[str] = ()) -> str:
    resume = resume_command(folder, *flags)
    return f"Interrupted, and saved at step {step}. To continue:\n  {resume}"


def diverged(folder: Path, step: int) -> str:
    return (
        f"Training diverged by step {step}: a loss or gradient is not finite. The checkpoints in "
        f"{folder} are from before that."
    )
