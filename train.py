"""Train a model: python train.py --config shakespeare

From the top: a batch, its loss, the learning rate, one step, an evaluation, and the loop over them.
Shapes: B batch, T positions, V vocabulary. docs/lesson.md walks through this file.

The package hands this file three things. A `Task` is the text, as ids. A `TrainState` is the GPT
of model.py with its optimizer. A `Training` keeps the time, the log and the checkpoints.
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
from chargpt.tasks.base import Recipe, Task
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
    """The targets are the inputs one place on: "To be" gives the inputs "To b", and "o be".

    The step decides which text comes. While `progress` is low, some presets take shorter windows.
    """
    windows = task.windows(step, progress)  # [B, T + 1]: the ids of B stretches of the text
    inputs, targets = windows[:, :-1], windows[:, 1:]
    # -100 pads the short items of a list. The loss skips it, and as an input it becomes id 0.
    return inputs.clamp_min(0), targets.contiguous()


def get_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy: the mean of -ln(the probability given to the token that came next)."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # [B * T, V] and [B * T]


def get_lr_factor(settings: Settings, warmed_up: float, decayed: float) -> float:
    """The learning rate as a share of its peak. It rises in the warm-up, and falls in the decay.

    `warmed_up` and `decayed` say how far each of those has come, from 0 to 1.
    """
    remaining = 1 - decayed
    if settings.schedule == "cosine":
        remaining = math.cos(decayed * math.pi / 2) ** 2
    return min(warmed_up, settings.min_lr_ratio + (1 - settings.min_lr_ratio) * remaining)


def train_step(state: TrainState, batch: Batch, get_loss: Loss, lr_factor: float) -> Tensor:
    """Predict, measure the error, and move every weight a little against it. Returns the loss."""
    model, optimizer = state.wrapped_model, state.optimizer  # torchrun and --compile wrap it
    optimizer.zero_grad()  # backward() adds to the gradients, so forget the last step's
    losses = []
    for inputs, targets, share in state.micro_batches(batch):  # one, unless gradients accumulate
        with state.autocast(), state.auxiliary_losses() as aux_losses:  # from model.py's add_loss
            logits = model(*inputs)  # [B, T] -> [B, T, V]
            loss = get_loss(logits, targets)
        losses.append(share * loss.detach())
        total = state.scaler.scale(share * (loss + sum(aux_losses)))  # only float16 needs scaling
        total.backward()  # for each weight, how the loss changes with it
    grad_norm = state.unscaled_grad_norm()
    if state.grad_clip:  # so that no one batch does much harm
        torch.nn.utils.clip_grads_with_norm_(state.parameters, state.grad_clip, grad_norm)
    optimizer.step(lr_factor)  # at this share of the peak learning rate
    return torch.stack(losses).sum()


@torch.no_grad()  # nothing is learnt here, so no gradients are needed
def evaluate(state: TrainState, batches: Iterable[Batch], loss_fn: Loss) -> float:
    """The mean loss on text that the model never trains on.

    `loss_fn` is the task's own and not get_loss, so that an edit there changes no measurement.
    """
    model = state.model.eval()  # which turns dropout off
    total, count = 0.0, 0.0
    with state.autocast():
        for inputs, targets, n_tokens in state.evaluation_batches(batches):
            total += n_tokens * loss_fn(model(*inputs), targets).item()
            count += n_tokens
    model.train()
    total, count = state.group.all_reduce_sum(total, count)  # over torchrun's processes, if any
    return total / count


def train(training: Training, recipe: Recipe) -> None:
    """Take step after step, and now and then see how well the model does."""
    task, state, schedule = training.task, training.train_state, training.schedule
    get_batch, get_loss = task.objective(recipe)  # the two above, unless the model is no GPT
    for step in training.steps():  # until the budget is spent, or Ctrl-C
        batch = get_batch(task, step, schedule.progress)
        lr_factor = get_lr_factor(task.settings, schedule.warmed_up, schedule.decayed)
        loss = train_step(state, batch, get_loss, lr_factor)
        training.end_step(loss)
        if training.evaluation_due():
            val_loss = evaluate(state, training.validation_batches(), task.loss)
            training.end_evaluation(val_loss)  # draws a sample, and saves


def run(settings: Settings, **options: Any) -> Path:
    """Train to the end, and return the run's folder. Options include `resume=True`."""
    recipe = Recipe(OPTIMIZERS, get_batch, get_loss, train_step, evaluate)
    with open_run(settings, recipe, **options) as training:  # reads the text, and builds the model
        train(training, recipe)
    return training.folder


if __name__ == "__main__":
    run_script("train", globals())  # chargpt/commands/train.py reads the flags, and calls `run`
