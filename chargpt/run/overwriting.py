"""--overwrite: the new run trains in a folder inside the old one's, and moves up if it is sound."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chargpt.errors import DivergedError
from chargpt.files import reporting_write_errors
from chargpt.monitor.metrics import read_records
from chargpt.monitor.progress import Display
from chargpt.ownership import METRICS, all_kept
from chargpt.run.recorder import Recorder
from chargpt.run.verdict import verdict_on
from chargpt.staging import move_files
from chargpt.storage.code import remove_empty_folders
from chargpt.storage.folders import files_of_run, is_overwriting, locked, stage_of

FAILED = "failed"  # a folder beside it, for one that is not
ENOUGH_STEPS = 10  # whoever asks for fewer expects no learning


@contextmanager
def ending(recorder: Recorder, display: Display) -> Iterator[None]:
    """Around a run. One that is stopped stays where it is, to be resumed."""
    group, diverged = recorder.trainer.group, None
    try:
        yield
    except DivergedError as error:
        diverged = error
    if not group.on_leader(lambda: is_overwriting(recorder.folder)):
        if diverged:
            raise diverged
        return
    if recorder.metrics:
        recorder.metrics.close()
    sound = not diverged and group.on_leader(lambda: _is_sound(recorder.folder))
    recorder.move(group.on_leader(lambda: (_move_up if sound else _set_aside)(recorder.folder)))
    display.move(recorder.folder)
    if not sound:
        raise DivergedError(
            f"The new run made no sound model, so the old one stays in {recorder.folder.parent}. "
            f"The new one is in {recorder.folder}."
        )


def _is_sound(folder: Path) -> bool:
    last, kind = read_records(folder / METRICS)[-1], verdict_on(folder, ended=True).kind
    never_improved = last["step"] and not last["best_step"]
    failed_to_learn = kind == "learnt nothing" and last["step"] >= ENOUGH_STEPS
    return not (never_improved or failed_to_learn or kind in ("blew up", "cheated"))


def _move_up(new: Path) -> Path:
    with locked(folder := new.parent):
        kept = all_kept(folder)
        stage_of(folder).commit(files_of_run(folder))
        remove_empty_folders(kept)
    return folder


def _set_aside(new: Path) -> Path:
    names = itertools.chain([FAILED], (f"{FAILED}-{number}" for number in itertools.count(2)))
    folder = next(path for path in map(new.with_name, names) if not os.path.lexists(path))
    with reporting_write_errors(folder):
        folder.mkdir()
        move_files(new, folder)
    return folder
