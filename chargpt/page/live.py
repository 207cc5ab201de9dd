"""`--watch`: a page that follows a run, or the runs of a comparison."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from chargpt.cli import command_line, quiet
from chargpt.corpus.batches import Batch
from chargpt.errors import ChargptError, UserError
from chargpt.files import write_atomically
from chargpt.monitor.differences import logged_corpus
from chargpt.monitor.display import Display, TimeLeft
from chargpt.ownership import REPORT, holds_run, may_replace
from chargpt.page.access import announced, new_channel, save_channel, saved_channel
from chargpt.page.document import page_data, render
from chargpt.page.report import of_arm, report_data
from chargpt.page.run_data import numbered_alike, outline_run, with_command
from chargpt.page.server import PageServer
from chargpt.storage.metrics import Record
from chargpt.storage.status import status_after

FAREWELL_SECONDS = 5  # the longest that a finished run waits for a browser


class LivePage:
    """Serves the page for as long as its `with` block lasts. It only reads the runs' logs.

    `arms` has the folders of each arm's runs. Assign to it when they move.
    """

    def __init__(
        self, title: str, arms: Sequence[Sequence[Path]], names: Sequence[str] = ()
    ) -> None:
        """`names` are those of a comparison's arms."""
        self.title, self.arms, self.names = title, arms, names
        self.baselines: dict[str, float] = {}  # for a log that has none
        self.live: Record = {"share": 0.0, "seconds_left": None, "run": "", "last_step": None}
        self.last_data: Record | None = None  # the report, once there is one
        self._runs: dict[tuple[int, int], Record] = {}  # as last read, by arm and seed
        self._channel = new_channel()
        self._exit = ExitStack()
        self._time_left = TimeLeft()

    @property
    def folder(self) -> Path:
        """The run's, or the comparison's."""
        first = self.arms[0][0]
        return (first.parent if self.names else first).resolve()

    def __enter__(self) -> Self:
        self._server = PageServer(self.snapshot, saved_channel(self.folder))
        self._exit.callback(self._server.close)
        self._channel = self._server.channel
        save_channel(self.folder, self._channel)
        announcement = announced("Watch", self._server.address, self.folder.parent)
        self._awaited = self._exit.enter_context(announcement)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._exit:
            save_channel(self.folder, self._channel)  # the folder may have moved
            data = self.last_data or self.snapshot(running=False) | {"live": None}
            data = data | {"served": self._served(data)}
            if not self.names:
                data["runs"] = [with_command(run, self.folder, "--watch") for run in data["runs"]]
            data |= {"status": status_after(kind)} if kind else {}
            self._server.end(data, self._awaited and not kind, FAREWELL_SECONDS)

    def advance(self, share: float, run: str = "", seconds_left: float | None = None) -> None:
        """Without `seconds_left`, a comparison's is judged by its pace."""
        if seconds_left is None and self.names:
            seconds_left = self._time_left.at(share)
        self.live = self.live | {"share": share, "seconds_left": seconds_left, "run": run}

    def snapshot(self, running: bool = True) -> Record:
        for colour, folders in enumerate(self.arms):
            for seed, folder in enumerate(folders):
                with suppress(UserError, OSError):  # it has not begun, or has just been moved
                    self._runs[colour, seed] = self._read(folder, colour, running)
        runs = [run for _, run in sorted(self._runs.copy().items())]
        corpora = numbered_alike([run["corpus"] for run in runs])
        runs = [run | {"corpus": corpus} for run, corpus in zip(runs, corpora, strict=True)]
        alone = sum(map(len, self.arms)) == len(runs) == 1
        status = "diverged" if alone and runs[0]["status"] == "diverged" else "running"
        live = _of_the_whole_run(self.live, runs[0]) if alone else self.live
        data = page_data(self.title, status=status, live=live, runs=runs)
        return data | {"served": self._served(data)}

    def _read(self, folder: Path, colour: int, running: bool) -> Record:
        run = outline_run(folder, running)
        run["colour"], run["baselines"] = colour, run["baselines"] or self.baselines
        if not self.names:
            return run | {"name": self.title, "arm": self.title}
        run["corpus"] = logged_corpus(folder, run["settings"]) or str(run["baselines"])
        if run["verdict"]["kind"] == "stopped early":
            advice = "The command that began the comparison goes on with it."
            run["verdict"] |= {"advice": advice}
        return of_arm(run, self.names[colour])

    def _served(self, data: Record) -> Record:
        """What a tab needs once this process is gone."""
        report, sharing = self.folder / REPORT, ""
        if data["model"] and not self.names:
            flags = "--checkpoint", self.folder, "--format", "html", "--out", "model.html"
            sharing = command_line("export", *flags)
        return {
            "secret": self._channel.secret,
            "saved": str(report) if self.last_data and may_replace(report) else "",
            "to_report": command_line("report", self.folder),
            "to_share": sharing,
        }


def _of_the_whole_run(live: Record, run: Record) -> Record:
    """A run that is extended starts a new schedule, whose share leaves out the earlier steps."""
    settings, steps = run["settings"], run["steps"]
    seconds, planned = 60 * settings.get("max_minutes", 0), settings.get("max_iters", steps)
    spent = run["seconds"] / seconds if seconds else steps / max(1, planned)
    share = max(live["share"], min(spent, 0.99))
    last_step = round(steps / (share or 1)) if seconds else planned
    return live | {"share": share, "last_step": steps if share == 1 else last_step}


class Watched(Display):
    """Another display, with a live page beside it. At the end it writes the run's report."""

    flags = ("--watch",)

    def __init__(self, display: Display) -> None:
        self.display = display
        self.page: LivePage | None = None

    def begin(self, folder: Path, baselines: Callable[[], dict[str, float]]) -> None:
        self.folder, page = folder, LivePage(_title_of(folder), [[folder]])
        self.display.begin(folder, baselines)
        page.baselines = baselines()
        self.page = page.__enter__()

    def move(self, folder: Path) -> None:
        self.folder = folder
        self.display.move(folder)
        if self.page:
            self.page.title, self.page.arms = _title_of(folder), [[folder]]

    def expect(self, progress: float, seconds_left: float | None) -> None:
        self.display.expect(progress, seconds_left)
        if self.page:
            self.page.advance(progress, seconds_left=seconds_left)

    def say(self, text: str) -> None:
        self.display.say(text)

    def show(self, record: Record, progress: float, unit: str) -> None:
        self.display.show(record, progress, unit)

    def scoring(self, batches: Iterable[Batch], targets: int) -> Iterable[Batch]:
        if self.page:
            self.page.advance(1.0, "scoring the whole validation split")
        return self.display.scoring(batches, targets)

    def __exit__(self, *error: Any) -> None:
        self.display.__exit__(*error)
        if not (page := self.page) or not self.folder:
            return
        try:
            page.advance(page.live["share"], "writing the report")
            with quiet(), suppress(ChargptError, OSError):  # the run's own result comes first
                page.last_data, path = report_data([self.folder]), self.folder / REPORT
                if may_replace(path) or not os.path.lexists(path):
                    write_atomically(path, render(page.last_data))
                    self.say(f"\nThe page is saved as {path}")
        finally:
            page.__exit__(*error)


def _title_of(folder: Path) -> str:
    """With --overwrite, a run trains in a folder inside the one that the user named."""
    folder = folder.resolve()
    return f"{folder.parent.name}/{folder.name}" if holds_run(folder.parent) else folder.name
