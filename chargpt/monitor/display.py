"""What the user sees of a run: a bar on a terminal, and plain lines anywhere else."""

import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from chargpt.cli import printable, say
from chargpt.corpus.batches import Batch, Item
from chargpt.storage.metrics import ROUGH, Record

SECONDS_BETWEEN_LINES = 5
LEAST_PROGRESS = 0.03  # to judge the time left by: the start of a run is its slowest part
SCOPE_NOTES = {"subset": " (on a fixed subset)", ROUGH: " (roughly, on a small subset)"}


class TimeLeft:
    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None  # the time and progress at the first call

    def at(self, progress: float) -> float | None:
        """In seconds, once there has been progress to judge by."""
        now = time.monotonic()
        began, start = self._first = self._first or (now, progress)
        if progress - start < LEAST_PROGRESS:
            return None
        return (now - began) / (progress - start) * (1 - progress)


class ProgressBar:
    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._time_left = TimeLeft()
        self._printed = time.monotonic()

    def update(self, progress: float, status: str, left: float | None = None) -> None:
        """`left` is in seconds. Without it, the bar goes by its own pace."""
        now, by_pace = time.monotonic(), self._time_left.at(progress)
        if (left := by_pace if left is None else left) is not None:
            status += f", {tqdm.format_interval(left)} left"
        if sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| {desc}"
                self._bar = tqdm(total=1, bar_format=layout, leave=False, dynamic_ncols=True)
            self._bar.n = progress
            self._bar.set_description_str(printable(status))
        elif now - self._printed > SECONDS_BETWEEN_LINES:
            self._printed = now
            say(f"{progress:4.0%} {status}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def with_progress(batches: Iterable[Item], count: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, if scoring them takes long enough to want one."""
    return tqdm(batches, "Scoring", count, unit="batch", leave=False, delay=2, disable=None)


class Display:
    """Shows nothing. Processes other than rank 0 use it as it is."""

    folder: Path | None = None
    seconds_left: float | None = None
    flags: tuple[str, ...] = ()  # that ask for this display on a command line

    def begin(self, folder: Path, baselines: Callable[[], dict[str, float]]) -> None:
        """Before a run's first step."""
        self.folder = folder

    def move(self, folder: Path) -> None:
        """The run is in this folder from now on."""
        self.folder = folder

    def expect(self, progress: float, seconds_left: float | None) -> None:
        """As a run begins or resumes, and before each record."""
        self.seconds_left = seconds_left

    def say(self, text: str) -> None:
        pass

    def show(self, record: Record, progress: float, unit: str) -> None:
        pass

    def scoring(self, batches: Iterable[Batch], targets: int) -> Iterable[Batch]:
        return batches

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Terminal(Display):
    def __init__(self) -> None:
        self.bar = ProgressBar()

    def say(self, text: str) -> None:
        say(text)

    def show(self, record: Record, progress: float, unit: str) -> None:
        if "train_loss" in record:
            self.bar.update(
                progress,
                f"step {record['step']}, loss {record['train_loss']:.4f}, "
                f"{record['chars_per_second']:,.0f} {unit}/s",
                self.seconds_left,
            )
        if "val_loss" in record:
            scope = SCOPE_NOTES.get(record["val_scope"], "")
            right = f", exact match {record['exact_match']:.1%}" if "exact_match" in record else ""
            say(f"\nstep {record['step']}: val loss {record['val_loss']:.4f}{right}{scope}")
        if sample := record.get("sample"):
            shown = printable(sample.strip("\n")) or "(nothing but line breaks)"
            say(textwrap.indent(shown, "    | ", lambda _: True))

    def scoring(self, batches: Iterable[Batch], targets: int) -> Iterator[Batch]:
        self.bar.close()
        self.bar, scored = ProgressBar(), 0
        for batch in batches:
            yield batch
            scored += batch[1].numel()
            self.bar.update(min(1, scored / targets), "saved; scoring the whole validation split")

    def __exit__(self, *_: object) -> None:
        self.bar.close()
