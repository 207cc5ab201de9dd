"""From a checkpoint to a model, which must give the reference logits that the checkpoint holds.

Those are a few of the model's outputs on random inputs. They tell whether model.py has changed.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chargpt.inference.stock import StockGPT
from chargpt.parity import evaluating, mismatch, quick_length, random_ids, seeded, trial_inputs
from chargpt.shortcuts import fuse_attention, fusing_pays
from chargpt.storage.checkpoint import Checkpoint, of_other_code
from chargpt.tasks import TASKS, least_parameters
from chargpt.tasks.base import vocab_size
from chargpt.training.hardware import CPU

KEPT_LOGITS = 64
SMALL_MODEL = 10**7  # parameters: quick to build, and then the weights that differ can be named


def restore_model(checkpoint: Checkpoint, device: torch.device = CPU, check: bool = True) -> Any:
    """The trained model in eval mode, on the CPU but fit to be moved to `device`.

    Without `check`, it is whatever today's model.py makes of the weights.
    """
    settings = checkpoint.settings
    check_sizes(checkpoint, checkpoint.origin or Path("The checkpoint"))
    with torch.random.fork_rng(devices=[]):
        model = TASKS[settings.task].build_model(settings, checkpoint.vocabulary).eval()
    try:
        model.load_state_dict(checkpoint.model)
    except RuntimeError as error:
        detail = textwrap.shorten(str(error), 600, placeholder=" ...")
        problem = f"has weights that don't fit today's model. {detail}"
        raise of_other_code(checkpoint.origin, checkpoint.state, problem) from None
    if fusing_pays(model, device):
        fuse_attention(model)
    reference = reference_of(checkpoint) if check else {}
    untouched = reference and _is_of(reference, model, checkpoint.version)
    if untouched and (distance := distance_from(reference, model)):
        problem = (
            "was saved under another model.py: today's makes other logits of its weights, up "
            f"to {distance:.3g} away."
        )
        raise of_other_code(checkpoint.origin, checkpoint.state, problem, fits=True)
    return model


def check_sizes(checkpoint: Checkpoint, origin: Path) -> None:
    """Refuse settings that would build a far larger model than the file can fill, before it is."""
    claimed = least_parameters(checkpoint.settings, vocab_size(checkpoint.vocabulary))
    held = sum(tensor.numel() for tensor in checkpoint.model.values())
    if claimed > 2 * held + SMALL_MODEL:
        problem = (
            f"claims {claimed:,} parameters but holds {held:,}: it is damaged, or of other code."
        )
        raise of_other_code(origin, checkpoint.state, problem)


def reference_logits(model: nn.Module) -> dict[str, Tensor]:
    """For a checkpoint of this model to hold."""
    inputs = [tensor.cpu() for tensor in trial_inputs(model, quick=True)]
    return _as_reference(model.state_dict(), inputs, _logits(model, inputs))


def with_stock_reference(checkpoint: Checkpoint) -> Checkpoint:
    """For a GPT that came without reference logits: those of the model as it was released."""
    ids = random_ids(vocab_size(checkpoint.vocabulary), quick_length(checkpoint.settings))
    logits = StockGPT(checkpoint.settings, checkpoint.model).logits(ids)
    return replace(checkpoint, reference=_as_reference(checkpoint.model, [ids], logits))


def reference_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    if checkpoint.version == 1:  # which stored none
        with suppress(LookupError, RuntimeError):  # it is no GPT, or an edit gave it other weights
            return with_stock_reference(checkpoint).reference
    return checkpoint.reference


def distance_from(reference: dict[str, Tensor], model: nn.Module) -> float:
    """0 if rounding explains it."""
    inputs = [reference[name] for name in sorted(reference) if name.startswith("input")]
    found = _summaries(_logits(model, inputs))
    return max(mismatch(found[name], reference[name]) for name in found if name in reference)


def _is_of(reference: dict[str, Tensor], model: nn.Module, version: int) -> bool:
    """False if a program has changed the weights since, as by averaging two checkpoints."""
    now, then = _norms(model.state_dict()), reference["norms"]
    if version < 5:  # its migration has put the names in another order
        now, then = now.sort().values, then.sort().values
    return now.shape == then.shape and now.allclose(then, rtol=1e-9)


def _as_reference(
    weights: Mapping[str, Tensor], inputs: Sequence[Tensor], logits: Tensor
) -> dict[str, Tensor]:
    named = {f"input{index}": tensor for index, tensor in enumerate(inputs)}
    return named | _summaries(logits) | {"norms": _norms(weights)}


def _summaries(logits: Tensor) -> dict[str, Tensor]:
    """The Copier changes only a few logits at a position, which the first would miss."""
    return {"outputs": _some(logits), "ranges": _some(logits.amax(-1) - logits.amin(-1))}


def _logits(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """Always on the CPU and in float32, wherever the model trains."""
    weights = {name: t.cpu() for name, t in (*model.named_parameters(), *model.named_buffers())}
    with evaluating(model), torch.autocast("cpu", enabled=False):
        return seeded(lambda: torch.func.functional_call(model, weights, tuple(inputs)))


def _some(logits: Tensor) -> Tensor:
    places = torch.arange(KEPT_LOGITS) * (logits.numel() - 1) // (KEPT_LOGITS - 1)
    return logits.flatten()[places]


def _norms(weights: Mapping[str, Tensor]) -> Tensor:
    in_order = (weight.cpu().double() for _, weight in sorted(weights.items()))
    return torch.stack([w.nan_to_num(math.nan, math.inf, neginf=0).norm() for w in in_order])
