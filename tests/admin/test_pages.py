"""The pages in a real Chromium."""

import csv
import io
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from llm_server.accounts.keys import Account
from tests.support.browser import button, poll_now, sign_in, visit, watched_page
from tests.support.gateway import sse_data
from tests.support.parts import wait_until

MARKUP = "<img src=x onerror=alert(1)><script>"


@pytest.fixture
def page(browser, gateway):
    with watched_page(browser, gateway.url) as page:
        yield page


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
    expect(button(page, "Show everybody")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Export CSV").press("Enter")
    assert [row[1] for row in csv.reader(download.value.path().read_text().splitlines())] == [
        "account",
        MARKUP,
    ]

    visit(page, "Keys")
    page.get_by_role("button", name="Revoke").press("Enter")
    button(page.get_by_role("dialog"), "Revoke").press("Enter")
    expect(page.get_by_role("cell", name="none")).to_be_visible()
    assert gateway.chat(key=secret).status_code == 401


def test_team_is_made_filled_from_a_file_and_its_members_are_managed(page, gateway, admin):
    def choose(text):
        page.get_by_label("File").set_input_files(
            {"name": "a.csv", "mimeType": "text/csv", "buffer": text.encode()}
        )
        button(page, "Check").click()

    def confirm(verb):
        button(page.get_by_role("dialog"), verb).click()
        expect(page.get_by_role("dialog")).to_have_count(0)

    team, name = f"<b>{admin.name}", f"=Zoë {admin.name}"
    sign_in(page, admin.key, "teams")
    button(page, "New team").click()
    page.get_by_label("Name").fill(team)
    page.get_by_label("Budget in tokens").fill("9000")
    confirm("Create")
    expect(page.get_by_role("row", name=team)).to_contain_text("9,000")

    gateway.accounts.add(Account(f"new {admin.name}", state="pending"))
    visit(page, "Keys")
    button(page, "Import CSV").click()
    choose(f"name;team\n{name};typo\n;{team}\n")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(re.compile("Row 2.*Row 3", re.S))
    choose(f"name;team;expires\n{name};{team};1d\n")
    button(page, "Import").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the keys").click()
    (row,) = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert row["account"] == f"'{name}" and gateway.chat(key=row["key"]).ok
    confirm("Done")
    button(page, f"Approve new {admin.name}").first.click()
    expect(page.get_by_text("waiting for approval")).to_have_count(0)

    visit(page, "Teams")
    page.get_by_role("row", name=team).get_by_role("link", name="1 account").click()
    expect(page.get_by_role("heading", name="1 account", exact=True)).to_be_visible()
    page.get_by_role("button", name="Extend").click()
    confirm("Extend")
    button(page, f"Edit {name}").click()
    gateway.accounts.update(name, models=["chat"])  # by another operator, since this page loaded
    page.get_by_label("E-mail address").fill("zoe@example.org")
    confirm("Save")
    button(page, f"Suspend {name}").click()
    confirm("Suspend")
    assert gateway.accounts.account(name) == Account(
        name, models=("chat",), team=team, state="suspended", email="zoe@example.org"
    )
    page.get_by_role("link", name=team).click()
    expect(page.get_by_role("heading", name="By account")).to_be_visible()
    button(page, "Team").click()
    expect(page.get_by_role("row", name=team).get_by_role("cell").nth(1)).to_have_text("1")
    assert [action for action, _ in admin.actions()] == [
        *("sign_in", "create_team", "import_accounts", "approve_account"),
        *("extend_key", "change_account", "suspend_account"),
    ]


def test_queue_updates_by_itself_keeps_the_focus_and_cancels(page, gateway, admin):
    sign_in(page, admin.key, "queue")
    expect(page.get_by_text("Nothing is running.")).to_be_visible()
    gateway.engine.hold()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(gateway.chat, "first")
            cancel = page.get_by_role("button", name="Cancel req_")
            cancel.focus()
            second = pool.submit(gateway.chat, "second")
            expect(cancel).to_have_count(2)
            page.keyboard.press("Enter")
            button(page, "Cancel request").click()
            assert first.result(30).status_code == 410
        finally:
            gateway.engine.release()
    assert second.result().status_code == 200


def test_paused_and_spread_jobs_and_what_pausing_cost_are_shown(browser, start_gateway, operator_of):
    def reply(seen):
        return "Go" + " on" * 3000

    gateway = start_gateway({"slots": 2, "pace": 0.02, "reply": reply})
    admin, other = operator_of(gateway), gateway.new_key()

    def metric(name):
        return float(
            re.search(rf"(?m)^llm_server_{name}\S* (.+)", gateway.get("/metrics", key=admin.key).text)[1]
        )

    with watched_page(browser, gateway.url) as page, ThreadPoolExecutor(2) as pool:
        sign_in(page, admin.key, "queue")
        body = {"model": "chat", "prompt": ["one", "two"], "max_tokens": 3000}
        spread = pool.submit(gateway.post, "/v1/completions", body)
        wait_until(lambda: gateway.engine.running == 2)
        with gateway.chat(key=other, stream=True):
            expect(page.get_by_role("heading", name="Paused")).to_be_visible()
            expect(page.get_by_text("1 of 2 parts")).to_have_count(2)
            assert (metric("queue_paused"), admin.get("queue")["paused_count"]) == (1, 1)
            visit(page, "Overview")
            expect(page.get_by_text("now, 1 of them paused")).to_be_visible()
        wait_until(lambda: not admin.get("queue")["waiting"] and gateway.engine.running == 2)
        wait_until(lambda: all(seen.written > 3 for seen in gateway.engine.requests))
        part = next(job for job in admin.get("queue")["running"] if job["id"].endswith("-1"))
        assert admin.call("DELETE", f"queue/{part['id']}").json() == {"cancelled": 1}
        assert spread.result(30).status_code == 410
        gateway.wait_idle()
        pausing = admin.get("stats")["totals"]["pausing"]
        assert pausing["requests"] >= 1 and pausing["paused_seconds"] > 0
        assert (metric("pauses_total"), metric("queue_paused")) == (pausing["pauses"], 0)
        assert metric("resume_seconds_total") == pausing["resume_seconds"]
        expect(page.locator("#pausing .value").first).to_have_text(str(pausing["pauses"]))
        visit(page, "Requests")
        button(page, f"Open {part['request']}").click()
        expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Paused\d times?, for .*cost"))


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
            expect(page.locator("#warnings")).to_contain_text("Not serving.Redis is out of memory")
        finally:
            gateway.store.redis.config_set("maxmemory", 0)


def test_shared_document_cache_is_shown_and_unshared(page, gateway, admin):
    owner = gateway.new_key(f"{MARKUP} owner")
    assert gateway.post(
        "/v1/document-caches", {"name": "pumps", "documents": [{"text": "On."}]}, key=owner
    ).ok
    assert gateway.post("/v1/document-caches/pumps/share", {"everyone": True}, key=owner).ok
    try:
        assert gateway.chat(model="chat@pumps").ok
        sign_in(page, admin.key, "caches")
        row = page.get_by_role("row").filter(has_text="pumps")
        expect(row).to_contain_text(f"{MARKUP} ownerEveryone")
        button(row, "Stop sharing pumps").click()
        button(page.get_by_role("dialog"), "Stop sharing").click()
        expect(page.get_by_text("Nobody shares a document cache.")).to_be_visible()
        assert gateway.chat(model="chat@pumps").status_code == 404
        assert admin.actions()[-1] == ("unshare_documents", "pumps")
    finally:
        deleted = gateway.request("DELETE", "/v1/document-caches/pumps", key=owner)
    assert deleted.ok  # so the owner still had it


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
    page.route("**/api/session", lambda route: route.fulfill(status=503))
    page.reload()
    expect(page.get_by_role("alert")).to_have_text("The server answered 503.")
    page.unroute("**/api/session")
    expect(page.get_by_role("navigation")).to_be_visible()
    gateway.accounts.revoke(admin.key)
    expect(page.get_by_role("alert")).to_have_text("You have been signed out.")
    expect(page.get_by_role("navigation")).to_be_hidden()
