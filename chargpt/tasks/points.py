"""A toy task for the pointwise Transformer: each point minus the mean of its set."""

import math
from collections.abc import Iterator
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from chargpt.architectures.pointwise import TokenTransformer
from chargpt.corpus.batches import Batch
from chargpt.corpus.tokenizers import Vocabulary
from chargpt.model import LayerConfig
from chargpt.settings import Settings
from chargpt.tasks.base import GetBatch, Recipe, Task
from chargpt.training.train_state import Loss

DIMENSIONS = 3
VALIDATION_BATCHES, VALIDATION_SETS = 4, 256
NOT_SHARED = {"n_embd", "n_head", "n_layer", "token_shift"}  # which TokenTransformer sets itself


class PointsTask(Task):
    """Sets have 1 to block_size points. Padding's targets are NaN, which the loss leaves out."""

    unit, has_tokens = "sets", False

    def __init__(self, settings: Settings, known: Vocabulary) -> None:
        super().__init__(settings, known)
        self.vocabulary, self.fingerprint, self.longest = {}, "points", settings.block_size
        self.validation_size = VALIDATION_BATCHES * VALIDATION_SETS
        self.summary = f"sets of 1 to {settings.block_size} points in {DIMENSIONS} dimensions"

    def objective(self, recipe: Recipe) -> tuple[GetBatch, Loss]:
        return lambda _, step, __: self.batch(step), self.loss

    def batch(self, step: int) -> Batch:
        return self._sets(self.examples_per_step, [1, self.settings.seed, step])

    def validation(self, most: int = 0) -> Iterator[Batch]:
        count = min(VALIDATION_BATCHES, math.ceil(most / VALIDATION_SETS) or VALIDATION_BATCHES)
        return (self._sets(VALIDATION_SETS, [0, index]) for index in range(count))

    def real_positions(self, batch: Batch, layer: str) -> Tensor:
        return batch[0][1]

    @staticmethod
    def build_model(settings: Settings, vocabulary: Vocabulary) -> TokenTransformer:
        shared = {field.name for field in fields(LayerConfig)} - NOT_SHARED
        return TokenTransformer(
            DIMENSIONS,
            settings.n_embd,
            DIMENSIONS,
            settings.n_head,
            settings.n_layer,
            **{name: getattr(settings, name) for name in shared},
        )

    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        """Squared error, averaged over each set's real points and then over the sets."""
        real = ~targets.isnan()
        errors = (outputs.float() - targets.nan_to_num()).square() * real
        return (errors.sum((1, 2)) / real.sum((1, 2))).mean()

    @property
    def baseline(self) -> tuple[str, float]:
        losses = [self.loss(points, targets) for (points, _), targets in self.validation()]
        return "loss of returning each point unchanged", torch.stack(losses).mean().item()

    def _sets(self, count: int, seed: list[int]) -> Batch:
        generator, most = np.random.default_rng(seed), self.settings.block_size
        centres = generator.standard_normal((count, 1, DIMENSIONS))
        points = centres + generator.standard_normal((count, most, DIMENSIONS))
        valid = np.arange(most) < generator.integers(1, most + 1, (count, 1))
        real = np.where(valid[..., None], points, np.nan)
        targets = real - np.nanmean(real, axis=1, keepdims=True)
        inputs = torch.tensor(np.nan_to_num(real)).float(), torch.tensor(valid)
        return inputs, torch.tensor(targets).float()
