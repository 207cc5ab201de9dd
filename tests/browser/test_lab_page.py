import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, TEXT, flags, python, records, same_weights, train
from labs import end_its_runs, its_runs, lab
from pages import HOSTILE, PHONE, chromium, expect, fits_a_phone, visit, write  # noqa: F401

from chargpt import limits

pytestmark = pytest.mark.browser
LAPTOP = {"width": 1366}
CLIPBOARD = ["clipboard-read", "clipboard-write"]
LEAST_CONTRAST = """(all) => Math.min(...all.filter((n) => n.checkVisibility()).map((node) => {
  let behind = node;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
    behind = behind.parentNode;
  const colours = [getComputedStyle(node).color, getComputedStyle(behind).backgroundColor];
  const [one, other] = colours.map((colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((value) => (value / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  });
  return Math.max(one / other, other / one);
}))"""


@pytest.fixture(autouse=True)
def no_run_is_left(sandbox):
    yield
    end_its_runs()


class Pointer:
    def __init__(self, page):
        self.page = page

    def press(self, control):
        control.click()

    def fill(self, control, text):
        control.fill(text)

    def choose(self, control, label):
        control.select_option(label=label)

    def tick(self, control):
        control.click()


class Keyboard(Pointer):
    """It gets to each control by Tab alone."""

    def reach(self, control):
        expect(control).to_be_visible()
        where = "(node) => document.activeElement.compareDocumentPosition(node)"
        for _ in range(200):
            if not (position := control.evaluate(where)):
                return
            self.page.keyboard.press("Tab" if position & 4 else "Shift+Tab")
        pytest.fail(f"Tab does not reach {control}.")

    def press(self, control):
        self.reach(control)
        self.page.keyboard.press("Enter")

    def fill(self, control, text):
        self.reach(control)
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(text)

    def choose(self, control, label):
        self.reach(control)
        self.page.keyboard.type(label)

    def tick(self, control):
        self.reach(control)
        self.page.keyboard.press("Space")


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def setting(page, name):
    return page.get_by_label(name, exact=True)


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def ready(page):
    expect(page.locator("#form:not([aria-busy]) #size:not(.stale)")).to_contain_text("parameters")


def start(page, hand, name):
    hand.press(button(page, "Start"))
    expect(card(page, name)).to_be_visible()
    expect(button(page, "Start")).not_to_have_attribute("aria-busy", "true")


def judged(page, name):
    expect(card(page, name).locator(".judged")).to_be_visible(timeout=90_000)
    return card(page, name)


