import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TEXT, train

from chargpt.corpus.baselines import ngram_losses
from chargpt.corpus.copying import copied_positions
from chargpt.experiments.report import describe_run

HOSTILE = "</script><img src=x onerror=alert(1)><!-- 红楼梦 "


def test_baselines_of_a_text_that_alternates():
    losses = ngram_losses(np.arange(10_000) % 2, np.arange(100) % 2, 2)
    assert losses == pytest.approx({"unigram": math.log(2), "bigram": 0}, abs=1e-3)


def test_only_long_enough_runs_count_as_copied():
    copied = copied_positions(np.array([9, 3, 4, 5, 6, 9, 1, 2, 0]), np.arange(9), span=3)
    assert copied.nonzero()[0].tolist() == [1, 2, 3, 4]


def test_the_report_shows_validation_text_and_causal_attention():
    run = describe_run(train())
    assert TEXT[5401:].startswith("".join(text for text, _ in run["surprise"]))
    head = np.array(run["attention"][1]["heads"][0])
    assert not np.triu(head, 1).any() and abs(head.sum(1) - 100).max() < 9
    assert run["baselines"]["bigram"] < run["baselines"]["unigram"] < run["baselines"]["ln(vocab)"]


def test_a_run_whose_corpus_is_gone_still_gets_its_curves(cli):
    folder = train(task="lines", block_size=90)
    assert describe_run(folder)["copying"]["share"] < 1
    Path("text.txt").unlink()
    run = describe_run(folder)
    assert run["curves"]["val_loss"] and "does not exist" in run["note"]
    cli("report", "absent").refused("not a run folder")


@pytest.mark.plots
def test_the_page_works_offline_on_a_phone_and_text_stays_text(cli):
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser_path:
        pytest.skip("Chromium is not installed")
    playwright = pytest.importorskip("playwright.sync_api")
    Path("text.txt").write_text(HOSTILE * 60)
    name = r"<b>$\nope{$ 梦"
    runs = train(out_dir=name, eval_interval=2), train(out_dir="plain", dropout=0.1)
    assert cli("report", *runs, "--out=report.html").status == 0

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser_path).new_page(
            viewport={"width": 360, "height": 700}, offline=True
        )
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("report.html").resolve().as_uri())

        assert page.locator("img, b").count() == 0
        assert HOSTILE in page.inner_text("#surprise pre") and name in page.inner_text("table")
        assert page.locator("#loss polyline").count() == 4
        assert "bigram" in page.text_content("#loss svg") and "copied" in page.inner_text(
            "#copying"
        )
        assert page.locator("#settings tr.differs td:first-child").first.inner_text() == "dropout"
        page.locator("#samples input").fill("1")
        assert "step 1" in page.inner_text("#samples")
        first_head = page.inner_html("#attention svg")
        page.select_option("#attention select[aria-label=head]", index=1)
        assert page.inner_html("#attention svg") != first_head
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not errors and len(requests) == 1
