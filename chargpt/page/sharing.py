"""Pages for other people. They hold no path, and no sample unless the corpus is public."""

import logging
import math
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from chargpt.corpus.locations import SHAKESPEARE, TINY_SHAKESPEARE
from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel, ListModel
from chargpt.page.document import page_data, render
from chargpt.page.playground import NO_SUBWORDS, describe_model, sampling_notices
from chargpt.page.run_data import outline_run
from chargpt.settings import FIELDS, Settings
from chargpt.storage.folders import STARTER, STARTER_FILE, run_of
from chargpt.storage.metrics import Record
from chargpt.storage.private import is_bundled
from chargpt.tasks.answers import AnswersTask, question_of
from chargpt.tasks.base import Task

log = logging.getLogger(__name__)

PRIVATE = {"data", "val_data", "init_from", "out_dir", "column", "separator", "template", "name"}
PRIVATE |= {"answer_after"}
TITLE = "A little language model"
PROMPTS, PROMPT_LENGTH = 3, 16
STARTER_PROMPTS = ["Once upon a time", "Sam: What is your favorite movie?", "Scientists have found"]
DRAWS, DRAWN_TOKENS, SHOWN_ITEMS, TEMPERATURE = 4, 300, 8, 0.8


def export_page(lm: LanguageModel, path: Path, title: str = TITLE, public: bool = False) -> None:
    if lm.tokenizer.kind == "bpe":
        log.warning(notice := f"There is no playground. {NO_SUBWORDS}")
        data = page_data(title, shared=True, notices=[notice])
    else:
        data = page_data(title, shared=True, model=describe_model(lm, title))
        for notice in sampling_notices(lm):
            log.warning(notice)
    task = None
    with suppress(UserError):
        task = lm.training_task()
    if run := run_of(lm.path):  # a checkpoint on its own has no story
        with suppress(UserError):
            story: Record = _story(run, public) | {"name": title, "arm": title}
            story["verdict"]["advice"] = ""  # which is for its owner
            knowing_nothing = {"ln(vocab)": math.log(lm.tokenizer.vocab_size)}
            story["baselines"] = story["baselines"] or (task.baselines if task else knowing_nothing)
            data["runs"] = [story]
    examples = _examples(lm, task) if public else {"sample": "", "prompts": []}
    data["welcome"] = {"about": _about(lm, task)} | examples
    write_atomically(path, render(data))


def notebook_page(folder: Path, settings: Settings) -> Record:
    """A notebook is saved with what its cells show, and then sent on."""
    story = _story(folder, is_bundled(settings))
    return page_data(story["name"], status=story["status"], runs=[story])


def _about(lm: LanguageModel, task: Task | None) -> str:
    if set(lm.settings.data) <= {SHAKESPEARE, TINY_SHAKESPEARE} and task:
        source = "Shakespeare's plays"
    elif lm.path == STARTER_FILE:
        source = "English chats, blogs, textbooks, stories and poems"
    elif task:
        source = task.in_words()
    else:
        source = "a list" if isinstance(lm, ListModel) else "a text"
    if lm.settings.init_from:
        first = "other English text" if lm.settings.init_from == STARTER else "other text"
        source = f"{first} first, and then from {source}"
    return (
        "This is a small language model. It writes by guessing, over and over, what comes next. "
        f"It learnt from {source}, and knows nothing else: expect the style, but not much sense."
    )


def _examples(lm: LanguageModel, task: Task | None) -> Record:
    """A sample, and prompts to try."""
    if mark := lm.settings.answer_after:
        items = task.val_items if isinstance(task, AnswersTask) else []
        questions = [question_of(item, mark) for item in items[:PROMPTS]]
        answered = (lm.generate(question, temperature=0, echo=True) for question in questions)
        return {"sample": "\n".join(answered), "prompts": questions}
    if lm.path == STARTER_FILE:  # which has no one voice, so a prompt chooses the kind of text
        story = lm.generate(STARTER_PROMPTS[0], DRAWN_TOKENS, seed=0, echo=True)
        return {"sample": story, "prompts": STARTER_PROMPTS}
    is_list = isinstance(lm, ListModel)
    count = SHOWN_ITEMS if is_list else DRAWS
    texts = lm.samples(count, max_new_tokens=DRAWN_TOKENS, temperature=TEMPERATURE, seed=0)
    if not is_list:
        return {"sample": texts[0].strip(), "prompts": _openings(texts)}
    letters = Counter(text.strip()[0] for text in texts if text.strip())
    prompts = [letter for letter, _ in letters.most_common(PROMPTS)]
    return {"sample": "\n".join(texts)[: 2 * DRAWN_TOKENS], "prompts": prompts}


def _openings(texts: list[str]) -> list[str]:
    """The first few words of some sentences or lines."""
    starts = re.findall(r"(?:^|(?<=[.!?] )|(?<=[\n。！？]))[^\W\d_][^\n]*", "\n".join(texts))
    cut = (re.sub(r" \S*$", "", f"{start} "[:PROMPT_LENGTH]) for start in starts)
    return list(dict.fromkeys(cut))[:PROMPTS]


def _story(folder: Path, public: bool) -> Record:
    run = outline_run(folder)
    settings = {k: v for k, v in run["settings"].items() if k in FIELDS.keys() - PRIVATE}
    return run | {"settings": settings, "samples": run["samples"] if public else []}
