"""What the page shows of run folders."""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from chargpt.cli import command_line, resume_command
from chargpt.corpus.batches import IGNORE, Batch
from chargpt.corpus.locations import describe
from chargpt.corpus.tokenizers import MULTILINE_EOS, Tokenizer
from chargpt.errors import ChargptError, UserError
from chargpt.inference.copying import CopyFinder
from chargpt.inference.inspection import attention_of
from chargpt.loaded import LanguageModel, ListModel, LoadedModel, load
from chargpt.monitor.differences import logged_corpus
from chargpt.monitor.verdict import judge
from chargpt.options import read_config
from chargpt.ownership import CONFIG, METRICS
from chargpt.settings import DataSettings
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import find_checkpoint, is_locked
from chargpt.storage.metrics import (
    Record,
    best_loss,
    best_step,
    held_out_of,
    only_rough,
    read_records,
    series,
    without_rough,
)
from chargpt.storage.status import saved_status
from chargpt.training.train_state import as_arguments

MOST_POINTS = 400  # in one curve
MOVED = "The corpus, {}, has moved or changed. If you still have it, give its new place:\n  {}"
NOT_THE_CORPUS = "The files that were named can't be read, or are not the text of this run."
CURVES = ("train_loss", "val_loss", "learning_rate", "chars_per_second")


def outline_run(folder: Path, running: bool = False) -> Record:
    """A Run, as far as the log and the config tell it. Only its settings have paths."""
    if not (folder / CONFIG).is_file() or not (folder / METRICS).is_file():
        raise UserError(f"{folder} is not a run folder: it needs {METRICS} and {CONFIG}.")
    if not (records := read_records(folder / METRICS)):
        raise UserError(
            f"{folder / METRICS} is empty: the run has logged no step. Wait for one, or resume it."
        )
    last, settings = records[-1], read_config(str(folder.resolve() / CONFIG))
    status = saved_status(folder, records)
    if status == "unfinished" and running:
        status = "running"
    going_on = status == "unfinished" and is_locked(folder)
    cut_by = settings.get("target_tokenizer" if settings.get("task") == "pairs" else "tokenizer")
    return {
        "name": folder.resolve().name,
        "arm": folder.resolve().name,
        "colour": 0,
        "corpus": 0,
        "status": status,
        "verdict": judge(records, settings, "running" if going_on else status)._asdict(),
        "settings": settings,
        "unit": "character" if cut_by in ("char", None) else "token",
        "fine_tuned": bool(settings.get("init_from")),
        "steps": last["step"],
        "seconds": last["elapsed"],
        "best": best_loss(records),
        "best_step": best_step(records),
        "on_subset": "subset_val_loss" in last,
        "held_out": _held_out(records),
        "curves": {key: _thinned(points) for key, points in _curves(records).items()},
        "samples": _thinned(series(records, "sample")),
        "baselines": records[0].get("baselines", {}),
    }


def _held_out(records: list[Record]) -> Record | None:
    """Without the digest, by which the reader of a shared page could confirm a text."""
    logged = held_out_of(records)
    return {key: logged[key] for key in ("left_out", "of", "unit", "seen")} if logged else None


def _curves(records: list[Record]) -> dict[str, list[tuple[float, Any]]]:
    evaluations = without_rough(records)
    curves = {key: series(evaluations if key == "val_loss" else records, key) for key in CURVES}
    planned = (r["step"] for r in evaluations if "val_loss" in r and "train_loss" in r)
    first = next(planned, math.inf)  # the score at an interruption has no training loss
    curves["rough_val_loss"] = [p for p in series(only_rough(records), "val_loss") if p[0] < first]
    curves["train_seconds"] = [(r["step"], r.get("train_seconds", r["elapsed"])) for r in records]
    curves["exact_match"] = [(step, 100 * share) for step, share in series(records, "exact_match")]
    curves["dead_units"] = [
        (step, 100 * sum(layers.values()) / len(layers))
        for step, layers in series(evaluations, "dead_units")
        if layers
    ]
    return curves


