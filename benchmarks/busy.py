"""A run beside other work, against the same run alone: python -m benchmarks.busy"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from safetensors.torch import load_file

from chargpt.corpus.locations import TINY_SHAKESPEARE
from chargpt.files import BUNDLE

SPINNING = {"GOMP_SPINCOUNT": "300000"}  # the default, and set by the user it is left alone


def timed_runs(flags: list[str], runs: int, busy: int, env: dict[str, str]) -> tuple[float, bytes]:
    """The seconds until all have ended, and the first one's weights."""
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            began, quiet = time.monotonic(), subprocess.DEVNULL
            train = [sys.executable, str(BUNDLE / "train.py"), *flags, "--out-dir"]
            started = [
                subprocess.Popen([*train, f"{folder}/{run}"], env=os.environ | env, stdout=quiet)
                for run in range(runs)
            ]
            if sum(abs(process.wait()) for process in started):
                sys.exit("A run failed.")
            seconds, saved = time.monotonic() - began, load_file(f"{folder}/0/last.safetensors")
            return seconds, b"".join(saved[name].numpy().tobytes() for name in sorted(saved))
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=TINY_SHAKESPEARE)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    flags = ["--config=speedrun", f"--data={arguments.data}", f"--max-iters={arguments.steps}"]
    hogs = max(1, (os.cpu_count() or 2) // 2)
    cases = {
        "alone, always spinning": (1, 0, SPINNING),
        "alone": (1, 0, {}),
        "busy, always spinning": (1, hogs, SPINNING),
        "busy": (1, hogs, {}),
        "two runs": (2, 0, {}),
    }
    rounds = [
        [timed_runs(flags, *case) for case in cases.values()] for _ in range(arguments.rounds)
    ]
    for column, name in enumerate(cases):
        seconds = statistics.median(row[column][0] for row in rounds)
        ratio = statistics.median(row[column][0] / row[0][0] for row in rounds)
        same = all(row[column][1] == rounds[0][0][1] for row in rounds)
        print(f"{name:24}{seconds:6.1f} s{ratio:6.2f}x   {'the same' if same else 'OTHER'} weights")


if __name__ == "__main__":
    main()
