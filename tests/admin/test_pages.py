"""The pages in a real Chromium."""

import csv
import io
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import chromium, sign_in, watched_page
from tests.support.gateway import sse_data
from tests.support.parts import wait_until

expect.set_options(timeout=30_000)
TABS = ("Overview", "Backends", "Queue", "Keys", "Usage", "Caches", "Requests", "Playground", "Log")
MARKUP = "<img src=x onerror=alert(1)><script>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, gateway):
    with watched_page(browser, gateway.url) as page:
        yield page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def visit(page, tab):
    page.get_by_role("link", name=tab, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(tab)
    expect(page.get_by_text("Loading…")).to_have_count(0)


def poll_now(page):
    """As when the tab comes back into view. That pages also poll by themselves is tested on the queue."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def known_load(gateway):
    """Returns the usage that clients were given, and how many replies had each status and each x-cache."""
    engine, keys = gateway.engine, [gateway.key, gateway.new_key(), ""]
    usage, statuses, caches = Counter(), Counter(), Counter()

    def ask(number, text, **fields):
        if number % 4 >= 2:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = gateway.chat(text, web=number % 2, temperature=0, **fields)
        body = list(sse_data(reply))[-2] if reply.ok and "stream" in fields else reply.json()
        return reply, body.get("usage")

    with ThreadPoolExecutor(8) as pool:
        engine.hold()
        twins = [pool.submit(ask, number, "twins") for number in range(4)]
        try:
            waiters = gateway.store.names.waiters + "*"
            wait_until(lambda: sum(map(gateway.store.redis.hlen, gateway.store.redis.keys(waiters))) == 4)
        finally:
            engine.release()
        results = [twin.result() for twin in twins]
        results += pool.map(lambda n: ask(n, f"question {n % 7} " * 20, key=keys[n % 3]), range(90))
    results += [ask(0, "x", model="none-such"), ask(1, "x", key="sk-wrong"), ask(1, "too long " * 9000)]
    engine.fault = "cut"
    results.append(ask(0, "breaks off"))
    for reply, used in results:
        statuses[str(reply.status_code)] += 1
        if used:
            caches[reply.headers["x-cache"]] += 1
            usage["cached_tokens"] += used["prompt_tokens_details"]["cached_tokens"]
            usage.update({name: used[name] for name in ("prompt_tokens", "completion_tokens")})
    return usage, statuses, caches


def test_page_json_csv_metrics_and_clients_agree(browser, start_gateway, operator_of):
    gateway = start_gateway(webs=2, auth={"anonymous_tier": "default"})
    admin = operator_of(gateway)
    with watched_page(browser, gateway.url) as page:
        sign_in(page, admin.key)
        expect(page.get_by_text("No requests yet today.")).to_be_visible()
        usage, statuses, caches = known_load(gateway)
        assert set(statuses) == {"200", "400", "401", "404", "502"}
        assert set(caches) == {"hit", "shared", "miss", "bypass"} and usage["cached_tokens"]
        shown = [statuses.total(), 4, usage["prompt_tokens"], usage["completion_tokens"]]
        expect(page.locator("#totals .value")).to_have_text([f"{figure:,}" for figure in shown])

    expected = {"requests": statuses.total(), "errors": 4, **usage}
    for web, span in enumerate(("5m", "hour", "day", "month")):
        stats = admin.get("stats", web=web % 2, span=span)
        for figures in (stats["totals"], stats["window"]):
            assert {name: figures[name] for name in expected} == expected
            assert figures["saved"]["response"]["requests"] == caches["hit"]
            assert figures["saved"]["shared"]["requests"] == caches["shared"]
        assert sum(point["failed"] + point["refused"] for point in stats["series"]) == 4

    rows = list(csv.DictReader(io.StringIO(admin.call("GET", "usage.csv").text)))
    total = admin.get("usage")["total"]
    for name, amount in usage.items():
        assert sum(int(row[name]) for row in rows) == total[name] == amount
    assert total["requests"] == statuses.total() - statuses["401"]

    for web in range(2):
        families = text_string_to_metric_families(gateway.get("/metrics", key=admin.key, web=web).text)
        samples = Counter()
        for sample in (sample for family in families for sample in family.samples):
            assert sample.name.startswith("llm_server_")
            samples[sample.name, sample.labels.get("status")] += sample.value
        assert {status: samples["llm_server_requests_total", status] for status in statuses} == statuses
        assert {name: samples[f"llm_server_{name}_total", None] for name in usage} == usage
        assert samples["llm_server_request_seconds_count", None] == caches.total() - caches["hit"]


def test_key_is_made_and_revoked_by_keyboard_and_its_name_stays_text(page, gateway, admin):
    sign_in(page, admin.key, "keys")
    button(page, "New key").press("Enter")
    page.keyboard.type("(anonymous)\n")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("kept for callers without a key")
    page.get_by_label("Account", exact=True).fill(MARKUP)
    page.keyboard.press("Enter")
    secret = page.locator("#secret").inner_text()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert gateway.chat(key=secret).ok and secret not in page.content()

    page.get_by_role("searchbox").fill("onerror")
    expect(page.get_by_role("heading", name="1 account", exact=True)).to_be_visible()
    button(page, f"Edit {MARKUP}").press("Enter")
    page.get_by_role("checkbox", name="chat").press("Space")
    button(page, "Save").press("Enter")
    expect(page.get_by_role("cell", name="chat")).to_be_visible()
    for tab in ("Requests", "Log", "Keys"):
        visit(page, tab)
        expect(page.get_by_role("cell").get_by_text(MARKUP).first).to_be_visible()
    page.get_by_role("link", name=MARKUP).press("Enter")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").press("Enter")
    assert [row[1] for row in csv.reader(download.value.path().read_text().splitlines())] == [
        "account",
        MARKUP,
    ]

    visit(page, "Keys")
    page.get_by_role("button", name="Revoke").press("Enter")
    button(page.get_by_role("dialog"), "Revoke").press("Enter")
    expect(page.get_by_role("cell", name="none")).to_be_visible()
    assert gateway.chat(key=secret).status_code == 401


def test_queue_updates_by_itself_keeps_the_focus_and_cancels(page, gateway, admin):
    sign_in(page, admin.key, "queue")
    expect(page.get_by_text("Nothing is running.")).to_be_visible()
    gateway.engine.hold()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(gateway.chat, "first")
            button(page, "Cancel").focus()
            second = pool.submit(gateway.chat, "second")
            expect(button(page, "Cancel")).to_have_count(2)
            page.keyboard.press("Enter")
            button(page, "Cancel request").click()
            assert first.result(30).status_code == 410
        finally:
            gateway.engine.release()
    assert second.result().status_code == 200


def test_overview_has_one_row_for_callers_without_a_key_and_tells_of_a_full_redis(
    browser, start_gateway, operator_of
):
    gateway = start_gateway(auth={"anonymous_tier": "default"})
    with watched_page(browser, gateway.url) as page, ThreadPoolExecutor(1) as pool:
        assert gateway.chat(key="").ok
        gateway.engine.hold()
        try:
            pool.submit(gateway.chat, key="")
            wait_until(lambda: gateway.engine.running)
            sign_in(page, operator_of(gateway).key)
            expect(page.get_by_role("row", name="(anonymous)")).to_have_text([re.compile(r"\)1.1")])
        finally:
            gateway.engine.release()
        gateway.store.redis.config_set("maxmemory", 1)
        try:
            poll_now(page)
            expect(page.get_by_text("Not serving. Redis is out of memory")).to_be_visible()
        finally:
            gateway.store.redis.config_set("maxmemory", 0)


def test_backend_is_drained_and_resumed_and_a_cache_is_cleared(page, gateway, admin):
    gateway.chat(temperature=0)
    sign_in(page, admin.key, "backends")
    try:
        button(page, "Drain").click()
        button(page.get_by_role("dialog"), "Drain").click()
        expect(page.get_by_text("drained", exact=True)).to_be_visible()
        visit(page, "Overview")
        expect(page.get_by_text("No backend is serving chat.")).to_be_visible()
        visit(page, "Backends")
        button(page, "Resume").click()
        expect(button(page, "Drain")).to_be_visible()
        assert gateway.get("/readyz").ok
    finally:
        admin.call("POST", f"backends/{next(iter(gateway.config.backends))}/resume")
    visit(page, "Caches")
    button(page.get_by_role("region", name="Cached replies"), "Clear").click()
    button(page.get_by_role("dialog"), "Clear").click()
    expect(page.get_by_role("region", name="Cached replies")).to_contain_text("0 B of")
    assert gateway.chat(temperature=0).headers["x-cache"] == "miss"


def test_playground_streams_marks_what_was_trimmed_and_stops(page, gateway, admin):
    engine, message = gateway.engine, page.get_by_label("Message", exact=True)
    sign_in(page, admin.key, "playground")
    for text in (f"{MARKUP} " + "old " * 1200, "new " * 1200):
        message.fill(text)
        message.press("Enter")
        expect(page.locator("#inspector")).to_contain_text("finish: stop")
        expect(button(page, "Send")).to_be_visible()
    assert page.locator("#inspector pre").text_content() == engine.requests[-1].prompt
    expect(page.locator(".turn.trimmed").first).to_contain_text(MARKUP)
    expect(page.locator("#inspector")).to_contain_text("2 messages trimmed")

    message.fill("huge " * 3000)
    message.press("Enter")
    expect(page.get_by_role("log").get_by_role("alert")).to_contain_text("2048")
    expect(message).to_have_value("huge " * 3000)

    button(page, "New chat").click()
    engine.hold(after=2)
    message.fill("Hi")
    message.press("Enter")
    expect(page.locator(".turn.assistant")).to_have_text("Hello from")
    button(page, "Stop").click()
    wait_until(lambda: engine.cancelled == 1)
    assert admin.key not in page.evaluate("JSON.stringify([document.cookie, localStorage, sessionStorage])")


def test_wrong_key_outage_and_revocation_are_each_told(page, gateway, admin):
    page.goto("/admin")
    page.get_by_label("Admin key").fill(gateway.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not an admin key")
    sign_in(page, admin.key)
    page.reload()
    page.get_by_role("img", name="Queue depth").press("ArrowLeft")
    expect(page.locator(".times b").first).not_to_be_empty()
    page.context.set_offline(True)
    poll_now(page)
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.get_by_text("All is well.")).to_be_hidden()
    page.context.set_offline(False)
    poll_now(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.route("**/api/session", lambda route: route.fulfill(status=503), times=1)
    page.reload()
    expect(page.get_by_role("alert")).to_have_text("The server answered 503.")
    expect(page.get_by_role("navigation")).to_be_visible()
    gateway.accounts.revoke(admin.key)
    poll_now(page)
    expect(page.get_by_role("alert")).to_have_text("You have been signed out.")
    expect(page.get_by_role("navigation")).to_be_hidden()


def test_every_page_fits_a_dark_phone_and_offers_an_onlooker_no_action(browser, gateway, operator_of):
    gateway.chat(key=gateway.new_key("W" * 100))
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with watched_page(browser, gateway.url, **phone) as page:
        sign_in(page, operator_of(gateway, "read-only").key)
        for tab in TABS:
            visit(page, tab)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, tab
            labels = set(page.get_by_role("button").all_inner_texts())
            assert not labels & {"New key", "Edit", "Revoke", "Drain", "Clear", "Send"}
        dark = page.evaluate("getComputedStyle(document.body).backgroundColor")
        button(page, "Theme: auto").click()
        expect(page.locator("body")).not_to_have_css("background-color", dark)
        button(page, "Sign out").click()
        expect(page.get_by_label("Admin key")).to_be_visible()
        page.goto("/")
        page.get_by_text("Chat apps").click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_status_page_has_examples_that_work_and_shows_own_usage(page, gateway):
    page.goto("/")
    expect(page.get_by_role("row", name="chat ready 2,048 none")).to_be_visible()
    curl, python = page.locator(".snippet pre").all_text_contents()
    environment = os.environ | {"OPENAI_API_KEY": gateway.key}
    for command in (["sh", "-c", curl], [sys.executable, "-c", python]):
        assert (
            gateway.engine.reply
            in subprocess.run(command, env=environment, capture_output=True, text=True).stdout
        )

    for key, told in (("sk-wrong", "wrong"), ("ключ", "ASCII"), (gateway.key, "Last 30 days2")):
        page.get_by_label("Your API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#mine")).to_contain_text(told)
