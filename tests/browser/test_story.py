import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, flags, page_of, records, train
from pages import HOSTILE, chromium, expect, exported, fits_a_phone, report, visit, write, written  # noqa: F401

import chargpt
from chargpt.page.document import page_data
from chargpt.page.live import LivePage
from chargpt.page.run_data import outline_run

pytestmark = pytest.mark.browser

SMALL = ["--config=lesson", "--data=text.txt", "--dtype=float32", "--sample-tokens=20"]
RUNS = {  # each one's flags, and its verdict
    "no mask": (["--causal=false", "--max-iters=8"], "cheated"),
    "too long": (["--max-iters=120", "--batch-size=12"], "overfitted"),
    "fast": (["--learning-rate=10", "--max-iters=40"], "blew up"),
    "far too fast": (["--learning-rate=1000", "--max-iters=40"], "blew up"),
    "still": (["--learning-rate=1e-9", "--max-iters=4"], "learnt nothing"),
    "short": (["--max-iters=12", "--eval-interval=3"], "still improving"),
    "enough": (["--max-iters=24"], "learnt"),
}


def test_users_text_stays_text_on_a_phone(cli, visit):
    Path("text.txt").write_text(HOSTILE * 60)
    name = r"<b>$script<img src=x onerror=alert(1)> 梦"
    runs = train(out_dir=name, eval_interval=2), train(out_dir="plain", dropout=0.1)
    page = visit(report(cli, *runs), width=390)
    assert HOSTILE in page.text_content("#surprise pre") and name in page.inner_text("table")
    assert write(page, HOSTILE, 9)[0].startswith(HOSTILE)
    assert page.locator("#loss .validation").count() == 2 and "bigram" in page.inner_text("#loss")
    assert "dropout" in page.text_content("#settings table")
    page.locator("#surprise span").nth(3).click()
    assert "a loss of" in page.inner_text("#surprise")
    assert page.locator("img, b").count() == 0 and fits_a_phone(page)

    page = visit(exported(cli, name, "--title", name), width=390)
    assert page.title() == page.inner_text("h1") == name
    assert page.locator("img, b").count() == 0 and fits_a_phone(page)


def test_the_slider_the_marker_and_the_sample_go_together_and_survive_back(cli, visit):
    folder = train(max_iters=40, eval_interval=1, eval_tokens=64)
    page, log = visit(report(cli, folder)), records(folder)
    assert page.locator("#loss .dot").count() == 41
    assert "whole" in page.inner_text("main")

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


@pytest.mark.parametrize("name", RUNS)
def test_the_page_opens_with_the_runs_verdict(cli, visit, name):
    cli("train", *SMALL, *RUNS[name][0], "--out-dir=run")
    page, verdict = visit(report(cli, "run"), width=390), chargpt.Run("run").verdict
    expect(page.locator("#verdict")).to_be_in_viewport()
    assert page.inner_text("#verdict strong").lower() == verdict.kind == RUNS[name][1]
    assert verdict.reason in page.inner_text("#verdict") and fits_a_phone(page)
    words = page.inner_text("main")
    assert ("into words" in words) == (verdict.kind in ("learnt", "still improving"))
    assert "model.py" not in words and " 1 steps" not in words
    assert ("reads the answer" in page.inner_text("#attention")) == (verdict.kind == "cheated")
    if verdict.kind == "overfitted":
        best = records("run")[-1]["best_step"]
        assert page.text_content("#loss text.best").endswith(f" {best}")
        for part in ("#surprise", "#playground"):
            assert re.search(rf"step {best}\b", page.inner_text(part))


def test_the_start_is_explained_and_rough_evaluations_are_told_apart(cli, visit):
    folder = train(max_iters=20, eval_interval=10)
    page, size = visit(report(cli, folder)), chargpt.load(folder).tokenizer.vocab_size
    start = f"ln {size} = {records(folder)[0]['val_loss']:.2f}"
    assert start in page.inner_text("#loss .meanings")
    assert page.locator("#loss .dot").count() == page.locator("#loss .hollow").count() == 3
    page.locator("#loss .hollow[data-step='2']").click(force=True)
    assert all(words in page.inner_text(".sample") for words in ("step 2,", "rough"))


def test_a_diverged_run_says_so_and_is_drawn_to_scale(cli, visit):
    folder = train(learning_rate=30, eval_interval=1, weight_decay=0)
    page, highest = visit(report(cli, folder)), max(r["val_loss"] for r in records(folder))
    assert highest > 100 and page.inner_text("#status") == "diverged"
    heights = page.locator("#loss .dot").evaluate_all(
        "(dots) => dots.map((d) => d.cy.baseVal.value)"
    )
    assert len(set(heights)) == len(heights) and min(heights) > 0
    assert cli("train", *flags(learning_rate=1e30, out_dir="infinite")).status == 1
    assert visit(report(cli, "infinite")).inner_text("#status") == "diverged"


