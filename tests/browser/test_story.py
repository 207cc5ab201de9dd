import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, flags, python, records, same_weights, train
from pages import HOSTILE, chromium, expect, visit, write  # noqa: F401

from chargpt.errors import DivergedError
from chargpt.page.live import LivePage

pytestmark = pytest.mark.browser


def report(cli, *folders):
    assert cli("report", *folders, "--out=report.html").status == 0
    return "report.html"


def fits_a_phone(page):
    everything = page.locator("main *")
    right = everything.evaluate_all("(all) => all.map((e) => e.getBoundingClientRect().right)")
    sizes = everything.evaluate_all("(all) => all.map((e) => getComputedStyle(e).fontSize)")
    return max(right) <= 390.5 and min(float(size.removesuffix("px")) for size in sizes) >= 12


def test_users_text_stays_text_on_a_phone(cli, visit):
    Path("text.txt").write_text(HOSTILE * 60)
    name = r"<b>$script<img src=x onerror=alert(1)> 梦"
    runs = train(out_dir=name, eval_interval=2), train(out_dir="plain", dropout=0.1)
    page = visit(report(cli, *runs), width=390)
    assert HOSTILE in page.text_content("#surprise pre") and name in page.inner_text("table")
    assert write(page, HOSTILE, 9)[0].startswith(HOSTILE)
    assert page.locator("#loss polyline").count() == 4 and "bigram" in page.text_content("#loss")
    assert "dropout" in page.text_content("#settings table")
    page.locator("#surprise span").nth(3).click()
    assert "a loss of" in page.inner_text("#surprise")
    assert page.locator("img, b").count() == 0 and fits_a_phone(page)

    assert cli("export", "--checkpoint", name, "--format=html", "--out=shared.html").status == 0
    page = visit("shared.html", width=390)
    assert page.title() == page.inner_text("h1") == name
    assert page.locator("img, b").count() == 0 and fits_a_phone(page)


def test_the_slider_the_marker_and_the_sample_go_together_and_survive_back(cli, visit):
    folder = train(max_iters=40, eval_interval=1, eval_tokens=64)
    page, log = visit(report(cli, folder)), records(folder)
    assert page.locator("#loss .dot").count() == 41
    assert "whole validation split" in page.inner_text("main")

    def shows_the_sliders_step():
        step = int(page.get_by_label("Step", exact=True).input_value())
        assert page.get_attribute("#loss .marker", "data-step") == str(step)
        assert page.text_content(".sample pre") == log[step]["sample"]
        loss = log[step].get("subset_val_loss", log[step]["val_loss"])
        assert page.inner_text(".sample strong") == f"{loss:.3f}"
        return step

    assert shows_the_sliders_step() == 40
    page.get_by_label("Step", exact=True).press("ArrowLeft")
    assert shows_the_sliders_step() == 39
    page.locator("#loss .dot[data-step='4']").click()
    assert shows_the_sliders_step() == 4

    views = []
    for index in range(4):
        page.get_by_label("head", exact=True).select_option(index=index)
        views.append(page.inner_html("#attention > div > div"))
    page.goto("data:text/html,elsewhere")
    page.go_back()
    page.wait_for_timeout(300)  # a browser restores forms after the page has loaded
    shows_the_sliders_step()
    head = page.get_by_label("head", exact=True).evaluate("(select) => select.selectedIndex")
    assert len(set(views)) > 1 and page.inner_html("#attention > div > div") == views[head]


def test_a_diverged_run_says_so_and_is_drawn_to_scale(cli, visit):
    folder = train(learning_rate=30, eval_interval=1, weight_decay=0)
    page, highest = visit(report(cli, folder)), max(r["val_loss"] for r in records(folder))
    assert highest > 100 and page.inner_text("#status") == "diverged"
    heights = page.locator("#loss .dot").evaluate_all(
        "(dots) => dots.map((d) => d.cy.baseVal.value)"
    )
    assert len(set(heights)) == len(heights) and min(heights) > 0
    with pytest.raises(DivergedError):
        train(learning_rate=1e30, out_dir="infinite")
    assert visit(report(cli, "infinite")).inner_text("#status") == "diverged"


def test_runs_on_different_corpora_are_kept_apart(cli, visit):
    Path("other.txt").write_text("red green blue " * 99)
    runs = train(), train(seed=2), train(data="other.txt")
    page = visit(report(cli, *runs))
    assert "can't be compared" in page.inner_text(".warning")
    assert [chart.locator(".baseline").count() for chart in page.locator("#loss svg").all()] == [
        3,
        3,
    ]
    assert visit(report(cli, *runs[:2])).locator(".warning").count() == 0


def watch(*words):
    process = python(*words, "--watch", "--out-dir=out", text=True)
    address = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
    return process, address


@pytest.fixture(autouse=True)
def no_screen(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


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
    assert visit("out/report.html").inner_text("#status") == "finished"
    assert cli("train", *settings, "--out-dir=unwatched").status == 0
    assert same_weights("out", "unwatched")


@pytest.mark.parametrize(("stop", "status"), [("SIGINT", "interrupted"), ("SIGKILL", "unfinished")])
def test_a_live_run_that_is_stopped_says_so(visit, stop, status):
    process, address = watch(ROOT / "train.py", *flags(max_iters=10**6))
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("left")
    process.send_signal(getattr(signal, stop))
    process.communicate()
    expect(page.locator("#status")).to_have_text(status)
    assert page.locator("#loss .dot").count() > 1


def test_a_live_comparison_ends_with_every_seed_and_the_winner(visit):
    grid = "--vary=learning_rate=0.00001,0.01", "--seeds=2"
    process, address = watch("-m", "chargpt", "compare", *grid, *flags(max_iters=150))
    page = visit(address, width=390)
    expect(page.locator("#progress")).to_contain_text("/4")
    process.communicate()
    expect(page.locator("#status")).to_have_text("finished")
    assert "2 arms x 2 seeds" in page.inner_text("h1")
    assert page.locator("#loss .validation").count() == 4
    assert page.inner_text(".verdict").startswith(
        "learning_rate=0.01 has the lowest best validation"
    )
    assert page.locator("#comparison td").first.inner_text() == "learning_rate=0.01"
    for arm in json.loads(Path("out/summary.json").read_text())["arms"]:
        assert all(f"{loss:.4f}" in page.inner_text("#comparison") for loss in arm["val_losses"])
    assert fits_a_phone(page)


def test_what_python_writes_has_the_types_of_the_contract(cli):
    folder = train()
    cli("compare", "--vary=dropout=0,0.1", "--seeds=2", "--out-dir=out", *flags())
    cli("export", "--checkpoint", folder, "--format=html", "--out=shared.html")
    pages = report(cli, folder, train(task="points")), "out/report.html", "shared.html"
    data = [re.search(r'id="data">(.*)</script>', Path(page).read_text())[1] for page in pages]
    data.append(json.dumps(LivePage("live", [[folder]]).snapshot()))

    def faults(values):
        contract = (ROOT / "chargpt/page/web/contract.js").read_text()
        Path("data.js").write_text(f"{contract}/** @type {{PageData[]}} */ const _ = [{values}];")
        tsc = [ROOT / "node_modules/.bin/tsc", "--checkJs", "--strict", "--noEmit", "data.js"]
        return subprocess.run(tsc, capture_output=True, text=True).stdout

    assert faults(",".join(data)) == ""
    assert "extra" in faults(data[-1].replace('"steps"', '"extra": 1, "steps"'))
