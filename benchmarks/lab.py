"""What the open lab costs a run, and how soon its curve begins. It needs Chromium."""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.timing import run_python
from chargpt.files import BUNDLE, PACKAGE, RUNS
from chargpt.ownership import METRICS
from chargpt.storage.folders import is_locked
from chargpt.storage.metrics import read_records

PATIENCE = 120_000  # milliseconds


class InTheLab(NamedTuple):
    seconds: float  # of the run
    first_point: float  # seconds from Start
    busy: float  # CPU seconds of the lab and the browser


def busy_seconds() -> float:
    """Of all that this process has started, but for training. It is steadier than a wall time."""
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if str(BUNDLE / "train.py") not in child.cmdline():
                total += child.cpu_times().user + child.cpu_times().system
    return total


def alone(preset: str, steps: int, place: Path) -> float:
    flags = f"--config={preset}", f"--max-iters={steps}", "--data=builtin:shakespeare"
    run_python(BUNDLE / "train.py", *flags, "--out-dir=alone", cwd=place)
    return read_records(place / "alone" / METRICS)[-1]["elapsed"]


def in_the_lab(preset: str, steps: int, place: Path, page: Page) -> InTheLab:
    command = [sys.executable, str(PACKAGE), "lab", "--no-browser"]
    with subprocess.Popen(command, cwd=place, stdout=subprocess.PIPE, text=True) as lab:
        try:
            page.goto(re.findall(r"http\S+", next(iter(lab.stdout or ())))[0])
            ready = page.locator("#form:not([aria-busy]) #size:not(.stale)")
            expect(ready).to_contain_text("parameters", timeout=PATIENCE)
            page.get_by_label("Preset", exact=True).select_option(preset)
            expect(ready).to_contain_text("parameters", timeout=PATIENCE)
            page.get_by_label("max_iters", exact=True).fill(str(steps))
            time.sleep(2)  # for the form's check of that
            before = busy_seconds()
            page.get_by_role("button", name="Start", exact=True).click()
            began = time.perf_counter()
            page.locator("#loss .dot").first.wait_for(timeout=PATIENCE)
            first_point = time.perf_counter() - began
            while is_locked(place / RUNS / preset):  # asking the browser would keep it busy
                time.sleep(1)
            busy = busy_seconds() - before
        finally:
            page.goto("about:blank")
            lab.terminate()
    return InTheLab(read_records(place / RUNS / preset / METRICS)[-1]["elapsed"], first_point, busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="shakespeare", help="A preset for running text.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ratios, runs = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as name:
                without = alone(arguments.config, arguments.steps, Path(name))
                runs.append(in_the_lab(arguments.config, arguments.steps, Path(name), page))
            ratios.append(runs[-1].seconds / without)
            print(f"{without:.1f} s alone, {runs[-1].seconds:.1f} s in the lab", flush=True)
    share = statistics.median(run.busy / run.seconds for run in runs)
    wait = statistics.median(run.first_point for run in runs)
    print(
        f"the open lab costs {statistics.median(ratios) - 1:+.1%}, and takes {share:.1%} of a core"
    )
    print(f"the first point shows after {wait:.1f} s")


if __name__ == "__main__":
    main()
