"""The model of a run, with its optimizer, on its hardware."""

import logging

import torch

from chargpt.inference.sanity_checks import UNFUSED, fuse_only_if_equal, would_fuse
from chargpt.run import continuation
from chargpt.storage.checkpoint import Checkpoint
from chargpt.tasks.base import Task
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import MakeOptimizer
from chargpt.training.processes import Group
from chargpt.training.trainer import BaseTrainer

log = logging.getLogger(__name__)


def build_trainer(
    task: Task,
    parent: Checkpoint | None,
    hardware: Hardware,
    group: Group,
    make_optimizer: MakeOptimizer,
) -> BaseTrainer:
    settings = task.settings
    torch.manual_seed(settings.seed)
    model = task.build_model(settings, task.vocabulary)
    if parent:
        continuation.inherit_weights(model, parent)
    pays = would_fuse(settings.block_size, hardware.device)
    if pays and not fuse_only_if_equal(model, to_train=True):
        log.warning(UNFUSED)
    optimizer = make_optimizer(model.to(hardware.device), settings, hardware.dtype)
    accumulation = settings.gradient_accumulation_steps
    return BaseTrainer(model, optimizer, settings.grad_clip, accumulation, hardware, group)
