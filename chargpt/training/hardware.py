"""Choosing the device and the precision from what the machine has."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from chargpt.errors import UserError
from chargpt.training.cpu_kernels import CpuKernels, onednn_may_use


@dataclass(frozen=True)
class Hardware:
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    dtype: torch.dtype = torch.float32
    fast_kernels: bool = True

    def __str__(self) -> str:
        if self.device.type == "cuda":
            detail = f" ({torch.cuda.get_device_name(self.device)})"
        else:
            detail = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
        return f"{self.device}{detail}, {str(self.dtype).removeprefix('torch.')}"

    @contextmanager
    def forward_pass(self, stored_masks: bool = True) -> Iterator[None]:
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


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        mps = torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["mps"] if torch.backends.mps.is_available() else []
    if name not in available:
        raise UserError(f"There is no device {name}. Pass --device with: {', '.join(available)}.")
    return torch.device(name)


def choose_hardware(
    device: str = "auto", dtype: str = "auto", fast_kernels: bool = True
) -> Hardware:
    """Pick the device and precision, and set the process up to train there."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        torch.set_float32_matmul_precision("high")  # TF32
        best = torch.bfloat16 if torch.cuda.get_device_capability(chosen)[0] >= 8 else torch.float16
    else:
        best = torch.bfloat16 if chosen.type == "cpu" and cpu_has_bfloat16() else torch.float32
        keep_freed_memory()
    return Hardware(chosen, best if dtype == "auto" else getattr(torch, dtype), fast_kernels)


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
