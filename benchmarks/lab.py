"""What the open lab costs a run, and how soon its curve begins. It needs Chromium."""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.timing import run_python
from chargpt.files import PACKAGE, RUNS
from chargpt.ownership import METRICS
from chargpt.storage.folders import is_locked
from chargpt.storage.metrics import read_records

PATIENCE = 120_000  # milliseconds


def alone(preset: str, steps: int, place: Path) -> float:
    flags = f"--config={preset}", f"--max-iters={steps}", "--data=builtin:shakespeare"
    run_python(PACKAGE, "train", *flags, "--out-dir=alone", cwd=place)
    return read_records(place / "alone" / METRICS)[-1]["elapsed"]


def in_the_lab(preset: str, steps: int, place: Path, page: Page) -> tuple[float, float]:
    """The run's seconds, and those from Start to the curve's first point."""
    command = [sys.executable, str(PACKAGE), "lab", "--no-browser"]
    with subprocess.Popen(command, cwd=place, stdout=subprocess.PIPE, text=True) as lab:
        try:
            page.goto(re.findall(r"http\S+", next(iter(lab.stdout or ())))[0])
            ready = page.locator("#form:not([aria-busy]) #size:not(.stale)")
            expect(ready).to_contain_text("parameters", timeout=PATIENCE)
            page.get_by_label("Preset", exact=True).select_option(preset)
            expect(ready).to_contain_text("parameters", timeout=PATIENCE)
            page.get_by_label("max_iters", exact=True).fill(str(steps))
            page.get_by_role("button", name="Start", exact=True).click()
            began = time.perf_counter()
            page.locator("#loss .dot").first.wait_for(timeout=PATIENCE)
            first_point = time.perf_counter() - began
            while is_locked(place / RUNS / preset):  # asking the browser would keep it busy
                time.sleep(1)
        finally:
            page.goto("about:blank")
            lab.terminate()
    return read_records(place / RUNS / preset / METRICS)[-1]["elapsed"], first_point


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="shakespeare", help="A preset for running text.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ratios, waits = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as name:
                without = alone(arguments.config, arguments.steps, Path(name))
                within, wait = in_the_lab(arguments.config, arguments.steps, Path(name), page)
            ratios.append(within / without)
            waits.append(wait)
            print(f"{without:.1f} s alone, {within:.1f} s in the lab", flush=True)
    print(f"the open lab costs {statistics.median(ratios) - 1:+.1%}")
    print(f"the first point shows after {statistics.median(waits):.1f} s")


if __name__ == "__main__":
    main()
