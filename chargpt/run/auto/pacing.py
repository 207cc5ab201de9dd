"""Keeping a planned run to its time budget, in a way that can be repeated.

The schedule has equal parts. As each begins, it gets as many steps as fit its share of the time.
Those go into the `pace` setting, so config.toml repeats the run on a machine of any speed.
"""

from chargpt.run.state import RunState
from chargpt.run.timing import StepTimer
from chargpt.run.validation import Validator
from chargpt.settings import Settings

PARTS = 20
CLOSING_SECONDS = 1.0  # for the plot, the baseline and the last sample


def even_pace(steps: int) -> tuple[int, ...]:
    parts = min(PARTS, steps)
    return tuple(steps * (part + 1) // parts for part in range(parts))


class Pacer:
    def __init__(self, state: RunState, validator: Validator) -> None:
        self.state, self.validator = state, validator
        self.timer = StepTimer()

    def due(self, settings: Settings) -> bool:
        return self.state.budget_seconds > 0 and self.state.step in settings.pace[:-1]

    def next_pace(self, settings: Settings, elapsed: float) -> tuple[int, ...]:
        """The pace so far, with new lengths for the parts that are left."""
        state, step_seconds = self.state, self.timer.take()
        closing = self.validator.seconds_to_finish + CLOSING_SECONDS
        seconds_left = state.budget_seconds - min(closing, state.budget_seconds / 4) - elapsed
        fitting = min(seconds_left / step_seconds, state.most_steps - state.step)
        pace = [end for end in settings.pace if end <= state.step]
        parts_left = len(settings.pace) - len(pace)
        steps_left = max(int(fitting), parts_left, settings.warmup_iters + 1 - state.step)
        pace += [state.step + steps_left * (part + 1) // parts_left for part in range(parts_left)]
        return tuple(pace)
