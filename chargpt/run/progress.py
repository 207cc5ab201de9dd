"""Where a run stands: its state, its place in the schedule, and how long it has left."""

import statistics
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any

from chargpt.run.validation import Validator
from chargpt.settings import Settings

PARTS = 20  # of a paced schedule
CLOSING_SECONDS = 1.0  # for the plot, the baseline and the last sample
TIMED_SECONDS, TIMED_STEPS = 1.5, 2  # at least this much training is timed for a forecast
LONG_SECONDS = 120
SMOOTHING = 0.25  # how far each timing moves the estimate of a step


@dataclass
class RunState:
    """With the weights and the optimizer, this is all that resuming needs."""

    fingerprint: str  # of the data
    step: int = 0
    elapsed: float = 0.0
    train_seconds: float = 0.0  # the part of `elapsed` spent in steps
    first_step: int = 0  # of the present warm-up and decay
    first_second: float = 0.0
    progress: float = 0.0
    finished: bool = False
    val_loss: float | None = None  # at the latest evaluation
    best_loss: float | None = None  # on what each evaluation scores, which may be a subset
    best_step: int = 0
    stale_evaluations: int = 0  # since the best one
    most_steps: int = 0  # of a run that auto planned: the next, or else a --max-iters
    useful_steps: int = 0  # by auto's rule, more would not help
    budget_seconds: float = 0.0  # which such a run keeps to, by changing its pace
    parent: str = ""  # the lineage of the model that it fine-tunes: see leaks.py
    code: str = ""  # the folder, in the run's, of the code that is running
    unlogged_losses: list[float] = field(default_factory=list)
    loss_scaler: dict[str, Any] = field(default_factory=dict)

    def note_evaluation(self, loss: float) -> bool:
        """Returns whether the loss is a new best."""
        self.val_loss = loss
        self.stale_evaluations += 1
        # After a crash, the best may be from a step that is now being taken again.
        again = self.step == self.best_step and loss == self.best_loss
        if self.best_loss is None or loss < self.best_loss or again:
            self.best_loss, self.best_step, self.stale_evaluations = loss, self.step, 0
        return self.stale_evaluations == 0


