"""The shared page, as it comes by mail to someone with a phone."""

from pathlib import Path

import pytest
from conftest import page_of, train
from pages import PHONE, chromium, expect, exported, fits_a_phone, visit, write, written  # noqa: F401

import chargpt

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("letters")


@pytest.fixture
def letters(cli, home):
    """One page for all the tests, with its run beside it."""
    if not (page := home / "model.html").exists():
        run = train(out_dir=str(home / "run"), max_iters=60, learning_rate=0.02)
        Path(exported(cli, run, "--title", "Gran's letters")).rename(page)
    return page


def test_the_first_screen_says_what_this_is_and_what_to_type(letters, visit):
    page = visit(letters, **PHONE)
    assert page.title() == page.inner_text("h1") == "Gran's letters"
    for part in ("#about", ".examples", "textarea", "button.main"):
        expect(page.locator(part)).to_be_in_viewport()
    shown = page.inner_text("main")
    assert "5,400" in shown and "Temperature" in page.inner_text("#playground")
    assert not any(word in shown for word in ("validation", "dead", "loss"))
    page.get_by_text("How it was trained").tap()
    expect(page.locator("#loss .dot").first).to_be_visible()
    assert fits_a_phone(page)


def test_a_tapped_character_and_its_inspector_are_both_on_screen(letters, visit):
    page = visit(letters, **PHONE)
    example = page.locator(".examples button").first
    expect(page.get_by_role("button", name="Write")).to_be_enabled()
    example.tap()
    expect(page.locator("#output span").nth(599)).to_be_attached()
    assert page.inner_text("#output").startswith(example.inner_text())
    expect(page.get_by_label("Prompt")).to_be_in_viewport()

    for index in (30, 590):
        character = page.locator("#output span").nth(index)
        character.tap()
        expect(page.locator("#inspector h3").first).to_contain_text("%")
        expect(page.locator("#inspector h3").first).to_be_in_viewport()
        box, inspector = character.bounding_box(), page.locator("#inspector").bounding_box()
        assert 0 <= box["y"] <= inspector["y"] - box["height"]
        assert "“" in page.locator("#inspector .head").first.inner_text()
        page.get_by_role("button", name="Close").tap()


def test_a_finger_on_the_chart_scrolls_and_a_tap_chooses(letters, visit):
    page = visit(letters, **PHONE)
    page.get_by_text("How it was trained").tap()
    chart, step = page.locator("#loss .chart"), page.get_by_label("Step", exact=True)
    chart.scroll_into_view_if_needed()
    box, before = chart.bounding_box(), (step.input_value(), page.evaluate("scrollY"))
    finger = page.context.new_cdp_session(page)
    x, y = box["x"] + 90, box["y"] + box["height"] / 2
    for kind, rise in (("touchStart", 0), ("touchMove", 30), ("touchMove", 90)):
        point = {"x": x, "y": y - rise}
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    page.wait_for_timeout(300)  # so that it does not fling
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert step.input_value() == before[0] and page.evaluate("scrollY") > before[1]
    page.locator("#loss .dot[data-step='0']").tap(force=True)
    expect(step).to_have_value("0")


def test_a_prompt_takes_the_stand_ins_that_sample_py_takes(letters, visit):
    page, lm = visit(letters), chargpt.load(letters.with_name("run"))
    assert write(page, "I’ll", 9) == ["I'll" + lm.generate("I’ll", 9, temperature=0)]
    assert "’" in page.inner_text("#playground [role=status]")
    typed = "noë… so — he"
    assert write(page, typed, 9) == ["noe... so - he" + lm.generate(typed, 9, temperature=0)]
    assert all(character in page.inner_text("#playground [role=status]") for character in "ë…—")


@pytest.mark.parametrize("prompt", ["the", "the lord " * 99])
def test_what_is_written_comes_into_view_on_a_small_phone(letters, visit, prompt):
    page = visit(letters, **PHONE, height=560)
    write(page, prompt, 100)
    for index in (0, 99):
        expect(page.locator("#output span:not(.typed)").nth(index)).to_be_in_viewport()


@pytest.mark.parametrize("has_the_clipboard_api", [True, False])
def test_copy_takes_the_text_and_nothing_else(letters, visit, has_the_clipboard_api):
    page = visit(letters)
    expect(copy := page.get_by_role("button", name="Copy")).to_be_disabled()
    if not has_the_clipboard_api:
        page.evaluate("delete Navigator.prototype.clipboard")
    (text,) = write(page, "the\nlord", 60, temperature=1)
    copy.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    (field := page.get_by_label("Prompt")).fill("")
    field.press("Control+V")
    expect(field).to_have_value(text)


def test_a_friend_is_given_no_advice_that_is_for_the_owner(letters, visit):
    data = page_of(letters)
    data["runs"][0]["verdict"]["advice"] = "Try --max-iters."
    data["runs"][0]["note"] = "Pass --data."
    for shared in (True, False):
        page = visit(written(data | {"shared": shared}))
        shown = page.text_content("main")
        assert [flag in shown for flag in ("--max-iters", "--data")] == [not shared] * 2
        assert ".py" not in shown and ".toml" not in shown


@pytest.mark.parametrize("welcome", [{}, {"sample": "", "prompts": []}], ids=["absent", "empty"])
def test_the_page_of_a_private_text_is_whole_without_samples(letters, visit, welcome):
    data = page_of(letters)
    data["welcome"] = {"about": "A model."} | welcome
    data["runs"][0]["samples"] = []
    page = visit(written(data), **PHONE)
    page.get_by_text("How it was trained").tap()
    expect(page.locator("#loss .dot").first).to_be_visible()
    assert page.locator("pre, .examples").count() == 0 and fits_a_phone(page)
    assert len(write(page, "the", 9)[0]) == 12
    still = visit(written(data), java_script_enabled=False)
    assert "A model." in still.inner_text("main") and still.locator("pre").count() == 0


def test_without_scripts_there_is_a_title_a_sample_and_how_to_open_it(letters, visit):
    page = visit(letters, **PHONE, java_script_enabled=False)
    assert page.inner_text("h1") == "Gran's letters" and len(page.inner_text("pre")) > 200
    assert "browser" in page.inner_text("main")


def test_a_lists_field_does_not_capitalise_and_writes_on_enter(cli, visit):
    Path("text.txt").write_text("\n".join(f"ab{n}" for n in range(99)))
    page = visit(exported(cli, train(task="lines")), **PHONE)
    expect(page.get_by_role("button", name="Write")).to_be_enabled()
    expect(field := page.get_by_label("Prompt")).to_have_attribute("autocapitalize", "none")
    field.fill("ab")
    field.press("Enter")
    expect(page.locator("#output .passage")).to_have_count(12)
    assert field.input_value() == "ab"
    assert write(page, "Ab ", 2) == write(page, "ab", 2) != []
    write(page, "ab ", 1)
    expect(page.locator("#playground [role=status]")).not_to_be_empty()
