"""What a planned run got, in words that need no knowledge of losses."""

import textwrap
from typing import Any

from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.monitor.metrics import Record
from chargpt.run.auto import rule
from chargpt.run.state import RunState
from chargpt.tasks.base import Task
from chargpt.tasks.lines import LinesTask

SAMPLE_TOKENS, SAMPLE_ITEMS, SHOWN_TOKENS = 400, 20, 600
LONGEST_SHOWN = 2048  # tokens of one item


def describe_outcome(task: Task, model: Any, state: RunState, last: Record) -> str:
    loss, bigram = last["best_val_loss"], task.baselines["bigram"]
    lines = [
        f"That is {loss:.2f} against the bigram baseline's {bigram:.2f}, which guesses from the "
        f"last {task.vocabulary['target'].unit} alone. Lower is better."
    ]
    if task.settings.sample_tokens:
        sample, copied = _items(task, model) if isinstance(task, LinesTask) else _text(task, model)
        lines += ["", textwrap.indent(sample.strip("\n"), "    | ", lambda _: True), "", copied]
    if state.step >= rule.most_steps(
        task.settings, task.steps_per_pass, rule.text_of(task).long_items
    ):
        lines.append(
            "It has learnt what it can from this: more time would not help. More text would."
        )
    elif state.budget_seconds and state.progress == 1 and state.step < state.most_steps:
        lines.append("It used the whole budget. A larger --max-minutes would give a better model.")
    return "\n".join(lines)


def _text(task: Task, model: Any) -> tuple[str, str]:
    tokenizer, seed = task.vocabulary["target"], task.settings.seed
    (text,) = joined(stream_text(model, tokenizer, "", SAMPLE_TOKENS, Sampling(), seed=seed))
    share = task.copy_finder().share([text])
    return text, f"{share:.0%} of this sample is copied from the training text."


def _items(task: LinesTask, model: Any) -> tuple[str, str]:
    count = max(2, min(SAMPLE_ITEMS, SHOWN_TOKENS * len(task.train_items) // task.training_size))
    items = task.sample_items(model, count, min(task.longest_item, LONGEST_SHOWN))
    copied = sum(task.copy_finder().wholly_copied(items))
    return task.shown(items), f"{copied} of these {count} are copied from the training items."
