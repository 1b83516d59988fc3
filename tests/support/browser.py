"""Chromium, driven by Playwright."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.system import require


@pytest.fixture
def page():
    """Fails the test if a script does, or if the page reaches for any other origin."""
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page, errors, urls = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    assert errors == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []
