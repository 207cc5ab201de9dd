"""Everything that a run writes to its folder."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from chargpt.errors import RunError, UserError
from chargpt.files import write_atomically
from chargpt.monitor.metrics import MetricsLog, Record, tensorboard_writer
from chargpt.monitor.plots import plot_losses
from chargpt.options import is_cut_short, to_toml, update_config
from chargpt.ownership import BEST, CONFIG, CORPUS, LAST, METRICS, PLOT, SAMPLES
from chargpt.run.place import Place
from chargpt.run.state import RunState
from chargpt.settings import Settings
from chargpt.storage import private
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint, saved_step
from chargpt.storage.code import edited_files
from chargpt.storage.folders import clear_for_new_run, code_names_taken
from chargpt.storage.provenance import note_start
from chargpt.storage.reference_outputs import take_reference_outputs
from chargpt.tasks.base import Task
from chargpt.training.trainer import BaseTrainer

log = logging.getLogger(__name__)


class Recorder:
    """In any process but the leader, it writes nothing.

    `settings` are the run's at that moment.
    """

    def __init__(
        self,
        folder: Path,
        task: Task,
        trainer: BaseTrainer,
        resumed_at: int | None,
        keep_config: bool = False,
    ) -> None:
        self.task, self.trainer, settings = task, trainer, task.settings
        self._folder, self._settings, self._code = folder, settings, ""
        self._place: Place | None = None
        self.metrics: MetricsLog | None = None
        self._news: Record = {"validation": task.held_out}  # for this start's first record
        self._news |= {"edited": edited} if (edited := edited_files()) else {}
        if trainer.group.leads:
            if settings.tensorboard:
                tensorboard_writer()  # its absence must be found before anything is written
            self._place = Place(folder)
            if resumed_at is None:
                clear_for_new_run(folder, (*settings.data, *settings.val_data), keep_config)
            # The log goes first: a config alone would be taken for a copy of the user's.
            self.metrics = MetricsLog(folder / METRICS, folder / SAMPLES, resumed_at or 0)
            self._write_settings()
            self._note_start(resumed_at or 0)

    @property
    def folder(self) -> Path:
        return self._place.folder if self._place else self._folder

    @property
    def records(self) -> list[Record]:
        return self.metrics.records if self.metrics else []

    def note_pace(self, settings: Settings) -> None:
        self._settings, pace = settings, {"pace": settings.pace, "max_iters": settings.max_iters}
        self._in_folder(lambda folder: update_config(folder / CONFIG, pace))

    def log(self, record: Record) -> None:
        if metrics := self.metrics:
            count, record, self._news = len(metrics.records), record | self._news, {}
            # If the folder moves meanwhile, the log is written anew, with this record in it.
            self._in_folder(lambda _: None if metrics.records[count:] else metrics.append(record))

    def save_best(self, state: RunState, settings: Settings) -> None:
        self._save(lambda: self.snapshot(state, settings), BEST)

    def save_last(self, state: RunState, settings: Settings) -> None:
        state.loss_scaler, optimizer = self.trainer.scaler.state_dict(), self.trainer.optimizer
        self._save(
            lambda: replace(self.snapshot(state, settings), optimizer=optimizer.state_dict()), LAST
        )

    def move(self, folder: Path) -> None:
        """Its files have been put there."""
        self._folder = folder
        if self.metrics:
            self._place = Place(folder)
            self.metrics.move_to(folder)

    def best_step(self) -> int:
        """Of the best checkpoint that has been saved."""
        return self.trainer.group.on_leader(lambda: saved_step(self.folder / BEST))

    def load_best(self) -> Checkpoint | None:
        """None if it is gone or damaged, as when only the last checkpoint was copied."""
        try:
            return self.trainer.group.on_leader(lambda: load_checkpoint(self.folder / BEST))
        except UserError as error:
            log.warning(f"The last weights will stand in for the best. {error}")
            return None

    def save_results(self, best: Checkpoint, results: Record) -> None:
        """Note the final figures, in the best checkpoint and the last record."""
        self._in_folder(lambda folder: save_checkpoint(best, folder / BEST))
        self._amend(results)

    def __enter__(self) -> "Recorder":
        return self

    def note_end(self, how: str) -> None:
        """That the run was interrupted, or diverged, for whatever reads its log."""
        self._amend({"ended": how})

    def note_extension(self) -> None:
        """That the final figures in the log are no longer the run's end."""
        if self.records and "best_val_loss" in self.records[-1]:
            self._amend({"extended": True})

    def __exit__(self, *_: object) -> None:
        if self.metrics:
            self.metrics.close()
            plot_losses(self.folder / PLOT, self.folder.name, self.records, self.task.baseline)

    def snapshot(self, state: RunState, settings: Settings) -> Checkpoint:
        task, model = self.task, self.trainer.model
        return Checkpoint(
            settings,
            task.vocabulary,
            model.state_dict(),
            data=task.keepsakes(),
            state=asdict(state) | {"code": self._code},
            witness=take_reference_outputs(
                model, task.trial_inputs(task.settings, task.vocabulary)
            ),
        )

    def _write_settings(self) -> None:
        path, task = self.folder / CONFIG, self.task
        if not path.exists() or is_cut_short(path, self._settings):
            write_atomically(path, to_toml(self._settings))
        update_config(path, asdict(self._settings))
        hashes = task.keepsakes() | (
            {} if private.is_bundled(self._settings) else task.text_hashes()
        )
        corpus = private.to_json(task.fingerprint, self._settings, hashes)
        write_atomically(self.folder / CORPUS, corpus)

    def _note_start(self, step: int) -> None:
        parameters = sum(weight.numel() for weight in self.trainer.model.parameters())
        self._code = note_start(self.folder, step, parameters, code_names_taken(self.folder))
        if self.metrics and self.task.settings.tensorboard:
            self.metrics.open_board(step)

    def _amend(self, values: Record) -> None:
        if (metrics := self.metrics) and self.records:
            self._in_folder(lambda _: metrics.amend_last(values))

    def _save(self, checkpoint: Callable[[], Checkpoint], name: str) -> None:
        def save() -> None:
            self._in_folder(lambda folder: save_checkpoint(checkpoint(), folder / name))

        self.trainer.group.on_leader(save)  # so that a full disk stops every process

    def _in_folder(self, write: Callable[[Path], object]) -> None:
        """Write, and if the folder has been moved in the meantime, write again."""
        if not self._place:
            return
        self._follow_folder()
        while True:
            try:
                write(self.folder)
            except RunError:
                if not self._follow_folder():
                    raise
            else:
                if not self._follow_folder():
                    return

    def _follow_folder(self) -> bool:
        if not (self._place and self.metrics and self._place.follow()):
            return False
        self.metrics.move_to(self.folder)
        self.metrics.rewrite()
        if not (self.folder / CONFIG).exists():
            self._write_settings()
        return True
