"""The code that made a run: kept in its folder as text, and compared with today's. None is run."""

import itertools
import json
import os
import platform
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import torch

from chargpt import __version__, model
from chargpt.cli import shell_line
from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.ownership import (
    CODE,
    METRICS,
    STARTS,
    THREE_FILES,
    Kept,
    all_kept,
    digest,
    is_ours,
    kept_at,
    read_starts,
)
from chargpt.storage.metrics import Record, read_records

IMPORT = re.compile(rb"(?m)^[ \t]*(?:from|import)[ \t]+(\w+)")

Code = Mapping[str, bytes]  # by path, from the folder of the three files


def read_code(folder: Path, names: tuple[str, ...] = THREE_FILES) -> Code:
    """Those of the files that are there, and any module or package beside them that they import."""
    code, waiting = {}, list(names)
    while waiting:
        if (name := waiting.pop(0)) not in code and (folder / name).is_file():
            code[name] = (folder / name).read_bytes()
            for module in sorted(
                {word.decode() for word in IMPORT.findall(code[name])} - {"chargpt"}
            ):
                package = sorted((folder / module).rglob("*.py"))
                waiting += [f"{module}.py", *(p.relative_to(folder).as_posix() for p in package)]
    return code


HOME = Path(model.__file__).resolve().parent  # of the three files that run
RUNNING = read_code(HOME)  # now, because a later edit does not reach this process


def digests(code: Code) -> dict[str, str]:
    return {name: digest(content) for name, content in code.items()}


def edited_files() -> list[str]:
    """Those of the three that are not as chargpt was released with them."""
    return [name for name in THREE_FILES if digest(RUNNING[name]) != RELEASED[name]]


def place_for_code(run: Path, taken: Collection[str] = ()) -> Record:
    """Where this start of a run keeps its code, as run.json says it. Other code is not replaced."""
    kept = {each.folder.name: each.digests for each in all_kept(run)}
    names = itertools.chain([CODE], (f"{CODE}-{number}" for number in itertools.count(2)))
    same = (name for name, files in kept.items() if files == digests(RUNNING))
    free = (n for n in names if n not in (*kept, *taken) and not os.path.lexists(run / n))
    return {"folder": next(itertools.chain(same, free)), "sha256": digests(RUNNING)}


def keep_code(folder: Path) -> None:
    for name, content in RUNNING.items():
        if not os.path.lexists(folder / name):
            write_atomically(folder / name, content)


def remove_empty_folders(all_that_was_kept: list[Kept]) -> None:
    """A copy that someone has changed is theirs, and stays."""
    for kept in all_that_was_kept:
        for folder in sorted([kept.folder, *kept.folder.rglob("*/")], reverse=True):
            with suppress(OSError):
                folder.rmdir()


def intact_files(kept: Kept) -> list[Path]:
    return sorted(filter(is_ours, kept.folder.rglob("*.py")))


def kept_code(run: Path, step: int | None = None) -> Kept | None:
    """What took the run to this step, or to its last. Earlier releases kept none."""
    if step is None:
        step = max((record["step"] for record in read_records(run / METRICS)), default=0)
    starts = [start for start in read_starts(run) if start["step"] < max(1, step)]
    return kept_at(run, starts[-1]) if starts else None


def changed_files(kept: Kept) -> list[str]:
    today = digests(RUNNING)
    return [name for name in kept.digests if kept.digests[name] != today.get(name)]


def own_code(run: Path, state: Record) -> Path | None:
    """The folder of the code that saved a checkpoint, if that is there and is not today's."""
    named = (kept for kept in all_kept(run) if kept.folder.name == state.get("code"))
    kept = next(named, None) or kept_code(run, state.get("step", 0))  # before format 4
    whole = kept and all((kept.folder / name).is_file() for name in THREE_FILES)
    return kept.folder if kept and whole and changed_files(kept) else None


def refuse_stale_code() -> None:
    """In a notebook, an edit that is saved after the import would seem to be tried, and not be."""
    saved = digests(read_code(HOME))
    if names := [name for name, running in digests(RUNNING).items() if saved.get(name) != running]:
        raise UserError(
            f"{' and '.join(names)} changed after chargpt was imported, so this run would not "
            "have the edit. Restart Python, or the notebook's kernel."
        )


# The three files as they were released, by which a run knows that its code has been edited --------

RELEASED = {
    "model.py": "29b047da985e145eb96e6ef924f1b0b8a9be1d4055401ab54ce00670388cea34",
    "train.py": "abfe0dcc34efb11279599322cc51bc95e49178fe55d41f07469c6570a6ef0962",
    "sample.py": "32e61d7575c6a7911d158ad9c10118cba7b754000e10c66e8505ae99284fb399",
}


# run.json: when a run was started or resumed, by what command, code and versions ------------------


def note_start(
    folder: Path, step: int, parameters: int | None = None, taken: Collection[str] = ()
) -> str:
    """Returns the name of the folder that has the code, which is none of those `taken`."""
    path = folder / STARTS
    if os.path.lexists(path) and not is_ours(path):
        return ""  # the user's own, in a folder from before runs had this file
    start: Record = {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": shell_line(sys.orig_argv),
        "versions": {
            "chargpt": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        },
    }
    start["code"] = place_for_code(folder, taken)
    start |= {} if parameters is None else {"parameters": parameters}
    write_atomically(path, json.dumps({"chargpt_starts": [*read_starts(folder), start]}, indent=2))
    keep_code(folder / start["code"]["folder"])  # second, so that no copy is ever unaccounted for
    return start["code"]["folder"]
