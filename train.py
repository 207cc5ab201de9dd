"""Train a model: python train.py --config shakespeare

From the top: a batch, its loss, the learning rate, one step, an evaluation, and the loop over them.
Shapes: B batch, T positions, V vocabulary. docs/lesson.md walks through this file.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from chargpt.corpus.batches import Batch
from chargpt.run.start import open_run
from chargpt.run.training import Training
from chargpt.settings import Settings
from chargpt.startup import run_script
from chargpt.tasks.base import GetBatch, Recipe, Task
from chargpt.training.optimizers import AdamW, MakeOptimizer, Muon, from_torch
from chargpt.training.train_state import Loss, TrainState

import torch
import torch.nn.functional as F
from torch import Tensor

# Add a line, and its name is a valid --optimizer.
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "muon": Muon,  # for the blocks' matrices, with AdamW for the other weights
    "adamw": AdamW,
    "sgd": from_torch(torch.optim.SGD, momentum=0.9),
}


def get_batch(task: Task, step: int, progress: float) -> Batch:
    """The targets are the inputs one place on: "To be" gives the inputs "To b", and "o be"."""
    windows = task.windows(step, progress)  # [B, T + 1]: the ids of B stretches of the text
    inputs, targets = windows[:, :-1], windows[:, 1:]
    return inputs.clamp_min(0), targets  # padding is -100: the loss skips it, but it is no id


def get_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy: the mean of -ln(the probability given to the token that came next)."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # [B * T, V] and [B * T]


def get_lr_factor(settings: Settings, warmed_up: float, decayed: float) -> float:
    """The learning rate as a share of its peak. It rises in the warm-up, and falls in the decay.

    `warmed_up` and `decayed` say how far each of those has come, from 0 to 1.
    """
    left = math.cos(decayed * math.pi / 2) ** 2 if settings.schedule == "cosine" else 1 - decayed
    return min(warmed_up, settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)


def train_step(state: TrainState, batch: Batch, get_loss: Loss, lr_factor: float) -> Tensor:
    """Predict, measure the error, and move every weight a little against it. Returns the loss."""
    model, optimizer = state.forward, state.optimizer
    optimizer.zero_grad()  # backward() adds to the gradients, so forget the last step's
    losses = []
    for inputs, targets, share in state.micro_batches(batch):  # one, unless gradients accumulate
        with state.autocast(), state.auxiliary_losses() as extras:  # see add_loss in model.py
            logits = model(*inputs)  # [B, T] -> [B, T, V]
            loss = get_loss(logits, targets)
        losses.append(share * loss.detach())
        loss = state.scaler.scale(share * (loss + sum(extras)))  # only float16 needs scaling
        loss.backward()  # for each weight, how the loss changes with it
    grad_norm = state.measure_gradients()
    if state.grad_clip:  # so that no one batch does much harm
        torch.nn.utils.clip_grads_with_norm_(state.parameters, state.grad_clip, grad_norm)
    optimizer.step(lr_factor)
    return torch.stack(losses).sum()


@torch.no_grad()  # nothing is learnt here, so no gradients are needed
def evaluate(state: TrainState, batches: Iterable[Batch], plain_loss: Loss) -> float:
    """The mean loss on text that the model never trains on.

    It does not use get_loss, so that runs can still be compared after an edit to that.
    """
    model = state.model.eval()  # which turns dropout off
    total, count = 0.0, 0.0
    with state.autocast():
        for inputs, targets, tokens in state.evaluation_batches(batches):
            total += tokens * plain_loss(model(*inputs), targets).item()
            count += tokens
    model.train()
    total, count = state.group.total(total, count)  # under torchrun, each process has a part
    return total / count


def train(training: Training, get_batch: GetBatch, get_loss: Loss) -> None:
    """The loop. `training` keeps the time, the log and the checkpoints."""
    task, state, schedule = training.task, training.train_state, training.schedule
    for step in training.steps():  # until the budget is spent, or Ctrl-C
        batch = get_batch(task, step, schedule.progress)
        lr_factor = get_lr_factor(task.settings, schedule.warmed_up, schedule.decayed)
        loss = train_step(state, batch, get_loss, lr_factor)
        training.end_step(loss)
        if training.evaluation_due():
            val_loss = evaluate(state, training.validation_batches(), task.loss)
            training.end_evaluation(val_loss)  # draws a sample, and saves


def run(settings: Settings, **options: Any) -> Path:
    """Train to the end, and return the run's folder. An option is such as `resume=True`."""
    recipe = Recipe(OPTIMIZERS, get_batch, get_loss, train_step, evaluate)
    with open_run(settings, recipe, **options) as training:  # reads the text, and builds the model
        train(training, *training.task.objective(recipe))  # for a GPT: get_batch and get_loss
    return training.folder


if __name__ == "__main__":
    run_script("train")  # chargpt/commands/train.py reads the flags, and calls `run`
