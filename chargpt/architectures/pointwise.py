"""Transformers over sets of points: the same layers, with no notion of order unless given one."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from chargpt.architectures.encoder_decoder import EncoderBlock
from chargpt.model import Context, LayerConfig

POOLINGS = ("sum", "mean", "max")
ORIGINAL: dict[str, Any] = {"activation": "relu", "norm": "layer", "bias": True, "qk_norm": False}


class TokenTransformer(nn.Module):
    """Points [B, N, in_dim] -> [B, N, out_dim], through post-norm blocks.

    Further keyword arguments set fields of `LayerConfig`, such as `activation` or `dropout`.
    """

    def __init__(
        self, in_dim: int, hidden: int, out_dim: int, heads: int, layers: int = 1, **options: Any
    ) -> None:
        super().__init__()
        if min(in_dim, hidden, out_dim, heads, layers) < 1 or hidden % heads:
            raise ValueError(
                f"sizes must be positive, and heads ({heads}) divide hidden ({hidden})"
            )
        self.config = config = LayerConfig(
            n_embd=hidden, n_head=heads, n_layer=layers, token_shift=False, **ORIGINAL | options
        )
        self.projection = nn.Linear(in_dim, hidden)
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(layers))
        self.head = nn.Linear(hidden, out_dim)

    def forward(
        self,
        x: Tensor,
        valid: Tensor | None = None,
        positions: Tensor | None = None,
        relation_mask: Tensor | None = None,
    ) -> Tensor:
        """Outputs are zero at invalid points.

        valid [B, N]: True marks a real point.
        positions [B, N, hidden]: added after the projection.
        relation_mask [N, N]: True at [i, j] forbids point i to attend to point j.
        """
        self._check_shapes(x, valid, positions, relation_mask)
        context = Context(attn_mask=_attn_mask(x, valid, relation_mask))
        if x.is_cpu or not self.training:  # reading a mask would make each step wait for the GPU
            _check_masks(valid, context.attn_mask)
        # Padding is cleared on the way in too: zero weight times NaN or infinity is NaN.
        hidden = self.projection(_zero_invalid(x, valid))
        if positions is not None:
            hidden = hidden + _zero_invalid(positions, valid)
        for block in self.blocks:
            hidden = block(hidden, context)
        return _zero_invalid(self.head(hidden), valid)

    def _check_shapes(
        self, x: Tensor, valid: Tensor | None, positions: Tensor | None, relation: Tensor | None
    ) -> None:
        in_dim, hidden = self.projection.in_features, self.projection.out_features
        if x.ndim != 3 or x.size(2) != in_dim or x.size(1) == 0:
            raise ValueError(f"x must be [B, N, {in_dim}] with N > 0, not {list(x.shape)}")
        batch, points, _ = x.shape
        for name, given, shape in (
            ("valid", valid, (batch, points)),
            ("positions", positions, (batch, points, hidden)),
            ("relation_mask", relation, (points, points)),
        ):
            if given is not None and given.shape != shape:
                raise ValueError(f"{name} must be {list(shape)}, not {list(given.shape)}")
            if given is not None and name != "positions" and given.dtype != torch.bool:
                raise ValueError(f"{name} must be a bool tensor, not {given.dtype}")


class SetModel(TokenTransformer):
    """Points [B, N, in_dim] -> one vector a set, [B, out_dim], pooled over the valid points."""

    def __init__(
        self,
        in_dim: int,
        hidden: int,
        out_dim: int,
        heads: int,
        layers: int = 1,
        pooling: Literal["sum", "mean", "max"] = "mean",
        **options: Any,
    ) -> None:
        super().__init__(in_dim, hidden, out_dim, heads, layers, **options)
        if pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        self.pooling = pooling

    def forward(
        self,
        x: Tensor,
        valid: Tensor | None = None,
        positions: Tensor | None = None,
        relation_mask: Tensor | None = None,
    ) -> Tensor:
        points = super().forward(x, valid, positions, relation_mask)
        if valid is None:
            valid = x.new_ones(x.shape[:2], dtype=torch.bool)
        if self.pooling == "max":
            return points.masked_fill(~valid[..., None], -math.inf).amax(1)
        return points.sum(1) / (valid.sum(1, keepdim=True) if self.pooling == "mean" else 1)


def _zero_invalid(x: Tensor, valid: Tensor | None) -> Tensor:
    return x if valid is None else x.masked_fill(~valid[..., None], 0)


def _attn_mask(x: Tensor, valid: Tensor | None, relation: Tensor | None) -> Tensor | None:
    if valid is None and relation is None:
        return None
    if valid is None:
        valid = x.new_ones(x.shape[:2], dtype=torch.bool)
    attn_mask = ~valid[:, None, :] if relation is None else ~valid[:, None, :] | relation
    # An invalid query may look anywhere, so that its softmax is defined. Its output is dropped.
    return (attn_mask & valid[:, :, None])[:, None]  # [B, 1, N, N]


def _check_masks(valid: Tensor | None, attn_mask: Tensor | None) -> None:
    if valid is not None and (empty := (~valid.any(1)).nonzero().tolist()):
        raise ValueError(f"example {empty[0][0]} has no valid point")
    if attn_mask is not None and (stranded := attn_mask.all(3).nonzero().tolist()):
        example, _, point = stranded[0]
        raise ValueError(f"valid query {point} of example {example} has no permitted key")
