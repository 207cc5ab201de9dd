"""`--watch`: a page that follows a run, or the runs of a comparison."""

import os
import sys
import threading
import webbrowser
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from chargpt.cli import quiet, say
from chargpt.corpus.batches import Batch
from chargpt.errors import ChargptError, UserError
from chargpt.files import write_atomically
from chargpt.monitor.metrics import Record
from chargpt.monitor.progress import Display, TimeLeft
from chargpt.ownership import REPORT, may_replace
from chargpt.page.document import page_data, render
from chargpt.page.report import report_data
from chargpt.page.run_data import numbered_alike, outline_run
from chargpt.page.server import PageServer
from chargpt.storage.status import status_after

FAREWELL_SECONDS = 5  # the longest that a finished run waits for a browser


class LivePage:
    """Serves the page for as long as its `with` block lasts. It only reads the runs' logs."""

    def __init__(self, title: str, arms: Sequence[Sequence[Path]]) -> None:
        self.title, self.arms = title, arms
        self.baselines: dict[Path, dict[str, float]] = {}
        self.live: Record = {"share": 0.0, "seconds_left": None, "run": ""}
        self.last_data: Record | None = None  # the report, once there is one
        self._time_left = TimeLeft()

    def __enter__(self) -> Self:
        self._server = PageServer(self.snapshot)
        say(f"Watch   {self._server.address}")
        self._awaited = _open_browser(self._server.address)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            data = self.last_data or self.snapshot() | {"live": None}
            data |= {"status": status_after(kind)} if kind else {}
            self._server.end(data, self._awaited and not kind, FAREWELL_SECONDS)
        finally:
            self._server.close()

    def advance(self, share: float, run: str = "") -> None:
        self.live = {"share": share, "seconds_left": self._time_left.at(share), "run": run}

    def snapshot(self) -> Record:
        runs = []
        for colour, folders in enumerate(self.arms):
            known = next((self.baselines[f] for f in folders if f in self.baselines), {})
            for folder in folders:
                with suppress(UserError, OSError):  # it has not begun
                    runs.append(outline_run(folder) | {"colour": colour, "baselines": known})
        having = [run for run in runs if run["baselines"]]
        corpora = numbered_alike([str(run["baselines"]) for run in having])
        for run, corpus in zip(having, corpora, strict=True):
            run["corpus"] = corpus
        alone = sum(map(len, self.arms)) == len(runs) == 1
        status = "diverged" if alone and runs[0]["status"] == "diverged" else "running"
        return page_data(self.title, status=status, live=self.live, runs=runs)


class Watched(Display):
    """Another display, with a live page beside it. At the end it writes the run's report."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.page: LivePage | None = None

    def begin(self, folder: Path, baselines: Callable[[], dict[str, float]]) -> None:
        self.folder, page = folder, LivePage(folder.resolve().name, [[folder]])
        page.baselines[folder] = baselines()
        self.page = page.__enter__()

    def say(self, text: str) -> None:
        self.display.say(text)

    def show(self, record: Record, progress: float, unit: str) -> None:
        self.display.show(record, progress, unit)
        if self.page:
            self.page.advance(progress)

    def scoring(self, batches: Iterable[Batch], targets: int) -> Iterable[Batch]:
        return self.display.scoring(batches, targets)

    def __exit__(self, *error: Any) -> None:
        self.display.__exit__(*error)
        if not (page := self.page) or not self.folder:
            return
        try:
            with quiet(), suppress(ChargptError):  # the run's own result or error comes first
                page.last_data, path = report_data([self.folder]), self.folder / REPORT
                if may_replace(path) or not os.path.lexists(path):
                    write_atomically(path, render(page.last_data))
                    self.say(f"\nThe page is saved as {path}")
        finally:
            page.__exit__(*error)


def _open_browser(address: str) -> bool:
    """Without a screen, Python would pick a text browser, which takes over the terminal."""
    screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    with suppress(webbrowser.Error):
        if screen or sys.platform in ("win32", "darwin"):
            threading.Thread(target=webbrowser.get().open, args=(address,), daemon=True).start()
            return True
    return False
