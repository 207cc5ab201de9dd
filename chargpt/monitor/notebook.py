"""What a notebook's cell shows of a run: one output that is redrawn in place.

A notebook is saved with its outputs, and then shared. So what the run says, and its samples, stay
only as long as it runs, unless its text is public.
"""

import base64
import html
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from chargpt.cli import counted, printable
from chargpt.monitor.display import Display
from chargpt.monitor.plots import loss_picture
from chargpt.storage.metrics import Record, series

LEAST_PAUSE = 1.0  # seconds between drawings
PAUSE_FACTOR = 20  # and at least this many times as long as one took, so training hardly slows


CLEARED = "may name your files, and so left this cell. `chargpt data` shows what is read."


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")  # a kernel has imported it already
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Cell(Display):
    def __init__(self, public: bool = False) -> None:
        self.public, self._said, self._ended = public, "", False
        self.notices: list[str] = []
        self.records: list[Record] = []
        self.progress = 0.0
        self._next_drawing = 0.0
        self._output: Any = None

    @contextmanager
    def taking_notices(self) -> Iterator[None]:
        """They name files and quote them, and on stderr they would be saved with the notebook."""
        logger, handler = logging.getLogger("chargpt"), _Notices(self)
        propagated, logger.propagate = logger.propagate, False
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.propagate = propagated
            self.__exit__()

    def begin(self, folder: Path, baselines: Callable[[], dict[str, float]]) -> None:
        self.folder, self.baseline = folder, next(iter(baselines().items()))

    def say(self, text: str) -> None:
        self._said = text
        self._draw()

    def show(self, record: Record, progress: float, unit: str) -> None:
        self.records.append(record)
        self.progress = progress
        if time.monotonic() >= self._next_drawing:
            self._draw()

    def __exit__(self, *_: object) -> None:
        self._ended = True
        self._draw()

    def _draw(self) -> None:
        from IPython.display import HTML, display

        began = time.monotonic()
        content = HTML(self._html())
        if self._output:
            self._output.update(content)
        else:
            self._output = display(content, display_id=True)
        took = time.monotonic() - began
        self._next_drawing = began + max(LEAST_PAUSE, PAUSE_FACTOR * min(took, 0.25))

    def _html(self) -> str:
        said = [*self.notices, self._said]
        if self._ended and self.public:
            said = self.notices
        elif self._ended:
            said = [f"{counted(len(self.notices), 'notice')} {CLEARED}"] if self.notices else []
        if not self.records:
            return "".join(map(_as_text, said))
        status = f"step {self.records[-1]['step']:,}"
        for _, loss in series(self.records, "val_loss")[-1:]:
            status += f", val loss {loss:.4f}"
        if self.seconds_left and self.progress < 1:
            status += f", {tqdm.format_interval(self.seconds_left)} left"
        parts = [f'<p><progress value="{self.progress:.3f}"></progress> {status}</p>']
        if picture := loss_picture("", self.records, self.baseline):
            source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
            parts.append(f'<img alt="The loss by step" width="600" src="{source}">')
        if self.public or not self._ended:
            said = [sample for _, sample in series(self.records, "sample")[-1:]] + said
        return "\n".join([*parts, *map(_as_text, said)])


class _Notices(logging.Handler):
    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self.cell = cell

    def emit(self, record: logging.LogRecord) -> None:
        self.cell.notices.append(record.getMessage())


def _as_text(text: str) -> str:
    return f'<pre style="white-space:pre-wrap">{html.escape(printable(text))}</pre>'
