"""`--config auto`: reading the text and timing the machine, so that auto_rule.py can plan a run."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from chargpt.cli import counted, quiet
from chargpt.corpus.batches import IGNORE, next_token_batch, scoring_windows
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.lists import is_list
from chargpt.corpus.readers.columns import text_sizes
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.tokenizers import Tokenizer, Vocabulary
from chargpt.errors import UserError
from chargpt.monitor.display import Display
from chargpt.restoring import restore_model
from chargpt.run import auto_rule as rule
from chargpt.run.assembly import time_a_step
from chargpt.run.auto_rule import HIGHEST_TUNING_RATES
from chargpt.run.continuation import FIXED_ON_FINE_TUNING
from chargpt.run.progress import CLOSING_SECONDS, RunState, Schedule, even_pace, rounded
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import STARTER, STARTER_FILE
from chargpt.tasks import load_task, task_class
from chargpt.tasks.base import Recipe, Task
from chargpt.training.hardware import Hardware
from chargpt.training.processes import Group

log = logging.getLogger(__name__)


SLOW_MACHINE = 5e9  # of rule.cost a second: timing the first size must not waste a short budget
FIRST_GUESS = 30  # seconds: nor is it larger than what suits this time there
FEWEST_STEPS_A_PASS, NEARLY_FREE = 50, 1.4  # the second: of a step's time, for twice the batch
EVALUATING = 0.05  # about this share of a run goes on evaluations, samples and saves

FOR_PAIRS = (
    "\n        The file seems to hold pairs. To turn one into the other, use --config seq2seq."
)
READ_AS = {  # each task in words, and how to ask for the other
    "text": ("running text", "--task lines reads each line as an item of a list"),
    "lines": ("a list, whose items stand alone", "--task text reads it as running text"),
}


class Plan(NamedTuple):
    settings: Settings
    most_steps: int  # the next, unless --max-iters is given
    useful_steps: int
    examples_per_step: int
    passes: float
    seconds: float


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    hardware: Hardware
    group: Group
    started: float  # when the budget began to run

    def plan(
        self, given: Settings, parent: Checkpoint | None, display: Display
    ) -> tuple[Task, RunState]:
        """The task, with settings that leave nothing to choose."""
        budget = 60 * given.max_minutes
        if not budget and "max_iters" in given.choose:
            raise UserError("auto needs a budget: pass --max-minutes above 0, or --max-iters.")
        with quiet("chargpt.corpus"):
            datasets = task_class(given).datasets(given)  # held, so that no file is parsed again
            paired = _holds_pairs(datasets[0])
        task = read_corpus(given, parent.vocabulary if parent else {})
        best, start = self.group.on_main(lambda: _best_start(task, self._plan))
        if best.settings.warmup_iters < given.warmup_iters:
            log.warning(
                f"The warm-up is cut to {best.settings.warmup_iters} steps, to fit the run."
            )
        display.say(_describe(best, given, start) + FOR_PAIRS * paired)
        state = RunState(task.fingerprint, most_steps=best.most_steps, budget_seconds=budget)
        state.useful_steps = best.useful_steps
        if best.settings.init_from == given.init_from:
            return task.with_settings(best.settings), state
        with quiet("chargpt.corpus"):  # its notices have been given
            return load_task(best.settings, load_checkpoint(STARTER_FILE).vocabulary), state

    def _plan(self, task: Task, text: rule.Text) -> Plan:
        budget, spent = 60 * task.settings.max_minutes, time.monotonic() - self.started
        left = max(budget / 4, budget - spent - CLOSING_SECONDS)  # a quarter, however late it is
        seconds = left * (1 - EVALUATING) if budget else math.inf
        processes, on_gpu = self.group.size, self.hardware.device.type != "cpu"
        timer = partial(
            time_a_step, recipe=self.recipe, hardware=self.hardware, processes=processes
        )
        return _plan(task, text, timer, processes, seconds, on_gpu)


def _best_start(task: Task, plan: Callable[[Task, rule.Text], Plan]) -> tuple[Plan, str]:
    """A plan that starts from the starter or from nothing, and why."""
    as_new = rule.text_of(task)

    def from_nothing(reason: str) -> tuple[Plan, str]:
        return plan(task, as_new), f"It starts from nothing: {reason}."

    if "init_from" not in task.settings.choose:
        return plan(task, as_new), ""
    if isinstance(offer := try_starter(task), str):
        return from_nothing(offer)
    text = as_new._replace(familiarity=offer.familiarity)
    if text.familiarity < min(start.least_familiarity for start in rule.HEAD_STARTS):
        return from_nothing("the starter knows too little of such text")
    if not (worthwhile := rule.passes_for_starter(text)):
        return from_nothing("with this much text, a new model does as well as the starter")
    tuned, (least, most) = plan(task.with_settings(offer.settings), text), worthwhile
    if "max_iters" not in task.settings.choose and tuned.settings.max_iters == tuned.most_steps:
        least = 0  # a new model's one advantage is that it takes more steps in the time
    if not least * text.novelty <= tuned.passes <= most:
        return from_nothing("in this time, a new model does as well as the starter")
    return tuned, (
        f"It starts from {STARTER}, which knows English (--init-from none starts from nothing)."
    )


def _plan(
    task: Task,
    text: rule.Text,
    step_seconds: Callable[[Task], float],
    processes: int,
    seconds: float,
    on_gpu: bool,
) -> Plan:
    given, began = task.settings, time.monotonic()
    step_limit = math.inf if "max_iters" in given.choose else given.max_iters
    if given.init_from:
        task = task.with_settings(rule.with_tuning_batch(given, text, processes))
        each = step_seconds(task)
    else:
        task, each = _largest_that_fits(task, text, step_seconds, processes, seconds, step_limit)
    if on_gpu and step_limit == math.inf:
        task, each = _filling_a_gpu(task, text, step_seconds, each, seconds)

    useful = rule.most_steps(task.settings, text, task.steps_per_pass)
    most = useful if step_limit == math.inf else given.max_iters
    fitting = (seconds - (time.monotonic() - began)) / each
    steps = int(min(most, max(1, fitting)))
    settings = rule.with_training(task.settings, text, max(1, steps), task.steps_per_pass)
    evaluations = min(200, max(3, steps * each / 15))
    settings = rule.chosen(settings, eval_interval=max(1, math.ceil(steps / evaluations)))
    settings = replace(settings, max_iters=steps, max_minutes=0.0, choose=())
    settings = replace(
        settings,
        pace=even_pace(steps) if given.max_minutes else (),
        warmup_iters=Schedule(settings, RunState("")).warmup_steps,  # cut now, if at all
    )
    passes, seconds = steps / task.steps_per_pass, steps * each / (1 - EVALUATING)
    return Plan(settings, most, useful, task.examples_per_step, passes, seconds)


def _largest_that_fits(
    task: Task,
    text: rule.Text,
    step_seconds: Callable[[Task], float],
    processes: int,
    seconds: float,
    step_limit: float,
) -> tuple[Task, float]:
    """A larger model uses the machine better, so the size that looks best is timed in its turn."""
    given = task.settings
    timings: dict[rule.Size, float] = {}
    size = rule.largest_size(text, min(seconds, FIRST_GUESS) * SLOW_MACHINE, step_limit)
    while size not in timings:
        task = task.with_settings(rule.with_size(given, size, text, processes))
        timings[size] = step_seconds(task)
        step_tokens = task.training_size / task.steps_per_pass
        work = seconds / timings[size] * step_tokens * rule.cost(size, text)
        size = rule.largest_size(text, work, step_limit)
    return task.with_settings(rule.with_size(given, size, text, processes)), timings[size]


def _filling_a_gpu(
    task: Task, text: rule.Text, step_seconds: Callable[[Task], float], each: float, seconds: float
) -> tuple[Task, float]:
    """A GPU that waits for its launches takes a larger batch in about the same time.

    That is only worth having while time, and not text, is what ends the run.
    """
    while "batch_size" in task.settings.choose and task.steps_per_pass > 2 * FEWEST_STEPS_A_PASS:
        if seconds / each >= rule.most_steps(task.settings, text, task.steps_per_pass):
            break
        doubled = task.with_settings(replace(task.settings, batch_size=2 * task.batch_size))
        try:
            slower = step_seconds(doubled)
        except (UserError, torch.OutOfMemoryError):
            break
        if slower > NEARLY_FREE * each:
            break
        task, each = doubled, slower
    return task, each


def _describe(plan: Plan, given: Settings, start: str) -> str:
    settings = plan.settings
    kind, other = READ_AS[settings.task]
    cut = settings.separator or settings.whole_files or settings.answer_after
    hint = f" ({other})" if may_be_list(given) and not cut else ""
    lines = (
        f"Plan    This is {kind}{hint}.",
        start,
        f"{counted(settings.n_layer, 'block')} of width {settings.n_embd}, context "
        f"{settings.block_size}, dropout {settings.dropout:g}, weight decay "
        f"{settings.weight_decay:g}.",
        f"About {counted(settings.max_iters, 'step')} of "
        f"{counted(plan.examples_per_step, 'example')}: "
        f"{plan.passes:.2g} passes over the text, in about {rounded(plan.seconds)}.",
    )
    return "\n        ".join(filter(None, lines))


# Reading the corpus for auto, which takes it as a list or as running text -------------------------

LOOKED_AT, LOOKED_AT_CELLS = 200_000, 200  # characters or records, to tell a list by
FEWEST_WORKS, LONGEST_WORK = 3, 4000  # longer ones, such as chapters, are running text
MOST_LOPSIDED = 10  # of the two sides of pairs, in characters
LARGEST_LIST = 50_000_000  # characters: a list is held in memory, and running text is not


def read_corpus(settings: Settings, known: Vocabulary) -> Task:
    with quiet("chargpt.corpus"):  # the task will give their notices
        datasets = task_class(settings).datasets(settings)  # held, so that no file is parsed again
    if settings.task == "lines":
        with quiet("chargpt.corpus"):
            items = [item for dataset in datasets for item in dataset.items()]
        lengths = [len(item) for item in items]
        whole = 1 + max(lengths, default=0)  # an answer needs all of its question
        context = whole if settings.answer_after else rule.list_context(lengths)
        return load_task(rule.chosen(settings, block_size=context), known)
    task = load_task(replace(settings, block_size=1), known)  # no text is too short for that
    size = task.training_size + task.validation_size
    undecided = may_be_list(settings) and size < LARGEST_LIST
    if undecided and (_holds_works(datasets[0]) or is_list(task.excerpts(LOOKED_AT)[0])):
        with quiet("chargpt.corpus"):  # its notices have been given
            return read_corpus(replace(settings, task="lines"), known)
    share = min(settings.val_fraction, float(f"{rule.MOST_VALIDATION / size:.2g}"))
    return task.with_settings(rule.chosen(settings, block_size=1, val_fraction=max(1e-6, share)))


def may_be_list(settings: Settings) -> bool:
    return "task" in settings.choose and settings.tokenizer == "char"


def _holds_pairs(dataset: Dataset) -> bool:
    """Whether its first file has two columns of text, and nothing says what to make of them."""
    source, reading = dataset.sources[0], dataset.reading
    if reading.wanted or reading.raw:
        return False
    if isinstance(source, RecordSource):
        records = [record for _, record in islice(source.table.records(), LOOKED_AT_CELLS)]
        sizes = sorted(text_sizes(records).values())
        return len(sizes) > 1 and 0 < sizes[-1] <= MOST_LOPSIDED * sizes[-2]
    lines = next(source.chunks(), "").splitlines()[:LOOKED_AT_CELLS]
    return sum("\t" in line.strip() for line in lines) > 0.9 * len(lines)


def _holds_works(dataset: Dataset) -> bool:
    """Whether it is a table whose cells have several lines each, as songs and recipes do."""
    tables = [source for source in dataset.sources if isinstance(source, RecordSource)]
    with quiet("chargpt.corpus"):
        cells = list(
            islice(chain.from_iterable(table.texts() for table in tables), LOOKED_AT_CELLS)
        )
    several_lines = sum("\n" in cell.strip() and len(cell) < LONGEST_WORK for cell in cells)
    return tables == dataset.sources and several_lines > max(FEWEST_WORKS - 1, len(cells) / 2)


# Trying the starter on the user's training text before it is fine-tuned ---------------------------

DRAWN_FROM, TRIED, WINDOW = 2_000_000, 2048, 128  # characters
NO_FIT = "the starter no longer fits model.py"


class Offer(NamedTuple):
    settings: Settings  # the user's, with the starter's model
    familiarity: float  # the share of the text that the starter expected


def try_starter(task: Task) -> Offer | str:
    """Or the reason why this run can't start from it."""
    try:
        starter = load_checkpoint(STARTER_FILE)
    except UserError as error:
        return f"the starter can't be opened ({str(error).splitlines()[0].rstrip('.')})"
    given, theirs = task.settings, starter.settings
    if clashes := _clashes(given, theirs):
        return f"the starter would need another {' and '.join(clashes[:3])}"
    if not (model := _as_it_was_trained(starter)):
        return NO_FIT
    shape = {name: getattr(theirs, name) for name in FIXED_ON_FINE_TUNING}
    left = tuple(name for name in given.choose if name not in (*shape, "init_from"))
    settings = replace(given, **shape, init_from=STARTER, choose=left)
    return Offer(settings, familiarity(model, starter.vocabulary["target"], task))


