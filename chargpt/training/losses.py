"""The loss of a model that predicts tokens, and how many terms a mean loss has."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from chargpt.corpus.batches import IGNORE


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy in nats of logits [B, T, V], leaving out padding."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE)


Loss = Callable[[Any, Any], Tensor]


def count_targets(targets: Any) -> int:
    """How many terms a mean loss has: the ids that are not padding, or else the examples."""
    if not isinstance(targets, Tensor):
        return count_targets(next(iter(targets.values() if isinstance(targets, dict) else targets)))
    return len(targets) if targets.is_floating_point() else int((targets != IGNORE).sum())
