"""A real Chromium: the one on PATH, or else Playwright's own (`playwright install chromium`)."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread while it is open, so keep it to one test module."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def watched_page(browser, url, **options):
    """A page with no cookies. A script's error, a breach of policy or a request to another host fails it."""
    faults = []
    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(30_000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))

        def logged(message):
            # Chromium also logs each 4xx and 5xx, which some tests ask for.
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                faults.append(message.text)

        page.on("console", logged)
        yield page
    assert not faults


def sign_in(page, key, tab="overview"):
    page.goto(f"/admin#{tab}")
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")
    page.get_by_role("navigation").wait_for()
