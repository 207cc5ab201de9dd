"""Saying, in a run's first seconds, how long it will take on this machine."""

from chargpt.run.state import RunState
from chargpt.run.timing import StepTimer
from chargpt.run.validation import Validator
from chargpt.settings import Settings

TIMED_SECONDS, TIMED_STEPS = 1.5, 2  # at least this much training is timed first
LONG_SECONDS = 120


class Forecast:
    def __init__(self, settings: Settings, validator: Validator, state: RunState) -> None:
        self.settings, self.validator = settings, validator
        self.timer = StepTimer()
        self.given = bool(settings.max_minutes or state.budget_seconds)  # a time budget needs none

    def after_step(self, step: int, seconds: float) -> str | None:
        """The forecast, once enough steps have been timed; and then never again."""
        if self.given:
            return None
        self.timer.add(seconds)
        if not self.timer.has_timed(TIMED_STEPS, TIMED_SECONDS):
            return None
        self.given = True
        steps_left, interval = self.settings.max_iters - step, self.settings.eval_interval
        evaluations = steps_left // interval if interval else 0
        left = steps_left * self.timer.take()
        left += evaluations * self.validator.seconds_each + self.validator.seconds_to_finish
        advice = ""
        if left > LONG_SECONDS:
            advice = (
                " For less, press Ctrl-C and start again with a budget such as --max-minutes 1: "
                "the learning rate then fits that time."
            )
        return f"\nAbout {rounded(left)} to go on this machine.{advice}"


def rounded(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size):,} {unit}"
    return f"{max(2, round(seconds))} seconds"
