"""Forms change what they say and no more, and a session's end leaves nothing, in a real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PLAIN_HOST, button, sign_in, visit, watched_page
from tests.support.gateway import Gateway
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, redis_url):
    tiers = {"fast": {"requests_per_minute": 600}, "slow": {"requests_per_minute": 3}}
    with ScriptedEngine() as engine:
        models = {"code": {"backends": [{"url": engine.url}]}}
        with Gateway(
            tmp_path_factory.mktemp("forms"), redis_url, [engine], models=models, tiers=tiers
        ) as gateway:
            yield gateway


@pytest.fixture(scope="module")
def page(browser, gateway, operator_of):
    with watched_page(browser, gateway.url) as page:
        sign_in(page, operator_of(gateway).key, "keys")
        yield page


@pytest.fixture
def dialog(page):
    yield page.get_by_role("dialog")
    page.keyboard.press("Escape")


def find(page, text, accounts=1):
    with page.expect_response(lambda reply: reply.request.headers.get("x-search") == text):
        page.get_by_role("searchbox").fill(text)
    expect(page.locator("tbody tr")).to_have_count(accounts)


def save(dialog):
    button(dialog, "Save").click()
    expect(dialog).to_have_count(0)


def lose_next_answer(page, path):
    """The server does what is asked, and the browser does not hear of it."""

    def lose(route):
        if route.request.method == "GET":
            route.fallback()
            return
        route.fetch()
        route.abort()
        page.unroute(path)

    page.route(path, lose)


def test_lower_tier_keeps_anothers_change_and_does_not_lock_the_account_out(page, dialog, gateway):
    key = gateway.new_key("ann", tier="fast")
    assert all(gateway.chat(key=key, temperature=0).ok for _ in range(100))
    find(page, "ann")
    button(page, "Edit ann").click()
    gateway.accounts.update("ann", models=["chat"])  # by another operator
    dialog.get_by_label("Tier").select_option("slow")
    expect(dialog.get_by_role("listitem")).to_have_text(["Tier: from fast to slow"])
    save(dialog)
    account = gateway.accounts.account("ann")
    assert (account.tier, account.models) == ("slow", ("chat",))
    refused = wait_until(lambda: [reply for reply in [gateway.chat(key=key)] if not reply.ok])[0]
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) <= 60 / 3


def test_account_whose_tier_has_gone_needs_a_choice(page, dialog, gateway):
    gateway.new_key("bex", tier="gold")
    find(page, "bex")
    button(page, "Edit bex").click()
    button(dialog, "Save").click()
    expect(dialog.locator("select:invalid")).to_be_focused()
    assert gateway.accounts.account("bex").tier == "gold"
    dialog.get_by_label("Tier").select_option("fast")
    save(dialog)
    assert gateway.accounts.account("bex").tier == "fast"


def test_new_key_for_a_name_in_use_says_what_else_it_changes_first(page, dialog, gateway):
    gateway.new_key("cyd", tier="fast")
    button(page, "New key").click()
    dialog.get_by_label("Tier").select_option("slow")
    dialog.get_by_label("code").check()
    # With no input event, as when Enter follows the last letter before any warning can come.
    dialog.get_by_label("Account").evaluate("input => { input.value = 'cyd'; input.form.requestSubmit(); }")
    expect(dialog.get_by_role("listitem")).to_have_text(
        ["Tier: from fast to slow", "Models: from all to code"]
    )
    assert (gateway.accounts.account("cyd").tier, len(gateway.accounts.keys_of("cyd"))) == ("fast", 1)
    button(dialog, "Create").dblclick()
    expect(page.locator("#secret")).to_be_visible()
    assert (gateway.accounts.account("cyd").tier, len(gateway.accounts.keys_of("cyd"))) == ("slow", 2)


def test_key_is_found_by_itself_or_its_end_and_all_of_an_accounts_are_listed(page, gateway):
    made = [gateway.accounts.create("dot") for _ in range(25)]
    secret, key = made[7]
    addresses = []
    page.on("request", lambda sent: addresses.append(sent.url))
    for text in (secret, secret[-4:], key.id):
        find(page, "nobody", accounts=0)
        find(page, text)
        expect(page.get_by_role("row", name="dot")).to_contain_text(key.id)
    assert secret not in str(addresses) + gateway.logs()
    find(page, "dot")
    button(page, "Show all 25 keys").click()
    expect(page.locator(".key code.muted")).to_have_count(25)
    assert set(page.locator(".key code.muted").all_inner_texts()) == {key.id for _, key in made}


def test_create_whose_answer_is_lost_leaves_one_key_that_works(page, dialog, gateway):
    find(page, "eli", accounts=0)
    button(page, "New key").click()
    dialog.get_by_label("Account").fill("eli")
    lose_next_answer(page, "**/api/keys")
    button(dialog, "Create").click()
    expect(dialog.get_by_role("alert")).to_contain_text("may or may not have been done")
    expect(page.locator(".key")).to_have_count(1)
    button(dialog, "Create").click()
    expect(dialog).to_contain_text("eli exists already")
    button(dialog, "Create").click()
    assert gateway.chat(key=page.locator("#secret").inner_text()).ok
    assert len(gateway.accounts.keys_of("eli")) == 1


def test_revoke_tells_the_truth_after_escape_and_the_second_time(page, dialog, gateway):
    _, key = gateway.accounts.create("fay")
    find(page, "fay")
    held = []
    page.route(f"**/api/keys/{key.id}", lambda route: held.append(route), times=1)
    button(page, f"Revoke {key.id}").click()
    with page.expect_request(f"**/api/keys/{key.id}"):
        button(dialog, "Revoke").click()
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    held[0].fulfill(status=503)
    expect(page.locator("#toast")).to_have_text("Revoke failed. The server answered 503.")

    button(page, f"Revoke {key.id}").click()
    gateway.accounts.revoke(key.id)  # by another operator
    button(dialog, "Revoke").click()
    expect(page.locator("#toast")).to_have_text(f"{key.id} had been revoked already.")
    expect(page.locator(".key")).to_have_count(0)


def test_key_is_copied_over_plain_http(browser, gateway, admin):
    with watched_page(browser, gateway.url.replace("127.0.0.1", PLAIN_HOST)) as page:
        sign_in(page, admin.key, "keys")
        assert page.evaluate("navigator.clipboard") is None
        button(page, "New key").click()
        page.keyboard.type("gus\n")
        secret = page.locator("#secret").inner_text()
        button(page, "Copy").press("Enter")
        expect(button(page, "Copied")).to_be_visible()
        page.keyboard.press("Escape")
        page.get_by_role("searchbox").press("ControlOrMeta+v")
        expect(page.get_by_role("searchbox")).to_have_value(secret)


def test_end_of_a_session_empties_every_tab(browser, gateway, operator_of):
    first, second = operator_of(gateway), operator_of(gateway)
    with watched_page(browser, gateway.url) as page:
        sign_in(page, first.key, "requests")
        page.get_by_role("searchbox").fill("a search")
        visit(page, "Playground")
        page.get_by_label("Message", exact=True).fill("My secret")
        page.keyboard.press("Enter")
        expect(page.locator("#inspector")).to_contain_text("finish: stop")
        visit(page, "Usage")
        # Revoked only now, so that the export is the first to learn of it.
        page.route("**/usage.csv*", lambda route: (gateway.accounts.revoke(first.key), route.continue_()))
        button(page, "Export CSV").click()
        expect(page.get_by_role("alert")).to_have_text("You have been signed out.")
        sign_in(page, second.key, "requests")
        expect(page.get_by_role("searchbox")).to_have_value("")
        visit(page, "Playground")
        expect(page.locator(".turn")).to_have_count(0)

        other = page.context.new_page()
        other.goto("/admin#playground")
        other.get_by_label("Message", exact=True).fill("A draft")
        # As a sign-in in a third tab does, this replaces the cookie and so the CSRF token.
        assert page.request.post("/admin/api/session", data={"key": second.key}).ok
        button(page, "Sign out").click()
        for tab in (page, other):
            expect(tab.get_by_label("Admin key")).to_be_visible()
            expect(tab.get_by_label("Message", exact=True)).to_have_count(0)
        sign_in(page, second.key)
        expect(other.get_by_label("Message", exact=True)).to_have_value("")


def test_account_page_also_replaces_a_lost_key_and_signs_every_tab_out(browser, gateway, admin):
    gateway.new_key("hal")
    link = admin.call("POST", "sign-in-links", {"name": "hal"}).json()["link"]
    with watched_page(browser, gateway.url) as page:
        page.goto(f"/{link}")
        button(page, "New key").click()
        lose_next_answer(page, "**/api/keys")
        button(page, "Create").click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("may or may not")
        button(page, "Create").click()
        assert gateway.chat(key=page.locator("#secret").inner_text()).ok
        assert [key.self_made for key in gateway.accounts.keys_of("hal")].count(True) == 1

        other = page.context.new_page()
        other.goto("/account")
        button(other, "Sign out").click()
        expect(page.get_by_role("alert")).to_have_text("You have been signed out.")
        expect(page.locator("#secret")).to_have_count(0)
