"""The page for other people. It holds no path of this machine and no excerpt of the corpus."""

import logging
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from chargpt.corpus.copying import MOST_CORPUS_TOKENS, CopyFinder
from chargpt.corpus.locations import SHAKESPEARE, TINY_SHAKESPEARE
from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel, ListModel
from chargpt.monitor.metrics import Record
from chargpt.page.document import page_data, render
from chargpt.page.playground import NO_SUBWORDS, describe_model, sampling_notices
from chargpt.page.run_data import outline_run
from chargpt.settings import FIELDS
from chargpt.storage.folders import STARTER, STARTER_FILE, run_of
from chargpt.tasks.base import Task
from chargpt.tasks.lines import LinesTask

log = logging.getLogger(__name__)

HIDDEN = "░"
PRIVATE = {"data", "val_data", "init_from", "out_dir", "column", "separator", "template", "name"}
TITLE = "A little language model"
PROMPTS, PROMPT_LENGTH = 3, 16
DRAWS, DRAWN_TOKENS, SHOWN_ITEMS, TEMPERATURE = 4, 300, 8, 0.8


def export_page(lm: LanguageModel, path: Path, title: str = TITLE) -> None:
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
    finder = task.copy_finder(held_out=True) if task and _can_be_checked(task) else None
    if run := run_of(lm.path):  # a checkpoint on its own has no story
        with suppress(UserError):
            data["runs"] = [_story(lm, run, task, finder) | {"name": title, "arm": title}]
    data["welcome"] = {"about": _about(lm, task)} | _examples(lm, finder)
    write_atomically(path, render(data))


def notebook_page(folder: Path) -> Record:
    return {}


def _can_be_checked(task: Task) -> bool:
    """A fine-tuned model may quote its first corpus too. Only the starter's is public."""
    searchable = task.training_size + task.validation_size <= MOST_CORPUS_TOKENS
    return searchable and task.settings.init_from in ("", STARTER)


def _about(lm: LanguageModel, task: Task | None) -> str:
    if set(lm.settings.data) <= {SHAKESPEARE, TINY_SHAKESPEARE} and task:
        source = "Shakespeare's plays"
    elif isinstance(task, LinesTask):
        source = f"a list of {len(task.train_items):,} items"
    elif lm.path == STARTER_FILE:
        source = "old English books"
    elif task:
        source = f"a text of {round(task.training_size * task.characters_per_token):,} characters"
    else:
        source = "a list" if isinstance(lm, ListModel) else "a text"
    if lm.settings.init_from:
        first = "old English books" if lm.settings.init_from == STARTER else "other text"
        source = f"{first} first, and then from {source}"
    return (
        "This is a small language model. It writes by guessing, over and over, what comes next. "
        f"It learnt from {source}, and knows nothing else: expect the style, but not much sense."
    )


def _examples(lm: LanguageModel, finder: CopyFinder | None) -> Record:
    """A sample, and prompts to try. Both are the model's own words, less what it has copied."""
    is_list = isinstance(lm, ListModel)
    count = DRAWS * SHOWN_ITEMS if is_list else DRAWS
    texts = lm.samples(count, max_new_tokens=DRAWN_TOKENS, temperature=TEMPERATURE, seed=0)
    first = r"^\s*(\S)" if is_list else r"(?:^|[.!?] |\n)([^\W\d_]{1,8})"  # a word is no excerpt
    starts = Counter(start for text in texts for start in re.findall(first, text))
    prompts, sample = [start for start, _ in starts.most_common(PROMPTS)], ""
    if finder:
        texts = sorted(_without_copies(texts, finder), key=lambda text: text.count(HIDDEN))
        new = [text for text in texts if HIDDEN not in text]
        sample = "\n".join(new[:SHOWN_ITEMS])[: 2 * DRAWN_TOKENS] if is_list else texts[0].strip()
        prompts = prompts if is_list else _openings(texts) or prompts
    return {"sample": sample, "prompts": prompts}


def _openings(texts: list[str]) -> list[str]:
    """The first few words of some sentences or lines."""
    starts = re.findall(r"(?:^|(?<=[.!?] )|(?<=[\n。！？]))[^\W\d_][^\n]*", "\n".join(texts))
    cut = (re.sub(r" \S*$", "", f"{start} "[:PROMPT_LENGTH]) for start in starts)
    return list(dict.fromkeys(start for start in cut if HIDDEN not in start))[:PROMPTS]


def _story(lm: LanguageModel, folder: Path, task: Task | None, finder: CopyFinder | None) -> Record:
    run = outline_run(folder)
    run["settings"] = {k: v for k, v in run["settings"].items() if k in FIELDS.keys() - PRIVATE}
    knowing_nothing = {"ln(vocab)": float(np.log(lm.tokenizer.vocab_size))}
    run["baselines"] = run["baselines"] or (task.baselines if task else knowing_nothing)
    steps, texts = [step for step, _ in run["samples"]], [text for _, text in run["samples"]]
    run["samples"] = list(zip(steps, _without_copies(texts, finder), strict=True)) if finder else []
    if any(HIDDEN in text for _, text in run["samples"]):
        run["note"] = f"In the samples, {HIDDEN} hides what repeats the training text."
    return run


def _without_copies(texts: list[str], finder: CopyFinder) -> list[str]:
    """A model of a small text learns stretches of it by heart, and its samples quote them."""
    return [
        "".join(HIDDEN if hide and c != "\n" else c for c, hide in zip(text, mask, strict=True))
        for text, mask in zip(texts, finder.copied(texts), strict=True)
    ]
