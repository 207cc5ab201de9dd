"""The code that made a run: kept in its folder as text, and compared with today's. None is run."""

import itertools
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from chargpt.files import BUNDLE, shell_line, write_atomically
from chargpt.monitor.metrics import Record, read_records
from chargpt.ownership import CODE, METRICS, Kept, all_kept, digest, is_ours, kept_at, read_starts

THREE_FILES = ("model.py", "train.py", "sample.py")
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


RUNNING = read_code(BUNDLE)  # now, because a later edit does not reach this process


def digests(code: Code) -> dict[str, str]:
    return {name: digest(content) for name, content in code.items()}


def place_for_code(run: Path) -> Record:
    """Where this start of a run keeps its code, as run.json says it. Other code is not replaced."""
    kept = {each.folder.name: each.digests for each in all_kept(run)}
    names = itertools.chain([CODE], (f"{CODE}-{number}" for number in itertools.count(2)))
    same = (name for name, files in kept.items() if files == digests(RUNNING))
    free = (name for name in names if name not in kept and not os.path.lexists(run / name))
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


def change_notice(run: Path, step: int | None = None) -> str | None:
    """If today's code is not the run's: which files differ, how to see that, and how to go back."""
    kept = kept_code(run, step)
    if not kept or not (names := changed_files(kept)):
        return None
    notice = (
        f"{' and '.join(names)} {'have' if names[1:] else 'has'} changed since {run} was trained."
    )
    intact = [name for name in names if is_ours(kept.folder / name)]
    pairs = [(_short(kept.folder / name), _short(BUNDLE / name)) for name in intact]
    diff, copy = (["fc.exe"], "copy") if sys.platform == "win32" else (["diff", "-u"], "cp")
    lines = [f"  To see how:  {shell_line([*diff, *pair])}" for pair in pairs]
    lines += [f"  To go back:  {shell_line([copy, *pair])}" for pair in pairs]
    lines += ["  Going back replaces today's version, so commit or copy that first."] * bool(pairs)
    return "\n".join([notice, *lines])


def stale_notice() -> str | None:
    """If a file has been edited since this process imported it, as beside an open notebook."""
    saved = digests(read_code(BUNDLE))
    names = [name for name, running in digests(RUNNING).items() if saved.get(name) != running]
    cure = "This run uses the earlier version; restart Python, or the notebook, to use the edit."
    return (
        f"Warning: {' and '.join(names)} changed after chargpt was imported. {cure}"
        if names
        else None
    )


def _short(path: Path) -> str:
    path = path.absolute()
    short = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return str(path) if short.startswith("-") else short