def test_runs_on_different_corpora_are_kept_apart(cli, visit):
    Path("other.txt").write_text("red green blue " * 99)
    runs = train(), train(seed=2), train(data="other.txt")
    page = visit(report(cli, *runs))
    assert [
        table.locator("tbody tr").count() for table in page.locator(".listing table").all()
    ] == [2, 1]
    charts = page.locator("#loss .chart").all()
    assert [chart.locator(".baseline").count() for chart in charts] == [3, 3]
    assert visit(report(cli, *runs[:2])).locator(".listing table").count() == 1


def test_each_finding_names_its_run_though_only_one_run_has_any(cli, visit):
    runs = train(out_dir="first"), train(out_dir="second"), train(out_dir="third")
    for name in ("best", "last"):
        Path(f"first/{name}.safetensors").unlink()
    for shown, last in ((runs[:2], "second"), (runs, "third")):
        page = visit(report(cli, *shown))
        for part in ("#surprise", "#attention", "#copying"):
            assert "second" in page.inner_text(f"{part} .source")
            page.locator(f"{part} > select").select_option(last, force=True)
            assert last in page.inner_text(f"{part} .source")


def test_a_run_has_no_reading_at_a_step_that_it_never_took(cli, visit):
    page = visit(report(cli, train(max_iters=20), train(max_iters=6)))
    readings = page.locator("#training .note > span:has(.swatch)").all_inner_texts()
    assert [bool(re.search(r"\d", text)) for text in readings] == [True, False] * 3


def test_a_short_runs_validation_line_is_one_line(cli, visit):
    folder = train(max_iters=20, eval_interval=100)
    lines = visit(report(cli, folder)).locator("#loss :is(.validation, .rough) polyline")
    drawn = lines.evaluate_all(
        "(all) => all.map((l) => [l.points.length, l.getAttribute('stroke-dasharray')])"
    )
    scored = sum("val_loss" in record for record in records(folder))
    assert [line for line in drawn if line[0]] == [[scored, "none"]] and scored > 4


@pytest.mark.parametrize("blank", ["\n" * 30, " \n\t"])
def test_a_blank_sample_is_described(cli, visit, blank):
    data = page_of(report(cli, train()))
    (run,) = data["runs"]
    run["samples"][-1] = run["steps"], blank
    run["copying"]["pieces"] = [(blank, False)]
    page = visit(written(data))
    assert page.inner_text(".sample pre").strip() and page.inner_text("#copying pre").strip()
    assert visit(written(data), java_script_enabled=False).locator("pre").count() == 0


def test_the_page_says_what_the_validation_loss_is_of(cli, visit):
    data = page_of(report(cli, train()))
    (run,) = data["runs"]
    run["held_out"] = {"left_out": 1234, "of": 5678, "unit": "characters", "seen": False}
    page = visit(written(data))
    assert "1,234 of 5,678" in page.inner_text("#loss")
    assert "held out" in page.inner_text(".legend")
    run["held_out"] |= {"left_out": 0, "seen": True}
    run["verdict"] = {"kind": "untested", "reason": "It was trained on it.", "advice": ""}
    page = visit(written(data))
    assert page.get_attribute("#verdict", "class") != "good"
    assert not re.search("held out|unseen|not seen|5,678", page.inner_text("main"))


def test_the_curves_alone_make_a_page(visit):
    run = outline_run(train()) | {"settings": {}}
    del run["samples"]
    for shared in (False, True):
        page = visit(written(page_data("A run", shared=shared, runs=[run])))
        expect(page.locator("#verdict")).to_be_visible()
        expect(page.locator("#loss .dot").first).to_be_visible()
        assert page.locator("pre, #settings, #playground").count() == 0


def test_what_python_writes_has_the_types_of_the_contract(cli):
    folder = train()
    cli("compare", "--vary=dropout=0,0.1", "--seeds=2", "--out-dir=out", *flags())
    cli("export", "--checkpoint", folder, "--format=html", "--out=shared.html")
    pages = report(cli, folder, train(task="points")), "out/report.html", "shared.html"
    data = [json.dumps(page_of(page)) for page in pages]
    data.append(json.dumps(LivePage("live", [[folder]]).snapshot()))

    def faults(values):
        contract = (ROOT / "chargpt/page/web/contract.js").read_text()
        Path("data.js").write_text(f"{contract}/** @type {{PageData[]}} */ const _ = [{values}];")
        tsc = [ROOT / "node_modules/.bin/tsc", "--checkJs", "--strict", "--noEmit", "data.js"]
        return subprocess.run(tsc, capture_output=True, text=True).stdout

    assert faults(",".join(data)) == ""
    assert "extra" in faults(data[-1].replace('"steps"', '"extra": 1, "steps"'))
