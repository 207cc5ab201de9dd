"""Whether two ways of running a model give the same logits.

Whatever stands in for model.py (the KV cache, a fused kernel, a GPU, another program's format) is
compared with it here. A list of known differences could not see an edit that is made tomorrow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.architectures.pointwise import TokenTransformer
from chargpt.model import KVCache, LayerConfig

# Tolerances are shares of the largest logit.
ROUNDING = 1e-3  # machines round float32 differently, by far less
FINE_ROUNDING = 5e-5  # between two float32 kernels on one CPU
# A GPU may have been told to use TF32 for float32.
COARSE_ROUNDING = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.1}
QUICK_WORK, SHORTEST_TRIAL = 5e9, 48  # multiplications; and tokens, however large the model

Module = TypeVar("Module", bound=nn.Module)
Result = TypeVar("Result")
Outputs = Callable[[], Sequence[Tensor]]


def defect(a: Tensor, b: Tensor) -> float:
    """The largest absolute difference between two tensors of one shape."""
    if a.shape != b.shape:
        raise ValueError(f"shapes differ: {list(a.shape)} and {list(b.shape)}")
    return (a.detach() - b.detach()).abs().max().item()


def allowance(reference: Tensor, tolerance: float = ROUNDING) -> float:
    """The largest defect that is put down to rounding."""
    return tolerance * _finite(reference).abs().max().item() + 1e-6


def mismatch(result: Tensor, reference: Tensor, tolerance: float = ROUNDING) -> float:
    """The defect between the two, or 0 if rounding explains it."""
    if not torch.equal(result.isfinite(), reference.isfinite()):
        return math.inf
    distance = defect(_finite(result), _finite(reference))
    return distance if distance > allowance(reference, tolerance) else 0.0


def rounding_of(logits: Tensor) -> float:
    """The tolerance that suits their precision and their device."""
    exact = logits.is_cpu and logits.dtype.itemsize >= 4
    return ROUNDING if exact else COARSE_ROUNDING.get(logits.dtype, ROUNDING)


def flaw_in(shortcut: Outputs, plain: Outputs, tolerance: float | None = None) -> str:
    """The one check that a shortcut must pass: nothing, or how it differs from the plain model."""
    try:
        results, references = seeded(shortcut), seeded(plain)
    except Exception as error:  # an edit or a driver can fail in any way
        return f"failed ({str(error).strip().partition(chr(10))[0].rstrip('.')})"
    if len(results) != len(references) or any(
        mismatch(result, reference, tolerance or rounding_of(reference))
        for result, reference in zip(results, references, strict=True)
    ):
        return "gave other results"
    return ""


def reseed(seed: int) -> None:
    """torch.manual_seed takes a millisecond, to leave a note for GPUs that are not in use."""
    for source in (torch.default_generator, *_gpus_in_use()):
        source.manual_seed(seed)


def seeded(compute: Callable[[], Result], seed: int = 0) -> Result:
    """An edit may draw random numbers outside training too. The caller's are left as they were."""
    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        for gpu in _gpus_in_use():
            undo.callback(gpu.set_rng_state, gpu.get_rng_state())
        reseed(seed)
        return compute()


def _gpus_in_use() -> list[Any]:
    has_mps = torch.backends.mps.is_built() and torch.backends.mps.is_available()
    return [torch.cuda] if torch.cuda.is_initialized() else [torch.mps] if has_mps else []


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def random_ids(vocab_size: int, length: int) -> Tensor:
    """[1, T], always the same. A passage comes three times, to give the Copier work."""
    ids = torch.randint(vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    size = length // 6
    for start in (3 * size, 4 * size):
        ids[:, start : start + size] = ids[:, size : 2 * size]
    return ids


def trial_ids(model: Any, most: int | None = None) -> Tensor:
    """An edit may only show far into a text, so there are as many as will be used."""
    length = min(most or model.config.block_size, model.config.block_size)
    return random_ids(model.config.vocab_size, length).to(next(model.parameters()).device)


def quick_length(config: LayerConfig) -> int:
    """The whole context, or in a large model a part: for checks that let no shortcut through."""
    work = config.n_layer * config.n_embd * (4 * config.n_embd + 2 * config.hidden_dim)
    return min(config.block_size, max(SHORTEST_TRIAL, int(QUICK_WORK / work)))


def trial_inputs(model: Any, quick: bool = False) -> tuple[Tensor, ...]:
    """Arguments that fill the model's context, and hold nothing of its data."""
    if isinstance(model, TokenTransformer):
        shape = 1, model.config.block_size, model.projection.in_features
        return (torch.randn(shape, generator=torch.Generator().manual_seed(0)),)
    if isinstance(model, EncoderDecoder):
        return (ids := trial_ids(model)) % model.config.source_vocab_size, ids
    return (trial_ids(model, quick_length(model.config) if quick else None),)


def through_cache(forward: Callable[[Tensor, KVCache], Tensor], ids: Tensor) -> Tensor:
    """The logits of ids [B, T] as sampling gets them: some ids together, some one at a time."""
    length = ids.size(1)
    cache, cuts = KVCache(length), {length // 3, length // 3 + 1, length - 1} - {0, length}
    chunks = ids.tensor_split(sorted(cuts), dim=1)
    return torch.cat([forward(chunk, cache) for chunk in chunks], dim=1)


def changed_from(ids: Tensor, position: int, vocab_size: int) -> Tensor:
    return torch.cat((ids[:, :position], (ids[:, position:] + 1) % vocab_size), dim=1)


@torch.no_grad()
def randomised(model: Module) -> Module:
    """Weights that start at zero would let every check pass, whatever the bug."""
    for parameter in model.parameters():
        width = parameter.size(-1) if parameter.ndim else 1
        parameter.add_(torch.randn_like(parameter) * 0.5 * width**-0.5)
    return model.eval()


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().nan_to_num(0, 0, 0)
