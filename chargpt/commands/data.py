"""Show what training would read: the files, how each is taken, and the two splits."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chargpt.cli import Parser, counted, printable, quiet, say, write
from chargpt.corpus.dataset import Dataset
from chargpt.errors import UserError
from chargpt.monitor.verdict import describe_copies
from chargpt.options import add_setting_flags, flag_values
from chargpt.run.auto import read_corpus
from chargpt.run.continuation import resolve_settings
from chargpt.settings import Settings
from chargpt.tasks import load_task, task_class
from chargpt.tasks.leaks import leaving_out_copies
from chargpt.tasks.pairs import DATES

EXCERPT, RAREST = 200, 20


def make_parser() -> Parser:
    parser = Parser(__doc__, usage="%(prog)s PATH... [--SETTING VALUE]... [--text]")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="Files or folders, as in --data.")
    parser.add_argument("--text", action="store_true", help="Print every document, and no more.")
    add_setting_flags(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    arguments, unknown = make_parser().parse_known_args(argv)
    flags = flag_values(arguments, unknown)
    if arguments.paths:
        flags["data"] = [*arguments.paths, *flags.get("data", ())]
    settings = resolve_settings(arguments.config, flags)
    # As they were typed, which is shorter.
    settings = replace(
        settings, **{key: flags[key] for key in ("data", "val_data") if key in flags}
    )

    if not task_class(settings).has_tokens or settings.data == (DATES,):
        raise UserError("This config makes its own data, and reads no files. Name some.")
    datasets = task_class(settings).datasets(settings)
    with quiet("chargpt.corpus"):  # what is skipped is told below
        for dataset in datasets:
            dataset.drop_unreadable()
    if arguments.text:
        for dataset in datasets:
            dataset.announce()
            if not sum(map(write, task_class(settings).read_out(dataset))):
                raise UserError(f"{dataset.name} is empty: there is no text in it.")
        return
    for title, dataset in zip(("Files", "Validation files"), datasets, strict=False):
        say(f"{title}\n{_files(dataset)}")
    rarest = _rarest(datasets, settings)
    say(f"\n{_splits(settings)}\n\n{rarest}")


def _files(dataset: Dataset) -> str:
    lines = []
    for source in dataset.sources:
        lines.append(f"  {source.path}: {source.path.stat().st_size:,} bytes, {source.describe()}")
        lines += [f"      {note}" for note in dataset.notes(source)]
    lines += [f"  {path}: skipped; {reason}" for path, reason in dataset.skipped]
    return dataset.shown("\n".join(lines))


def _splits(settings: Settings) -> str:
    try:
        with quiet("chargpt.corpus"):  # all of that has just been shown
            task = (read_corpus if settings.choose else load_task)(settings, {})
        task = leaving_out_copies(task)
    except UserError as error:
        return f"With these settings, training would stop: {error}"
    lines = [f"{task.summary}; vocabulary {task.vocab_size:,}"]
    if "batch_size" in settings.choose:
        lines.append("auto chooses the batch and the passes as it starts, and prints them.")
    else:
        lines.append(f"One pass over it takes {counted(math.ceil(task.steps_per_pass), 'step')}.")
    for title, text in zip(("Training", "Validation"), task.excerpts(EXCERPT), strict=True):
        lines += [f"\n{title} begins", re.sub("(?m)^", "    | ", printable(text.rstrip("\n")))]
    return "\n".join([*lines, f"\n{describe_copies(task.held_out)}"]).rstrip()


def _rarest(datasets: list[Dataset], settings: Settings) -> str:
    """A wrong encoding, or markup, shows here first."""
    counts = np.zeros(0x110000, dtype=np.int64)
    for dataset in datasets:
        for text in task_class(settings).read_out(dataset):
            np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
    present = np.flatnonzero(counts)
    rarest = present[np.argsort(counts[present], kind="stable")[:RAREST]]
    return "Rarest characters: " + ", ".join(f"{chr(code)!r} {counts[code]:,}" for code in rarest)
