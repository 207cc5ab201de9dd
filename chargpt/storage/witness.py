"""A few of a model's outputs, kept in its checkpoint to tell whether the code has changed since."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chargpt.training.evaluation import evaluating

KEPT_OUTPUTS = 64
TOLERANCE = 1e-3  # as a share of the largest: machines round differently, by far less


def take_witness(model: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    witness = {f"input{index}": tensor for index, tensor in enumerate(inputs)}
    return witness | {"outputs": _some_outputs(model, inputs), "norms": _norms(model)}


def disagreement(model: nn.Module, witness: dict[str, Tensor]) -> float:
    """How far the model's outputs are from the stored ones; 0 if that says nothing of the code."""
    norms = _norms(model)
    if norms.shape != witness["norms"].shape or not norms.allclose(witness["norms"], rtol=1e-9):
        return 0.0  # a program has changed the weights, as by averaging two checkpoints
    inputs = [witness[name] for name in sorted(witness) if name.startswith("input")]
    stored = witness["outputs"]
    distance = (_some_outputs(model, inputs) - stored).abs().max().item()
    return 0.0 if distance <= TOLERANCE * stored.abs().max().item() + 1e-6 else distance


def _some_outputs(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """Always on the CPU and in float32, wherever the model trains."""
    weights = {name: t.cpu() for name, t in (*model.named_parameters(), *model.named_buffers())}
    with evaluating(model), torch.autocast("cpu", enabled=False):
        outputs = torch.func.functional_call(model, weights, tuple(inputs)).flatten()
    return outputs[torch.arange(KEPT_OUTPUTS) * (len(outputs) - 1) // (KEPT_OUTPUTS - 1)]


def _norms(model: nn.Module) -> Tensor:
    weights = sorted(model.state_dict().items())
    return torch.stack([weight.cpu().double().norm() for _, weight in weights])
