"""Choosing the device and the precision from what the machine has."""

import copy
import ctypes
import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chargpt.cli import counted
from chargpt.errors import UserError
from chargpt.model import GPT, GPTConfig, KVCache
from chargpt.parity import COARSE_ROUNDING, ROUNDING, flaw_in, randomised
from chargpt.shortcuts import fuse_attention
from chargpt.training.cpu_kernels import CpuKernels, onednn_may_use

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Hardware:
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    fast_kernels: bool = True

    def __str__(self) -> str:
        if self.device.type == "cuda":
            detail = f" ({torch.cuda.get_device_name(self.device)})"
        else:
            threads = counted(torch.get_num_threads(), "thread")
            detail = f" ({threads})" if self.device.type == "cpu" else ""
        return f"{self.device}{detail}, {str(self.dtype).removeprefix('torch.')}"

    @contextmanager
    def autocast(self, stored_masks: bool = True) -> Iterator[None]:
        """Mixed precision over float32 weights, and on a CPU the faster kernels."""
        with ExitStack() as stack:
            if self.dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            if self.fast_kernels and self.device.type == "cpu":
                stack.enter_context(CpuKernels(stored_masks))
            yield

    def move(self, batch: Any) -> Any:
        """Send a batch to the device; to a GPU, without waiting for it."""
        if self.device.type == "cuda":
            return map_tensors(
                lambda t: (t.pin_memory() if t.is_cpu else t).to(self.device, non_blocking=True),
                batch,
            )
        return map_tensors(lambda tensor: tensor.to(self.device), batch)


def map_tensors(function: Any, batch: Any) -> Any:
    if isinstance(batch, tuple | list):
        return tuple(map_tensors(function, part) for part in batch)
    if isinstance(batch, dict):
        return {key: map_tensors(function, part) for key, part in batch.items()}
    return function(batch) if isinstance(batch, torch.Tensor) else batch


def choose_hardware(
    device: str = "auto", dtype: str = "auto", fast_kernels: bool = True
) -> Hardware:
    """Pick the device and precision, and set the process up to train there."""
    wanted = None if dtype == "auto" else getattr(torch, dtype)
    chosen = choose_device(device, wanted)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    else:
        keep_freed_memory()
    if chosen.type == "cpu":
        best = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    else:
        best = fastest_gpu_dtype(chosen)
    return Hardware(chosen, wanted or best, fast_kernels)


def cpu_has_bfloat16() -> bool:
    """Whether oneDNN may use bfloat16 instructions. Emulated, it is far slower than float32."""
    allowed = onednn_may_use("BF16", "FP16", "AMX")
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return allowed and native and torch.backends.mkldnn.is_available()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each step would fault them in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 27)


# Choosing a device. `auto` takes a GPU only once it has seen it get a small model right -----------


TRIAL: dict[str, Any] = {"n_layer": 1, "n_head": 2, "n_embd": 128, "vocab_size": 32}
TRIAL_FORMS: list[dict[str, Any]] = [
    {"activation": "swiglu", "ngram_rows": 64, "word_rows": 64, "word_starts": (0, 1, 2, 3)}
    | {"copying": True, "attention_window": 16},
    {"activation": "gelu", "norm": "layer", "position": "learned", "bias": True, "qk_norm": False},
]
TRIAL_LENGTH = 64


def choose_device(name: str = "auto", dtype: torch.dtype | None = None) -> torch.device:
    """`dtype` is the precision that the device will work in: by default, its fastest."""
    # cuDNN plans its attention anew for each length, which takes longer than many steps.
    torch.backends.cuda.enable_cudnn_sdp(False)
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
    for form in TRIAL_FORMS:
        trial = cache(partial(_trial, form))  # built within the check, since an edit may fail there
        on_device = partial(_results, trial, device, dtype)
        on_cpu = partial(_results, trial, CPU, torch.float32)
        with torch.inference_mode(False), torch.enable_grad():
            if flaw := flaw_in(on_device, on_cpu, COARSE_ROUNDING.get(dtype, ROUNDING)):
                return (
                    f"A trial on {device} {flaw}, through a fault in torch {torch.__version__} or "
                    "an edit to model.py"
                )
    return None


def _trial(form: dict[str, Any]) -> tuple[GPT, Tensor]:
    model = randomised(GPT(GPTConfig(**TRIAL, **form, block_size=TRIAL_LENGTH)))
    fuse_attention(model)
    return model, torch.randint(model.config.vocab_size, (2, TRIAL_LENGTH + 1))


def _results(
    trial: Callable[[], tuple[GPT, Tensor]], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """What training and sampling compute: logits, gradients, and a step through the cache."""
    model, ids = trial()
    model, ids = copy.deepcopy(model).to(device), ids.to(device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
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