@pytest.mark.parametrize(
    ("kind", "screen", "scheme"),
    [
        (Pointer, LAPTOP, "light"),
        (Keyboard, LAPTOP, "dark"),
        (Pointer, PHONE, "dark"),
        (Keyboard, PHONE, "light"),
    ],
    ids=["pointer-laptop-light", "keys-laptop-dark", "pointer-phone-dark", "keys-phone-light"],
)
def test_from_a_text_to_a_verdict_and_a_page_for_a_friend(visit, cli, kind, screen, scheme):
    with lab() as (_, address):
        page = visit(address, color_scheme=scheme, permissions=CLIPBOARD, **screen)
        hand = kind(page)
        ready(page)

        hand.press(page.get_by_text("Paste a text"))
        hand.fill(page.get_by_label("Your text"), f"My own words {HOSTILE}\n{TEXT}")
        hand.press(button(page, "Use this text"))
        expect(page.locator("#reading")).to_contain_text(HOSTILE)
        assert not list(Path("checkpoints").glob("[!.]*"))

        hand.choose(page.get_by_label("Preset", exact=True), "lesson")
        expect(setting(page, "block_size")).to_have_value("64")
        hand.fill(setting(page, "max_iters"), "some")
        expect(page.locator("#problem-max_iters")).to_contain_text("whole number")
        hand.press(button(page, "Start"))
        expect(setting(page, "max_iters")).to_be_focused()
        hand.fill(setting(page, "max_iters"), "10")
        ready(page)
        size = page.inner_text("#size")
        hand.fill(setting(page, "n_embd"), "16")
        expect(page.locator("#size")).not_to_have_text(size)
        start(page, hand, "lesson")
        first = judged(page, "lesson")

        hand.press(button(first, "Tweak"))
        expect(setting(page, "n_layer")).to_be_focused()
        expect(setting(page, "n_embd")).to_have_value("16")
        hand.press(page.get_by_text("All the other settings"))
        hand.choose(setting(page, "activation"), "gelu")
        hand.press(page.get_by_text("All the other settings"))
        start(page, hand, "lesson-2")
        second, log = judged(page, "lesson-2"), records("checkpoints/lesson-2")
        assert page.locator(".key button").all_inner_texts() == ["lesson", "activation gelu"]
        assert page.locator("#loss .chart").count() == 1 and "ln " in page.inner_text(".meanings")
        assert second.locator(".written pre").text_content() == log[-1]["sample"]
        assert f"{log[-1]['best_val_loss']:.3f}" in second.inner_text()
        assert page.get_by_text("lowest loss").count() == 1
        hand.choose(page.get_by_label("Plot the loss"), "by time")
        last = page.locator("#loss .validation").last.locator(".dot").last
        expect(last).to_have_attribute(
            "data-step", re.compile(f"^{log[-1]['train_seconds']:.3f}"[:4])
        )

        hand.press(second.get_by_text("Go on from here"))
        hand.fill(second.get_by_label("Seeds"), "2")
        hand.press(button(second, "Compare"))
        hand.fill(second.get_by_label("Prompt"), "My own")
        hand.press(button(second, "Write"))
        expect(second.locator(".output pre")).to_contain_text("My own")
        hand.tick(second.get_by_label("Anyone may read"))
        with page.expect_download() as download:
            hand.press(button(second, "Download the page"))
        download.value.save_as("friend.html")
        hand.press(button(second, "Copy"))
        expect(button(second, "Copied")).to_be_visible()
        copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
        assert cli("train", *copied[2:], "--out-dir=copy").status == 0
        assert same_weights("copy", "checkpoints/lesson-2")

        comparison = page.get_by_role("article", name="compare-")
        expect(button(comparison, "Report")).to_be_visible(timeout=90_000)
        (summary,) = (json.loads(path.read_text()) for path in Path().glob("*/*/summary.json"))
        assert summary["winner"] in comparison.inner_text() and "gelu" in summary["winner"]
        assert page.get_by_role("article").count() == 3  # and not the runs inside the comparison
        hand.tick(first.get_by_role("checkbox", name="lesson"))
        expect(page.locator("#loss .validation")).to_have_count(1)

        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
        assert screen is LAPTOP or fits_a_phone(page)
        words = page.locator("main :is(p, label, button, summary, pre, h1, h2, h3, strong, code)")
        assert words.evaluate_all(LEAST_CONTRAST) >= 4.5
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", paper)[0]) < 128) == (scheme == "dark")
        with page.expect_popup() as report:
            hand.press(button(comparison, "Report"))
        expect(report.value.locator(".verdict")).to_have_text(summary["winner"])
    assert write(visit("friend.html"), "My", 5)[0].startswith("My")


def endless_run(page, hand):
    """From the run that the test has made."""
    ready(page)
    hand.press(button(card(page, "run"), "Tweak"))
    expect(setting(page, "n_embd")).to_have_value("16")
    hand.fill(setting(page, "max_iters"), "1000000")
    hand.fill(setting(page, "learning_rate"), "1e-6")
    start(page, hand, "run-2")
    expect(card(page, "run-2")).to_contain_text("Training:")


def test_typing_stays_in_its_field_when_the_check_of_a_tweak_is_slow(visit):
    train()
    with lab() as (_, address):
        ready(page := visit(address))
        held = []
        page.route(re.compile(r"/check\?"), lambda route: held.append(route), times=1)
        button(card(page, "run"), "Tweak").click()
        expect(setting(page, "n_embd")).to_have_value("16")
        setting(page, "max_iters").fill("1")
        while not held:
            page.wait_for_timeout(50)
        held[0].continue_()
        ready(page)
        page.keyboard.type("2")
        expect(setting(page, "max_iters")).to_have_value("12")


