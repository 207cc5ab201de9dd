"""What the lab shows: a card for each run, comparison and job, as web/lab/contract.js has it."""

import json
import threading
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from chargpt import limits
from chargpt.cli import command_line
from chargpt.corpus.locations import describe
from chargpt.errors import UserError
from chargpt.experiments.summary import is_comparison
from chargpt.files import RUNS
from chargpt.lab.jobs import Job, Jobs
from chargpt.lab.texts import listed_texts
from chargpt.monitor.differences import RANKED, Traits, logged_corpus, traits_of, unique_labels
from chargpt.options import PRESETS
from chargpt.ownership import CONFIG, METRICS, PLAN, STARTS, SUMMARY, holds_run, read_starts
from chargpt.page.run_data import corpus_of, numbered_alike, outline_run
from chargpt.storage.code import HOME, digests, read_code
from chargpt.storage.folders import is_locked
from chargpt.storage.metrics import Record
from chargpt.storage.status import DEPTH

MOST_CARDS = 50
GAUGES = ("learning_rate", "chars_per_second", "dead_units")  # curves that only a report draws


class Reading(NamedTuple):
    run: Record
    traits: Traits
    corpus: Hashable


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
        shown = [folder for folder in folders if folder in jobs or folder in folders[-MOST_CARDS:]]
        with self._lock:
            readings = {folder: found for folder in shown if (found := _current(folder))}
        runs, texts = _set_together(readings, folders), listed_texts()
        cards = [self._card(folder, runs.get(folder), jobs.get(folder), texts) for folder in shown]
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
        self, folder: Path, run: Record | None, job: Job | None, texts: dict[str, str]
    ) -> Record:
        compares = job.words[0] == "compare" if job else is_comparison(folder)
        card: Record = {
            "name": _name(folder),
            "run": run,
            "compares": compares,
            "text": "",
            "result": [],
        }
        card |= {"job": job.state if job else None, "error": job.error if job else ""}
        card["command"] = command_line(*job.words) if job else ""
        if run:
            card["command"] = command_line("train", "--config", folder / CONFIG)
            card["text"] = _text_of(run["settings"], texts)
        elif job and not compares:
            card["text"] = " ".join(word for word in job.words if "=" in word and word[:2] == "--")
        if compares and job and job.has_process:
            card["result"] = self.jobs.said(job).splitlines()[-1:]
        elif compares:
            card["result"] = _result_of(folder)
        card["ranked"] = bool(
            run and run["status"] == "finished" and run["verdict"]["kind"] in RANKED
        )
        return card


def _name(folder: Path) -> str:
    return folder.relative_to(RUNS).as_posix()


def _folders(place: Path, depth: int = DEPTH) -> Iterator[Path]:
    """The runs and the comparisons, without the runs inside those."""
    for folder in place.glob("[!.]*/"):
        if holds_run(folder) or is_comparison(folder):
            yield folder
        elif depth > 1:
            yield from _folders(folder, depth - 1)


def _stamp(path: Path) -> tuple[int, int]:
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return 0, 0


@lru_cache(4096)
def _began(folder: Path, _stamp_of_starts: Hashable) -> tuple[float, str]:
    if starts := read_starts(folder):
        return datetime.fromisoformat(starts[0]["date"]).timestamp(), folder.name
    return max(_stamp(folder / CONFIG), _stamp(folder / PLAN))[0] / 1e9, folder.name


def _current(folder: Path) -> Reading | None:
    stamps = tuple(_stamp(folder / name) for name in (METRICS, CONFIG, STARTS))
    return _read(folder, is_locked(folder), stamps) if holds_run(folder) else None


@lru_cache(4 * MOST_CARDS)
def _read(folder: Path, running: bool, _stamps: Hashable) -> Reading | None:
    """Only a run that has changed is read again, so that watching costs training little."""
    with suppress(UserError, OSError):  # it has logged nothing yet, or is being moved
        run = outline_run(folder, running)
        run["curves"] |= {name: [] for name in GAUGES}
        run["samples"] = run["samples"][-1:]
        corpus = logged_corpus(folder, run["settings"]) or corpus_of(folder, run["settings"])
        return Reading(run, traits_of(folder), str(corpus))
    return None


def _set_together(readings: dict[Path, Reading], folders: list[Path]) -> dict[Path, Record]:
    """Each run with its colour, and its label among those that were scored on the same text."""
    corpora = numbered_alike([reading.corpus for reading in readings.values()])
    by_corpus, runs = defaultdict(list), {}
    for folder, corpus in zip(readings, corpora, strict=True):
        by_corpus[corpus].append(folder)
    colours = {folder: at for at, folder in enumerate(filter(holds_run, folders))}
    for corpus, alike in by_corpus.items():
        names = list(map(_name, alike))
        labels = unique_labels([readings[folder].traits for folder in alike], names)
        for folder, name, label in zip(alike, names, labels, strict=True):
            marks = {"name": name, "arm": label, "corpus": corpus, "colour": colours.get(folder, 0)}
            runs[folder] = readings[folder].run | marks
    return runs


def _text_of(settings: Record, texts: dict[str, str]) -> str:
    data = settings.get("data", [])
    labels = {str(Path(source).absolute()): label for source, label in texts.items()} | texts
    sources = map(str, data if isinstance(data, list) else [data])
    return describe([labels.get(source, Path(source).name) for source in sources])


def _result_of(comparison: Path) -> list[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((comparison / SUMMARY).read_bytes())
        return list(map(str, [summary["winner"], *summary["unranked"], *summary["verdicts"]]))
    return []