def describe_run(folder: Path, moved: Record | None = None) -> Record:
    """The same, with what the checkpoint and the corpus add. `moved` has the corpus's new paths."""
    run = with_command(outline_run(folder), folder)
    try:
        _probe(folder, run, moved or {})
    except ChargptError as error:  # the curves are still worth showing
        run["note"] = f"Some sections need the checkpoint, its code and its corpus. {error}"
    return run


def with_command(run: Record, folder: Path, *resume_flags: str) -> Record:
    """The verdict names no path, so here its advice gets the command for this very run."""
    folder, verdict = folder.resolve(), run["verdict"]
    if verdict["kind"] == "stopped early":
        command = resume_command(folder, *resume_flags)
        return run | {"verdict": verdict | {"advice": "Go on with it."}, "command": command}
    for name in ("data", "compare"):
        if f"`chargpt {name}`" in verdict["advice"]:
            return run | {"command": command_line(name, "--config", folder / CONFIG)}
    return run


def corpora_of(folders: Sequence[Path], runs: Sequence[Record]) -> list[int]:
    """Runs get the same number if their losses were measured on the same thing."""
    if len(runs) == 1:
        return [0]
    pairs = [(folder, run["settings"]) for folder, run in zip(folders, runs, strict=True)]
    if all(logged := [logged_corpus(*pair) for pair in pairs]):
        return numbered_alike(logged)
    # A run of an earlier release left nothing out, and logged no digest.
    cut = [run["held_out"] and run["held_out"]["left_out"] for run in runs]
    return numbered_alike(
        [logged[at] if cut[at] else corpus_of(*pair) for at, pair in enumerate(pairs)]
    )


def corpus_of(folder: Path, settings: Record) -> Hashable:
    """The same, as far as the whole corpus and the settings of its split tell it."""
    names = ["task", "tokenizer", "target_tokenizer"]
    names += ["vocab_size"] if settings.get("tokenizer") == "bpe" else []
    if not settings.get("val_data"):
        names += ["val_fraction", "val_split"]
        names += [] if settings.get("task") == "text" else ["val_items"]
    split = [settings.get(name, getattr(DataSettings, name)) for name in names]
    try:
        return load_checkpoint(find_checkpoint(folder)).state["fingerprint"], *split
    except (UserError, KeyError):
        return str(settings.get("data")), str(settings.get("val_data")), *split


