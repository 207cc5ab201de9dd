"""The page in Firefox and in WebKit, which Safari is built on. Both are driven by Selenium."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from conftest import EXTRAS, TEXT, random_checkpoint, train
from labs import lab
from pages import address_of, endless, exported, interrupt, report, watch
from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver.support.wait import WebDriverWait

import chargpt

pytestmark = pytest.mark.browser


def installed(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"Install {names[0]} to run the browser tests."
    return path


def firefox(environment):
    options = webdriver.FirefoxOptions()
    options.binary_location = installed("firefox-esr", "firefox")
    service = webdriver.FirefoxService(installed("geckodriver"), env=environment)
    return webdriver.Firefox(options, service)


def webkit(environment):
    service = webdriver.WebKitGTKService(installed("WebKitWebDriver"), env=environment)
    return webdriver.WebKitGTK(webdriver.WebKitGTKOptions(), service)


@pytest.fixture(scope="module", params=[firefox, webkit])
def browser(request):
    command = [installed("Xvfb"), "-displayfd", "1", "-nolisten", "tcp"]  # WebKit needs a screen
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as screen:
        try:
            display = {"DISPLAY": f":{screen.stdout.readline().strip()}"}
            with request.param(os.environ | display) as driver:
                driver.implicitly_wait(30)
                yield driver
        finally:
            screen.terminate()


def find(browser, selector):
    return browser.find_element("css selector", selector)


def wait_for(browser, selector, words):
    script = "return document.querySelector(arguments[0])?.textContent ?? ''"
    with suppress(TimeoutException):
        WebDriverWait(browser, 40).until(
            lambda _: words in browser.execute_script(script, selector)
        )
    assert words in browser.execute_script(script, selector)


def test_the_shared_page_writes_what_pytorch_does_and_explains_it(cli, browser):
    random_checkpoint(activation="swiglu", **EXTRAS)
    browser.get(address_of(exported(cli)))
    find(browser, "textarea").send_keys("the red")
    find(browser, "#playground [type=range]").send_keys(webdriver.Keys.HOME)
    find(browser, "button.main:enabled").click()
    expected = chargpt.load("random.safetensors").generate("the red", 50, temperature=0)
    wait_for(browser, "#output", "the red" + expected)
    find(browser, "#output span:nth-child(3)").click()
    wait_for(browser, "#inspector", "“e” in “the”")


def test_the_report_gives_the_verdict_and_the_chart_chooses_a_step(cli, browser):
    browser.get(address_of(report(cli, train(causal=False, eval_interval=2))))
    wait_for(browser, "#verdict", "cheated")
    wait_for(browser, "#attention", "answer")
    dot = find(browser, "#loss .dot[data-step='2']")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", dot)
    webdriver.ActionChains(browser).click(dot).perform()
    wait_for(browser, ".sample", "step 2,")


def test_the_lab_trains_on_a_pasted_text(browser):
    with lab() as (_, address):
        browser.get(address)
        wait_for(browser, "#size", "parameters")
        find(browser, "#form summary").click()
        browser.execute_script("arguments[0].value = arguments[1]", find(browser, "textarea"), TEXT)
        find(browser, "textarea + button").click()
        wait_for(browser, "#reading", ".texts")
        find(browser, "#setting-max_iters").clear()
        find(browser, "#setting-max_iters").send_keys("3", webdriver.Keys.ENTER)
        wait_for(browser, ".card .state", "Best loss")


def test_the_live_page_follows_an_interrupt_and_a_resume(browser):
    for resumed in (False, True):
        with watch(*(["train", "--resume"] if resumed else endless())) as (process, address):
            if not resumed:
                browser.get(address)
            wait_for(browser, "#progress", "left")
            assert browser.current_url == address
            interrupt(process)
        wait_for(browser, "#verdict", "stopped early")
