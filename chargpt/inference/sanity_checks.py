"""What the shortcuts of training and sampling take for granted, and an edit to model.py can break.

Each is tried against the real model, and gives way to it.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from chargpt import parity
from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.architectures.pointwise import TokenTransformer
from chargpt.inference.fast_path import fast_twin
from chargpt.model import GPT, LONGEST_PLAIN_ATTENTION, Attention, KVCache

MOST_QUERIES = 1024  # in one pass of a trial of plain attention, whose memory is their square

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
UNFUSED = (
    "Attention in model.py has been edited to differ from fused_attention, so this run takes the "
    "plain form. That is slower on a GPU, and needs more memory on a long context."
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
    ids = parity.trial_ids(model)
    if parity.mismatch(
        logits := _seeded(model, ids), _seeded(model, ids, 1), parity.rounding_of(logits)
    ):
        return RANDOM
    return WRONG_CACHE if cache and not cache_agrees(model, fast_twin(model), ids) else None


@torch.no_grad()
def sees_the_future(model: nn.Module) -> bool:
    """Whether a model in eval mode can read the tokens that it is asked to predict."""
    if not isinstance(model, GPT | EncoderDecoder):
        return False
    *source, ids = _trial_inputs(model)
    forward, length = partial(model, *source), ids.size(1)
    logits = _seeded(forward, ids)
    # An edit that mixes positions in groups leaks nothing across a cut between two groups.
    for cut in {length // 2 | 1, length - 1} - {0, length}:
        changed = _seeded(forward, parity.changed_from(ids, cut, model.config.vocab_size))
        if parity.mismatch(changed[:, :cut], logits[:, :cut], parity.rounding_of(logits)):
            return True
    return not model.config.causal


def _seeded(model: Callable[[Tensor], Tensor], ids: Tensor, seed: int = 0) -> Tensor:
    """An edit may draw random numbers outside training too."""
    with torch.random.fork_rng(devices=[]):  # a run reseeds its GPU at every step
        torch.manual_seed(seed)
        return model(ids)


@torch.inference_mode()
def cache_agrees(
    model: nn.Module,
    cached: Callable[[Tensor, KVCache], Tensor],
    ids: Tensor,
    plain: Callable[[Tensor], Tensor] | None = None,
) -> bool:
    """Whether `cached`, given the ids piece by piece, has the logits of the model or of `plain`."""
    with _without_hooks(model):
        logits = (plain or model)(ids)
        try:
            stepwise = parity.through_cache(cached, ids)
        except Exception:  # an edit that knows nothing of the cache can fail in any way
            return False
    return not parity.mismatch(stepwise, logits, parity.rounding_of(logits))


def would_fuse(block_size: int, device: torch.device) -> bool:
    return device.type != "cpu" or block_size > LONGEST_PLAIN_ATTENTION


@torch.no_grad()
def fuse_only_if_equal(model: nn.Module, to_train: bool = False) -> bool:
    """Let a model on the CPU fuse its attention, if that gives the same logits on a whole context.

    Returns whether it may. A model that is yet to be trained is judged with random weights.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        trial = parity.randomised(copy.deepcopy(model)).train() if to_train else model
        inputs, outputs = _trial_inputs(model), []
        for fuse in (False, True):
            _set_fuse(trial, fuse)
            torch.default_generator.manual_seed(0)  # for the same dropout
            with suppress(Exception):  # an edit can fail in any way, and then it runs as written
                outputs.append(_in_bounded_memory(trial, inputs))
    equal = len(outputs) == 2 and not parity.mismatch(outputs[1], outputs[0], parity.FINE_ROUNDING)
    _set_fuse(model, None if equal else False)
    return equal


def _in_bounded_memory(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    if not isinstance(model, GPT) or inputs[0].size(1) <= MOST_QUERIES:
        return model(*inputs)
    cache = KVCache(model.config.block_size)
    return torch.cat([model(ids, cache) for ids in inputs[0].split(MOST_QUERIES, dim=1)], dim=1)


def _set_fuse(model: nn.Module, fuse: bool | None) -> None:
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.fuse = fuse


def _trial_inputs(model: nn.Module) -> tuple[Tensor, ...]:
    if isinstance(model, TokenTransformer):
        return (torch.randn(1, model.config.block_size, model.projection.in_features),)
    ids = parity.trial_ids(model)
    if isinstance(model, EncoderDecoder):
        return ids % model.config.source_vocab_size, ids
    return (ids,)


@contextmanager
def _without_hooks(model: nn.Module) -> Iterator[None]:
    """Someone who watches the model through hooks wants to see their own text, not a trial."""
    hooks = {m: (m._forward_hooks, m._forward_pre_hooks) for m in model.modules()}
    hooked = {module: pair for module, pair in hooks.items() if any(pair)}
    try:
        for module in hooked:
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
        yield
    finally:
        for module, pair in hooked.items():
            module._forward_hooks, module._forward_pre_hooks = pair
