"""Per-layer health: dead feed-forward units, negative pre-activations and gradient norms.

A unit fires when its pre-activation (for SwiGLU, its gate's) is positive. That is where every
activation here passes its input on, so "never fires" means the same for all of them.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chargpt.corpus.batches import Batch
from chargpt.model import Block

WATCHED_POSITIONS = 16384  # per layer, from the start of the validation sample
UNITS = "feed_forward.layer.up"  # a block that has been edited to have none is not watched


def blocks_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Block)}


class ActivationMonitor:
    """Rides along with an evaluation, so that it costs no forward pass of its own."""

    def __init__(self, model: nn.Module, real_positions: Callable[[Batch, str], Tensor]) -> None:
        self.blocks, self.real_positions = blocks_of(model), real_positions
        self.peaks: dict[str, Tensor] = {}  # each unit's largest pre-activation
        self.negatives = dict.fromkeys(self.blocks, 0)
        self.positions = dict.fromkeys(self.blocks, 0)

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the batches on, observing the model as it runs on each."""
        for batch in batches:
            hooks = [
                units.register_forward_hook(partial(self._see, name, batch))
                for name, block in self.blocks.items()
                if self.positions[name] < WATCHED_POSITIONS
                if (units := dict(block.named_modules()).get(UNITS)) is not None
            ]
            try:
                yield batch
            finally:
                for hook in hooks:
                    hook.remove()

    def _see(self, name: str, batch: Batch, _module: Any, _inputs: Any, output: Tensor) -> None:
        real = self.real_positions(batch, name)
        if output.shape[:-1] != real.shape:  # an edit shows it only some, as an expert sees them
            return
        values = output.flatten(0, 1) if real.all() else output[real.to(output.device)]
        peak = values.amax(0)
        self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
        self.negatives[name] += int((values < 0).count_nonzero())
        self.positions[name] += len(values)

    def dead_units(self) -> dict[str, Tensor]:
        """For each layer, True at the units that never fired."""
        return {name: peak <= 0 for name, peak in self.peaks.items()}

    def statistics(self) -> dict[str, dict[str, float]]:
        return {
            "dead_units": {
                name: dead.float().mean().item() for name, dead in self.dead_units().items()
            },
            "negative_share": {
                name: self.negatives[name] / (self.positions[name] * len(peak))
                for name, peak in self.peaks.items()
            },
        }


def gradient_norms(model: nn.Module, total_norm: float, clip: float) -> dict[str, float]:
    """Each layer's gradient norm in the latest step, as it was before clipping."""
    unclip = max(1.0, total_norm / clip) if clip else 1.0
    return {
        name: unclip * nn.utils.get_total_norm(grads).item()
        for name, block in blocks_of(model).items()
        if (grads := [p.grad for p in block.parameters() if p.grad is not None])
    }
