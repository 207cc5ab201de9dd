"""Train a model: python train.py --config shakespeare"""

import chargpt  # noqa: F401  # isort: skip (first, for a quiet early Ctrl-C)

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from chargpt.cli import launch
from chargpt.commands.train import read_command
from chargpt.corpus.batches import Batch
from chargpt.model import own_losses
from chargpt.monitor.progress import Display
from chargpt.run.start import open_training
from chargpt.run.training import Training
from chargpt.settings import Settings
from chargpt.training.optimizers import MakeOptimizer, Optimizer, from_torch

# Add a line, and its name is a valid --optimizer.
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "muon": Optimizer,  # Muon for the blocks' matrices, and AdamW for the rest
    "adamw": Optimizer,
    "sgd": from_torch(torch.optim.SGD, momentum=0.9),
}


def train(training: Training) -> None:
    """Predict, measure the error, and move every weight a little against it. Repeat."""
    model, optimizer = training.model, training.optimizer
    for step in training.steps():  # until the budget is spent, or Ctrl-C
        optimizer.zero_grad()  # backward() adds to the gradients, so forget the last step's
        batch = get_batch(training, step)
        for inputs, targets, share in training.pieces(batch):  # one, unless gradients accumulate
            with training.precision(), own_losses() as extras:  # from add_loss in model.py, if any
                logits = model(*inputs)  # a GPT has one input, [B, T]; [B, T, V] comes out
                loss = get_loss(training, logits, targets)
            training.note_loss(loss)
            loss = loss + sum(extras)
            (loss * share).backward()  # for each weight, how the loss changes with it
        training.clip_gradients()  # to a norm of --grad-clip, so that no one batch does much harm
        optimizer.step(training.lr_factor(step))  # the rate warms up, then decays
        training.end_step()  # count it, and log it
        if training.evaluation_due():
            training.evaluate()  # plain cross-entropy on held-out text, a sample and a save


def get_batch(training: Training, step: int) -> Batch:
    """The targets are the inputs one place on: "To be" gives the inputs "To b", and "o be"."""
    if training.settings.task in ("pairs", "points"):  # which are not for a GPT
        return training.batch(step)
    windows = training.windows(step)  # [B, T + 1]: the ids of B stretches of the text
    inputs, targets = windows[:, :-1], windows[:, 1:]
    return inputs, targets


def get_loss(training: Training, logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy: -ln(the chance given to the token that came next), averaged over positions."""
    if training.settings.task == "points":  # which have no tokens
        return training.loss(logits, targets)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # [B * T, V] and [B * T]


def run(
    settings: Settings,
    *,
    resume: bool = False,
    overwrite: bool = False,
    display: Display | None = None,
    startup_seconds: float = 0.0,
    current_code: bool = False,
) -> Path:
    """Train to the end, and return the run's folder."""
    opened = open_training(
        settings, resume, overwrite, display, startup_seconds, OPTIMIZERS, train, current_code
    )
    with opened as training:
        train(training)
    return training.folder


def main(argv: Sequence[str]) -> None:
    settings, options = read_command(__doc__, argv)
    run(settings, **options)


if __name__ == "__main__":
    launch(main)
