"""Opening the page in a real Chromium. These tests fail, and never skip, where there is none."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data 红楼梦 "


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium to run the browser tests."
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(chromium):
    """Opens a file or an address. No page may raise an error, or ask for anything elsewhere."""
    faults, pages = [], []

    def open_page(place, width=1200):
        address = place if str(place).startswith("http") else Path(place).resolve().as_uri()
        page = chromium.new_page(viewport={"width": width, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        own = (address, "blob:", "data:")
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
