"""Run folders: finding one, and claiming one so that no other run can write to it."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from chargpt.cli import command_line
from chargpt.corpus.locations import BUILTIN
from chargpt.errors import UserError
from chargpt.files import BUNDLE, RUNS, Stage, reporting_write_errors
from chargpt.ownership import (
    BEST,
    CODE,
    CONFIG,
    DIVERGED,
    LAST,
    METRICS,
    OVERWRITING,
    REPORT,
    RUN_FILES,
    SAMPLES,
    STARTS,
    all_kept,
    holds_run,
    is_ours,
    may_replace,
    refuse_to_replace_others,
)
from chargpt.storage.checkpoint import saved_step
from chargpt.storage.code import intact_files, remove_empty_folders
from chargpt.storage.metrics import read_records, series, without_rough
from chargpt.training.processes import Group

log = logging.getLogger(__name__)

STARTER, STARTER_FILE = "builtin:starter", BUNDLE / "data" / "starter.safetensors"


def newest_run(name: str | None = None, begun: bool = False) -> Path:
    """The run under checkpoints/ that was saved last; with a name, the last one so named.

    With `begun`, a run that was stopped before its first save counts too.
    """
    for folder in RUNS.glob("*/"):
        finish_replacing(folder)
    saves = [path for file in (LAST, BEST) for path in RUNS.glob(f"*/{file}")]
    saves += [lock for lock in RUNS.glob("*/.lock") if begun and _is_unsaved(lock.parent)]
    saves += [path for path in RUNS.glob(f"*/{OVERWRITING}/{LAST}") if begun]
    runs = {path: RUNS / path.relative_to(RUNS).parts[0] for path in saves}
    if name:
        saves = [path for path in saves if name in (runs[path].name, _unnumbered(runs[path]))]
    if not saves:
        raise UserError(
            f"There is no {name + ' ' if name else ''}run in {RUNS.resolve()}. Train one with "
            f"`{command_line('train', '--config', name or 'quick')}`, or say where yours is."
        )
    times = {path: (path.parent if path.name == ".lock" else path).stat() for path in saves}
    return runs[max(saves, key=lambda path: times[path].st_mtime_ns)]


def _is_unsaved(folder: Path) -> bool:
    names = {path.name for path in folder.glob("[!.]*")}
    return names.isdisjoint((LAST, BEST)) and (holds_run(folder) or names <= {METRICS, SAMPLES})


def finish_replacing(folder: Path) -> None:
    """If a run was killed just as it took an older one's place."""
    if (stage := stage_of(folder)).is_committed and not is_locked(folder):
        stage.settle()


def stage_of(folder: Path) -> Stage:
    earlier = Stage(folder)  # where releases before format 4 put the new run
    return earlier if earlier.new.exists() else Stage(folder, new=folder / OVERWRITING)


def going_on_in(folder: Path) -> Path:
    """Where the folder's unfinished business is: an --overwrite that was stopped comes first."""
    finish_replacing(folder)
    return folder / OVERWRITING if (folder / OVERWRITING / LAST).exists() else folder


def find_checkpoint(given: str | os.PathLike[str] | None) -> Path:
    """A checkpoint file, a run folder's best one, the starter, or the newest run's."""
    if given and os.fspath(given).startswith(BUILTIN):
        if os.fspath(given) != STARTER:
            raise UserError(f"{given} is no built-in model. The only one is {STARTER}.")
        return STARTER_FILE
    path = Path(os.path.expanduser(given)) if given else newest_run()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Name a checkpoint file or a run's folder. "
            f"`{command_line('runs')}` lists your runs."
        )
    if not path.is_dir():
        return path
    finish_replacing(path)
    for name in (LAST, BEST) if _saved_but_unscored(path) else (BEST, LAST):
        if (path / name).is_file():
            return path / name
    raise UserError(f"{path} holds no {BEST}. Name a checkpoint file or a run folder.")


def _saved_but_unscored(run: Path) -> bool:
    """Whether it was cut off before its first evaluation, so that its "best" is untrained."""
    if saved_step(run / BEST) or not saved_step(run / LAST):
        return False
    scored = series(without_rough(read_records(run / METRICS)), "val_loss")
    return [step for step, _ in scored] == [0]


def run_of(checkpoint: Path) -> Path | None:
    """The run whose best or last checkpoint this is, if any."""
    return (
        checkpoint.parent
        if checkpoint.name in (BEST, LAST) and holds_run(checkpoint.parent)
        else None
    )


def is_locked(folder: Path) -> bool:
    try:
        if not (folder / ".lock").stat().st_size:  # locking would empty a file of the user's
            with FileLock(folder / ".lock", timeout=0):
                pass
    except OSError as error:
        return isinstance(error, Timeout)
    return False


def numbered(name: str) -> Iterator[Path]:
    yield RUNS / name
    yield from (RUNS / f"{name}-{number}" for number in itertools.count(2))


def _unnumbered(folder: Path) -> str | None:
    name, _, number = folder.name.rpartition("-")
    return name if number.isdigit() else None