def _clashes(given: Settings, theirs: Settings) -> list[str]:
    """What the user has set for a new model."""
    set_by_user = [n for n in (*FIXED_ON_FINE_TUNING, "init", "optimizer") if n not in given.choose]
    clashes = [name for name in set_by_user if getattr(given, name) != getattr(theirs, name)]
    if "block_size" not in given.choose and given.block_size > theirs.block_size:
        clashes.append("block_size")
    rates = (name for name in HIGHEST_TUNING_RATES if name not in given.choose)
    return clashes + [name for name in rates if getattr(given, name) > HIGHEST_TUNING_RATES[name]]


def _as_it_was_trained(starter: Checkpoint) -> nn.Module | None:
    try:
        return restore_model(starter)
    except Exception:  # an edit may fail in any way on a shape that it was not written for
        return None


@torch.no_grad()
def familiarity(model: nn.Module, tokenizer: Tokenizer, task: Task) -> float:
    """The share of training characters to which the model gives better than even odds."""
    theirs = np.array([tokenizer.ids.get(t, IGNORE) for t in task.vocabulary["target"].tokens])
    ids = theirs[task.target_ids(DRAWN_FROM)[0]]
    known = ids[ids != IGNORE]  # a character that it has never seen is one that it misses
    if len(known) < max(2, len(ids) / 2):
        return 0.0
    inputs, targets = next_token_batch(list(scoring_windows(known, WINDOW, TRIED)))
    odds = model(inputs).softmax(-1).gather(-1, targets.clamp_min(0)[..., None])[..., 0]
    return (odds[targets != IGNORE] > 0.5).float().mean().item() * len(known) / len(ids)
