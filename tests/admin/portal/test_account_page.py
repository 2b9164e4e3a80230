"""/account in a real Chromium, over HTTPS behind nginx, with a provider on loopback."""

import json
import os
import re
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
import requests
from click.testing import CliRunner
from playwright.sync_api import expect

from llm_server.accounts.teams import Team, Teams
from llm_server.cli import main
from tests.support.browser import chromium, watched_page
from tests.support.gateway import Gateway, merged
from tests.support.nginx import documented, nginx
from tests.support.provider import Provider
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.timeout(600)
WAIT_MS = 90_000  # a sign-in passes through four processes and the browser, on a machine that may be busy
MARKUP = "<img src=x onerror=alert(1)>"
PREFIXES = ("", "/llm")
PHONE = {"width": 375, "height": 740}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=WAIT_MS)
    with chromium() as browser:
        yield browser
    expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory, redis_url):
    """A gateway, with `.provider`, and `.proxies` by path prefix. `.base` is its address under "/llm"."""
    folder = tmp_path_factory.mktemp("portal")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("PORTAL_SECRET", "s3cret")
        provider = stack.enter_context(Provider(folder))
        oidc = {
            "issuer": provider.url,
            "client_id": "llm",
            "client_secret_env": "PORTAL_SECRET",
            "groups_claim": "realm.groups",
            "allowed_domains": ["example.org"],
            "approval": True,
            "group_tiers": {"students": "small"},
            "admin_groups": ["ops"],
        }
        tiers = {"small": {"requests_per_minute": 1, "tokens_per_day": 50_000}}
        engine = stack.enter_context(ScriptedEngine())
        gateway = stack.enter_context(Gateway(folder, redis_url, [engine], auth={"oidc": oidc}, tiers=tiers))
        gateway.proxies = {
            prefix: stack.enter_context(
                nginx(
                    folder / f"nginx{len(prefix)}", documented(gateway.url, prefix), prefix=prefix, tls=True
                )
            )
            for prefix in PREFIXES
        }
        gateway.provider, gateway.base = provider, gateway.proxies["/llm"].url
        yield gateway


@contextmanager
def phone(browser, site, base):
    options = {"also": site.provider.url, "viewport": PHONE, "ignore_https_errors": True}
    with watched_page(browser, f"{base}/", **options) as page:
        page.set_default_timeout(WAIT_MS)
        yield page


@pytest.fixture
def page(browser, site):
    with phone(browser, site, site.base) as page:
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def person(site, *groups, **claims):
    """Returns the subject, which is also the address."""
    address = f"{secrets.token_hex(4)}@example.org"
    site.provider.add(
        address, **{"email": address, "email_verified": True, "realm": {"groups": groups}} | claims
    )
    return address


def authorize(page, subject):
    page.get_by_placeholder("sub").fill(subject)
    page.keyboard.press("Enter")


def sign_in(page, subject):
    page.goto("account")
    button(page, "Sign in with your organisation").click()
    authorize(page, subject)


def shown_secret(page, title):
    dialog = page.get_by_role("dialog", name=title, exact=True)
    secret = dialog.locator("#secret").text_content()
    button(dialog, "Done").press("Enter")
    expect(page.locator("dialog")).to_have_count(0)
    return secret


def new_key(page, name):
    button(page, "New key").press("Enter")
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    return shown_secret(page, "Key created")


def assert_fits(page):
    overflowing = "[document.documentElement, ...document.querySelectorAll('#keys .scroll, #usage .scroll')]"
    assert page.evaluate(f"{overflowing}.every((each) => each.scrollWidth <= each.clientWidth)")


def test_newcomer_is_approved_makes_a_key_and_chats_within_their_limit(page, site):
    name = person(site, "students")
    sign_in(page, name)
    expect(page.get_by_role("alert")).to_contain_text("waiting for an operator's approval")
    assert page.url == f"{site.base}/account"
    site.accounts.update(name, state="active")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#who")).to_have_text(f"{name} · tier small")

    key = new_key(page, MARKUP)
    curl = page.locator(".snippet pre").first.text_content()
    variables = {"OPENAI_API_KEY": key, "CURL_CA_BUNDLE": site.proxies["/llm"].certificate}
    done = subprocess.run(["sh", "-c", curl], env=os.environ | variables, capture_output=True, text=True)
    assert site.engine.reply in done.stdout
    page.get_by_label("Message", exact=True).fill("Hi")
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text("requests_per_minute is 1")
    expect(page.locator("#usage")).to_contain_text("Rate limit reached")
    assert_fits(page)

    site.accounts.update(name, tier="default")
    button(page, "Send").click()
    expect(page.locator(".turn.assistant")).to_have_text(site.engine.reply)
    button(page, f"Rename {MARKUP}").click()
    page.get_by_role("dialog").get_by_label("Name").fill("desk")
    page.keyboard.press("Enter")
    button(page, "Revoke desk").click()
    button(page, "Revoke").click()
    expect(page.get_by_text("You have no key yet.")).to_be_visible()
    assert site.chat(key=key).status_code == 401

    page.goto("admin")
    expect(page.get_by_label("Admin key")).to_be_visible()


