"""Show one run, or several overlaid, in one HTML file that needs no network."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from chargpt.cli import Parser, say
from chargpt.errors import UserError
from chargpt.files import refuse_to_replace
from chargpt.options import load_settings
from chargpt.ownership import (
    CONFIG,
    REPORT,
    holds_run,
    may_replace,
    refuse_to_replace_input,
)
from chargpt.page.report import write_report
from chargpt.storage.folders import newest_run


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
    if not may_replace(path):
        refuse_to_replace(path, arguments.overwrite)
        refuse_to_replace_input(path, _corpus_files(folders), "--out")
    write_report(folders, path)
    say(f"Wrote {path}")
