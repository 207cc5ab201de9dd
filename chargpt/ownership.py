"""The files that chargpt writes, and how it tells them from a user's own of the same name.

A command replaces only what passes this test, or the very path named with --overwrite, and never
its own input. The test goes by content, so it holds for the files of every release.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from chargpt.errors import UserError

CONFIG, METRICS, SAMPLES, PLOT = "config.toml", "metrics.jsonl", "samples.txt", "loss.png"
BEST, LAST, REPORT = "best.safetensors", "last.safetensors", "report.html"
DIVERGED = "diverged.txt"  # left by `compare`, so that it does not try the run again
PLAN, SUMMARY, CURVES = "plan.json", "summary.json", "curves.png"
RUN_FILES = (LAST, BEST, METRICS, SAMPLES, PLOT, CONFIG)
COMPARISON_FILES = (PLAN, SUMMARY, CURVES, REPORT)
MODEL_CARD = "README.md"  # of a Hugging Face export

HEAD_BYTES = 1 << 16
# Its metadata is in any order, and a vocabulary can fill the head.
_CHECKPOINT = rb'(?s)^.{8}\{"__metadata__":.*"(format":"chargpt"|vocabulary":"\{\\"(target|source))'
_MARKS = {  # by name, or else by suffix: what the start of such a file holds if it is ours
    CONFIG: rb"(?s)(^|\n)# Data\r?\ntask = .*\n# Model\r?\n",
    METRICS: rb'(?m)^\{"step": \d+, "elapsed": ',
    SAMPLES: rb"^--- step \d+ ---\n",
    DIVERGED: rb"^(Training diverged by step|The loss rose from|\S+ is not finite, so) ",
    PLAN: rb'^\{\s*"[^"]*-seed\d+":\s*\{\s*"task":',
    SUMMARY: rb'^\{\n  "target_loss": .*\n  "reference": ',
    MODEL_CARD: rb"^---\nlibrary_name: transformers\n.*\ntags: \[chargpt,",
    ".safetensors": _CHECKPOINT,
    ".html": rb"<title>chargpt report</title>",
    ".htm": rb"<title>chargpt report</title>",
}


def holds_run(folder: Path) -> bool:
    return any(_marked(folder / name) for name in (CONFIG, METRICS, LAST, BEST))


def holds_export(folder: Path) -> bool:
    return _marked(folder / MODEL_CARD)


def is_ours(path: Path) -> bool:
    folder, name = path.parent, path.name
    if name in (PLOT, CURVES):  # a picture has no mark, so it goes by the company that it keeps
        beside_ours = holds_run(folder) if name == PLOT else _marked(folder / PLAN)
        return beside_ours and b"Matplotlib" in _head(path)
    if name.startswith("events.out.tfevents."):
        return _marked(folder / CONFIG) and b"\ntensorboard = true" in _head(folder / CONFIG)
    if _marked(path):
        return True
    # Inside a run, a file of ours may be empty as yet, damaged, or edited by hand.
    empty = name in (METRICS, SAMPLES) and path.is_file() and not path.stat().st_size
    return (empty or (name in (CONFIG, BEST, LAST) and path.is_file())) and holds_run(folder)


def refuse_to_replace_others(folder: Path, names: Iterable[str], flag: str) -> None:
    """Before a command writes these files. `flag` is the one that chose the folder."""
    paths = [folder / name for name in names]
    if others := [path.name for path in paths if os.path.lexists(path) and not is_ours(path)]:
        raise UserError(
            f"{folder} has its own {', '.join(others)}, which chargpt did not write and will not "
            f"replace. Move that, or pass another {flag}."
        )


def refuse_to_replace_input(output: Path, inputs: Iterable[Path | None], flag: str) -> None:
    for path in inputs:
        if path and output.exists() and path.exists() and output.samefile(path):
            raise UserError(f"This would overwrite its own input, {path}. Pass another {flag}.")


def _marked(path: Path) -> bool:
    mark = _MARKS.get(path.name) or _MARKS.get(path.suffix)
    return bool(mark and re.search(mark, _head(path)))


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""
