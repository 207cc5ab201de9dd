"""The sweep behind auto's rule: its choice for a text and a budget, and then each neighbour.

Where a neighbour wins at several sizes, move the rule. The losses are on a split of the training
file, so the rule is never fitted to what benchmarks/auto.py validates on.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import subsets
from chargpt.monitor.display import Display
from chargpt.options import config_settings, parse_value
from chargpt.run.continuation import resolve_settings
from chargpt.settings import CHOOSABLE, Settings
from chargpt.storage.metrics import read_records
from chargpt.train import run

STARTUP_SECONDS = 1.5  # what a new process would have spent on imports
SHOWN = [name for name in CHOOSABLE if name not in ("task", "val_fraction", "eval_interval")]
# These change a step's time. Other trials take the plan's steps, to keep the clock's noise out.
COSTLY = {"n_layer", "n_head", "n_embd", "block_size", "batch_size", "ngram_rows", "max_iters"}
COSTLY |= {"attention_every", "ffn_ratio", "short_context_fraction", "max_minutes", "init_from"}
COSTLY |= {"attention_window", "wide_ngrams", "word_rows", "copying", "batch_tokens"}


def neighbours(plan: Settings) -> list[dict[str, Any]]:
    changes: list[dict[str, Any]] = []
    batch = "batch_size" if plan.batch_size else "batch_tokens"
    scaled = ["block_size", batch, "learning_rate", "weight_decay", "ngram_weight_decay"]
    for name in [*scaled, "max_iters", "muon_lr_scale"] if plan.init_from else scaled:
        value = getattr(plan, name)
        changes += [{name: type(value)(value * factor)} for factor in (0.5, 2)]
    changes += [{"dropout": max(0, plan.dropout + more)} for more in (-0.1, 0.1)]
    if plan.init_from:  # whose shape is fixed
        return [*changes, {"init_from": ""}]
    changes += [{"n_embd": plan.n_embd + more} for more in (-16, 32)]
    changes += [{"n_layer": plan.n_layer + more} for more in (-1, 1)]
    for rows in (plan.ngram_rows // 2, plan.ngram_rows * 2) if plan.ngram_rows else (16384,):
        changes.append({"ngram_rows": rows, "word_rows": plan.word_rows and rows})
    return changes


def trial(config: str | Path, folder: Path, **values: Any) -> tuple[Settings, float, float]:
    """The settings that the run ended with, its loss, and its seconds."""
    settings = resolve_settings(str(config), {"out_dir": str(folder), "seed": 11} | values)
    run(settings, overwrite=True, display=Display(), startup_seconds=STARTUP_SECONDS)
    last = read_records(folder / "metrics.jsonl")[-1]
    return config_settings(folder / "config.toml"), last["best_val_loss"], last["elapsed"]


def changes_in(text: str) -> dict[str, Any]:
    pairs = (change.split("=") for change in text.split(","))
    return {name: parse_value(name, value) for name, value in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subsets.add_flags(parser)
    add = parser.add_argument
    add("--seconds", type=float, required=True, help="The budget.")
    add("--base", type=changes_in, default={}, metavar="KEY=VALUE,...", help="For every trial.")
    add("--trials", nargs="*", type=changes_in, metavar="KEY=VALUE,...", help="Not the usual ones.")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus, _ = subsets.cut(arguments, folder)
        given = {"data": str(corpus), "max_minutes": arguments.seconds / 60} | arguments.base
        plan, loss, seconds = trial("auto", folder / "plan", **given)
        chosen = " ".join(f"{name}={getattr(plan, name)}" for name in SHOWN)
        print(f"{loss:.4f} in {seconds:.0f} s: {chosen}", flush=True)
        for changes in neighbours(plan) if arguments.trials is None else arguments.trials:
            if changes.keys() & COSTLY:
                same_start = given | {"init_from": plan.init_from}
                taken, other, seconds = trial("auto", folder / "trial", **same_start | changes)
            else:
                taken, other, seconds = trial(
                    folder / "plan/config.toml", folder / "trial", **changes
                )
            print(
                f"  {other - loss:+.4f} in {seconds:.0f} s, {taken.max_iters} steps: {changes}",
                flush=True,
            )


if __name__ == "__main__":
    main()
