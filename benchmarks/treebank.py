"""Finished runs on Penn Treebank, scored as papers do, and their validation loss against time.

Give --test only for a figure that will be published: nothing may be chosen by it.
"""

import argparse
from pathlib import Path

import chargpt
from chargpt.inference.scoring import bits
from chargpt.loaded import LanguageModel
from chargpt.monitor.plots import figure
from chargpt.storage.metrics import ROUGH


def plot(path: Path, runs: list[chargpt.Run]) -> None:
    with figure(path, 7, 4) as canvas:
        axes = canvas.subplots()
        for run in runs:
            points = [
                (record["elapsed"] / 60, bits(record["val_loss"]))
                for record in run.metrics
                if "val_loss" in record and record["step"] and record["val_scope"] != ROUGH
            ]
            if subset := run.metrics[-1].get("subset_val_loss"):  # the curve keeps to one measure
                points[-1] = points[-1][0], bits(subset)
            axes.plot(*zip(*points, strict=True), "o-", ms=3, label=run.settings.name)
        axes.set(title="Penn Treebank", xlabel="minutes", ylabel="validation bits per character")
        axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run's folder.")
    parser.add_argument("--test", metavar="FILE", help="The test file.")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    arguments = parser.parse_args()
    runs = list(map(chargpt.Run, arguments.runs))
    for run in runs:
        lm, last = run.load(), run.metrics[-1]
        assert isinstance(lm, LanguageModel)
        stride, weights = lm.settings.block_size // 2, sum(w.numel() for w in lm.model.parameters())
        scores = {"validation": lm.score_files(lm.settings.val_data, stride=stride)}  # all of it
        if arguments.test:
            scores["test"] = lm.score_files([arguments.test], stride=stride)
        figures = ", ".join(f"{name} {score.bits_per_char:.3f}" for name, score in scores.items())
        print(
            f"{run.folder}: {weights:,} parameters, {last['elapsed'] / 60:.1f} minutes, {figures}"
        )
    if arguments.plot:
        plot(arguments.plot, runs)


if __name__ == "__main__":
    main()
