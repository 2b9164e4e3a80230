"""A real Chromium: the one on PATH, or else Playwright's own (`playwright install chromium`)."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

# Another name for this machine. Unlike 127.0.0.1, a browser does not take it for secure over plain HTTP.
PLAIN_HOST = "gateway.test"
_LEGIBILITY = Path(__file__).with_name("legibility.js").read_text()
_OFFLINE = (
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1",
    "--no-proxy-server",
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
def watched_page(browser, url, also=None, **options):
    """A page with no cookies. A script's error, a breach of policy or a request to another host fails it.

    `also` is one more address that it may visit.
    """
    faults = []
    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(30_000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith((url, also or url)) or faults.append(sent.url))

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


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def visit(page, tab):
    page.get_by_role("link", name=tab, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(tab)
    expect(page.get_by_text("Loading…")).to_have_count(0)


def poll_now(page):
    """As when the tab comes back into view. That pages also poll by themselves is tested on the queue."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def assert_legible(page, what):
    for width, scheme in ((360, "dark"), (820, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(_LEGIBILITY) == [], (what, width, scheme)
