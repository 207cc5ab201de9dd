"""The data of a report: one run, several overlaid, or a comparison."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from chargpt.cli import quiet
from chargpt.errors import ChargptError, UserError
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel, load
from chargpt.monitor.differences import traits_of, unique_labels
from chargpt.ownership import METRICS, REPORT, is_report_of
from chargpt.page.document import page_data, render
from chargpt.page.playground import describe_model, sampling_notices
from chargpt.page.run_data import corpora_of, describe_run, outline_run
from chargpt.storage.metrics import Record

log = logging.getLogger(__name__)


def write_report(folders: Sequence[Path], path: Path, comparison: Record | None = None) -> None:
    write_page(report_data(folders) | {"comparison": comparison}, path)


def write_page(data: Record, path: Path) -> None:
    for notice in data["notices"]:
        log.warning(notice)
    write_atomically(path, render(data))


def refresh_report(folder: Path) -> None:
    """Write a run's own report again, if the run has gone on since."""
    with quiet(), suppress(ChargptError, OSError):  # the run's own result or error comes first
        written, logged = ((folder / name).stat().st_mtime_ns for name in (REPORT, METRICS))
        if written < logged and is_report_of(folder):
            write_report([folder], folder / REPORT)


def report_data(folders: Sequence[Path], moved: Record | None = None) -> Record:
    """The playground has the first run's model. `moved` has a corpus's new paths."""
    runs = [describe_run(folder, moved) for folder in folders]
    if len({run["name"] for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run["name"] = str(folder)
    if runs[1:]:
        arms = unique_labels(list(map(traits_of, folders)), [run["name"] for run in runs])
        runs = [run | {"arm": arm} for run, arm in zip(runs, arms, strict=True)]
    _group(runs, folders, colours=range(len(runs)))
    title, status = (
        (f"{len(runs)} runs", None) if runs[1:] else (runs[0]["name"], runs[0]["status"])
    )
    return page_data(title, status=status, runs=runs, **_playground(folders[0], runs[0]["name"]))


def comparison_data(
    title: str,
    arms: Sequence[list[Path]],
    comparison: Record,
    best: int,
    moved: Record | None = None,
) -> Record:
    """`arms` has each arm's folders, one a seed. The playground has the model of arm `best`."""
    names = comparison.get("arms") or [folders[0].name for folders in arms]
    runs = [
        of_arm(outline_run(folder) if seed else describe_run(folder, moved), name)
        for name, folders in zip(names, arms, strict=True)
        for seed, folder in enumerate(folders)
    ]
    colours = [index for index, folders in enumerate(arms) for _ in folders]
    _group(runs, [folder for folders in arms for folder in folders], colours)
    playground = _playground(arms[best][0], runs[colours.index(best)]["name"])
    return page_data(title, status="finished", runs=runs, comparison=comparison, **playground)


def of_arm(run: Record, arm: str) -> Record:
    return run | {"arm": arm, "name": f"{arm}, seed {run['settings'].get('seed')}"}


def _group(runs: list[Record], folders: Sequence[Path], colours: Sequence[int]) -> None:
    for run, colour, corpus in zip(runs, colours, corpora_of(folders, runs), strict=True):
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
