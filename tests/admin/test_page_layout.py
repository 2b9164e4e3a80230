"""Every page can be read with long names, on a phone and a laptop, in both themes."""

import time
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_legible, button, sign_in, visit, watched_page
from tests.support.gateway import Gateway
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.stored import chat_line, start_batch

PERSON = "maximiliane.wolkenstein-rodenegg@informatik.a-long-named-university.example"
MODEL = "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL"
TEAM = "Computational_Linguistics_and_Phonetics_Winter_Term"
NOT_FOR_KEYBOARDS = """() => [...document.querySelectorAll("#shell *")]
    .filter((each) => (each.onclick || each.matches("a, input, select, textarea")) && each.tabIndex < 0)
    .map((each) => each.outerHTML)"""
# The button on a page that opens its largest dialog.
DIALOGS = {
    "Keys": f"Edit {PERSON}",
    "Teams": f"Edit {TEAM}",
    "Invitations": "New invitation",
    "Queue": "Cancel all of",
    "Requests": "Open req_",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, redis_url, operator_of):
    """Something is in every list."""
    with ExitStack() as stack:
        engine = stack.enter_context(ScriptedEngine())
        settings = {"models": {MODEL: {"backends": [{"url": engine.url}]}}}
        site = stack.enter_context(
            Gateway(tmp_path_factory.mktemp("layout"), redis_url, [engine], **settings)
        )
        site.admin = admin = operator_of(site)
        assert admin.call("POST", "teams", {"name": TEAM, "budget": 50_000_000}).ok
        assert admin.call("POST", "invitations", {"note": TEAM, "team": TEAM}).ok
        site.key = site.new_key(PERSON, team=TEAM, models=["chat", MODEL], expires=int(time.time()) + 86_400)
        site.new_key(PERSON, role="read-only", key_name="the laptop in the second-floor seminar room")
        site.chat(key=site.new_key("W" * 100))
        site.new_key("newcomer")
        site.accounts.update("newcomer", state="pending")
        assert site.post(
            "/v1/document-caches", {"name": "h" * 60, "model": MODEL, "documents": [{"text": "On."}]}
        ).ok
        assert site.post(f"/v1/document-caches/{'h' * 60}/share", {"everyone": True}).ok
        for fields in ({"temperature": 0}, {"temperature": 0}, *[{"temperature": -1}] * 10):
            site.chat(model=MODEL, **fields)
        engine.faults = ["500"] * 2
        site.chat(model=MODEL)
        engine.faults = []
        engine.hold()
        stack.callback(engine.release)
        for _ in range(3):
            stack.enter_context(site.raw_chat(model=MODEL))
        start_batch(site, [chat_line(1)])
        wait_until(lambda: site.waiting() == 2)
        yield site


def test_admin_pages_and_their_dialogs(browser, site):
    with watched_page(browser, site.url) as page:
        sign_in(page, site.admin.key)
        for tab in page.locator("nav a").all_inner_texts():
            visit(page, tab)
            assert_legible(page, tab)
            assert page.evaluate(NOT_FOR_KEYBOARDS) == [], tab
            if tab in DIALOGS:
                opener = page.get_by_role("button", name=DIALOGS[tab]).first
                opener.press("Enter")
                expect(page.get_by_role("dialog")).to_be_visible()
                assert_legible(page, DIALOGS[tab])
                page.keyboard.press("Escape")
                expect(opener).to_be_focused()


def test_status_and_account_pages(browser, site):
    with watched_page(browser, site.url) as page:
        for path, label, shown in (
            ("/", "Your API key", "#mine table"),
            ("/account", "API key", "#usage table"),
        ):
            page.goto(path)
            page.get_by_label(label).fill(site.key)
            page.keyboard.press("Enter")
            expect(page.locator(shown).first).to_be_visible()
            page.get_by_text("Chat apps").press("Enter")
            assert_legible(page, path)


def test_onlooker_is_offered_no_action_and_can_pick_a_theme(browser, site, operator_of):
    with watched_page(browser, site.url, color_scheme="dark") as page:
        sign_in(page, operator_of(site, "read-only").key)
        verbs = set()
        for tab in page.locator("nav a").all_inner_texts():
            visit(page, tab)
            verbs.update(page.locator("#page button:not(.choices *)").all_inner_texts())
        assert verbs == {"Open", "Export CSV"}
        dark = page.evaluate("getComputedStyle(document.body).backgroundColor")
        button(page, "Theme: auto").click()
        expect(page.locator("body")).not_to_have_css("background-color", dark)
