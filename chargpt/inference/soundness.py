"""What training and sampling take for granted, and an edit to model.py can break."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.model import (
    GPT,
    LONGEST_PLAIN_ATTENTION,
    Context,
    KVCache,
    attention_mask,
    attention_weights,
    fused_attention,
)

TRIAL_LENGTH = 24
NOTICEABLE = 0.01  # as a share of the largest logit: well above any device's rounding
CHEATING = (
    "Warning: this model can cheat, because {cause}. Without the causal mask, a position can read "
    "the very token that it is asked to predict. The loss then collapses, and means nothing. In "
    "sampling there is no next token to read, so samples are noise."
)
WRONG_CACHE = (
    "Warning: this model gives other logits through the KV cache than without it, so cached "
    "samples are wrong. Some layer reads earlier positions that the cache does not keep. Sample "
    "with --cache false."
)


@torch.no_grad()
def sampling_flaw(model: nn.Module, cache: bool = True) -> str | None:
    """A warning, if this model's samples are not to be trusted."""
    if isinstance(model, GPT | EncoderDecoder) and not model.config.causal:
        return CHEATING.format(cause="of --causal false")
    if not isinstance(model, GPT):
        return None
    ids = _trial_ids(model)
    logits, half = model(ids), (ids.size(1) + 1) // 2
    changed = model(changed_from(ids, half, model.config.vocab_size))
    if _differ(logits[:, :half], changed[:, :half]):
        return CHEATING.format(cause="an edit to model.py lets it see the future")
    return WRONG_CACHE if cache and _differ(logits, through_cache(model, ids)) else None


def attention_flaw(device: torch.device, block_size: int) -> str | None:
    """A warning, if a run would take the fused kernel past an edit to the plain attention."""
    if device.type == "cpu" and block_size <= LONGEST_PLAIN_ATTENTION:
        return None
    shape, context = (3, 1, 2, min(block_size, 256), 8), Context(causal=True)
    query, key, value = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    plain = attention_weights(query, key, attention_mask(query, key, context)) @ value
    if not _differ(plain, fused_attention(query, key, value, context)):
        return None
    return (
        "Warning: attention in model.py has been edited, but this run takes fused_attention, which "
        f"has not. Pass --device cpu and a --block-size up to {LONGEST_PLAIN_ATTENTION}."
    )


def through_cache(forward: Callable[[Tensor, KVCache], Tensor], ids: Tensor) -> Tensor:
    """The logits of ids [B, T] as sampling gets them: some ids together, some one at a time."""
    length = ids.size(1)
    cache, cuts = KVCache(length), {length // 3, length // 3 + 1, length - 1} - {0, length}
    pieces = ids.tensor_split(sorted(cuts), dim=1)
    return torch.cat([forward(piece, cache) for piece in pieces], dim=1)


def changed_from(ids: Tensor, position: int, vocab_size: int) -> Tensor:
    return torch.cat((ids[:, :position], (ids[:, position:] + 1) % vocab_size), dim=1)


def _trial_ids(model: GPT) -> Tensor:
    shape = (2, min(TRIAL_LENGTH, model.config.block_size))
    ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids.to(next(model.parameters()).device)


def _differ(logits: Tensor, others: Tensor) -> bool:
    return bool((logits - others).abs().max() > NOTICEABLE * logits.abs().max())
