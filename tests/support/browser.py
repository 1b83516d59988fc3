"""Chromium, driven by Playwright, and the ways in which the tests use the console."""

import os
import re
import shutil
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support import processes
from tests.support.system import require, wait_for

HOSTILE = '=<img src=x onerror="document.title=1"> & Co/#?%'
DESK, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
LINK = re.compile(r"^(http\S+)\n", re.MULTILINE)
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    """Fails the test if a script does, or if any tab reaches for another origin. `page.context` opens more tabs."""
    names = "chromium-headless-shell", "chromium", "chromium-browser"  # the first draws no window, and is much faster
    chromium = require(next(filter(None, map(shutil.which, names)), None), "Chromium")
    errors, urls = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        context = browser.new_context(viewport=DESK, ignore_https_errors=True)
        context.set_default_timeout(60_000)
        context.on("weberror", lambda failure: errors.append(failure.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        context.on("request", lambda request: urls.append(request.url))
        yield context.new_page()
        browser.close()
    assert errors == []
    assert [url for url in urls if not url.startswith(("http://127.0.0.1:", "https://127.0.0.1:", "data:"))] == []


@pytest.fixture
def stored(tmp_path):
    """Starts `tenure console` on the test's data directory, and returns the link that it prints."""
    consoles = []

    def start(*flags):
        words = ["console", "--data-dir", tmp_path / "data", "--port", "0", *flags]
        printed, errors = (tmp_path / f"console-{len(consoles)}.{name}" for name in ("out", "log"))
        process = processes.start(words, program=None, variables={}, cwd=tmp_path, stdout=printed, stderr=errors)
        consoles.append((process, printed))
        wait_for(lambda: LINK.search(printed.read_text()) or process.poll() is not None)
        assert process.poll() is None, errors.read_text()
        return LINK.search(printed.read_text())[1]

    yield start
    for process, printed in consoles:
        process.terminate()
        assert (process.wait(60), LINK.split(printed.read_text())[2:]) == (0, [""])


def foreground(page):
    return page.locator("dialog[open]").last if page.locator("dialog[open]").count() else page


def tab_to(page, target):
    expect(target).to_be_visible()
    distance = """element => element === document.activeElement ? 0
        : element.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_FOLLOWING ? -1 : 1"""
    for _ in range(200):
        if not (direction := target.evaluate(distance)):
            return
        page.keyboard.press("Tab" if direction > 0 else "Shift+Tab")
    raise AssertionError(f"{target} cannot be reached with Tab")


def press(page, name, role="button"):
    """By keyboard alone. A dialog that this submits or closes must be waited for before the next press."""
    tab_to(page, foreground(page).get_by_role(role, name=name, exact=True).first)
    page.keyboard.press("Enter")


def type_into(page, label, text):
    """By keyboard alone."""
    tab_to(page, foreground(page).get_by_label(label, exact=True))
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text) if text else page.keyboard.press("Delete")


def act(page, name, verb=None, **fields):
    """Opens a dialog, fills it in, submits it, and waits for it to close."""
    press(page, name)
    title = page.locator("dialog[open] h2").inner_text()
    for label, text in fields.items():
        type_into(page, label, text)
    press(page, verb or name)
    expect(page.get_by_role("dialog", name=title, exact=True)).to_have_count(0)


def sign_in(page, key):
    type_into(page, "Admin key", key)
    page.keyboard.press("Enter")


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.path()


def alert(page, words):
    return page.get_by_role("alert").filter(has_text=words)


def expect_error_beside(page, label, words, kept):
    field = foreground(page).get_by_label(label, exact=True)
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(page.locator(f"[id='{field.get_attribute('aria-describedby')}']")).to_contain_text(words)
    expect(field).to_have_value(kept)
    expect(field).to_be_focused()


def inspect(page, name):
    """The page must fit a phone, and axe-core must find nothing serious, on a desk in light and on a phone in dark.

    If CONSOLE_SCREENSHOTS names a folder, it gets a picture of each.
    """
    expect(page.get_by_text("Loading…")).to_have_count(0)
    for size, scheme in ((PHONE, "dark"), (DESK, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=not page.locator("dialog").count())
        if not page.evaluate("'axe' in window"):
            page.evaluate(Axe().axe_script)
        found = page.evaluate("axe.run({resultTypes: ['violations']}).then(results => results.violations)")
        serious = [(rule["id"], rule["nodes"][0]) for rule in found if rule["impact"] in ("serious", "critical")]
        assert serious == [], name
        too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.tagName)"
        assert page.locator("html, dialog").evaluate_all(too_wide) == [], name
    assert page.locator("main img, aside img, dialog img").count() == 0
