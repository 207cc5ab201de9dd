"""Show one run, or several overlaid, in one HTML file that needs no network."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from chargpt.cli import Parser, quiet, say
from chargpt.errors import UserError
from chargpt.files import refuse_to_replace, write_atomically
from chargpt.loaded import LanguageModel, load
from chargpt.monitor.metrics import Record
from chargpt.options import load_settings
from chargpt.ownership import CONFIG, REPORT, holds_run, is_ours, refuse_to_replace_input
from chargpt.page.document import page_data, render
from chargpt.page.playground import describe_model, sampling_notices
from chargpt.page.runs import corpus_of, describe_run, numbered_alike, outline_run
from chargpt.released.aliases import retired_names
from chargpt.storage.runs import newest_run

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


def _corpus_files(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in filter(holds_run, folders):
        settings = load_settings(folder.resolve() / CONFIG)
        yield from map(Path, (*settings.data, *settings.val_data))


def main(argv: Sequence[str]) -> None:
    parser = Parser(__doc__, usage="%(prog)s [RUN ...] [options]")
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="Run folders. (default: the newest run)")
    add(
        "--out", type=Path, help=f"The file to write. (default: {REPORT} in the first run's folder)"
    )
    add("--overwrite", action="store_true", help="Replace --out even if it is no report.")
    arguments = parser.parse_args(argv)
    folders = arguments.runs or [newest_run()]
    path = arguments.out or folders[0] / REPORT
    if path.suffix not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not {path.name!r}.")
    if not is_ours(path):
        refuse_to_replace(path, arguments.overwrite)
        refuse_to_replace_input(path, _corpus_files(folders), "--out")
    write_report(folders, path)
    say(f"Wrote {path}")


__getattr__ = retired_names(__name__)
