"""Looking into a model: where it attends, whether it cheats, and what its samples are worth."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chargpt import parity
from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.errors import EditedModelError
from chargpt.model import GPT, Attention
from chargpt.shortcuts import attending_at_once, cache_agrees, lean_twin

CHEATING = (
    "Warning: this model can cheat, because {cause}. Without the causal mask, a position can read "
    "the very token that it is asked to predict. The loss then collapses, and means nothing. In "
    "sampling there is no next token to read, so samples are noise."
)
WRONG_CACHE = (
    "This model gives other logits through the KV cache than without it, so it is sampled as with "
    "--cache false, which is slower. Some layer of model.py reads earlier positions that the cache "
    "does not keep, or takes the first position of a pass for the first of the text."
)
RANDOM = (
    "Warning: this model gives other logits each time that it reads the same text, so its scores "
    "and samples carry noise. Does an edit to model.py call F.dropout without `training=`?"
)


@torch.no_grad()
def sampling_flaw(model: nn.Module, cache: bool = True) -> str | None:
    """What someone who samples from this model should know, if anything."""
    if isinstance(model, GPT | EncoderDecoder) and not model.config.causal:
        return CHEATING.format(cause="of --causal false")
    if not isinstance(model, GPT):
        return None
    if sees_the_future(model):
        return CHEATING.format(cause="an edit to model.py lets it see the future")
    (ids,) = parity.trial_inputs(model, quick=True)
    first, second = (parity.seeded(partial(model, ids), seed) for seed in (0, 1))
    if parity.mismatch(first, second, parity.rounding_of(first)):
        return RANDOM
    return WRONG_CACHE if cache and not cache_agrees(model, lean_twin(model), ids) else None


@torch.no_grad()
def sees_the_future(model: nn.Module) -> bool:
    """Whether a model in eval mode can read the tokens that it is asked to predict."""
    if not isinstance(model, GPT | EncoderDecoder):
        return False
    *source, ids = parity.trial_inputs(model, quick=True)
    logits, length = parity.seeded(partial(model, *source, ids)), ids.size(1)
    # An edit that mixes positions in groups leaks nothing across a cut between two groups.
    for cut in {length // 2 | 1, length - 1} - {0, length}:
        other_ids = parity.changed_from(ids, cut, model.config.vocab_size)
        changed = parity.seeded(partial(model, *source, other_ids))
        if parity.mismatch(changed[:, :cut], logits[:, :cut], parity.rounding_of(logits)):
            return True
    return not model.config.causal


@torch.no_grad()
def attention_of(model: nn.Module, *inputs: Tensor) -> dict[str, Tensor]:
    """The weights [H, T, S] that each attention layer uses on one example, by the layer's name."""
    found: dict[str, Tensor] = {}

    def observed(
        name: str, attend: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
    ) -> Tensor:
        mixed, one_hot = attend(query, key, value, *rest), torch.eye(key.size(2)).to(key)
        # Given one-hot values, a query fetches its own weights.
        with suppress(RuntimeError, ValueError):
            weights = attend(query, key, one_hot.expand(*key.shape[:2], -1, -1), *rest)
            fetched = weights @ value
            if not parity.mismatch(fetched, mixed, parity.rounding_of(mixed)):
                found[name] = weights[0].cpu().float()
                return mixed
        raise EditedModelError(
            "After the edit to Attention.attend in model.py, its result is no weighted sum of the "
            "values, so there are no weights to show."
        )

    with attending_at_once(model), ExitStack() as undo:
        for name, layer in model.named_modules():
            if isinstance(layer, Attention):
                fused = {"attend": layer.attend} if "attend" in vars(layer) else {}
                undo.callback(vars(layer).update, fused)
                undo.callback(vars(layer).pop, "attend")
                vars(layer)["attend"] = partial(observed, name, layer.attend)
        model(*(tensor.to(next(model.parameters()).device) for tensor in inputs))
    return found
