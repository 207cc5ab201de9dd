"""The model of a run, with its optimizer, on its hardware."""

import logging
import math
import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from chargpt.cli import quiet
from chargpt.corpus.tokenizers import MULTILINE_EOS
from chargpt.errors import UserError
from chargpt.limits import MEGABYTE
from chargpt.ownership import BEST, LAST
from chargpt.run.progress import StepTimer
from chargpt.settings import Settings, declared
from chargpt.shortcuts import fuse_attention, fusing_pays
from chargpt.storage.checkpoint import Checkpoint
from chargpt.tasks import least_parameters
from chargpt.tasks.base import Recipe, Task
from chargpt.training.hardware import Hardware
from chargpt.training.machine import memory_size
from chargpt.training.optimizers import choose_optimizer, table_decay
from chargpt.training.processes import Group
from chargpt.training.train_state import TrainState

log = logging.getLogger(__name__)


TIMED_SECONDS, TIMED_STEPS = 0.25, 3
FIRST_TOKEN_ROWS = {"embedding.tokens.weight": 0, "head.weight": 0, "words.starts": 1}
SLOW_STEP = 1.5  # seconds: two such steps are enough to time
UNFUSED = (
    "Attention in model.py has been edited to differ from fused_attention, so this run takes the "
    "plain form. That is slower on a GPU, and needs more memory on a long context."
)


def build_train_state(
    task: Task, recipe: Recipe, hardware: Hardware, group: Group, parent: Checkpoint | None = None
) -> TrainState:
    """It starts from the weights of `parent`, if there is one."""
    settings = task.settings
    check_memory(task, hardware, group.size)
    torch.manual_seed(settings.seed)
    model = task.build_model(settings, task.vocabulary)
    inherited = _weights_for(task, parent) if parent else {}
    if inherited:
        _inherit_weights(model, inherited)
    if _trains_a_part(settings):  # the gradients then stop there
        grown = inherited and len(inherited["embedding.tokens.weight"]) < task.vocab_size
        if grown or not settings.init_from:
            raise UserError(
                "--tuned-blocks is for fine-tuning a model that knows all the text's characters. "
                "Pass --tuned-blocks 0."
            )
        model.requires_grad_(False)
        for block in list(model.get_submodule("blocks").children())[-settings.tuned_blocks :]:
            block.requires_grad_(True)
    pays = fusing_pays(model, hardware.device)
    if pays and not fuse_attention(model, to_train=True):
        log.warning(UNFUSED)
    make_optimizer = choose_optimizer(settings.optimizer, recipe.optimizers)
    run_length = settings.max_iters, task.steps_per_pass
    decay = settings.ngram_weight_decay
    decay += table_decay(settings.ngram_fade, settings.learning_rate, *run_length)
    rates = replace(settings, ngram_weight_decay=min(decay, declared("ngram_weight_decay")["high"]))
    optimizer = make_optimizer(model.to(hardware.device), rates, hardware.dtype)
    accumulation = settings.gradient_accumulation_steps
    return TrainState(model, optimizer, settings.grad_clip, accumulation, hardware, group)


def _weights_for(task: Task, parent: Checkpoint) -> dict[str, Tensor]:
    """Without the rows of the parent's EOS, if the task has dropped it and may reuse its id."""
    theirs, ours = parent.vocabulary.get("target"), task.vocabulary.get("target")
    weights = dict(parent.model)
    eos = theirs.ids.get(MULTILINE_EOS) if theirs else None
    if ours and eos is not None and ours.ids.get(MULTILINE_EOS) != eos:
        for name in weights.keys() & FIRST_TOKEN_ROWS:
            row = FIRST_TOKEN_ROWS[name] + eos
            weights[name] = torch.cat((weights[name][:row], weights[name][row + 1 :]))
    return weights


@torch.no_grad()
def _inherit_weights(model: nn.Module, inherited: dict[str, Tensor]) -> None:
    """Tables may have more rows now, for new tokens or a longer context."""
    head = "head.weight" if "head.weight" in inherited else "embedding.tokens.weight"
    for name, weight in model.state_dict().items():
        old = inherited[name]
        if name == head:  # a new token gets the mean logit: a fresh row would make it too likely
            weight[:] = old.mean(0)
        rows = ... if weight.shape == old.shape else slice(min(len(weight), len(old)))
        weight[rows] = old[rows]


