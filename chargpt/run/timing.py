"""The time that a step takes on this machine, for the plan, the forecast and the pace."""

import statistics


class StepTimer:
    """The first step is left out: it sets up memory and kernels, and can take many times longer."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._later: list[float] = []

    def add(self, seconds: float) -> None:
        if self._first is None:
            self._first = seconds
        else:
            self._later.append(seconds)

    def has_timed(self, steps: int, seconds: float) -> bool:
        return len(self._later) >= steps and sum(self._later) >= seconds

    def usual(self) -> float:
        """Of only a few steps, one of which a cold or busy machine may have held up."""
        return max(1e-6, statistics.median_low(self._later or [self._first or 0]))

    def take(self) -> float:
        """The mean since this was last asked. If there has been only the first step, its time."""
        timed, self._later = self._later or [self._first or 0], []
        return max(1e-6, statistics.fmean(timed))
