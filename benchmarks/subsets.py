"""Cutting a corpus to a size, with validation data that no run or sweep trains on."""

import argparse
import random
from pathlib import Path

from chargpt.corpus.dataset import Dataset
from chargpt.corpus.reading import Reading


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, help="A text file, or a list.")
    add("--list", action="store_true", help="Count shuffled distinct lines, not characters.")
    add("--take", type=int, help="Train on this many. (default: all that is not held out)")
    add("--hold", type=int, required=True, help="Validate on this many, which follow them.")


def cut(arguments: argparse.Namespace, folder: Path) -> tuple[Path, Path]:
    """The training file and the validation file."""
    dataset = Dataset([arguments.data], Reading())
    if arguments.list:
        pieces = [f"{item}\n" for item in dict.fromkeys(dataset.items())]
        random.Random(0).shuffle(pieces)
    else:
        pieces = list("".join(dataset.chunks()))
    end = min(arguments.take or len(pieces), len(pieces) - arguments.hold)
    train, validation = folder / "train.txt", folder / "validation.txt"
    train.write_text("".join(pieces[:end]), "utf-8")
    validation.write_text("".join(pieces[end : end + arguments.hold]), "utf-8")
    return train, validation
