"""The files that chargpt writes, and how it tells them from a user's own of the same name.

A command replaces only what passes this test, or the very path named with --overwrite, and never
its own input. The test goes by content, so it holds for the files of every release.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from chargpt.errors import UserError

CONFIG, METRICS, SAMPLES, PLOT = "config.toml", "metrics.jsonl", "samples.txt", "loss.png"
BEST, LAST, REPORT = "best.safetensors", "last.safetensors", "report.html"
STARTS, CORPUS = "run.json", "corpus.json"
THREE_FILES = ("model.py", "train.py", "sample.py")
CODE = "code"  # a folder, perhaps with a number, whose files STARTS has the digests of
OVERWRITING = "overwriting"  # a folder in a run's, where --overwrite trains the one to replace it
DIVERGED = "diverged.txt"  # left by `compare`, so that it does not try the run again
PLAN, SUMMARY, CURVES = "plan.json", "summary.json", "curves.png"
RUN_FILES = (LAST, BEST, METRICS, SAMPLES, PLOT, CONFIG, CORPUS)
COMPARISON_FILES = (PLAN, SUMMARY, CURVES, REPORT)
MODEL_CARD = "README.md"  # of a Hugging Face export
EXPORT_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
EXPORT_FILES |= {"model.safetensors", "model.py", "modeling_chargpt.py"}
VOCABULARY = ".vocab.json"  # beside an MLLM file

HEAD_BYTES = 1 << 16
# Its metadata is in any order, and a vocabulary can fill the head.
_CHECKPOINT = rb'(?s)^.{8}\{"__metadata__":.*"(format":"chargpt"|vocabulary":"\{\\"(target|source))'
PAGES = (".html", ".htm")
_PAGE = rb'<meta name="generator" content="chargpt">|<title>chargpt report</title>'
_TITLE = rb'id="data">\{"title":("(?:[^"\\]|\\.)*")'
_SHARED = _TITLE + rb',"shared":true'
_MARKS = {  # by name, or else by suffix: what the start of such a file holds if it is ours
    CONFIG: rb"(?s)(^|\n)# Data\r?\ntask = .*\n# Model\r?\n",
    METRICS: rb'(?m)^\{"step": \d+, "elapsed": ',
    STARTS: rb'^\{\s*"chargpt_starts":',
    CORPUS: rb'^\{\s*"chargpt_corpus":',
    SAMPLES: rb"^--- step \d+ ---\n",
    DIVERGED: rb"^(Training diverged by step|The loss rose from|\S+ is not finite, so) ",
    PLAN: rb'^\{\s*"[^"]*-seed\d+":\s*\{\s*"task":',
    SUMMARY: rb'^\{\n  "target_loss": .*\n  "reference": ',
    MODEL_CARD: rb"^---\nlibrary_name: transformers\n.*\ntags: \[chargpt,",
    ".safetensors": _CHECKPOINT,
    ".html": _PAGE,
    ".htm": _PAGE,
}


class Kept(NamedTuple):
    """The code that one start of a run has kept."""

    folder: Path
    digests: dict[str, str]  # by file name


def holds_run(folder: Path) -> bool:
    """A config alone is no run: people copy one, to make it their own."""
    just_begun = _marked(folder / CONFIG) and _is_empty(folder / METRICS)
    return just_begun or any(_marked(folder / name) for name in (METRICS, LAST, BEST))


def holds_export(folder: Path) -> bool:
    return _marked(folder / MODEL_CARD)


def is_ours(path: Path) -> bool:
    folder, name = path.parent, path.name
    if name in (*RUN_FILES, STARTS) and _head(path).startswith(bytes(8)) and holds_run(folder):
        return True  # a power cut has left it full of zeros
    if name in (PLOT, CURVES):  # a picture has no mark, so it goes by the company that it keeps
        beside_ours = holds_run(folder) if name == PLOT else _marked(folder / PLAN)
        return beside_ours and b"Matplotlib" in _head(path)
    if path.suffix == ".py" and _is_kept_code(path):
        return True
    if name.startswith("events.out.tfevents."):
        return _marked(folder / CONFIG) and b"\ntensorboard = true" in _head(folder / CONFIG)
    if name.endswith(VOCABULARY) and name != VOCABULARY:
        return _is_vocabulary(path)
    if name in EXPORT_FILES and holds_export(folder):  # only some exports carry code
        return path.suffix != ".py" or b'"auto_map"' in _head(folder / "config.json")
    if name == CONFIG:  # it may have been edited by hand, or cut short
        ours = b"n_layer" in _head(path) or _begins_like(path, b"# Data\ntask = ")
        return ours and holds_run(folder)
    if name == CORPUS:
        return _marked(path) or (_begins_like(path, b'{\n  "chargpt_corpus') and holds_run(folder))
    # Inside a run, a checkpoint may be damaged. An empty log is where a run was killed at once.
    unreadable = name in (BEST, LAST) and path.is_file() and holds_run(folder)
    return _marked(path) or unreadable or (name in (METRICS, SAMPLES) and _is_empty(path))


def may_replace(path: Path) -> bool:
    """Without being told to. A page that was exported is ours, but may be what others now see."""
    return is_ours(path) and not (path.suffix in PAGES and re.search(_SHARED, _head(path)))


def is_report_of(run: Path) -> bool:
    """Whether the report in its folder is of this run alone."""
    title = re.search(_TITLE, _head(run / REPORT))
    return bool(title and may_replace(run / REPORT) and json.loads(title[1]) == run.resolve().name)


def read_starts(folder: Path) -> list[dict[str, Any]]:
    try:
        starts = json.loads((folder / STARTS).read_bytes())["chargpt_starts"]
        dated = [start for start in starts if datetime.fromisoformat(start["date"]).tzinfo]
        return [start for start in dated if start["step"] >= 0]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def all_kept(run: Path) -> list[Kept]:
    return [kept for start in read_starts(run) if (kept := kept_at(run, start))]


def kept_at(run: Path, start: dict[str, Any]) -> Kept | None:
    match start.get("code"):
        case {"folder": str(name), "sha256": dict(files)} if re.fullmatch(rf"{CODE}(-\d+)?", name):
            return Kept(run / name, files)
    return None


def digest(content: bytes) -> str:
    """The same whichever line ends git has checked the file out with."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def refuse_to_replace_others(folder: Path, names: Iterable[str], flag: str) -> None:
    """Before a command writes these files. `flag` is the one that chose the folder."""
    paths = [folder / name for name in names]
    if others := [path.name for path in paths if os.path.lexists(path) and not may_replace(path)]:
        raise UserError(
            f"{folder} has its own {', '.join(others)}, which chargpt did not write and will not "
            f"replace. Move that, or pass another {flag}."
        )


