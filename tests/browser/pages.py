"""Opening the page in a real Chromium. These tests fail, and never skip, where there is none."""

import os
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import ROOT, flags, python
from playwright.sync_api import expect, sync_playwright

from chargpt.page.document import render

expect.set_options(timeout=30_000)
PHONE = {"width": 390, "has_touch": True, "is_mobile": True}
LEAN = [  # Chromium's own toolbar and a GPU in software cost as much as the page does
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=InitialWebUI,WebUIReloadButton,WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "PreloadTopChromeWebUI,SpareRendererForSitePerProcess,"
    # This list replaces Playwright's, which has these.
    "MediaRouter,DialMediaRouteProvider,OptimizationHints,Translate,HttpsUpgrades,PaintHolding",
]
SCREENS = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
DAWDLING = """
import os, runpy, time
from chargpt import train
step = train.train_step
train.train_step = lambda *given: time.sleep(0.1 * os.path.exists("dawdle")) or step(*given)
runpy.run_module("chargpt", run_name="__main__")
"""
HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data 红楼梦 "


def address_of(place):
    return place if str(place).startswith("http") else Path(place).resolve().as_uri()


def written(data, name="page.html"):
    Path(name).write_text(render(data), "utf-8")
    return name


def report(cli, *folders):
    assert cli("report", *folders, "--out=report.html").status == 0
    return "report.html"


def exported(cli, checkpoint="random.safetensors", *more):
    words = "--format=html", "--out=model.html", "--text-is-public", *more
    outcome = cli("export", "--checkpoint", checkpoint, *words)
    assert outcome.status == 0, outcome.err
    return "model.html"


def endless():
    """A run that learns too slowly to overfit, however long a browser takes to look."""
    return ["train", *flags(max_iters=10**6, learning_rate=1e-5, eval_interval=500)]


@contextmanager
def watch(*words, **environment):
    """A command's process, with no screen to open a browser on, and its page's address.

    It pauses at each step, which leaves a browser the time and the CPU to look, until `finish`.
    """
    env = {name: value for name, value in os.environ.items() if name not in SCREENS}
    env |= {"PYTHONPATH": str(ROOT)} | environment
    Path("dawdle").touch()
    with python("-c", DAWDLING, *words, "--watch", "--out-dir=out", text=True, env=env) as process:
        try:
            found = filter(None, (re.search(r"http://\S+", line) for line in process.stdout))
            yield process, next(found)[0]
        finally:
            process.kill()


def finish(process):
    Path("dawdle").unlink()
    _, err = process.communicate()
    assert process.returncode == 0 and "Traceback" not in err


def interrupt(process):
    """Returns what it says to that."""
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert process.returncode == 130
    return err


def fits_a_phone(page):
    everything = page.locator("main *:not(svg *)")
    right = everything.evaluate_all("(all) => all.map((e) => e.getBoundingClientRect().right)")
    sizes = page.locator("main *").evaluate_all(
        "(all) => all.map((e) => getComputedStyle(e).fontSize)"
    )
    return max(right) <= 390.5 and min(float(size.removesuffix("px")) for size in sizes) >= 12


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium to run the browser tests."
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=LEAN)


@pytest.fixture
def visit(chromium):
    """Opens a file or an address. No page may raise an error, or ask for anything elsewhere."""
    faults, pages = [], []

    def open_page(place, width=1200, height=800, **options):
        address = address_of(place)
        page = chromium.new_page(viewport={"width": width, "height": height}, **options)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        own = (address.partition("?")[0], "blob:", "data:")
        page.on("request", lambda ask: ask.url.startswith(own) or faults.append(ask.url))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def write(page, prompt, length, temperature=0):
    """Uses the playground, and returns each sample with its prompt."""
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Temperature").fill(str(temperature))
    page.locator("#playground input[type=number]").fill(str(length))
    page.get_by_role("button", name="Write").click()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.locator("#output .passage").all_text_contents()
