"""Headless Chromium, for the tests of pages."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-quic"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=flags, chromium_sandbox=not is_root)


@pytest.fixture
def page(browser):
    """A page that must log no error and request no URL but its own."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    page.close()
