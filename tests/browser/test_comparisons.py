import json
from pathlib import Path

import pytest
from conftest import flags, page_of
from pages import chromium, expect, fits_a_phone, visit, written  # noqa: F401

pytestmark = pytest.mark.browser


def compared(cli, *vary):
    settings = flags(max_iters=20, eval_interval=2, weight_decay=0, sample_tokens=2)
    assert cli("compare", *vary, "--seeds=2", "--out-dir=out", *settings).status == 0
    return "out/report.html"


def heights(page, selector):
    return page.locator(selector).evaluate_all("(dots) => dots.map((d) => d.cy.baseVal.value)")


def test_three_arms_can_be_told_apart_though_one_blows_up(cli, visit):
    page = visit(compared(cli, "--vary=learning_rate=0.002,0.02,30"), width=390)
    winner = json.loads(Path("out/summary.json").read_text())["winner"]
    assert winner in page.inner_text("#comparison .verdict")
    assert page.locator(".key button").all_inner_texts()[0] == "learning_rate=0.02"
    opened = page.locator("#surprise select").evaluate("(s) => s.selectedOptions[0].text")
    assert opened.startswith("learning_rate=0.02")
    assert "learning_rate=30 blew up" in page.inner_text("#loss .meanings")
    for chart in ("#loss", "#close-up"):
        shown = [y for y in heights(page, f"{chart} .dot") if y > 0]
        assert max(shown) - min(shown) > 100
    assert "learning_rate" in page.text_content("#sweep svg")
    assert len(heights(page, "#sweep .dot")) >= 4 and fits_a_phone(page)

    picked = page.locator("#loss .validation:not(.faded)")
    expect(picked).to_have_count(6)
    page.get_by_role("button", name="learning_rate=0.002").click()
    expect(picked).to_have_count(2)
    page.get_by_label("seed", exact=True).select_option("seed 1338")
    expect(picked).to_have_count(1)
    assert page.locator(".sample h3").inner_text().endswith("1338")


def test_two_varied_settings_get_a_grid(cli, visit):
    page = visit(compared(cli, "--vary=learning_rate=0.002,0.02", "--vary=dropout=0,0.1"))
    ranking = page.locator("#comparison table").first.inner_text()
    cells = page.locator("#sweep td").all_inner_texts()
    assert len(cells) == 4 and all(cell in ranking for cell in cells)
    assert float(cells[2]) < float(cells[0])


def test_an_arm_that_is_not_ranked_is_neither_first_nor_highlighted(cli, visit):
    data = page_of(compared(cli, "--vary=learning_rate=0.002,0.02", "--vary=dropout=0,0.1"))
    comparison = data["comparison"]
    lowest, arms = comparison["order"][0], comparison["sweep"]["arms"]
    name, arms[lowest]["ranked"] = comparison["arms"][lowest], False
    comparison["unranked"] = ["It has seen the answers."]
    page = visit(written(data))
    expect(page.get_by_text("It has seen the answers.")).to_be_in_viewport()
    rows = page.locator("#comparison table").first.locator("td:first-child").all_inner_texts()
    assert rows[-1] == page.locator(".key button").all_inner_texts()[-1] == name
    assert f"{name}, seed" not in page.inner_text("#surprise .source")
    assert not page.locator("#sweep td").nth(lowest).get_attribute("style")
    assert page.locator("#sweep td[style]").count() == 3

    for arm in arms:
        arm["ranked"] = False
    page = visit(written(data))
    assert "Best" not in page.inner_text("#comparison h2") and not page.locator("#sweep").count()


def test_the_close_up_has_the_end_of_arms_of_any_length(cli, visit):
    settings = flags(max_iters=None, eval_interval=None)
    assert cli("compare", "--vary=max_iters=12,40", "--seeds=1", *settings).status == 0
    page = visit(next(Path("checkpoints").glob("compare*/report.html")))
    for end in (12, 40):
        expect(page.locator(f"#close-up .dot[data-step='{end}']")).to_be_visible()
