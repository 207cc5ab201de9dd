"""The architectures' symmetries, measured beside controls that must break them."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from chargpt.architectures.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from chargpt.architectures.pointwise import POOLINGS, SetModel, TokenTransformer
from chargpt.model import GPT, GPTConfig, KVCache
from chargpt.parity import changed_from, defect, randomised, through_cache

log = logging.getLogger(__name__)

HOLDS_UNDER, BREAKS_OVER = 1e-5, 1e-3
POINT_COUNTS = (3, 8, 21)
# Each is in_dim, hidden, out_dim, heads and layers.
POINT_SHAPES = ((2, 16, 3, 2, 1), (3, 24, 1, 3, 2), (7, 32, 5, 4, 2))
CONTROL = "control: "
Defects = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Result:
    name: str
    defect: float  # the worst case: an identity's largest, a control's smallest

    @property
    def control(self) -> bool:
        return self.name.startswith(CONTROL)

    @property
    def passed(self) -> bool:
        return self.defect > BREAKS_OVER if self.control else self.defect < HOLDS_UNDER

    @property
    def verdict(self) -> str:
        if self.control:
            return "breaks, as it must" if self.passed else "FAILS to break"
        return "holds" if self.passed else "FAILS"


def _point_inputs(model: TokenTransformer, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points, a valid mask that a permutation must change, and that permutation."""
    weight = model.projection.weight
    order = torch.randperm(count)
    cycle = torch.empty_like(order).scatter(0, order, order.roll(1))  # leaves no point in place
    valid = torch.rand(3, count) < 0.6
    valid[:, 0], valid[:, 1] = True, False
    return torch.randn(3, count, weight.size(1), dtype=weight.dtype), valid, cycle


def _padded(x: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid[..., None], x, 1e4 * torch.randn_like(x))


def point_defects(model: TokenTransformer, count: int) -> Defects:
    x, valid, p = _point_inputs(model, count)
    where = torch.randn(3, count, model.config.n_embd, dtype=x.dtype)
    relation = (torch.rand(count, count) < 0.5).fill_diagonal_(False)
    relation[0] = torch.arange(count) > 0  # so that the rows can't all be alike

    def moved(before: dict[str, Tensor], after: dict[str, Tensor]) -> float:
        return defect(model(x, **before)[:, p], model(x[:, p], **after))

    yield "permuting points permutes outputs", moved({}, {})
    for name, key, mask, together, control, apart in (
        ("their positions", "positions", where, where[:, p], "positions stay fixed", where),
        ("both axes of the relation mask", "relation_mask", relation, relation[p][:, p],
         "only one axis of the relation mask moves", relation[p]),
        ("the valid mask", "valid", valid, valid[:, p], "the valid mask is left behind", valid),
    ):  # fmt: skip
        yield f"...and so with {name}", moved({key: mask}, {key: together})
        yield f"{CONTROL}points move but {control}", moved({key: mask}, {key: apart})
    longer = torch.cat((valid, torch.zeros_like(valid)), dim=1)
    padded = model(_padded(x.repeat(1, 2, 1), longer), longer)[:, :count]
    yield "large random padding changes nothing", defect(model(x, valid), padded)


def pooling_defects(model: SetModel, count: int) -> Defects:
    x, valid, p = _point_inputs(model, count)
    yield (
        f"{model.pooling} pooling ignores order and padding",
        defect(model(x, valid), model(_padded(x, valid)[:, p], valid[:, p])),
    )


def causal_defects(name: str, forward: Any, vocab_size: int, length: int) -> Defects:
    ids = torch.randint(vocab_size, (2, length))
    for cut in {1, length // 2, length - 1} - {0, length}:
        before, after = forward(ids), forward(changed_from(ids, cut, vocab_size))
        yield f"the {name} can't see the future", defect(before[:, :cut], after[:, :cut])
        yield f"{CONTROL}the {name} sees its changed input", defect(before[:, cut:], after[:, cut:])


def cache_defects(name: str, forward: Any, vocab_size: int, length: int) -> Defects:
    ids = torch.randint(vocab_size, (2, length))
    if length > 1:
        try:
            distance = defect(through_cache(forward, ids), forward(ids))
        except RuntimeError:  # an edit's shapes don't fit with those of the cache
            distance = math.inf
        yield f"the {name}'s cached and uncached logits agree", distance


def model_defects(model: nn.Module) -> Defects:
    if isinstance(model, TokenTransformer):
        measure: Any = pooling_defects if isinstance(model, SetModel) else point_defects
        for count in POINT_COUNTS:
            yield from measure(model, count)
        return
    assert isinstance(model, GPT | EncoderDecoder)
    length, vocab_size = min(24, model.config.block_size), model.config.vocab_size
    if isinstance(model, GPT):
        yield from causal_defects("GPT", model, vocab_size, length)
        yield from cache_defects("GPT", model, vocab_size, length)
        return
    source = torch.randint(model.config.source_vocab_size, (2, length))
    memory = model.encode(source)

    def decode(ids: Tensor, cache: KVCache | None = None) -> Tensor:
        return model.decode(ids, memory, cache=cache)

    yield from causal_defects("decoder", decode, vocab_size, length)
    yield from cache_defects("decoder", decode, vocab_size, length)
    target, real = torch.randint(vocab_size, (2, length)), length // 2
    alone, valid = model(source[:, :real], target), (torch.arange(length) < real).expand(2, -1)
    yield "source padding changes nothing", defect(alone, model(source, target, valid))
    yield f"{CONTROL}source padding is not masked", defect(alone, model(source, target))


def random_models() -> Iterator[nn.Module]:
    for shape in POINT_SHAPES:
        yield TokenTransformer(*shape)
    for shape, pooling in product(POINT_SHAPES, POOLINGS):
        yield SetModel(*shape, pooling=pooling)  # type: ignore[arg-type]
    textbook = {"norm": "layer", "bias": True, "qk_norm": False, "token_shift": False}
    forms: list[dict[str, Any]] = [
        {"n_embd": 32, "activation": "swiglu"},
        {"n_embd": 16, "position": "learned", **textbook},
        {"n_embd": 24, "position": "sinusoidal", **textbook},
    ]
    for form in forms:
        yield GPT(GPTConfig(vocab_size=11, n_layer=2, **form))
    for form, pre_norm in product(forms, (False, True)):
        yield EncoderDecoder(
            EncoderDecoderConfig(
                source_vocab_size=9, vocab_size=11, n_layer=2, pre_norm=pre_norm, **form
            )
        )


@torch.no_grad()
def run_checks(trained: nn.Module | None = None) -> list[Result]:
    defects: dict[str, list[float]] = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        # A trained model's logits are large enough for float32 rounding to near the limit.
        for model in [trained.double()] if trained else map(randomised, random_models()):
            for name, value in model_defects(model):
                defects.setdefault(name, []).append(value)
    results = []
    for name, values in defects.items():
        worst = torch.amin if name.startswith(CONTROL) else torch.amax  # these pass a NaN on
        results.append(Result(name, worst(torch.tensor(values)).item()))
    return sorted(results, key=lambda result: result.control)
