"""A few of a model's outputs, kept in its checkpoint to tell whether the code has changed since.

The checkpoint format calls them its `witness`.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from chargpt.parity import mismatch
from chargpt.training.evaluation import evaluating

KEPT_OUTPUTS = 64


def take_reference_outputs(model: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    return as_reference_outputs(model.state_dict(), inputs, _outputs(model, inputs))


def as_reference_outputs(
    weights: Mapping[str, Tensor], inputs: Sequence[Tensor], outputs: Tensor
) -> dict[str, Tensor]:
    witness = {f"input{index}": tensor for index, tensor in enumerate(inputs)}
    return witness | {"outputs": _some(outputs), "norms": _norms(weights)}


def disagreement(model: nn.Module, witness: dict[str, Tensor]) -> float:
    """How far the model's outputs are from the stored ones; 0 if that says nothing of the code."""
    norms = _norms(model.state_dict())
    if norms.shape != witness["norms"].shape or not norms.allclose(witness["norms"], rtol=1e-9):
        return 0.0  # a program has changed the weights, as by averaging two checkpoints
    return distance_from(witness, model)


def distance_from(witness: dict[str, Tensor], model: nn.Module) -> float:
    inputs = [witness[name] for name in sorted(witness) if name.startswith("input")]
    return mismatch(_some(_outputs(model, inputs)), witness["outputs"])


def _outputs(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """Always on the CPU and in float32, wherever the model trains."""
    weights = {name: t.cpu() for name, t in (*model.named_parameters(), *model.named_buffers())}
    with evaluating(model), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # an edit may draw random numbers outside training
        return torch.func.functional_call(model, weights, tuple(inputs))


def _some(outputs: Tensor) -> Tensor:
    places = torch.arange(KEPT_OUTPUTS) * (outputs.numel() - 1) // (KEPT_OUTPUTS - 1)
    return outputs.flatten()[places]


def _norms(weights: Mapping[str, Tensor]) -> Tensor:
    in_order = (weight.cpu().double() for _, weight in sorted(weights.items()))
    return torch.stack([w.nan_to_num(math.nan, math.inf, neginf=0).norm() for w in in_order])
