"""What watching costs a run, and the size and speed of its shared page. It needs Chromium."""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.timing import run_python
from chargpt.files import BUNDLE

SAMPLE_LENGTH = 3000


def training_seconds(preset: str, folder: Path, watcher: Page | None) -> float:
    command = [sys.executable, "-u", "train.py", f"--config={preset}", f"--out-dir={folder}"]
    command += ["--overwrite", *(["--watch"] if watcher else [])]
    began = time.perf_counter()
    line = ""
    with subprocess.Popen(
        command, cwd=BUNDLE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            if watcher and (address := re.match(r"Watch +(\S+)", line)):
                watcher.goto(address[1])
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed: {line}")
    return time.perf_counter() - began


def browser_cpu_seconds() -> float:
    """Steadier than a difference of two wall times. Between runs, no other child is alive."""
    children = psutil.Process().children(recursive=True)
    return sum(child.cpu_times().user + child.cpu_times().system for child in children)


def characters_a_second(page: Page, shared: Path) -> float:
    page.goto(shared.as_uri())
    page.locator("#playground input[type=number]").fill(str(SAMPLE_LENGTH))
    page.get_by_role("button", name="Write").click()
    began = time.perf_counter()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled(timeout=600_000)
    seconds = time.perf_counter() - began
    return len(page.text_content("#output .passage") or "") / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="shakespeare")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if Path(arguments.config).is_file():  # the runs start in another folder
        arguments.config = os.path.abspath(arguments.config)
    for screen in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):  # or a second browser would open
        os.environ.pop(screen, None)

    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        folder, shared = Path(name, "run"), Path(name, "model.html")
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        ratios = []
        for _ in range(arguments.rounds):
            page.goto("about:blank")
            alone = training_seconds(arguments.config, folder, None)
            before = browser_cpu_seconds()
            watched = training_seconds(arguments.config, folder, page)
            busy = browser_cpu_seconds() - before
            ratios.append(watched / alone)
            print(
                f"{alone:.1f} s alone, {watched:.1f} s watched; browser busy {busy:.1f} s",
                flush=True,
            )
        print(f"watching costs {statistics.median(ratios) - 1:+.1%}")
        run_python(
            "-m", "chargpt", "export", "--format=html", "--checkpoint", folder, "--out", shared
        )
        speed = statistics.median(characters_a_second(page, shared) for _ in range(3))
        print(f"shared: {shared.stat().st_size / 1e6:.1f} MB, {speed:,.0f} characters a second")


if __name__ == "__main__":
    main()
