"""Show one run, or several overlaid, in one HTML file that needs no network."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from chargpt.cli import Parser, say
from chargpt.corpus.baselines import ngram_losses
from chargpt.corpus.copying import MOST_CORPUS_TOKENS
from chargpt.errors import UserError
from chargpt.experiments import probes
from chargpt.files import refuse_to_replace, write_atomically
from chargpt.loaded import LanguageModel, PointsModel, load
from chargpt.monitor.metrics import Record, read_records, series, without_glimpses
from chargpt.options import load_settings, read_config
from chargpt.ownership import CONFIG, METRICS, REPORT, holds_run, is_ours, refuse_to_replace_input
from chargpt.storage.runs import newest_run

PAGE = Path(__file__).with_name("page")
MOST_POINTS = 400  # in one curve


def write_report(folders: Sequence[Path], path: Path, comparison: Record | None = None) -> None:
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [{"name": name} | describe_run(f) for name, f in zip(names, folders, strict=True)]
    # With every "<" escaped, no text of a corpus can end the script element that holds it.
    data = json.dumps({"runs": runs, "comparison": comparison}, separators=(",", ":"))
    page = (PAGE / "report.html").read_text("utf-8")
    page = page.replace("/* report.css */", (PAGE / "report.css").read_text("utf-8"))
    page = page.replace("/* report.js */", (PAGE / "report.js").read_text("utf-8"))
    write_atomically(path, page.replace("/* data */", data.replace("<", "\\u003c")))


def describe_run(folder: Path) -> Record:
    if not (folder / CONFIG).is_file() or not (folder / METRICS).is_file():
        raise UserError(f"{folder} is not a run folder: it needs {METRICS} and {CONFIG}.")
    if not (records := read_records(folder / METRICS)):
        raise UserError(
            f"{folder / METRICS} is empty: the run has logged no step. Wait for one, or resume it."
        )
    keys = ("train_loss", "val_loss", "learning_rate", "chars_per_second")
    curves = {key: _thinned(series(records, key)) for key in keys}
    evaluations = without_glimpses(records)
    curves["dead_units"] = [
        (step, 100 * sum(layers.values()) / len(layers))
        for step, layers in series(evaluations, "dead_units")
        if layers
    ]
    losses = [loss for _, loss in series(evaluations, "val_loss")]
    run = {
        "settings": read_config(str(folder.resolve() / CONFIG)),
        "steps": records[-1]["step"],
        "seconds": records[-1]["elapsed"],
        "best": records[-1].get("best_val_loss", min(losses, default=None)),
        "curves": curves,
        "samples": series(records, "sample"),
        "baselines": {},
    }
    try:
        _probe(folder, run)
    except UserError as error:  # the curves are still worth showing
        run["note"] = f"Some sections need the checkpoint and its corpus. {error}"
    return run


def _probe(folder: Path, run: Record) -> None:
    loaded = load(folder)
    if not isinstance(loaded, PointsModel):
        run["baselines"]["ln(vocab)"] = math.log(loaded.tokenizer.vocab_size)
    task = loaded.training_task()
    run["baselines"] = dict([task.baseline])
    if isinstance(loaded, PointsModel):
        return
    train, validation = task.target_ids(MOST_CORPUS_TOKENS)
    run["baselines"] |= ngram_losses(train, validation, task.vocab_size)
    batch = task.passage(probes.PASSAGE_TOKENS)
    run["surprise"] = probes.surprise(loaded, batch)
    run["attention"] = probes.attention_maps(loaded, batch)
    if isinstance(loaded, LanguageModel):
        run["copying"] = probes.copying(loaded, train, run["baselines"]["unigram"])


def _thinned(points: list[tuple[float, Any]]) -> list[tuple[float, Any]]:
    stride = math.ceil(len(points) / MOST_POINTS) or 1
    return points[:-1:stride] + points[-1:]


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
