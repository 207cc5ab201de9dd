"""The mean loss over held-out batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import nn

from chargpt.corpus.batches import Batch
from chargpt.training.hardware import Hardware
from chargpt.training.losses import Loss, count_targets
from chargpt.training.processes import Group
from chargpt.training.trainer import call


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def mean_loss(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Batch],
    hardware: Hardware | None = None,
    group: Group | None = None,
) -> tuple[float, int]:
    """The loss and the number of targets it is a mean of. Processes share the batches out."""
    hardware, group = hardware or Hardware(next(model.parameters()).device), group or Group()
    total, count = 0.0, 0
    with evaluating(model), hardware.forward_pass():
        for batch in islice(batches, group.rank, None, group.size):
            inputs, targets = hardware.move(batch)
            terms = count_targets(batch[1])
            total += loss(call(model, inputs), targets).item() * terms
            count += terms
    total, everyone = group.total(total, count)
    return total / everyone, int(everyone)
