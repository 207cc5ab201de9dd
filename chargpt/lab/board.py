"""What the lab shows: a card for each run, comparison and job, as web/lab/contract.js has it."""

import json
import threading
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from chargpt import limits
from chargpt.cli import command_line
from chargpt.corpus.locations import describe
from chargpt.errors import UserError
from chargpt.experiments.summary import is_comparison
from chargpt.files import RUNS
from chargpt.lab.jobs import Job, Jobs
from chargpt.lab.texts import listed_texts
from chargpt.migrations.comparisons import as_of_today
from chargpt.monitor.differences import RANKED, Traits, logged_corpus, traits_of, unique_labels
from chargpt.options import PRESETS
from chargpt.ownership import CONFIG, METRICS, PLAN, STARTS, SUMMARY, holds_run, read_starts
from chargpt.page.run_data import corpus_of, outline_run
from chargpt.storage.code import HOME, digests, read_code
from chargpt.storage.folders import is_locked
from chargpt.storage.metrics import Record
from chargpt.storage.status import DEPTH

MOST_CARDS = 50
GAUGES = ("learning_rate", "chars_per_second", "dead_units")  # curves that only a report draws


@dataclass(eq=False)  # so that one is known by its identity, in a cache's key
class Reading:
    folder: Path
    run: Record
    traits: Traits
    corpus: str
    command: str


def code_version() -> str:
    """It changes when one of the three files is edited, or a preset."""
    presets = sorted((path.name, _stamp(path)) for path in PRESETS.glob("*.toml"))
    return f"{zlib.crc32(repr((digests(read_code(HOME)), presets)).encode()):08x}"


class Board:
    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self.secret = jobs, ""
        self._lock = threading.Lock()  # two tabs that test a folder's lock would see each other

    def folder(self, name: str) -> Path:
        """The page names a card, and never a path: only what is on the board can be reached."""
        known = (*_folders(RUNS), *(Path(job.folder) for job in self.jobs.listed()))
        if not (found := next((folder for folder in known if _name(folder) == name), None)):
            raise UserError(f"There is no run {name!r} in {RUNS}. It may have been moved.")
        return found

    def snapshot(self) -> Record:
        jobs = {Path(job.folder): job for job in self.jobs.listed()}
        # The oldest first, so that a run keeps its colour. Those that have yet to begin come last.
        begun = sorted(_folders(RUNS), key=lambda folder: _began(folder, _stamp(folder / STARTS)))
        folders = list(dict.fromkeys([*begun, *jobs]))
        shown = [folder for folder in folders[:-MOST_CARDS] if folder in jobs]
        shown += folders[-MOST_CARDS:]
        with self._lock:
            readings = tuple(filter(None, map(_current, shown)))
        texts = listed_texts()
        labels = texts | {str(Path(source).absolute()): label for source, label in texts.items()}
        runs = _set_together(readings, len(folders) - len(shown))
        cards = [self._card(folder, runs.get(folder), jobs.get(folder), labels) for folder in shown]
        return {
            "title": "chargpt lab",
            "secret": self.secret,
            "code": code_version(),
            "texts": list(texts.items()),
            "most_bytes": limits.UPLOADED_BYTES,
            "cards": cards[::-1],
            "older": len(folders) - len(shown),
        }

    def _card(
        self, folder: Path, reading: Reading | None, job: Job | None, labels: dict[str, str]
    ) -> Record:
        compares = job.words[0] == "compare" if job else not reading and is_comparison(folder)
        card: Record = {"name": _name(folder), "compares": compares, "run": None, "ranked": False}
        card |= {"job": job and job.state, "error": job.error if job else ""}
        card |= {"text": "", "command": "", "result": []}
        if reading:
            run = reading.run
            card |= {"run": run, "command": reading.command, "text": _text_of(run, labels)}
            card["ranked"] = run["status"] == "finished" and run["verdict"]["kind"] in RANKED
        elif job:
            card["command"] = command_line(*job.words)
            card["text"] = " ".join(labels.get(word, word) for word in job.words[1:])
            card["result"] = self.jobs.said(job).splitlines()[-1:] if compares else []
        elif compares:
            card["result"] = _result_of(folder, _stamp(folder / SUMMARY))
        return card


def _name(folder: Path) -> str:
    return folder.relative_to(RUNS).as_posix()


def _folders(place: Path, depth: int = DEPTH) -> Iterator[Path]:
    """The runs and the comparisons, without the runs inside those."""
    for folder in place.glob("*/"):
        if _is_shown(folder, _stamp(folder)):
            yield folder
        elif depth > 1:
            yield from _folders(folder, depth - 1)


def _stamp(path: Path) -> tuple[int, int]:
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return 0, 0


# Only what has changed is read again, so that watching costs training little ----------------------


@lru_cache(4096)
def _is_shown(folder: Path, _stamp_of_folder: Hashable) -> bool:
    return holds_run(folder) or is_comparison(folder)


@lru_cache(4096)
def _began(folder: Path, _stamp_of_starts: Hashable) -> tuple[float, str]:
    if starts := read_starts(folder):
        return datetime.fromisoformat(starts[0]["date"]).timestamp(), folder.name
    return max(_stamp(folder / CONFIG), _stamp(folder / PLAN))[0] / 1e9, folder.name


def _current(folder: Path) -> Reading | None:
    stamps = tuple(_stamp(folder / name) for name in (METRICS, CONFIG, STARTS))
    at_rest = _read(folder, False, stamps)
    goes_on = at_rest and at_rest.run["status"] == "unfinished" and is_locked(folder)
    return _read(folder, True, stamps) if goes_on else at_rest


@lru_cache(4 * MOST_CARDS)
def _read(folder: Path, running: bool, _stamps: Hashable) -> Reading | None:
    with suppress(UserError, OSError):  # it has logged nothing yet, or is being moved
        run = outline_run(folder, running)
        run["curves"] |= {name: [] for name in GAUGES}
        run["samples"] = run["samples"][-1:]
        corpus = logged_corpus(folder, run["settings"]) or corpus_of(folder, run["settings"])
        command = command_line("train", "--config", folder / CONFIG)
        return Reading(folder, run, traits_of(folder), str(corpus), command)
    return None


@lru_cache(1)
def _set_together(readings: tuple[Reading, ...], first_colour: int) -> dict[Path, Reading]:
    """Each run with its colour, and its label among those that were scored on the same text."""
    colours = {reading: colour for colour, reading in enumerate(readings, first_colour)}
    by_corpus, together = defaultdict(list), {}
    for reading in readings:
        by_corpus[reading.corpus].append(reading)
    for corpus, alike in enumerate(by_corpus.values()):
        names = [_name(reading.folder) for reading in alike]
        labels = unique_labels([reading.traits for reading in alike], names)
        for reading, name, label in zip(alike, names, labels, strict=True):
            marks = {"name": name, "arm": label, "corpus": corpus, "colour": colours[reading]}
            together[reading.folder] = replace(reading, run=reading.run | marks)
    return together


def _text_of(run: Record, labels: dict[str, str]) -> str:
    data = run["settings"].get("data", [])
    sources = map(str, data if isinstance(data, list) else [data])
    return describe([labels.get(source, Path(source).name) for source in sources])


@lru_cache(MOST_CARDS)
def _result_of(comparison: Path, _stamp_of_summary: Hashable) -> list[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = as_of_today(json.loads((comparison / SUMMARY).read_bytes()))
        return list(map(str, [summary["winner"], *summary["unranked"], *summary["verdicts"]]))
    return []