@contextmanager
def claim_folder(
    out_dir: str, name: str, reuse: bool, group: Group, overwrite: bool = False
) -> Iterator[Path]:
    """Lock the folder to train in. `reuse` allows one that already holds a run.

    To `overwrite` a saved run, that is a folder inside the old one's.
    """

    def claim(folder: Path, made: bool = False) -> Path:
        with ExitStack() as lock:
            lock.enter_context(locked(folder, made))
            stage_of(folder).settle()
            refuse_to_replace_others(folder, RUN_FILES, "--out-dir")
            if holds_run(folder) and not reuse:
                raise UserError(
                    f"{folder} already holds a run. Pass --resume to continue it, --overwrite to "
                    "replace it, or another --out-dir."
                )
            for leftover in (path for file in RUN_FILES for path in folder.glob(f".{file}.*.tmp")):
                leftover.unlink()  # from a run that was killed as it saved
            saved = (folder / LAST).exists() or (folder / BEST).exists()
            if overwrite and saved and not is_overwriting(folder):
                return claim(folder / OVERWRITING, made=True)
            stack.push(lock.pop_all())
            return folder

    def claim_first() -> Path:
        folder = Path(os.path.expanduser(out_dir)) if out_dir else new_folder(name)
        return claim(folder, made=not out_dir or is_overwriting(folder))

    with ExitStack() as stack:
        yield group.on_main(claim_first)


def is_overwriting(folder: Path) -> bool:
    """Whether the run in this folder is to take the place of the one in the folder above."""
    return folder.name == OVERWRITING and holds_run(folder.parent)


@contextmanager
def locked(folder: Path, made: bool = False) -> Iterator[None]:
    """The system drops the lock when its process dies, so none is ever stale.

    `made` says that the caller has just made the folder.
    """
    made, probe = made or not os.path.exists(folder), folder / f".probe.{os.getpid()}.tmp"
    if (
        os.path.isfile(folder / ".lock")
        and os.path.getsize(folder / ".lock")
        and not holds_run(folder)
    ):
        refuse_to_replace_others(folder, [".lock"], "--out-dir")
    lock = FileLock(folder / ".lock", timeout=0.2)  # `chargpt runs` holds it for an instant
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        probe.write_bytes(b"writable")
        probe.unlink()
    except Timeout:
        raise UserError(f"{folder} is in use by another run. Wait, or change --out-dir.") from None
    except OSError as error:
        lock.release()
        raise _unwritable(folder, error) from None
    try:
        yield
    finally:
        lock.release()  # first, since Windows will not delete a lock that is held
        with suppress(OSError):
            if set(os.listdir(folder)) <= {".lock"}:  # refused before it began: leave nothing
                (folder / ".lock").unlink(missing_ok=True)
                if made:
                    folder.rmdir()


def clear_for_new_run(folder: Path, corpus: Sequence[str], keep_config: bool) -> None:
    """What is there saved nothing, or is an earlier try at overwriting."""
    if is_overwriting(folder):
        files_of_run(folder.parent, corpus)  # which refuses to overwrite the corpus
    kept = all_kept(folder)
    with reporting_write_errors(folder):
        for path in files_of_run(folder, corpus):
            if not (keep_config and path.name == CONFIG):
                path.unlink()
    remove_empty_folders(kept)


def code_names_taken(folder: Path) -> list[str]:
    """Those for its code that hold something of the user's, where the run is to end up."""

    def is_theirs(path: Path) -> bool:
        return any(map(is_theirs, path.iterdir())) if path.is_dir() else not is_ours(path)

    above = folder.parent.glob(f"{CODE}*") if is_overwriting(folder) else ()
    return [path.name for path in above if path.is_symlink() or is_theirs(path)]


def files_of_run(folder: Path, corpus: Sequence[str] = ()) -> list[Path]:
    """A run's own files, and nothing else that the user keeps beside them, or as its corpus."""
    for source in (Path(source).resolve() for source in corpus):
        if source.parent == folder.resolve() and _of_a_run(source) and is_ours(source):
            raise UserError(f"This run would overwrite its own corpus, {source}. Change --out-dir.")
    code = dict.fromkeys(path for kept in all_kept(folder) for path in intact_files(kept))
    return [*code, *(path for path in folder.glob("*") if _of_a_run(path) and may_replace(path))]


def _of_a_run(path: Path) -> bool:
    return path.name in (*RUN_FILES, REPORT, DIVERGED, STARTS) or path.match("events.out.*")


def new_folder(name: str) -> Path:
    try:
        RUNS.mkdir(exist_ok=True)
        for folder in numbered(name):
            with suppress(FileExistsError):
                folder.mkdir()  # atomic: two runs that start together get different folders
                break
    except OSError as error:
        raise _unwritable(RUNS / name, error) from None
    return folder


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Can't write to {folder}: {error.strerror}. Pass another --out-dir.")


# A folder that is being written to, wherever that has been moved ----------------------------------


class Place:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._identity = folder.stat()

    def follow(self) -> bool:
        """Returns whether the folder was gone. One that was renamed is found by its open lock."""
        if self._is_it(self.folder):
            return False
        held = (Path(file.path).parent for file in psutil.Process().open_files())
        if found := next(filter(self._is_it, held), None):
            log.warning(f"{self.folder} has become {found}. The work goes on there.")
            self.folder = found
        elif self.folder.is_dir():  # a network drive may number its folders anew
            self._identity = self.folder.stat()
            return False
        else:
            log.warning(f"{self.folder} is gone, so it is made again.")
            with reporting_write_errors(self.folder):
                self.folder.mkdir(parents=True)
            self._identity = self.folder.stat()
        return True

    def _is_it(self, folder: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(folder.stat(), self._identity)
        return False
