"""Running one whole process, and measuring it."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from chargpt.files import BUNDLE
from chargpt.options import read_config
from chargpt.storage.metrics import read_records, series


@dataclass
class Finished:
    seconds: float
    peak_megabytes: float
    lines: list[tuple[float, str]]  # each line of output, and when it came


@dataclass
class Training:
    loss: float  # on the whole validation split
    seconds: float  # of the whole process
    peak_megabytes: float
    curve: list[tuple[float, float]]  # seconds and validation loss
    init_from: str = ""


def run_python(*arguments: object, cwd: Path = BUNDLE) -> Finished:
    command, began = [sys.executable, "-u", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or ()]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(line for _, line in lines[-20:])}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(time.perf_counter() - began, peak_bytes / 1e6, lines)


def train(preset: str, corpus: Path, *flags: str) -> Training:
    with tempfile.TemporaryDirectory() as folder:
        done = run_python(
            "train.py", "--config", preset, "--data", corpus, "--out-dir", folder, *flags
        )
        records = read_records(Path(folder, "metrics.jsonl"))
        init_from = read_config(Path(folder, "config.toml"))["init_from"]
    loss = records[-1]["best_val_loss"]
    curve = [*series(records, "val_loss", "elapsed")[:-1], (done.seconds, loss)]
    return Training(loss, done.seconds, done.peak_megabytes, curve, init_from)
