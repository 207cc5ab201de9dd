"""Show one run, several overlaid, or a comparison, in one HTML file that needs no network."""

import os
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from chargpt.cli import Parser, say
from chargpt.corpus.locations import locate, paths_of
from chargpt.errors import UserError
from chargpt.experiments.summary import comparison_page, is_comparison
from chargpt.files import as_private_as, refuse_to_replace
from chargpt.options import absolute_paths, config_settings
from chargpt.ownership import CONFIG, REPORT, may_replace, refuse_to_replace_input
from chargpt.page.report import report_data, write_page
from chargpt.storage.folders import newest_run
from chargpt.storage.status import find_runs


def _corpus_files(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in chain.from_iterable(map(find_runs, folders)):
        settings = config_settings(folder.resolve() / CONFIG)
        yield from paths_of((*settings.data, *settings.val_data))


def _default_path(folders: Sequence[Path]) -> Path:
    """Each set of runs has a file of its own, so that no page takes another's place."""
    if len(folders) == 1:
        return folders[0] / REPORT
    paths = b"\0".join(os.fsencode(folder.resolve()) for folder in folders)
    return folders[0] / f"overlay-{zlib.crc32(paths):08x}.html"


def make_parser() -> Parser:
    parser = Parser(__doc__, usage="%(prog)s [RUN ... | COMPARISON] [options]")
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="Run folders, or one comparison's folder. (default: the newest run)",
    )
    default = f"{REPORT} in the folder; for several runs, overlay-*.html in the first one's"
    add("--out", type=Path, help=f"The file to write. (default: {default})")
    add("--overwrite", action="store_true", help="Replace --out even if it is no report.")
    add("--data", nargs="+", metavar="PATH", help="Where the corpus is now, if it has moved.")
    add("--val-data", nargs="+", metavar="PATH", help="The same for the validation files.")
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = make_parser().parse_args(argv)
    folders = arguments.runs or [newest_run()]
    given = {"data": arguments.data, "val_data": arguments.val_data}
    moved = {name: absolute_paths(paths) for name, paths in given.items() if paths}
    new_places = [locate(source) for paths in moved.values() for source in paths]
    path = arguments.out or _default_path(folders)
    if path.suffix not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not {path.name!r}.")
    if not may_replace(path):
        refuse_to_replace(path, arguments.overwrite)
        refuse_to_replace_input(path, [*_corpus_files(folders), *new_places], "--out")
    if not (comparisons := list(filter(is_comparison, folders))):
        data = report_data(folders, moved)
    elif len(folders) == 1:
        data = comparison_page(folders[0], moved)
    else:
        raise UserError(f"{comparisons[0]} is a comparison. Name it alone, or name runs inside it.")
    with as_private_as([*folders, *new_places], path):
        write_page(data, path)
    say(f"Wrote {path}")