def numbered_alike(keys: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _probe(folder: Path, run: Record, moved: Record) -> None:
    loaded = load(folder)
    run["checkpoint_step"] = loaded.checkpoint.state.get("step", 0)
    if loaded.checkpoint.vocabulary:
        run["baselines"]["ln(vocab)"] = math.log(loaded.tokenizer.vocab_size)
    try:
        task = loaded.training_task(**moved)
    except UserError:
        paths = describe([*(loaded.settings.data), *loaded.settings.val_data])
        flags = "--data", "PATH", *(("--val-data", "PATH") if loaded.settings.val_data else ())
        command = command_line("report", folder.resolve(), *flags)
        raise UserError(NOT_THE_CORPUS if moved else MOVED.format(paths, command)) from None
    run["baselines"] = task.baselines
    if not task.has_tokens:
        return
    batch = task.passage(PASSAGE_TOKENS)
    run["surprise"] = surprise(loaded, batch)
    run["attention"] = attention_maps(loaded, batch)
    if isinstance(loaded, LanguageModel) and not loaded.settings.answer_after:
        run["copying"] = copies_in_sample(loaded, task.copy_finder())


def _thinned(points: list[tuple[float, Any]]) -> list[tuple[float, Any]]:
    """The first ones all stay, since the page stretches the early steps."""
    early, late = points[: MOST_POINTS // 8], points[MOST_POINTS // 8 :]
    stride = math.ceil(len(late) / (MOST_POINTS - len(early))) or 1
    return early + late[:-1:stride] + late[-1:]


# Looking into a trained model for the report: baselines, surprise, attention and copying ----------

PASSAGE_TOKENS, MAP_TOKENS = 500, 40
SAMPLE_TOKENS, SAMPLE_ITEMS = 800, 50


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    decode = tokenizer.stream_decoder()
    return [decode(index).replace(MULTILINE_EOS, "\n\n") + tokenizer.separator for index in ids]


@torch.no_grad()
def surprise(loaded: LoadedModel, batch: Batch) -> list[tuple[str, float | None]]:
    """Each token of a passage with its loss. A source or a question is shown too, with none."""
    inputs, targets = batch
    losses = F.cross_entropy(loaded.model(*as_arguments(inputs)).mT, targets, reduction="none")
    losses = losses.nan_to_num(1e9, 1e9)  # of a run that diverged; JSON has no infinity
    passage: list[tuple[str, float | None]] = []
    for row, real in enumerate(targets != IGNORE):
        if sources := loaded.checkpoint.vocabulary.get("source"):
            source = sources.decode(inputs[0][row].tolist())
            passage.append((("\n" if row else "") + f"{source} → ", None))
        elif given := int(real.int().argmax()):
            passage.append((loaded.tokenizer.decode(inputs[row, 1 : given + 1].tolist()), None))
        pieces = _pieces(loaded.tokenizer, targets[row, real].tolist())
        passage += zip(pieces, losses[row, real].double().round(decimals=2).tolist(), strict=True)
        if len(passage) >= PASSAGE_TOKENS:
            break
    return passage


@torch.no_grad()
def attention_maps(loaded: LoadedModel, batch: Batch) -> list[dict[str, Any]]:
    """The weights that every head used on the start of one example, in whole percents."""
    row = int((batch[1] != IGNORE).sum(1).argmax())
    inputs = [tensor[row : row + 1, :MAP_TOKENS] for tensor in as_arguments(batch[0])]
    vocabulary, maps = loaded.checkpoint.vocabulary, []
    labels = {
        side: _pieces(vocabulary[side], ids[0].tolist())
        for side, ids in zip(sorted(vocabulary), inputs, strict=False)  # any source comes first
    }
    for name, weights in attention_of(loaded.model, *inputs).items():
        side = "source" if name.startswith("encoder") else "target"
        across = name.endswith("cross_attention")
        maps.append(
            {
                "layer": _in_words(name),
                "predicts": side == "target" and not across,
                "queries": labels[side],
                "keys": labels["source" if across else side],
                "heads": (100 * weights.nan_to_num()).round().int().tolist(),
            }
        )
    return maps


def _in_words(module: str) -> str:
    """As the playground has it: blocks.0.attention is Block 1."""
    numbered = re.sub(r"(blocks\.)?(\d+)", lambda found: f"block {int(found[2]) + 1}", module)
    words = numbered.removesuffix(".attention")
    return re.sub("[._]", " ", words).capitalize()


def copies_in_sample(lm: LanguageModel, finder: CopyFinder) -> dict[str, Any]:
    if isinstance(lm, ListModel):
        length = min(lm.item_limit, 2 * SAMPLE_TOKENS)
        count = max(2, min(SAMPLE_ITEMS, 4 * SAMPLE_TOKENS // length))
        items = lm.samples(count, max_new_tokens=length, seed=0)
        texts = [f"{item}\n" for item in items]
    else:
        texts = [lm.generate("", SAMPLE_TOKENS, seed=0)]
    marked = zip("".join(texts), np.concatenate(finder.copied(texts)).tolist(), strict=True)
    runs = groupby(marked, key=lambda character: character[1])
    pieces = [("".join(character for character, _ in run), copied) for copied, run in runs]
    return {"share": finder.share(texts), "rule": finder.rule, "pieces": pieces}