@pytest.mark.parametrize(("kind", "screen"), [(Pointer, PHONE), (Keyboard, LAPTOP)])
def test_runs_wait_their_turn_and_can_be_stopped_and_resumed(visit, kind, screen):
    train(log_interval=100)
    with lab() as (_, address):
        hand = kind(page := visit(address, **screen))
        endless_run(page, hand)
        hand.fill(setting(page, "max_iters"), "3")
        start(page, hand, "run-3")
        expect(card(page, "run-3")).to_contain_text("Waiting")
        assert not list(Path("checkpoints/run-3").iterdir())

        hand.press(button(card(page, "run-2"), "Stop"))
        expect(judged(page, "run-2")).to_contain_text("stopped early")
        expect(button(card(page, "run-2"), "Resume")).to_be_focused()
        stopped = records("checkpoints/run-2")[-1]
        judged(page, "run-3")
        hand.press(button(card(page, "run-2"), "Resume"))
        expect(card(page, "run-2")).to_contain_text("Training:")
        starts = json.loads(Path("checkpoints/run-2/run.json").read_text())["chargpt_starts"]
        assert [each["step"] for each in starts] == [0, stopped["step"]]


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_a_reload_and_a_restart_in_the_middle_of_a_run_lose_nothing(visit, end):
    train(log_interval=100)
    with lab() as (process, address):
        hand = Pointer(page := visit(address))
        endless_run(page, hand)
        hand.fill(setting(page, "max_iters"), "3")
        start(page, hand, "run-3")
        page.reload()
        expect(card(page, "run-2")).to_contain_text("Training:")
        expect(setting(page, "max_iters")).to_have_value("3")
        (training,) = its_runs()
        process.send_signal(end)
        process.communicate()  # which its helper would hold up, if it stayed
    expect(page.locator("#silence")).to_be_visible()
    hand.press(button(card(page, "run-2"), "Stop"))
    expect(card(page, "run-2")).to_contain_text("not answering")

    with lab() as (_, new_address):
        expect(page.locator("#silence")).to_be_hidden()
        assert page.url == new_address != address and list(its_runs()) == [training]
        expect(card(page, "run-3")).to_contain_text("Waiting")
        hand.press(button(card(page, "run-2"), "Stop"))
        judged(page, "run-3")
    assert records("checkpoints/run-2")[-1]["ended"] == "interrupted"
    assert records("checkpoints/run-3")[-1]["step"] == 3


