"""For each kind of task: settings to model, loss, batches, validation and samples."""

from contextlib import suppress

from chargpt.corpus.reading import taking_best_guesses
from chargpt.corpus.tokenizers import MULTILINE_EOS, Vocabulary
from chargpt.errors import UserError
from chargpt.migrations.corpora import as_it_began, with_its_own_files
from chargpt.settings import Settings
from chargpt.tasks.answers import AnswersTask
from chargpt.tasks.base import Task
from chargpt.tasks.lines import LinesTask
from chargpt.tasks.pairs import PairsTask
from chargpt.tasks.points import PointsTask
from chargpt.tasks.text import TextTask

TASKS: dict[str, type[Task]] = {
    "text": TextTask,
    "lines": LinesTask,
    "pairs": PairsTask,
    "points": PointsTask,
}


def task_class(settings: Settings) -> type[Task]:
    return as_it_began(AnswersTask if settings.answer_after else TASKS[settings.task], settings)


def load_task(settings: Settings, known: Vocabulary | None = None, fingerprint: str = "") -> Task:
    """Read the data. Tokens in `known` keep their ids, and any others follow them.

    `fingerprint` is that of a stored run's data.
    """
    if not fingerprint:
        return task_class(settings)(settings, _to_inherit(known or {}, settings))

    def load() -> Task:
        # The class is chosen at each call, since it depends on the files that are being skipped.
        return task_class(settings)(settings, known or {})

    # The run may have begun on a guess that would now be refused. Its fingerprint vouches for that.
    with suppress(UserError), taking_best_guesses():
        if (task := with_its_own_files(load, settings, fingerprint)).fingerprint == fingerprint:
            return task
    return with_its_own_files(load, settings, fingerprint)


def _to_inherit(known: Vocabulary, settings: Settings) -> Vocabulary:
    """Running text has no use for a parent's EOS, and a list adds it again if it needs one.

    A list then gives it the next free id, so it is dropped only if that is the id that it had.
    """
    if not (target := known.get("target")):
        return known
    is_last = target.tokens[-1:] == [MULTILINE_EOS]
    if settings.task == "text" or (settings.task == "lines" and is_last):
        return known | {"target": target.without_eos()}
    return known


def least_parameters(settings: Settings, vocab_size: int) -> int:
    """How many parameters the model will have, found without the memory for them."""
    return TASKS[settings.task].least_parameters(settings, vocab_size)