def test_admin_signs_in_and_invites_somebody_who_joins_and_comes_back(page, browser, site):
    Teams(site.store).add(Team("cs101", budget=10**9))
    page.goto("admin")
    page.get_by_role("link", name="Sign in with your organisation").click()
    authorize(page, person(site, "ops"))
    page.get_by_role("link", name="Invitations").click()
    expect(page.get_by_text("There is no invitation.")).to_be_visible()
    button(page, "New invitation").click()
    page.get_by_label("Note").fill(MARKUP)
    page.get_by_label("Team").select_option("cs101")
    page.get_by_label("Last day of access").fill(time.strftime("%Y-%m-%d", time.gmtime(time.time() + 9e6)))
    button(page, "Create").click()
    invitation = shown_secret(page, "Invitation created")

    with phone(browser, site, site.base) as guest:
        guest.goto(invitation)
        expect(guest.get_by_label("Your name")).to_be_focused()
        guest.keyboard.type("W" * 80)
        button(guest, "Join").dblclick()
        link = shown_secret(guest, "Your sign-in link")
        expect(guest.locator("#who")).to_contain_text("team cs101")
        expect(guest.locator("#usage")).to_contain_text("Your team's tokens a month")
        key = new_key(guest, "W" * 100)
        expect(guest.locator("#keys td").first).to_have_text("W" * 100)
        assert_fits(guest)
        button(guest, "Sign out").click()
        guest.get_by_label("API key").fill(key)
        guest.keyboard.press("Enter")
        expect(guest.locator("#keys")).to_contain_text("cannot make or change keys")
        button(guest, "Sign out").click()
        expect(guest.get_by_label("API key")).to_be_visible()
        guest.goto(invitation)
        expect(guest.get_by_role("alert")).to_contain_text("no places left")
        guest.goto(link)
        expect(button(guest, "New key")).to_be_visible()
        assert guest.url == f"{site.base}/account"

    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("used up")
    button(page, f"Revoke {MARKUP}").click()
    button(page, "Revoke").click()
    expect(page.get_by_text("There is no invitation.")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()
    page.goto("account")
    expect(button(page, "Sign in with your organisation")).to_be_visible()


@contextmanager
def held_after_a_word(engine):
    reply, engine.reply = engine.reply, ["first", " second"]
    engine.hold(after=1)
    try:
        yield
    finally:
        engine.release()
        engine.reply = reply


@pytest.mark.parametrize("prefix", PREFIXES)
def test_stream_passes_through_nginx_unbuffered(site, prefix):
    proxy, headers = site.proxies[prefix], {"authorization": f"Bearer {site.new_key()}"}
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    options = {"json": body, "headers": headers, "stream": True, "timeout": 60, "verify": proxy.certificate}
    with (
        held_after_a_word(site.engine),
        requests.post(f"{proxy.url}/v1/chat/completions", **options) as reply,
    ):
        lines = reply.iter_lines(chunk_size=None)
        assert any(b"first" in line for line in lines)
        site.engine.release()
        assert b"data: [DONE]" in list(lines)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_pages_and_both_ways_of_signing_in_work_behind_nginx(browser, site, prefix):
    base = site.proxies[prefix].url
    with phone(browser, site, base) as page:
        page.goto("./")
        expect(page.get_by_text("Ready for requests.")).to_be_visible()
        expect(page.locator(".snippet pre").first).to_contain_text(f"curl {base}/v1/chat/completions")

        page.goto("admin/")
        page.get_by_label("Admin key").fill(site.new_key(role="admin"))
        page.keyboard.press("Enter")
        expect(page.get_by_role("navigation")).to_be_visible()
        page.reload()
        button(page, "Sign out").click()
        expect(page.get_by_label("Admin key")).to_be_visible()

        page.goto("account/")
        button(page, "Sign in with your organisation").click()
        authorize(page, person(site, "ops"))
        with held_after_a_word(site.engine):
            page.get_by_label("Message", exact=True).fill("Hi")
            page.keyboard.press("Enter")
            expect(page.locator(".turn.assistant")).to_have_text("first")
        expect(page.locator(".turn.assistant")).to_have_text("first second")
        page.get_by_role("link", name="Admin pages").click()
        expect(page.get_by_role("navigation")).to_be_visible()
        cookies = {
            each["path"]: each for each in page.context.cookies() if each["name"].startswith("llm_server")
        }
        assert cookies.keys() == {f"{prefix}/admin/api", f"{prefix}/account/api"}
        assert all(each["secure"] and each["httpOnly"] for each in cookies.values())


def test_bad_code_or_token_is_told_and_makes_no_account(page, site):
    name = person(site)
    page.goto("account")
    for fault, says in (
        ({"code_expired": True}, "the code has expired"),
        ({"forged": True}, "bad_signature"),
        ({"claims": {"exp": 1}}, "expired_token"),
        ({"claims": {"nonce": "of an earlier sign-in"}}, "nonce"),
        ({"claims": {"aud": "another client"}}, "'aud'"),
        ({"claims": {"iss": "https://else.example"}}, "'iss'"),
        ({"claims": {"email_verified": None}}, "no verified address"),
        ({"answer": {"access_token": "x", "token_type": "Bearer"}}, "no ID token"),
        ({"answer": "<html>Down for maintenance"}, "provider"),
    ):
        with site.provider.faulty(**fault):
            button(page, "Sign in with your organisation").click()
            authorize(page, name)
            expect(page.get_by_role("alert")).to_contain_text(says)
    assert site.accounts.account(name) is None


def test_what_the_id_token_lacks_is_asked_of_the_provider(page, site):
    name = person(site, "students")
    with site.provider.faulty(claims={"email": None, "email_verified": None, "realm": None}):
        sign_in(page, name)
        expect(page.locator("#who")).to_have_text(name)
    assert site.accounts.account(name).tier == "small"


def test_code_works_once_and_only_in_the_browser_that_asked_for_it(page, site):
    alert, name, returns = page.get_by_role("alert"), person(site), []
    page.on("request", lambda sent: "/account?code=" in sent.url and returns.append(sent.url))
    page.goto("account")
    button(page, "Sign in with your organisation").click()
    page.get_by_placeholder("sub").wait_for()
    flow = page.context.cookies()
    authorize(page, name)
    expect(page.locator("#who")).to_have_text(name)
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()

    page.goto(used := returns[0])  # its cookie has gone, as it has after 15 minutes or in another browser
    expect(alert).to_contain_text("has expired, has been used, or was not started in this browser")
    page.context.add_cookies(flow)
    for url, says in (
        (used, "invalid_grant"),
        (re.sub("code=[^&]+", "code=wrong", used), "wrong code"),
        (re.sub("state=[^&]+", "state=%C3%A9", used), "not started in this browser"),
    ):
        page.goto(url)
        expect(alert).to_contain_text(says)
    button(page, "Sign in with your organisation").click()
    button(page, "Deny").click()
    expect(alert).to_have_text("The provider did not sign you in (access_denied).")
    assert re.search("code=([^&]+)", used)[1] not in site.logs() and "s3cret" not in site.logs()


def test_check_says_why_nobody_can_sign_in(site, tmp_path):
    def check(**changes):
        settings = merged(site.settings, {"auth": {"oidc": changes}})
        (file := tmp_path / "settings.json").write_text(json.dumps(settings))
        done = CliRunner().invoke(main, ["check", "--config", str(file)])
        assert done.exit_code == 0, done.output
        return done.stdout

    assert f"ok       Sign-in provider at {site.provider.url}" in check()
    assert "auth.oidc.issuer" in check(issuer=f"{site.provider.url}/")
    assert "NO_SUCH_SECRET (auth.oidc.client_secret_env) is not set" in check(
        client_secret_env="NO_SUCH_SECRET"
    )


def test_provider_that_is_down_stops_only_new_sign_ins_and_may_return_with_new_keys(page, site):
    name = person(site, "ops")

    def stop_provider(route):
        site.provider.kill()
        route.continue_()

    page.route("**/oidc-finish", stop_provider, times=1)
    try:
        sign_in(page, name)
        expect(page.get_by_role("alert")).to_contain_text("provider cannot be used just now")
        assert site.chat().ok and "ConnectionError" in site.logs()
    finally:
        site.provider.kill()
        site.provider.start()
    name = person(site, "ops")
    button(page, "Sign in with your organisation").click()
    authorize(page, name)
    expect(page.get_by_role("link", name="Admin pages")).to_be_visible()
