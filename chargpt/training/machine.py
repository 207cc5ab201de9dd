"""Sharing the cores with other programs.

Between two operations, torch's threads spin while they wait for each other. That is fastest on an
idle machine. On a busy one, a thread spins away its turn while its partner waits for a core. So
they are made to sleep for as long as cores are scarce. Their number stays, and so do the weights.
"""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

THREADS = Path("/proc/self/task")
LOOK_EVERY = 0.1  # seconds
# Time spent waiting for a core, as a share of the clock: sleep from the one, until under the other.
CROWDED, CLEAR = 0.2, 0.1
SMALL_TEAM = 16  # idle threads
OWN_COUNT, OWN_WAITING = (
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"),
)


def keep_to_quota() -> None:
    """A container may see many cores and be paid for few. torch counts those that it sees."""
    usual = {psutil.cpu_count(), psutil.cpu_count(logical=False), _cores()}
    if not any(map(os.environ.get, OWN_COUNT)) and torch.get_num_threads() in usual:
        paid_for = min(cpu_limits(), default=math.inf)
        if paid_for < torch.get_num_threads():
            torch.set_num_threads(max(1, round(paid_for)))


@contextmanager
def sharing_cores() -> Iterator[None]:
    """It does nothing but on Linux, with GNU's OpenMP, and where the user has not chosen."""
    keep_to_quota()
    start_team = None if any(map(os.environ.get, OWN_WAITING)) else _team_starter()
    if not start_team or torch.get_num_threads() == 1:
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(start_team, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(start_team: Callable[[], None], done: threading.Event) -> None:
    """GNU's OpenMP reads its settings once. But it hardly spins while it has more threads than
    cores, and an idle team of them lasts as long as the thread that started it."""
    shares = _waiting_shares(done)

    def hold_a_team() -> None:
        start_team()
        next((share for share in shares if share < CLEAR), None)

    for share in shares:
        if share > CROWDED:
            holder = threading.Thread(target=hold_a_team, daemon=True)
            holder.start()
            holder.join()


def _waiting_shares(done: threading.Event) -> Iterator[float]:
    """Smoothed, so that a moment's crowd or lull changes nothing."""
    before, began, share = _seconds_waited(), time.perf_counter(), 0.0
    while not done.wait(LOOK_EVERY):
        waited, now = _seconds_waited(), time.perf_counter()
        latest = sum(waited[thread] - before.get(thread, 0) for thread in waited) / (now - began)
        before, began, share = waited, now, (2 * share + min(1, latest)) / 3
        yield share


def _seconds_waited() -> dict[str, float]:
    """For a core, by each thread of this process."""
    waited = {}
    for thread in os.listdir(THREADS):
        with suppress(OSError):  # it has ended, or this kernel does not count
            waited[thread] = int((THREADS / thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


def _team_starter() -> Callable[[], None] | None:
    if not THREADS.is_dir():
        return None
    library = ctypes.CDLL(torch._C.__file__)  # its symbols include those of the OpenMP that it uses
    if not hasattr(library, "GOMP_parallel") or hasattr(library, "kmp_set_blocktime"):
        return None
    do_nothing = ctypes.CDLL(None).free  # given a null pointer
    # The team must outnumber the cores in sight, which in a container are all of the host's. Where
    # torch takes few of those, it would be a large team, and a partner seldom lacks a core.
    team = max(2, _cores() - torch.get_num_threads() + 2)
    if team > max(SMALL_TEAM, torch.get_num_threads() + 2):
        return None

    def start_team() -> None:
        # OpenMP aborts the process if a thread can't be made, so as many again are left for others.
        if 2 * team <= min(spare_threads(), default=math.inf):
            library.GOMP_parallel(do_nothing, None, team, 0)

    return start_team


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# The limits that Linux puts on a container or a job, which the machine's own figures miss ---------

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_size() -> int:
    return min([psutil.virtual_memory().total, *memory_limits()])


def memory_limits() -> Iterator[int]:
    """In bytes."""
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # version 2, and version 1
            with suppress(ValueError, OSError):
                yield int((folder / name).read_bytes())


def cpu_limits() -> Iterator[float]:
    """In cores."""
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(ValueError, OSError):  # no limit is spelled "max", or -1
                quota, period = b" ".join((folder / name).read_bytes() for name in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def spare_threads() -> Iterator[int]:
    """How many more threads or processes may be started."""
    for folder in _groups("pids"):
        with suppress(ValueError, OSError):
            most, now = (int((folder / f"pids.{name}").read_bytes()) for name in ("max", "current"))
            yield most - now


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and each one above it, since the limits of all of them hold."""
    yield ROOT
    with suppress(ValueError, OSError):
        for line in MEMBERSHIP.read_text("utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (ROOT / controllers / above for above in (path, *path.parents))
