"""The lab's queue. A job is one `train` or `compare` command, and one runs at a time.

A job's process outlives the lab, and the queue is saved, so the next lab takes up both. It is saved
in the account's own cache: a folder of runs may come from anyone, and must start nothing.
"""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil
from filelock import FileLock, Timeout

from chargpt.errors import UserError
from chargpt.files import BUNDLE, INSTALLED, PACKAGE, RUNS, write_atomically
from chargpt.ownership import METRICS, SUMMARY, holds_run
from chargpt.storage.metrics import read_records

APART: dict[str, Any]
if sys.platform == "win32":
    STOP, APART = signal.CTRL_BREAK_EVENT, {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    STOP, APART = signal.SIGTERM, {"start_new_session": True}  # so that Ctrl-C is the lab's alone
LOG_TAIL = 4000  # bytes
FAILURE = re.compile(r"(?ms)^(?:Error: |(?=Traceback \(most recent call last\):|  File \")).*")


@dataclass
class Job:
    folder: str  # that it writes to
    words: list[str]  # of the command, without that folder
    state: Literal["waiting", "running", "stopping", "stopped", "failed"] = "waiting"
    pid: int = 0
    error: str = ""
    began: float = 0.0

    @property
    def has_process(self) -> bool:
        return self.state in ("running", "stopping")

    @property
    def out_dir_flag(self) -> str:
        return f"--out-dir={self.folder}"

    def is_told_by_its_folder(self) -> bool:
        """A run's is once it has a log. A comparison's summary may be that of fewer seeds."""
        summary = Path(self.folder, SUMMARY)
        is_new = self.began and summary.is_file() and summary.stat().st_mtime > self.began
        return bool(is_new or read_records(Path(self.folder, METRICS)))


@contextmanager
def open_jobs(home: Path) -> Iterator["Jobs"]:
    home.mkdir(0o700, parents=True, exist_ok=True)  # the logs there hold samples
    try:
        lock = FileLock(home / "lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"A lab is already open on {RUNS.resolve()}. Use the address that it printed, or "
            "close it with Ctrl-C."
        ) from None
    with lock:
        yield Jobs(home)


class Jobs:
    """The page's requests come in threads of their own, so each method takes the lock."""

    def __init__(self, home: Path) -> None:
        self._home, self._lock, self._changed = home, threading.RLock(), False
        self._child: subprocess.Popen[bytes] | None = None
        self._first_log: Path | None = None  # of a run whose first point is awaited
        self._jobs: dict[str, Job] = {}
        with suppress(OSError, ValueError, TypeError):
            saved = (Job(**fields) for fields in json.loads((home / "jobs.json").read_bytes()))
            self._jobs = {job.folder: job for job in saved}

    def listed(self) -> list[Job]:
        with self._lock:
            return list(map(replace, self._jobs.values()))

    def add(self, folder: Path, words: list[str] | None = None) -> None:
        """Without `words`, what was begun in the folder goes on."""
        with self._lock:
            earlier = self._jobs.get(str(folder))
            if earlier and earlier.state not in ("stopped", "failed"):
                return  # as after a double click
            if holds_run(folder):
                words = ["train", "--resume"]
            elif earlier and not words:
                words = earlier.words
            if not words:
                raise UserError(f"{folder} was begun in a terminal. Its command goes on with it.")
            self._jobs.pop(str(folder), None)  # to the back of the queue
            self._jobs[str(folder)] = Job(str(folder), words)
            self._save()

    def stop(self, folder: Path) -> None:
        """A run saves before it ends. Only a process that a lab has started is ever told to."""
        with self._lock:
            if not (job := self._jobs.get(str(folder))):
                raise UserError(
                    "The lab is not running this. If a terminal is, press Ctrl-C there."
                )
            if job.state == "waiting":
                self._end(job, "")
            elif job.has_process and self._is_alive(job):
                job.state = "stopping"
                with suppress(ProcessLookupError):
                    os.kill(job.pid, STOP)
            self._save()

    def forget(self, folder: Path) -> None:
        """Take a job that has ended off the list. What it has written stays."""
        with self._lock:
            if (job := self._jobs.get(str(folder))) and job.state in ("stopped", "failed"):
                self._drop(job)
                with suppress(OSError):
                    folder.rmdir()  # only if it is empty
                self._save()

    def advance(self) -> bool:
        """Start the next job, if the last has ended. Returns whether anything is new."""
        with self._lock:
            for job in [job for job in self._jobs.values() if job.has_process]:
                if not self._is_alive(job):
                    self._end(job, self._failure(job))
                    self._save()
            waiting = [job for job in self._jobs.values() if job.state == "waiting"]
            if waiting and not any(job.has_process for job in self._jobs.values()):
                self._start(waiting[0])
                self._save()
            if self._first_log and read_records(self._first_log):
                self._first_log, self._changed = None, True
            changed, self._changed = self._changed, False
            return changed

    def said(self, job: Job) -> str:
        """The end of what its command has printed."""
        with suppress(OSError), open(self._log(job), "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - LOG_TAIL))
            return log.read().decode(errors="replace").strip()
        return ""

    def _start(self, job: Job) -> None:
        name, *flags = job.words
        program = [BUNDLE / "train.py"] if name == "train" and not INSTALLED else [PACKAGE, name]
        command = [sys.executable, *map(str, program), *flags, job.out_dir_flag]
        try:
            with open(self._log(job), "wb") as log:
                streams: dict[str, Any] = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": log,
                    "stderr": log,
                }
                self._child = subprocess.Popen(command, **streams, **APART)
        except (OSError, ValueError) as error:
            self._end(job, f"It could not be started: {error}")
        else:
            job.state, job.pid, job.began = "running", self._child.pid, time.time()
            self._first_log = Path(job.folder, METRICS)

    def _is_alive(self, job: Job) -> bool:
        if self._child and self._child.pid == job.pid:
            return self._child.poll() is None
        with suppress(psutil.Error):  # an earlier lab's, whose number may since be another's
            process = psutil.Process(job.pid)
            return process.cmdline()[-1:] == [job.out_dir_flag] and Path().samefile(process.cwd())
        return False

    def _failure(self, job: Job) -> str:
        if found := FAILURE.search(self.said(job)):
            return found[0].removeprefix("Error: ")
        status = self._child.returncode if self._child and self._child.pid == job.pid else 0
        if job.state == "running" and status < 0:
            return f"Something else ended its process (signal {-status}). Memory may have run out."
        return ""

    def _end(self, job: Job, error: str) -> None:
        job.state, job.error = "failed" if error else "stopped", error
        if not error and job.is_told_by_its_folder():
            self._drop(job)

    def _drop(self, job: Job) -> None:
        del self._jobs[job.folder]
        self._log(job).unlink(missing_ok=True)

    def _log(self, job: Job) -> Path:
        return self._home / f"{hashlib.sha256(os.fsencode(job.folder)).hexdigest()[:16]}.log"

    def _save(self) -> None:
        self._changed = True
        write_atomically(self._home / "jobs.json", json.dumps([*map(asdict, self._jobs.values())]))