class Schedule:
    """One warm-up and decay, by steps or by the clock. A run that is extended starts another.

    A run that auto planned has a `pace`. Its schedule has equal parts, and as each begins, it gets
    as many steps as fit its share of the time. The pace is the step that ends each part.
    """

    def __init__(self, settings: Settings, state: RunState) -> None:
        self.settings, self.state = settings, state
        self.pace, self.last_step = settings.pace, settings.max_iters
        self._reserve = 0.0  # seconds to leave for the final evaluation

    def repeatable_settings(self) -> Settings:
        """With the pace so far, these repeat the run on a machine of any speed."""
        return replace(self.settings, pace=self.pace, max_iters=self.last_step)

    @property
    def progress(self) -> float:
        """From 0 before the first step to 1 when the run is over."""
        return self.state.progress

    @property
    def warmup_steps(self) -> int:
        """A warm-up that would fill the run is cut to a tenth of it."""
        wanted, steps = self.settings.warmup_iters, self.last_step - self.state.first_step
        return wanted if self.settings.max_minutes or wanted < steps else steps // 10

    @property
    def warmed_up(self) -> float:
        share = (self.state.step - self.state.first_step + 1) / (self.warmup_steps + 1)
        if self.settings.max_minutes:  # there is no telling how many steps will fit
            share = max(share, 10 * self.progress)
        return min(1.0, share)

    @property
    def decayed(self) -> float:
        start = 1 - self.settings.decay_fraction
        if self.warmup_steps and not self.settings.max_minutes:
            start = max(start, self._share(self.warmup_steps))
        return (self.progress - start) / (1 - start) if self.progress > start else 0.0

    def measure_progress(self) -> float:
        state = self.state
        if self.settings.max_minutes:
            done = state.elapsed - state.first_second
            total = 60 * self.settings.max_minutes - self._reserve - state.first_second
            return min(1.0, max(0.0, done / total)) if total > 0 else 1.0
        return self._share(state.step - state.first_step)

    def reserve_time(self, seconds: float) -> None:
        """Leave a timed run this long to evaluate, and a moment to save: a quarter at most."""
        self._reserve = min(seconds + 1.5, 60 * self.settings.max_minutes / 4)

    def pace_is_due(self) -> bool:
        return self.state.budget_seconds > 0 and self.state.step in self.pace[:-1]

    def next_pace(self, step_seconds: float, seconds_to_finish: float) -> tuple[int, ...]:
        """The pace so far, with new lengths for the parts that are left."""
        state = self.state
        closing = min(seconds_to_finish + CLOSING_SECONDS, state.budget_seconds / 4)
        seconds_left = state.budget_seconds - closing - state.elapsed
        fitting = min(seconds_left / step_seconds, state.most_steps - state.step)
        pace = [end for end in self.pace if end <= state.step]
        parts_left = len(self.pace) - len(pace)
        steps_left = max(int(fitting), parts_left, self.settings.warmup_iters + 1 - state.step)
        pace += [state.step + steps_left * (part + 1) // parts_left for part in range(parts_left)]
        return tuple(pace)

    def set_pace(self, pace: tuple[int, ...]) -> None:
        self.pace, self.last_step = pace, pace[-1]

    def _share(self, steps: int) -> float:
        """How much of the schedule so many steps cover. Without a pace, it is one even part."""
        total = self.last_step - self.state.first_step
        if steps >= total:
            return 1.0
        ends = (0, *(self.pace or (total,)))
        position = max(0, steps) * ends[-1] / total
        part = bisect_right(ends, position) - 1
        within = (position - ends[part]) / (ends[part + 1] - ends[part])
        return (part + within) / (len(ends) - 1)


def even_pace(steps: int) -> tuple[int, ...]:
    parts = min(PARTS, steps)
    return tuple(steps * (part + 1) // parts for part in range(parts))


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


class Forecast:
    """How long a run has left, on this machine."""

    def __init__(self, schedule: Schedule, validator: Validator) -> None:
        self.schedule, self.validator = schedule, validator
        self.timer, self.step_seconds = StepTimer(), 0.0

    def after_step(self, seconds: float) -> str | None:
        """The forecast in words, once enough steps have been timed; and then never again."""
        self.timer.add(seconds)
        if not self.timer.has_timed(TIMED_STEPS, TIMED_SECONDS):
            return None
        before, lately = self.step_seconds, self.timer.take()
        self.step_seconds = before + SMOOTHING * (lately - before) if before else lately
        if before or self._budget:  # a time budget needs none
            return None
        left, advice = self._by_steps(), ""
        if left > LONG_SECONDS:
            advice = (
                " For less, press Ctrl-C and start again with a budget such as --max-minutes 1: "
                "the learning rate then fits that time."
            )
        return f"\nAbout {rounded(left)} to go on this machine.{advice}"

    def seconds_left(self) -> float | None:
        """None until there is something to go by."""
        estimates = [max(0.0, self._budget - self.schedule.state.elapsed)] if self._budget else []
        if self.step_seconds and not self.schedule.settings.max_minutes:
            estimates.append(self._by_steps())
        return min(estimates, default=None)

    @property
    def _budget(self) -> float:
        return 60 * self.schedule.settings.max_minutes or self.schedule.state.budget_seconds

    def _by_steps(self) -> float:
        steps_left = self.schedule.last_step - self.schedule.state.step
        interval = self.schedule.settings.eval_interval
        evaluating = (steps_left // interval if interval else 0) * self.validator.seconds_each
        return steps_left * self.step_seconds + evaluating + self.validator.seconds_to_finish


def rounded(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size):,} {unit}"
    return f"{max(2, round(seconds))} seconds"
