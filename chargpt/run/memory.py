"""Refusing, before anything is allocated, a run that can't fit in memory."""

import math

import psutil
import torch

from chargpt import cgroups
from chargpt.errors import UserError
from chargpt.settings import Settings
from chargpt.tasks import least_parameters
from chargpt.training.hardware import Hardware

GIGABYTE = 1e9


def check_memory(
    settings: Settings, vocab_size: int, length: int, hardware: Hardware, processes: int
) -> None:
    """`length` is the number of positions in the longest example, both sides of a pair."""
    parameters = least_parameters(settings, vocab_size)
    weights = 16 * parameters  # float32 weights, gradients and two optimizer moments
    per_position = settings.n_layer * (10 * settings.n_embd + 2 * settings.hidden_dim)
    per_position += 3 * vocab_size
    positions = math.ceil(settings.batch_size / processes) * length
    activations = positions * per_position * hardware.dtype.itemsize
    batch = 24 * settings.examples_per_step * length  # int64 ids, inputs and targets
    available = _memory_size(hardware.device)
    if weights + activations + batch > available:
        cure = (
            "Lower --n-embd, --n-layer or --ffn-dim."
            if weights > activations + batch
            else "Lower --block-size, or --batch-size with more --gradient-accumulation-steps."
        )
        raise UserError(
            f"This run needs at least {(weights + activations + batch) / GIGABYTE:,.1f} GB of "
            f"memory ({weights / GIGABYTE:,.1f} for {parameters:,} parameters, "
            f"{(activations + batch) / GIGABYTE:,.1f} for a batch), and {hardware.device} has "
            f"{available / GIGABYTE:,.1f} GB. {cure}"
        )


def _memory_size(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()])
