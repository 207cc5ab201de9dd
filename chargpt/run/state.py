"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any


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
    most_steps: int = 0  # of a run that auto planned: more would not help
    budget_seconds: float = 0.0  # which such a run keeps to, by changing its pace
    device: str = ""  # the winner, where devices were timed against each other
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
