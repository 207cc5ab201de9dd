"""The processes that torchrun started, or just this one. Only rank 0 needs the run's folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from chargpt.errors import ChargptError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, *numbers: float) -> list[float]:
        """Each number summed over the processes."""
        return self._reduce(numbers, "SUM")

    def all_reduce_max(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, "MAX")

    def _reduce(self, numbers: tuple[float, ...], operation: str) -> list[float]:
        if self.size == 1:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.float64)  # on the CPU, so no GPU has to wait
        dist.all_reduce(shared, getattr(dist.ReduceOp, operation))
        return shared.tolist()

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Do something once. Every process gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except ChargptError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


@contextmanager
def join_group() -> Iterator[Group]:
    """Inside another such block, it gives the same group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Group()
        return
    if dist.is_initialized():
        yield Group(dist.get_rank(), dist.get_world_size())
        return
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        yield Group(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