def test_files_are_dropped_or_picked_and_one_that_is_too_large_is_not_sent(visit):
    drop = """([name, text, times]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File(Array(times).fill(new Blob([text])), name));
      document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    with lab() as (_, address):
        ready(page := visit(address))
        page.evaluate(drop, ["huge.txt", "x" * 10**6, limits.UPLOADED_BYTES // 10**6 + 1])
        expect(page.get_by_text(f"{limits.UPLOADED_BYTES:,}")).to_be_visible()
        assert not Path("checkpoints").exists()
        page.evaluate(drop, ["红楼 <b>.txt", TEXT, 1])
        expect(page.locator("#reading")).to_contain_text("红楼")

        Path("cat.png").write_bytes(bytes(200))
        with page.expect_file_chooser() as picker:
            Keyboard(page).press(button(page, "Add files"))
        picker.value.set_files(["text.txt", "cat.png"])
        expect(page.locator("#reading")).to_contain_text("cat.png: skipped")
        page.get_by_label("Text", exact=True).select_option(label="Shakespeare's plays")
        expect(page.locator("#reading")).to_contain_text("shakespeare.txt")


def test_start_waits_for_what_was_chosen_and_a_deleted_text_is_not_replaced(visit):
    with lab() as (_, address):
        ready(page := visit(address))
        held = []
        page.route(re.compile(r"/(text|form)\?"), lambda route: held.append(route))
        page.locator("[type=file]").set_input_files("text.txt")
        page.get_by_label("Preset", exact=True).select_option("lesson")
        button(page, "Start").click()
        page.wait_for_timeout(500)
        for route in held:
            route.continue_()
        expect(card(page, "lesson")).to_contain_text("text.txt")
        assert len(held) == 2 and page.get_by_role("article").count() == 1

        page.unroute_all()
        shutil.rmtree("checkpoints/.texts")
        page.reload()
        expect(page.locator(".start .problem")).to_contain_text("Drop it in again")


def test_a_terminals_runs_show_up_and_those_on_another_text_are_not_ranked(visit):
    Path("other.txt").write_text("ab" * 999)
    train(data="other.txt", name="other", max_iters=30, learning_rate=0.03)
    train(name=HOSTILE.replace("/", ""))
    with lab() as (_, address):
        page = visit(address)
        words = flags(max_iters=10**6, name="outside", learning_rate=1e-6, log_interval=100)
        with python(ROOT / "train.py", "--config=lesson", *words) as process:
            try:
                expect(card(page, "outside")).to_contain_text("in a terminal")
                expect(button(card(page, "outside"), "Stop")).to_be_hidden()
            finally:
                process.terminate()
                process.communicate()
        expect(button(card(page, "outside"), "Resume")).to_be_visible()
        expect(card(page, "other")).to_contain_text("not ranked")
        card(page, "other").get_by_role("checkbox", name="other").check()
        expect(page.locator("#loss .chart")).to_have_count(2)
        assert not page.get_by_text("lowest loss").count()


def test_an_edit_shows_in_the_form_and_the_legend_with_no_restart(visit, checkout):
    shutil.copy(ROOT / "data" / "shakespeare.txt", checkout.folder / "data")
    train(max_iters=20)
    with lab(script=checkout.folder / "chargpt") as (_, address):
        hand = Pointer(page := visit(address))
        ready(page)
        hand.press(button(card(page, "run"), "Tweak"))
        expect(setting(page, "n_embd")).to_have_value("16")

        checkout.edit("model.py", "\nclass GPT(", "\nunused = = 10.0\nclass GPT(")
        expect(page.locator(".start .problem")).to_contain_text("SyntaxError")
        checkout.edit("model.py", "config.rotary_base **", "10.0 **")
        checkout.edit("model.py", "= = 10.0", "= 10.0\nwhile 'for ever': pass")
        expect(page.locator("#form")).to_have_attribute("aria-busy", "true")
        added = '    sinks: int = setting(3, "How many sinks.")\n    causal: bool = setting('
        checkout.edit(
            "model.py", "while 'for ever': pass", "", "    causal: bool = setting(", added
        )
        expect(setting(page, "sinks")).to_have_value("3")
        expect(page.locator("#help-sinks")).to_have_text("How many sinks.")
        start(page, hand, "run-2")
        edited = judged(page, "run-2")
        expect(page.locator(".key button")).to_contain_text(["run", "model.py edit"])

        hand.press(edited.get_by_text("Go on from here"))
        hand.press(button(edited, "Write"))
        expect(edited.locator(".output pre")).to_be_visible()
        hand.fill(edited.get_by_label("Seeds"), "1")
        hand.press(button(edited, "Compare"))
        comparison = page.get_by_role("article", name="compare-")
        expect(comparison).to_contain_text("The edit is", timeout=120_000)


def test_what_python_writes_has_the_types_of_the_labs_contract(visit, cli):
    train()
    cli("compare", "--vary=dropout=0,0.1", "--seeds=1", *flags())
    with lab() as (_, address):
        page = visit(address)
        answers = {"LabData": page.text_content("#data")}
        for path, kind in (("form", "FormFields"), ("check", "Check")):
            place = address.replace("/?", f"/{path}?")
            draft = {"preset": "quick", "changes": {"n_layer": "0"}}
            answers[kind] = page.request.post(place, data=draft).text()
    shutil.copytree(ROOT / "chargpt/page/web", "web")

    def faults(answers):
        typed = (f"/** @type {{{k}}} */ const _{k} = {value};" for k, value in answers.items())
        contract = Path("web/lab/contract.js").read_text()
        Path("web/lab/data.js").write_text(contract + "\n".join(typed))
        tsc = ROOT / "node_modules/.bin/tsc", "--checkJs", "--strict", "--noEmit", "web/lab/data.js"
        return subprocess.run(tsc, capture_output=True, text=True).stdout

    assert faults(answers) == ""
    assert "extra" in faults({"Check": answers["Check"].replace("{", '{"extra": 1,', 1)})
