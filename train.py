"""Train a model: python train.py --config shakespeare"""

from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import launch
from chargpt.monitor.progress import Display
from chargpt.released.aliases import retired_names
from chargpt.run.command import read_command
from chargpt.run.start import open_training
from chargpt.run.training import Training
from chargpt.settings import Settings


def train(training: Training) -> None:
    """Predict, measure the error, and move every weight a little against it. Repeat."""
    model, optimizer = training.model, training.optimizer
    for step in training.steps():  # until the budget is spent, or Ctrl-C
        optimizer.zero_grad()  # backward() adds to the gradients, so forget the last step's
        # One batch, unless gradients accumulate over several. For text, the inputs are ids
        # [B, T], and the targets are the same ids one place on.
        for inputs, targets, share in training.batches(step):
            with training.precision():
                logits = model(*inputs)  # [B, T, V]: a score for each token that may come next
                loss = training.loss(logits, targets)  # cross-entropy: -ln(chance of the right one)
            (loss * share).backward()  # for each weight, how the loss changes with it
            training.note_loss(loss)
        training.clip_gradients()  # to a norm of --grad-clip, so that no one batch does much harm
        optimizer.step(training.lr_factor(step))  # the rate warms up, then decays
        training.end_step()  # count it, and log it
        if training.evaluation_due():
            training.evaluate()  # the loss on unseen text, a sample and a save


def run(
    settings: Settings,
    *,
    resume: bool = False,
    overwrite: bool = False,
    display: Display | None = None,
    startup_seconds: float = 0.0,
) -> Path:
    """Train to the end, and return the run's folder."""
    with open_training(settings, resume, overwrite, display, startup_seconds) as training:
        train(training)
    return training.folder


def main(argv: Sequence[str]) -> None:
    settings, options = read_command(__doc__, argv)
    run(settings, **options)


__getattr__ = retired_names("chargpt.train")  # for programs written against earlier releases

if __name__ == "__main__":
    launch(main)
