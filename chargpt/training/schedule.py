"""How far along a run is, by steps or by the clock, and the learning rate that follows from it."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from chargpt.settings import Settings


@dataclass
class Schedule:
    """One warm-up and decay. A finished run that is extended starts another."""

    settings: Settings
    first_step: int = 0
    first_second: float = 0.0  # when the first step began
    reserve: float = 0.0  # seconds to leave for the final evaluation

    @property
    def warmup(self) -> int:
        """A warm-up that would fill the run is cut to a tenth of it."""
        wanted, steps = self.settings.warmup_iters, self.settings.max_iters - self.first_step
        return wanted if self.settings.max_minutes or wanted < steps else steps // 10

    def reserve_time(self, seconds: float) -> None:
        """Leave a timed run this long to evaluate, and a moment to save: a quarter at most."""
        self.reserve = min(seconds + 1.5, 60 * self.settings.max_minutes / 4)

    def progress(self, step: int, seconds: float) -> float:
        """From 0 before the first step to 1 when the run is over."""
        if self.settings.max_minutes:
            done = seconds - self.first_second
            total = 60 * self.settings.max_minutes - self.reserve - self.first_second
            return min(1.0, max(0.0, done / total)) if total > 0 else 1.0
        return self._share(step - self.first_step)

    def lr_factor(self, step: int, progress: float) -> float:
        """The learning rate as a share of its peak."""
        settings, taken = self.settings, step - self.first_step
        rising = (taken + 1) / (self.warmup + 1)
        decay_from = 1 - settings.decay_fraction
        if settings.max_minutes:
            rising = max(rising, 10 * progress)  # there is no telling how many steps will fit
        elif self.warmup:
            decay_from = max(decay_from, self._share(self.warmup))
        decayed = (progress - decay_from) / (1 - decay_from) if progress > decay_from else 0.0
        left = (
            1 - decayed if settings.schedule == "linear" else math.cos(decayed * math.pi / 2) ** 2
        )
        return min(rising, settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)

    def _share(self, steps: int) -> float:
        """How much of the schedule so many steps cover. Without a `pace`, it is one even part."""
        total = self.settings.max_iters - self.first_step
        if steps >= total:
            return 1.0
        ends = (0, *(self.settings.pace or (total,)))
        position = max(0, steps) * ends[-1] / total
        part = bisect_right(ends, position) - 1
        within = (position - ends[part]) / (ends[part + 1] - ends[part])
        return (part + within) / (len(ends) - 1)
