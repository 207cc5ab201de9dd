"""The mean loss over held-out batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chargpt.corpus.batches import IGNORE, Batch
from chargpt.training.hardware import Hardware
from chargpt.training.processes import Group
from chargpt.training.trainer import Loss, call, count_targets


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy in nats of logits [B, T, V], leaving out padding."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE)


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
