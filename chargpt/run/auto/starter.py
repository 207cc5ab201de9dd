"""Trying the starter, or another parent, on the user's training text before it is fine-tuned."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from chargpt.corpus.batches import IGNORE, next_token_batch, scoring_windows
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import UserError
from chargpt.run.auto.rule import FINE_TUNING
from chargpt.run.continuation import FIXED_ON_FINE_TUNING
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint
from chargpt.storage.folders import STARTER, STARTER_FILE
from chargpt.tasks.base import Task

LOOKED_AT, TRIED, WINDOW = 2_000_000, 2048, 128  # characters
RATES = ("learning_rate", "muon_lr_scale", "embedding_lr_scale")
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
    return Offer(settings, familiarity(model, starter.vocabulary["target"], task, WINDOW))


def _clashes(given: Settings, theirs: Settings) -> list[str]:
    """What the user has set for a new model."""
    set_by_user = [n for n in (*FIXED_ON_FINE_TUNING, "init", "optimizer") if n not in given.choose]
    clashes = [name for name in set_by_user if getattr(given, name) != getattr(theirs, name)]
    if "block_size" not in given.choose and given.block_size > theirs.block_size:
        clashes.append("block_size")
    rates = (name for name in RATES if name not in given.choose)
    return clashes + [name for name in rates if getattr(given, name) > FINE_TUNING[name]]


def _as_it_was_trained(starter: Checkpoint) -> nn.Module | None:
    try:
        return starter.build_model()
    except Exception:  # an edit may fail in any way on a shape that it was not written for
        return None


def familiarity_to(parent: Checkpoint, task: Task) -> float:
    """For a parent that the user has named. Subwords are too hard to guess for this scale."""
    if task.settings.tokenizer != "char":
        return 0.0
    model = parent.build_model()
    return familiarity(model, parent.vocabulary["target"], task, parent.settings.block_size)


@torch.no_grad()
def familiarity(model: nn.Module, tokenizer: Tokenizer, task: Task, context: int) -> float:
    """The share of training characters to which the model gives better than even odds."""
    theirs = np.array([tokenizer.ids.get(t, IGNORE) for t in task.vocabulary["target"].tokens])
    ids = theirs[task.target_ids(LOOKED_AT)[0]]
    known = ids[ids != IGNORE]  # a character that it has never seen is one that it misses
    if len(known) < max(2, len(ids) / 2):
        return 0.0
    inputs, targets = next_token_batch(list(scoring_windows(known, min(WINDOW, context), TRIED)))
    odds = model(inputs).softmax(-1).gather(-1, targets.clamp_min(0)[..., None])[..., 0]
    return (odds[targets != IGNORE] > 0.5).float().mean().item() * len(known) / len(ids)
