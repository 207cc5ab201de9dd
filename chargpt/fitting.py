"""Training in one call, for notebooks and scripts: `chargpt.fit`, and the `Run` that it returns."""

import html
import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from chargpt import train
from chargpt.errors import Interrupted, UserError
from chargpt.loaded import LanguageModel, PointsModel, Translator, load
from chargpt.monitor.display import Terminal
from chargpt.monitor.notebook import Cell, in_notebook
from chargpt.monitor.verdict import Verdict, verdict_on
from chargpt.options import DEFAULT_PRESET
from chargpt.ownership import METRICS, holds_run
from chargpt.page.document import render
from chargpt.page.sharing import notebook_page
from chargpt.run.continuation import resolve_settings, saved_settings
from chargpt.settings import Settings
from chargpt.storage.metrics import Record, best_loss, read_records
from chargpt.storage.private import is_bundled
from chargpt.storage.status import run_status


class Run:
    """A run's folder, read afresh at each use. In a notebook it displays its curves."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()  # a notebook may change its directory
        if not holds_run(self.folder):
            raise UserError(f"{folder} holds no run. `chargpt runs` lists those that there are.")

    @property
    def settings(self) -> Settings:
        return replace(Settings.from_values(saved_settings(self.folder)), out_dir=str(self.folder))

    @property
    def metrics(self) -> list[Record]:
        return read_records(self.folder / METRICS)

    @property
    def status(self) -> str:
        """finished, interrupted, running or diverged."""
        return run_status(self.folder, self.metrics)

    @property
    def verdict(self) -> Verdict:
        """What became of it: `kind`, `reason`, and `advice` on what to try next."""
        return verdict_on(self.folder)

    def load(self, **options: Any) -> LanguageModel | Translator | PointsModel:
        """The best model. The options are those of `chargpt.load`."""
        return load(self.folder, **options)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        loss = best_loss(self.metrics)
        result = "" if loss is None else f", best val loss {loss:.4f}"
        return f"<Run {self.folder.name}: {self.status}{result} ({self.verdict.kind})>"

    def _repr_html_(self) -> str:
        page = html.escape(render(notebook_page(self.folder, self.settings)))
        return (
            '<iframe title="chargpt report" sandbox="allow-scripts allow-forms" '
            f'style="width:100%;height:720px;border:0" srcdoc="{page}"></iframe>'
        )


def load_settings(config: str | os.PathLike[str] = DEFAULT_PRESET, **settings: Any) -> Settings:
    """What `fit` would train with."""
    return resolve_settings(os.fspath(config), settings)


def fit(
    config: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    current_code: bool = False,
    **settings: Any,
) -> Run:
    """Train as `train.py --config CONFIG` does, with any setting as a keyword.

    Ctrl-C, or a notebook's stop button, saves the run and raises KeyboardInterrupt.
    """
    if resume and overwrite:
        raise UserError("Pass resume or overwrite, not both.")
    resolved = resolve_settings(os.fspath(config) if config else None, settings, resume)
    display = Cell(is_bundled(resolved)) if in_notebook() else Terminal()
    try:
        with display.taking_notices() if isinstance(display, Cell) else nullcontext():
            folder = train.run(
                resolved,
                resume=resume,
                overwrite=overwrite,
                display=display,
                current_code=current_code,
            )
    except Interrupted as stop:
        if stop.signal_number != signal.SIGINT:
            raise
        again = f"chargpt.fit(resume=True, out_dir={str(display.folder)!r})"
        raise KeyboardInterrupt(f"Stopped, and saved. To continue: {again}") from None
    return Run(folder)
