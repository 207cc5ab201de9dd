"""The limits that Linux puts on a container or a job, which the machine's own figures miss."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
