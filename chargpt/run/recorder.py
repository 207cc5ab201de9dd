"""Everything that a run writes to its folder."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from chargpt.errors import RunError, UserError
from chargpt.files import write_atomically
from chargpt.monitor.plots import plot_losses
from chargpt.options import is_cut_short, to_toml, update_config
from chargpt.ownership import BEST, CONFIG, CORPUS, LAST, METRICS, PLOT, SAMPLES
from chargpt.restoring import reference_logits
from chargpt.run.progress import Schedule
from chargpt.storage import private
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint, saved_step
from chargpt.storage.code import edited_files, note_start
from chargpt.storage.folders import Place, clear_for_new_run, code_names_taken
from chargpt.storage.metrics import MetricsLog, Record, tensorboard_writer
from chargpt.tasks.base import Task
from chargpt.training.train_state import TrainState

log = logging.getLogger(__name__)


class Recorder:
    """In any process but rank 0, it writes nothing."""

    def __init__(
        self,
        folder: Path,
        task: Task,
        train_state: TrainState,
        schedule: Schedule,
        resumed_at: int | None,
        keep_config: bool = False,
    ) -> None:
        self.task, self.train_state, self.schedule = task, train_state, schedule
        self._folder, self._code, settings = folder, "", task.settings
        self._place: Place | None = None
        self.metrics: MetricsLog | None = None
        self._news: Record = {"validation": task.held_out}  # for this start's first record
        self._news |= {"edited": edited} if (edited := edited_files()) else {}
        if train_state.group.is_main:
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

    def note_pace(self) -> None:
        pace = {"pace": self.schedule.pace, "max_iters": self.schedule.last_step}
        self._in_folder(lambda folder: update_config(folder / CONFIG, pace))

    def log(self, record: Record) -> None:
        if metrics := self.metrics:
            count, record, self._news = len(metrics.records), record | self._news, {}
            # If the folder moves meanwhile, the log is written anew, with this record in it.
            self._in_folder(lambda _: None if metrics.records[count:] else metrics.append(record))

    def save_best(self) -> None:
        self._save(self.snapshot, BEST)

    def save_last(self) -> None:
        self.schedule.state.loss_scaler = self.train_state.scaler.state_dict()
        optimizer = self.train_state.optimizer
        self._save(lambda: replace(self.snapshot(), optimizer=optimizer.state_dict()), LAST)

    def move(self, folder: Path) -> None:
        """Its files have been put there."""
        self._folder = folder
        if self.metrics:
            self._place = Place(folder)
            self.metrics.move_to(folder)

    def best_step(self) -> int:
        """Of the best checkpoint that has been saved."""
        return self.train_state.group.on_main(lambda: saved_step(self.folder / BEST))

    def load_best(self) -> Checkpoint | None:
        """None if it is gone or damaged, as when only the last checkpoint was copied."""
        try:
            return self.train_state.group.on_main(lambda: load_checkpoint(self.folder / BEST))
        except UserError as error:
            log.warning(f"The last weights will stand in for the best. {error}")
            return None

    def save_results(self, best: Checkpoint, results: Record) -> None:
        """Note the final figures, in the best checkpoint and the last record."""
        self._in_folder(lambda folder: save_checkpoint(best, folder / BEST))
        self._amend(results)

    def note_end(self, how: str) -> None:
        """That the run was interrupted, or diverged, for whatever reads its log."""
        self._amend({"ended": how})

    def note_extension(self) -> None:
        """That the final figures in the log are no longer the run's end."""
        if self.records and "best_val_loss" in self.records[-1]:
            self._amend({"extended": True})

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        if self.metrics:
            self.metrics.close()
            plot_losses(self.folder / PLOT, self.folder.name, self.records, self.task.baseline)

    def snapshot(self) -> Checkpoint:
        model = self.train_state.model
        return Checkpoint(
            self.schedule.repeatable_settings(),
            self.task.vocabulary,
            model.state_dict(),
            data=self.task.checkpoint_data(),
            state=asdict(self.schedule.state) | {"code": self._code},
            reference=reference_logits(model),
        )

    def _write_settings(self) -> None:
        path, task, settings = self.folder / CONFIG, self.task, self.schedule.repeatable_settings()
        if not path.exists() or is_cut_short(path, settings):
            write_atomically(path, to_toml(settings))
        update_config(path, asdict(settings))
        hashes = task.checkpoint_data() | (
            {} if private.is_bundled(settings) else task.text_hashes()
        )
        write_atomically(self.folder / CORPUS, private.to_json(task.fingerprint, settings, hashes))

    def _note_start(self, step: int) -> None:
        parameters = sum(weight.numel() for weight in self.train_state.model.parameters())
        self._code = note_start(self.folder, step, parameters, code_names_taken(self.folder))
        if self.metrics and self.task.settings.tensorboard:
            self.metrics.open_board(step)

    def _amend(self, values: Record) -> None:
        if (metrics := self.metrics) and self.records:
            self._in_folder(lambda _: metrics.amend_last(values))

    def _save(self, checkpoint: Callable[[], Checkpoint], name: str) -> None:
        def save() -> None:
            self._in_folder(lambda folder: save_checkpoint(checkpoint(), folder / name))

        self.train_state.group.on_main(save)  # so that a full disk stops every process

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
