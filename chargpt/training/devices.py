"""Choosing a device. `auto` takes a GPU only once it has seen it get a small model right."""

import copy
import logging
import os
import re
import shutil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chargpt.errors import UserError
from chargpt.inference.sanity_checks import fuse_only_if_equal
from chargpt.model import GPT, GPTConfig, KVCache
from chargpt.parity import COARSE_ROUNDING, ROUNDING, mismatch, randomised

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
TRIAL: dict[str, Any] = {"n_layer": 1, "n_head": 2, "n_embd": 128, "vocab_size": 32}
TRIAL_FORMS: list[dict[str, Any]] = [
    {"activation": "swiglu", "ngram_rows": 64},
    {"activation": "gelu", "norm": "layer", "position": "learned", "bias": True, "qk_norm": False},
]
TRIAL_LENGTH = 64


def choose_device(name: str = "auto", dtype: torch.dtype | None = None) -> torch.device:
    """`dtype` is the precision that the device will work in: by default, its fastest."""
    if name != "auto":
        device = _named(name)
        if fault := _too_old(device):
            raise UserError(f"{fault}. Pass --device cpu, or install a torch that is built for it.")
        return device
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if torch.cuda.is_available() and processes > (gpus := torch.cuda.device_count()):
        log.warning(f"Using the CPU: {processes} processes need a GPU each, and there are {gpus}.")
        return CPU
    if fault := _unusable_gpu():
        log.warning(f"Using the CPU. {fault}.")
        return CPU
    mps = torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ
    device = _named("cuda" if torch.cuda.is_available() else "mps" if mps else "cpu")
    if device != CPU and (fault := _too_old(device) or trial_fault(device, dtype)):
        if "WORLD_SIZE" in os.environ:  # the others may have taken their GPUs
            raise UserError(f"{fault}. Pass --device cpu.")
        log.warning(f"Using the CPU. {fault}.")
        return CPU
    return device


def fastest_gpu_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def trial_fault(device: torch.device, dtype: torch.dtype | None = None) -> str | None:
    """What is wrong, if logits or gradients come out otherwise on this device than on the CPU."""
    dtype = dtype or fastest_gpu_dtype(device)
    tolerance = COARSE_ROUNDING.get(dtype, ROUNDING)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for form in TRIAL_FORMS:
            model = randomised(GPT(GPTConfig(**TRIAL, **form, block_size=TRIAL_LENGTH)))
            fuse_only_if_equal(model)  # or an edit to attention would be held against the device
            ids = torch.randint(model.config.vocab_size, (2, TRIAL_LENGTH + 1))
            try:
                results = _results(copy.deepcopy(model).to(device), ids.to(device), dtype)
            except (RuntimeError, TypeError) as error:
                return f"A trial on {device} failed: {str(error).splitlines()[0].rstrip('.')}"
            for result, right in zip(results, _results(model, ids, torch.float32), strict=True):
                if mismatch(result, right, tolerance):
                    return (
                        f"A trial on {device} gave other results than the CPU, through a fault in "
                        f"torch {torch.__version__} or an edit to model.py"
                    )
    return None


def _results(model: GPT, ids: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """What training and sampling compute: logits, gradients, and a step through the cache."""
    with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
        logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    with torch.no_grad():
        model(ids[:, :8], cache := KVCache(TRIAL_LENGTH))
        stepped = model(ids[:, 8:9], cache)
    return [tensor.detach().cpu().float() for tensor in (logits, stepped, *gradients)]


def _named(name: str) -> torch.device:
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name.startswith("cuda") and (fault := _unusable_gpu()):
        raise UserError(f"{fault}, or pass --device cpu.")
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["mps"] if torch.backends.mps.is_available() else []
    if name not in available:
        raise UserError(f"There is no device {name}. Pass --device with: {', '.join(available)}.")
    return torch.device(name)


def _unusable_gpu() -> str | None:
    """Why torch can't use an NVIDIA card that is there, and the cure."""
    if torch.cuda.is_available():
        return None
    if torch.cuda.device_count():  # which counts those whose driver is too old as well
        return (
            "There is a GPU, but this torch can't use it: its driver may be too old for CUDA "
            f"{torch.version.cuda}. Update the driver"
        )
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return (
            "There is an NVIDIA driver, but this torch is built without CUDA. To use the GPU, "
            "install a build from pytorch.org"
        )
    return None


def _too_old(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    built_for = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor >= (oldest := min(map(int, built_for), default=0)):
        return None
    return (
        f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and this "
        f"build of torch needs {oldest / 10:.1f}"
    )