def time_a_step(task: Task, recipe: Recipe, hardware: Hardware, processes: int = 1) -> float:
    """In seconds, late in a run. It is train.py's own step, on a model that is thrown away."""
    task = task.with_settings(replace(task.settings, choose=()))  # which checks what the user gave
    with quiet():  # the run itself will give any notice
        train_state = build_train_state(task, recipe, hardware, Group())
    (get_batch, get_loss), timer = task.objective(recipe), StepTimer()
    while not (timer.has_timed(TIMED_STEPS, TIMED_SECONDS) or timer.has_timed(2, 2 * SLOW_STEP)):
        began = time.monotonic()
        batch = get_batch(task, 0, 1.0)  # always one: a new shape is slow, the first time only
        recipe.train_step(train_state, batch, get_loss, 1.0).item()  # which waits for a GPU
        timer.add(time.monotonic() - began)
    return timer.usual() / processes


# Refusing, before anything is allocated, a run that can't fit in memory or on the disk ------------

GIGABYTE = 1e9


def check_memory(task: Task, hardware: Hardware, processes: int) -> None:
    settings, vocab_size, length = task.settings, task.vocab_size, task.longest
    parameters = least_parameters(settings, vocab_size)
    # Each is a float32, and one that is trained has a gradient and two optimizer moments too.
    trained = _trained_parameters(settings, parameters)
    weights = 4 * parameters + 12 * trained
    if hardware.device.type == "cpu":  # a save makes two copies of all but the gradients
        weights += 2 * (4 * parameters + 8 * trained)
        weights += 8 * parameters * bool(settings.init_from)  # loading a parent makes two more
    blocks = settings.tuned_blocks if _trains_a_part(settings) else settings.n_layer
    per_position = blocks * (10 * settings.n_embd + 2 * settings.hidden_dim)
    per_position += 3 * vocab_size
    positions = math.ceil(task.batch_size / processes) * length
    activations = positions * per_position * hardware.dtype.itemsize
    batch = 24 * task.examples_per_step * length  # int64 ids, inputs and targets
    available = _memory_size(hardware.device)
    if weights + activations + batch > available:
        smaller = "Lower --n-embd, --n-layer or --ffn-dim."
        if settings.init_from:
            smaller = "Train fewer blocks, with --tuned-blocks, or start from a smaller model."
        cure = (
            smaller
            if weights > activations + batch
            else "Lower --block-size, or --batch-size with more --gradient-accumulation-steps."
        )
        raise UserError(
            f"This run needs at least {(weights + activations + batch) / GIGABYTE:,.1f} GB of "
            f"memory ({weights / GIGABYTE:,.1f} for {parameters:,} parameters, "
            f"{(activations + batch) / GIGABYTE:,.1f} for a batch), and {hardware.device} has "
            f"{available / GIGABYTE:,.1f} GB. {cure}"
        )


def _memory_size(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory_size()


def check_disk(task: Task, folder: Path) -> None:
    """A run keeps its best and its last checkpoint, and writes a new one beside the old."""
    parameters = least_parameters(task.settings, task.vocab_size)
    best = 4 * parameters
    last = best + 8 * _trained_parameters(task.settings, parameters)
    saved = sum(path.stat().st_size for path in (folder / BEST, folder / LAST) if path.is_file())
    needed, free = best + 2 * last - saved, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"This run's checkpoints need {needed / MEGABYTE:,.0f} MB, and the disk of {folder} "
            f"has {free / MEGABYTE:,.0f} MB free. Free some space, or pass another --out-dir."
        )


def _trains_a_part(settings: Settings) -> bool:
    return 0 < settings.tuned_blocks < settings.n_layer


def _trained_parameters(settings: Settings, parameters: int) -> int:
    if not _trains_a_part(settings):
        return parameters
    return least_parameters(replace(settings, n_layer=settings.tuned_blocks), vocab_size=1)
