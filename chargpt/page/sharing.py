"""The page for other people. It holds no path of this machine and no excerpt of the corpus."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from chargpt.corpus.copying import MOST_CORPUS_TOKENS, CopyFinder
from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel
from chargpt.monitor.metrics import Record
from chargpt.ownership import BEST, LAST, holds_run
from chargpt.page.document import page_data, render
from chargpt.page.playground import NO_SUBWORDS, describe_model, sampling_notices
from chargpt.page.run_data import outline_run
from chargpt.settings import FIELDS

log = logging.getLogger(__name__)

HIDDEN = "░"
PRIVATE = {"data", "val_data", "init_from", "out_dir", "column", "separator", "template", "name"}


def export_page(lm: LanguageModel, path: Path) -> None:
    in_a_run = lm.path.name in (BEST, LAST) and holds_run(lm.path.parent)
    name = lm.path.resolve().parent.name if in_a_run else lm.path.stem
    if lm.tokenizer.kind == "bpe":
        log.warning(notice := f"There is no playground. {NO_SUBWORDS}")
        data = page_data(name, shared=True, notices=[notice])
    else:
        data = page_data(name, shared=True, model=describe_model(lm, name))
        for notice in sampling_notices(lm):
            log.warning(notice)
    with suppress(UserError):  # a checkpoint on its own has no story
        data["runs"] = [_story(lm)] if in_a_run else []
    if any(HIDDEN in text for run in data["runs"] for _, text in run["samples"]):
        data["runs"][0]["note"] = f"in the samples, {HIDDEN} hides what repeats the training text."
    write_atomically(path, render(data))


def _story(lm: LanguageModel) -> Record:
    run = outline_run(lm.path.parent)
    run["settings"] = {k: v for k, v in run["settings"].items() if k in FIELDS.keys() - PRIVATE}
    samples, run["samples"] = run["samples"], []  # until they have been checked for copies
    run["baselines"] = {"ln(vocab)": float(np.log(lm.tokenizer.vocab_size))}
    with suppress(UserError):
        task = lm.training_task()
        run["baselines"] = task.baselines
        searchable = task.training_size + task.validation_size <= MOST_CORPUS_TOKENS
        if searchable and not lm.settings.init_from:  # which may quote its first corpus too
            texts = _without_copies([text for _, text in samples], task.copy_finder(held_out=True))
            run["samples"] = [(step, text) for (step, _), text in zip(samples, texts, strict=True)]
    return run


def _without_copies(texts: list[str], finder: CopyFinder) -> list[str]:
    """A model of a small text learns stretches of it by heart, and its samples quote them."""
    return [
        "".join(HIDDEN if hide and c != "\n" else c for c, hide in zip(text, mask, strict=True))
        for text, mask in zip(texts, finder.copied(texts), strict=True)
    ]
