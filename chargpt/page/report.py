"""The data of a report: one run, several overlaid, or a comparison."""

import logging
from collections.abc import Sequence
from pathlib import Path

from chargpt.cli import quiet
from chargpt.errors import UserError
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel, load
from chargpt.monitor.metrics import Record
from chargpt.page.document import page_data, render
from chargpt.page.playground import describe_model, sampling_notices
from chargpt.page.run_data import corpus_of, describe_run, numbered_alike, outline_run

log = logging.getLogger(__name__)


def write_report(folders: Sequence[Path], path: Path, comparison: Record | None = None) -> None:
    data = report_data(folders)
    for notice in data["notices"]:
        log.warning(notice)
    write_atomically(path, render(data | {"comparison": comparison}))


def report_data(folders: Sequence[Path]) -> Record:
    """The playground has the first run's model."""
    runs = [describe_run(folder) for folder in folders]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder)} for run, folder in zip(runs, folders, strict=True)]
    _group(runs, folders, colours=range(len(runs)))
    title, status = (
        (f"{len(runs)} runs", None) if runs[1:] else (runs[0]["name"], runs[0]["status"])
    )
    return page_data(title, status=status, runs=runs, **_playground(folders[0], runs[0]["name"]))


def comparison_data(
    title: str, arms: Sequence[list[Path]], comparison: Record, best: int
) -> Record:
    """`arms` has each arm's folders, one a seed. The playground has the model of arm `best`."""
    runs = [
        outline_run(folder) if seed else describe_run(folder)
        for folders in arms
        for seed, folder in enumerate(folders)
    ]
    colours = [index for index, folders in enumerate(arms) for _ in folders]
    _group(runs, [folder for folders in arms for folder in folders], colours)
    playground = _playground(arms[best][0], arms[best][0].name)
    return page_data(title, status="finished", runs=runs, comparison=comparison, **playground)


def _group(runs: list[Record], folders: Sequence[Path], colours: Sequence[int]) -> None:
    keys = [
        corpus_of(f, run["settings"]) if runs[1:] else 0
        for f, run in zip(folders, runs, strict=True)
    ]
    for run, colour, corpus in zip(runs, colours, numbered_alike(keys), strict=True):
        run |= {"colour": colour, "corpus": corpus}


def _playground(folder: Path, name: str) -> Record:
    try:
        with quiet():  # describe_run has loaded it, and given any warning
            loaded = load(folder)
        if not isinstance(loaded, LanguageModel):
            return {}
        return {"model": describe_model(loaded, name), "notices": sampling_notices(loaded)}
    except UserError as error:
        return {"notices": [f"There is no playground. {error}"]}
