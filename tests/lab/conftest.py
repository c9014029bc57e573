import shutil

import pytest
from lab_server import Server
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_tab(browser, server):
    """Opens pages, and fails the test if one logs an error or asks another server for anything."""
    problems, contexts = [], []

    def open_one(fragment="", *, address=server.address, script="", **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1366, "height": 700}, **options}))
        page = contexts[-1].new_page()
        page.add_init_script(script)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
        if address == server.address:
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(address + fragment)
        page.wait_for_selector(".centre")
        return page

    yield open_one
    for context in contexts:
        context.close()
    assert problems == []
