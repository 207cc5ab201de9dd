import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from conftest import ROOT, AtStep, flags, page_of, records, same_weights, train
from pages import chromium, endless, expect, fits_a_phone, visit, watch, write  # noqa: F401

from chargpt.page import live
from chargpt.page.live import LivePage

pytestmark = pytest.mark.browser


def test_a_live_run_is_followed_to_its_end(cli, visit):
    settings = flags(max_iters=1200, eval_interval=200)
    process, address = watch(ROOT / "train.py", *settings)
    page = visit(address)
    page.evaluate("window.neverReloaded = true")
    assert page.inner_text("#status") == "running"
    expect(page.locator("#progress")).to_contain_text("left")
    expect(page.locator("#loss")).to_contain_text("bigram")
    early = page.locator("#loss .dot").count()
    _, err = process.communicate()
    assert process.returncode == 0 and "Traceback" not in err

    expect(page.locator("#status")).to_have_text("finished")
    assert page.locator("#loss .dot").count() > early and page.evaluate("window.neverReloaded")
    assert page.text_content(".sample pre") == records("out")[-1]["sample"]
    assert len(write(page, "the", 20)[0]) == 23
    assert all(words in page.inner_text("#saved") for words in ("report.html", "--format html"))
    assert visit("out/report.html").inner_text("#status") == "finished"
    assert cli("train", *settings, "--out-dir=unwatched").status == 0
    assert same_weights("out", "unwatched")


def test_the_page_outlasts_a_dropped_connection_an_interrupt_and_a_resume(visit):
    process, address = watch(ROOT / "train.py", *endless())
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("left")
    with page.expect_response(lambda response: "events" in response.url):
        page.evaluate("window.stop()")
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].strip().endswith("--watch")
    expect(page.locator("#status")).to_have_text("interrupted")
    stopped = records("out")[-1]
    assert page.inner_text("#verdict strong").lower() == "stopped early"
    assert page.inner_text(".command").endswith(f"--out-dir {Path('out').resolve()} --watch")
    assert f"{stopped['val_loss']:.4f}" in page.inner_text(".figures")
    assert f"at step {stopped['step']:,}," in page.inner_text("#playground")

    total = stopped["step"] + 1000
    process, new_address = watch(ROOT / "train.py", "--resume", f"--max-iters={total}")
    expect(page.locator("#status")).to_have_text("running")
    assert page.url == new_address != address
    process.communicate()
    expect(page.locator("#status")).to_have_text("finished")
    assert f"{total:,}" in page.inner_text(".figures")
    assert page_of("out/report.html")["runs"][0]["steps"] == total


def test_a_run_that_falls_silent_is_waited_for(visit):
    process, address = watch(ROOT / "train.py", *endless())
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("left")
    try:
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#silence")).to_be_visible()
        expect(page.locator("#status")).to_have_text("unfinished")
        process.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_have_text("running")
        expect(page.locator("#silence")).to_be_hidden()
    finally:
        process.kill()
        process.communicate()
    expect(page.locator("#status")).to_have_text("unfinished")
    assert page.locator("#loss .dot, #loss .hollow").count() > 1


@pytest.fixture
def screenless(monkeypatch):
    monkeypatch.setattr(live, "_open_browser", lambda _: False)


def address_in(capsys):
    return capsys.readouterr().out.split()[-1]


def test_a_tab_says_that_it_is_stale_after_a_plain_resume(cli, visit):
    process, address = watch(ROOT / "train.py", *endless())
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("left")
    expect(page.locator("#silence")).to_be_hidden()
    process.send_signal(signal.SIGINT)
    process.communicate()
    total = records("out")[-1]["step"] + 5
    assert cli("train", "--resume", "--out-dir=out", f"--max-iters={total}").status == 0
    expect(page.locator("#silence")).to_be_in_viewport()
    assert page.inner_text("#silence code >> nth=-1").endswith(f"report {Path('out').resolve()}")


def test_a_tab_gives_no_key_to_another_server_on_its_port(visit, capsys, screenless):
    folder, asked = train(), []
    with LivePage("mine", [[folder]]):
        page = visit(address := address_in(capsys))
        expect(page.locator("#status")).to_have_text("running")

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
    with LivePage("mine", [[folder]]):
        expect(page.locator("#silence")).to_be_hidden()


def test_the_file_that_a_browser_is_given_leads_to_the_page(chromium, monkeypatch):
    opened = []
    monkeypatch.setattr(live, "_open_browser", opened.append)
    with LivePage("mine", [[train()]]), chromium.new_page() as page:
        page.goto(opened[0])
        expect(page.locator("#status")).to_have_text("running")


def test_an_extended_run_gets_the_new_axis_and_settings(visit, capsys, screenless):
    folder = train(max_iters=60)
    with LivePage("mine", [[folder]]) as served:
        page = visit(address_in(capsys))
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
    process, address = watch("-m", "chargpt", "compare", *grid, *flags(max_iters=150))
    page = visit(address, width=390)
    expect(page.locator("#progress")).to_contain_text("/4")
    process.communicate()
    expect(page.locator("#status")).to_have_text("finished")
    assert "2 arms" in page.inner_text("h1")
    assert page.locator("#loss .validation").count() == 4
    assert page.inner_text(".verdict").startswith("learning_rate=0.01 has the lowest")
    assert page.locator("#comparison td").first.inner_text() == "learning_rate=0.01"
    for arm in json.loads(Path("out/summary.json").read_text())["arms"]:
        assert all(f"{loss:.4f}" in page.inner_text("#comparison") for loss in arm["val_losses"])
    assert fits_a_phone(page)
