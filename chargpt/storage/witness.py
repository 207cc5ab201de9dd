"""A few of a model's outputs, kept in its checkpoint to tell whether the code has changed since."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chargpt.training.evaluation import evaluating

KEPT_OUTPUTS = 64
TOLERANCE = 1e-3  # as a share of the largest: machines round differently, by far less


def take_witness(model: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    witness = {f"input{index}": tensor.clone() for index, tensor in enumerate(inputs)}
    return witness | {"outputs": _some_outputs(model, inputs)}


def disagreement(model: nn.Module, witness: dict[str, Tensor]) -> float:
    """How far the model's outputs are from the stored ones; 0 if that is only rounding."""
    inputs = [witness[f"input{index}"] for index in range(len(witness) - 1)]
    stored = witness["outputs"]
    distance = (_some_outputs(model, inputs) - stored).abs().max().item()
    return 0.0 if distance <= TOLERANCE * stored.abs().max().item() + 1e-6 else distance


def _some_outputs(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    device, precision = next(model.parameters()).device, torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # a GPU trains with less
    try:
        with evaluating(model):
            outputs = model(*(tensor.to(device) for tensor in inputs)).flatten().cpu()
    finally:
        torch.set_float32_matmul_precision(precision)
    return outputs[torch.arange(KEPT_OUTPUTS) * (len(outputs) - 1) // (KEPT_OUTPUTS - 1)]
