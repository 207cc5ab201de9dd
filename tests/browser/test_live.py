import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from conftest import AtStep, flags, page_of, records, same_weights, train
from pages import (  # noqa: F401
    SCREENS,
    chromium,
    endless,
    expect,
    finish,
    fits_a_phone,
    interrupt,
    visit,
    watch,
    write,
)

from chargpt.page.live import LivePage

pytestmark = pytest.mark.browser


def test_a_live_run_is_followed_to_its_end(cli, visit):
    command = "train", *flags(max_iters=300, eval_interval=100)
    with watch(*command) as (process, address):
        page = visit(address)
        page.evaluate("window.neverReloaded = true")
        expect(page.locator("#status")).to_have_text("running")
        expect(page.locator("#progress")).to_contain_text("left")
        expect(page.locator("#loss")).to_contain_text("bigram")
        early = page.locator("#loss .dot").count()
        finish(process)

    expect(page.locator("#status")).to_have_text("finished")
    assert page.locator("#loss .dot").count() > early and page.evaluate("window.neverReloaded")
    assert page.text_content(".sample pre") == records("out")[-1]["sample"]
    assert len(write(page, "the", 20)[0]) == 23
    assert all(words in page.inner_text("#saved") for words in ("report.html", "--format html"))
    assert visit("out/report.html").inner_text("#status") == "finished"
    assert cli(*command, "--out-dir=unwatched").status == 0
    assert same_weights("out", "unwatched")


def test_the_page_outlasts_a_dropped_connection_an_interrupt_and_a_resume(visit):
    with watch(*endless()) as (process, address):
        page = visit(address)
        expect(page.locator("#progress")).to_contain_text("left")
        with page.expect_response(lambda response: "events" in response.url):
            page.evaluate("window.stop()")
        assert interrupt(process).strip().endswith("--watch")
    expect(page.locator("#status")).to_have_text("interrupted")
    stopped = records("out")[-1]
    assert page.inner_text("#verdict strong").lower() == "stopped early"
    assert page.inner_text(".command").endswith(f"--out-dir {Path('out').resolve()} --watch")
    assert f"{stopped['val_loss']:.4f}" in page.inner_text(".figures")
    assert f"step {stopped['step']:,}" in page.inner_text("#playground")

    total = stopped["step"] + 300
    with watch("train", "--resume", f"--max-iters={total}") as (process, new_address):
        expect(page.locator("#status")).to_have_text("running")
        assert page.url == new_address != address
        finish(process)
    expect(page.locator("#status")).to_have_text("finished")
    assert f"{total:,}" in page.inner_text(".figures")
    assert page_of("out/report.html")["runs"][0]["steps"] == total


def test_a_run_that_falls_silent_is_waited_for(visit):
    with watch(*endless()) as (process, address):
        page = visit(address)
        expect(page.locator("#progress")).to_contain_text("left")
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#silence")).to_be_visible()
        expect(page.locator("#status")).to_have_text("unfinished")
        process.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_have_text("running")
        expect(page.locator("#silence")).to_be_hidden()
    expect(page.locator("#status")).to_have_text("unfinished")
    assert page.locator("#loss .dot, #loss .hollow").count() > 1


def test_a_tab_says_that_it_is_stale_after_a_plain_resume(cli, visit):
    with watch(*endless()) as (process, address):
        page = visit(address)
        expect(page.locator("#progress")).to_contain_text("left")
        expect(page.locator("#silence")).to_be_hidden()
        interrupt(process)
    total = records("out")[-1]["step"] + 5
    assert cli("train", "--resume", "--out-dir=out", f"--max-iters={total}").status == 0
    expect(page.locator("#silence")).to_be_in_viewport()
    assert page.inner_text("#silence code >> nth=-1").endswith(f"report {Path('out').resolve()}")


def test_a_tab_gives_no_key_to_another_server_on_its_port(visit):
    asked = []
    with watch(*endless()) as (process, address):
        page = visit(address)
        expect(page.locator("#status")).to_have_text("running")
        interrupt(process)

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"proof": "0", "salt": "0"}')

    expect(page.locator("#silence")).to_be_visible()
    with HTTPServer(("127.0.0.1", urlsplit(address).port), Other) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        for _ in range(3):
            page.wait_for_event("response")
        other.shutdown()
    assert asked and not any("key" in path for path in asked)
    with watch("train", "--resume"):
        expect(page.locator("#silence")).to_be_hidden()


def test_the_file_that_a_browser_is_given_leads_to_the_page(chromium):
    browser = Path("browser").resolve()
    browser.write_text('#!/bin/sh\necho "$1" > given; mv given opened\n')
    browser.chmod(0o700)
    with watch(*endless(), BROWSER=str(browser)) as (process, _), chromium.new_page() as page:
        for _ in range(300):
            if Path("opened").exists():
                break
            page.wait_for_timeout(100)
        given = Path("opened").read_text().strip()
        assert given.startswith("file:")
        page.goto(given)
        expect(page.locator("#status")).to_have_text("running")
        interrupt(process)


def test_an_extended_run_gets_the_new_axis_and_settings(visit, capsys, monkeypatch):
    for name in SCREENS:
        monkeypatch.delenv(name, raising=False)
    folder = train(max_iters=60)
    with LivePage("mine", [[folder]]) as served:
        page = visit(capsys.readouterr().out.split()[-1])
        page.get_by_text("All settings").click()

        def look():
            served.advance(0.25)  # of the 40 steps that were added
            expect(page.locator("#progress")).to_contain_text("70%")
            expect(page.locator("#loss svg text", has_text="100")).to_be_visible()
            expect(page.locator("#settings dl div", has_text="max_iters")).to_contain_text("100")
            expect(page.locator("#settings dl")).to_be_visible()

        train(AtStep(70, look), resume=True, out_dir=folder, max_iters=100, log_interval=1)


def test_a_live_comparison_ends_with_every_seed_and_the_winner(visit):
    grid = "--vary=learning_rate=0.00001,0.01", "--seeds=2"
    with watch("compare", *grid, *flags(max_iters=80)) as (process, address):
        page = visit(address, width=390)
        expect(page.locator("#progress")).to_contain_text("/4")
        finish(process)
    expect(page.locator("#status")).to_have_text("finished")
    assert "2 arms" in page.inner_text("h1")
    assert page.locator("#loss .validation").count() == 4
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["winner"] in page.inner_text(".verdict")
    assert page.locator("#comparison td").first.inner_text() == "learning_rate=0.01"
    for arm in summary["arms"]:
        assert all(f"{loss:.4f}" in page.inner_text("#comparison") for loss in arm["val_losses"])
    assert fits_a_phone(page)