def refuse_to_replace_input(output: Path, inputs: Iterable[Path | None], flag: str) -> None:
    for path in inputs:
        if path and output.is_file() and path.is_file() and output.samefile(path):
            raise UserError(f"This would overwrite its own input, {path}. Pass another {flag}.")


def _is_kept_code(path: Path) -> bool:
    noted = [
        kept.digests.get(path.relative_to(folder).as_posix())
        for folder in path.parents
        if folder.name.startswith(CODE) and not folder.is_symlink()
        for kept in all_kept(folder.parent)
        if kept.folder == folder
    ]
    return any(noted) and path.is_file() and digest(path.read_bytes()) in noted


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


def _begins_like(path: Path, start: bytes) -> bool:
    """As far as it goes."""
    return path.is_file() and start.startswith(_head(path)[: len(start)])


def _is_vocabulary(path: Path) -> bool:
    """Beside an MLLM file, and a list of characters that is spelled just as export spells one."""
    if not _head(path.with_name(path.name.removesuffix(VOCABULARY))).startswith(b"MLLM"):
        return False
    try:
        tokens = json.loads(content := path.read_bytes())
        return all(len(token) == 1 for token in tokens) and json.dumps(tokens).encode() == content
    except (OSError, ValueError, TypeError):
        return False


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
