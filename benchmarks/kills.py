"""Kill a run at random moments. Its checkpoints must load, and it must end as if left alone."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import run_python
from chargpt.files import BUNDLE
from chargpt.ownership import BEST, LAST, METRICS
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.metrics import read_records

STEPS_PER_KILL = 8
# Saving at every step, with a batch this small, puts much of the run's time inside a save.
FLAGS = ["--config=quick", "--batch-size=1", "--dropout=0.1", "--val-fraction=0.0002"]
FLAGS += ["--checkpoint-interval=1", "--log-interval=1", "--eval-interval=5", "--sample-tokens=0"]


def kill_once(command: list[str], folder: Path, during_a_save: bool) -> bool:
    """Returns whether the kill caught a checkpoint half written."""

    def last_saved() -> int:
        return (folder / LAST).stat().st_mtime_ns if (folder / LAST).exists() else 0

    def writing() -> bool:
        return any(folder.glob(".*.safetensors.*.tmp"))

    before = last_saved()
    with subprocess.Popen(command, cwd=BUNDLE, stdout=subprocess.DEVNULL) as process:
        while last_saved() == before:
            if process.poll() is not None:
                sys.exit("The run ended before it could be killed.")
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.12))
        while during_a_save and not writing() and process.poll() is None:
            pass  # a write is so brief that chance alone would rarely hit one
        process.kill()
    return writing()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    steps = kills * STEPS_PER_KILL
    with tempfile.TemporaryDirectory() as name:
        killed, calm = Path(name, "killed"), Path(name, "calm")
        start, resume = ["train.py", *FLAGS, f"--max-iters={steps}"], ["train.py", "--resume"]
        mid_write = 0
        for kill in range(kills):
            command = [sys.executable, *(resume if kill else start), f"--out-dir={killed}"]
            mid_write += kill_once(command, killed, during_a_save=kill % 2 == 1)
            for checkpoint in (BEST, LAST):
                load_checkpoint(killed / checkpoint)
        run_python(*resume, f"--out-dir={killed}")
        run_python(*start, f"--out-dir={calm}")
        ours, theirs = (load_checkpoint(folder / LAST).model for folder in (killed, calm))
        same = all(torch.equal(ours[key], theirs[key]) for key in ours)
        complete = [r["step"] for r in read_records(killed / METRICS)] == list(range(steps + 1))
    print(f"{kills} kills, {mid_write} of them mid-write; both checkpoints loaded after each.")
    print(f"Weights equal an undisturbed run's: {same}. Each step is logged once: {complete}.")
    sys.exit(0 if same and complete else 1)


if __name__ == "__main__":
    main()
