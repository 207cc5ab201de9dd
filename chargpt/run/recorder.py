"""Everything that a run writes to its folder."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.monitor.metrics import MetricsLog, Record, tensorboard_writer
from chargpt.monitor.plots import plot_losses
from chargpt.options import to_toml
from chargpt.ownership import BEST, CONFIG, LAST, METRICS, PLOT, SAMPLES
from chargpt.run.state import RunState
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from chargpt.storage.folders import clear_run
from chargpt.storage.provenance import note_start
from chargpt.storage.reference_outputs import take_reference_outputs
from chargpt.tasks.base import Task
from chargpt.training.trainer import BaseTrainer

log = logging.getLogger(__name__)


class Recorder:
    """In any process but the leader, it writes nothing.

    `settings` are the run's at that moment: by default, those that it began with.
    """

    def __init__(
        self, folder: Path, task: Task, trainer: BaseTrainer, resumed_at: int | None
    ) -> None:
        self.folder, self.task, self.trainer = folder, task, trainer
        self.metrics: MetricsLog | None = None
        if trainer.group.leads:
            if task.settings.tensorboard:
                tensorboard_writer()  # its absence must be found before an old run is cleared
            if resumed_at is None:
                clear_run(folder, (*task.settings.data, *task.settings.val_data))
            self.write_config()
            self.metrics = MetricsLog(
                folder / METRICS, folder / SAMPLES, resumed_at or 0, task.settings.tensorboard
            )
            parameters = sum(weight.numel() for weight in trainer.model.parameters())
            note_start(folder, resumed_at or 0, parameters)

    @property
    def records(self) -> list[Record]:
        return self.metrics.records if self.metrics else []

    def write_config(self, settings: Settings | None = None) -> None:
        if self.trainer.group.leads:
            write_atomically(self.folder / CONFIG, to_toml(settings or self.task.settings))

    def log(self, record: Record) -> None:
        if self.metrics:
            self.metrics.append(record)

    def save_best(self, state: RunState, settings: Settings | None = None) -> None:
        self._write(lambda: save_checkpoint(self.snapshot(state, settings), self.folder / BEST))

    def save_last(self, state: RunState, settings: Settings | None = None) -> None:
        state.loss_scaler = self.trainer.scaler.state_dict()
        checkpoint = self.snapshot(state, settings)
        checkpoint.optimizer = self.trainer.optimizer.state_dict()
        self._write(lambda: save_checkpoint(checkpoint, self.folder / LAST))

    def load_best(self) -> Checkpoint | None:
        """None if it is gone or damaged, as when only the last checkpoint was copied."""
        try:
            return self.trainer.group.on_leader(lambda: load_checkpoint(self.folder / BEST))
        except UserError as error:
            log.warning(f"The last weights will stand in for the best. {error}")
            return None

    def save_results(self, best: Checkpoint, results: Record) -> None:
        """Note the final figures, in the best checkpoint and the last record."""
        if self.metrics:
            save_checkpoint(best, self.folder / BEST)
            self.metrics.amend_last(results)

    def __enter__(self) -> "Recorder":
        return self

    def note_end(self, how: str) -> None:
        """That the run was interrupted, or diverged, for whatever reads its log."""
        if self.metrics and self.records:
            self.metrics.amend_last({"ended": how})

    def __exit__(self, *_: object) -> None:
        if self.metrics:
            self.metrics.close()
            plot_losses(self.folder / PLOT, self.folder.name, self.records, self.task.baseline)

    def snapshot(self, state: RunState, settings: Settings | None = None) -> Checkpoint:
        task, model = self.task, self.trainer.model
        return Checkpoint(
            settings or task.settings,
            task.vocabulary,
            model.state_dict(),
            data=task.keepsakes(),
            state=asdict(state),
            witness=take_reference_outputs(
                model, task.trial_inputs(task.settings, task.vocabulary)
            ),
        )

    def _write(self, save: Callable[[], None]) -> None:
        self.trainer.group.on_leader(save)  # so that a full disk stops every process
