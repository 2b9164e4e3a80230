"""The pages say what has happened and why, in a real Chromium."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from llm_server.admin.problems import REFUSALS
from llm_server.cli import main
from llm_server.usage.aggregation import aggregate
from tests.support.browser import assert_legible, button, poll_now, sign_in, visit, watched_page
from tests.support.gateway import Gateway
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_http import Refused
from tests.support.serving import Serve
from tests.support.slow_engine import command, read_trace
from tests.support.stored import batch_when, chat_line, start_batch


@pytest.fixture(scope="module")
def site(tmp_path_factory, redis_url):
    """`.engines` is by name. The model "pair" has two of them."""
    options = {"embedder": {"task": "embedding"}, "chat": {"slots": 1}, "broken": {"kind": "openai"}}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(ScriptedEngine(**options.get(name, {})))
            for name in (*options, "first", "second")
        }
        models = {name: {"backends": [{"url": engines[name].url}]} for name in options}
        models["pair"] = {"backends": [{"url": engines[name].url} for name in ("first", "second")]}
        tiers = {
            "one": {"requests_per_minute": 1},
            "deep": {"max_waiting": 200},
            "guest": {"models": ["pair"]},
        }
        with Gateway(tmp_path_factory.mktemp("site"), redis_url, models=models, tiers=tiers) as gateway:
            gateway.engines = engines
            yield gateway


@pytest.fixture(scope="module")
def admin(site, operator_of):
    return operator_of(site)


@pytest.fixture(scope="module")
def page(browser, site, admin):
    with watched_page(browser, site.url) as page:
        sign_in(page, admin.key)
        yield page


@pytest.fixture(autouse=True)
def close_dialog(page):
    yield
    page.keyboard.press("Escape")


def opened(page, search):
    """The dialog of the one request that a search finds."""
    page.keyboard.press("Escape")
    page.goto(f"/admin#requests?search={search}")
    expect(page.get_by_role("searchbox")).to_have_value(search)
    expect(page.get_by_role("button", name="Open req_")).to_have_count(1)
    page.get_by_role("button", name="Open req_").press("Enter")
    return page.get_by_role("dialog")


def warning(page, text):
    visit(page, "Overview")
    return page.locator("#warnings li").filter(has_text=text)


def test_flood_is_named_and_its_jobs_are_paged_filtered_and_cancelled_together(page, site, admin):
    expect(page.get_by_text("All is well.")).to_be_visible()
    engine, site.key = site.engines["chat"], site.new_key("flooder", tier="deep")
    engine.hold()
    with ExitStack() as clients:
        clients.callback(engine.release)
        flood = [clients.enter_context(site.raw_chat()) for _ in range(112)]
        wait_until(lambda: site.waiting() == 111)
        site.key = site.new_key("Zoë")
        other = clients.enter_context(site.raw_chat())
        wait_until(lambda: site.waiting() == 112)
        warning(page, "flooder has the most: 111 waiting").get_by_role("link").click()
        waiting = page.locator("section").filter(has=page.get_by_role("heading", name="Waiting"))
        for place in ("51–100 of 112", "101–112 of 112"):
            button(page, "Next").click()
            expect(waiting).to_contain_text(place)
        expect(waiting.get_by_role("row").last).to_contain_text("Zoë")
        page.get_by_role("searchbox").fill("ZOË")
        expect(waiting.locator("tbody tr")).to_have_count(1)

        button(page, "Cancel all of flooder").click()
        button(page, "Cancel requests").click()
        expect(page.locator("#toast")).to_have_text("Cancelled 112 requests.")
        assert {client.recv(12) for client in flood} == {b"HTTP/1.1 410"}
        batch = start_batch(site, [chat_line(1)])
        button(page, f"Cancel {batch['id']}").click()
        button(page, "Cancel batch").click()
        assert batch_when(site, batch)["status"] == "cancelled"
        engine.release()
        assert other.recv(12) == b"HTTP/1.1 200"
    assert ("cancel_requests", "flooder") in admin.actions()


def test_failing_engine_is_named_and_each_request_opens_to_its_cause(page, site):
    def out_of_memory(request):
        raise Refused(500, "CUDA error: out of memory")

    engine, key = site.engines["broken"], site.new_key("ada")
    ignoring = site.chat(model="broken", key=key, mirostat_mode=2)
    engine.reply = out_of_memory
    failed = site.chat(model="broken", key=key)
    refused = site.chat(key=key, temperature=-1)
    site.get("/v1/no-such-path", key=key)
    story = opened(page, ignoring.json()["id"])
    expect(story).to_contain_text(f"Ignored fields{ignoring.headers['x-ignored-fields']}")
    for _ in range(505):
        site.chat(key=key, temperature=0)

    story = opened(page, "502")
    told = ("ada", "broken", engine.url, "CUDA error: out of memory", failed.json()["error"]["message"])
    for text in (*told, failed.headers["x-request-id"]):
        expect(story).to_contain_text(text)
    story = opened(page, refused.headers["x-request-id"])
    expect(story).to_contain_text(f"{refused.json()['error']['message']}Fieldtemperature")
    expect(opened(page, "no-such-path")).to_contain_text("GET /v1/no-such-path")
    page.keyboard.press("Escape")

    for name in ("bo", "cy", "di"):
        site.chat(model="broken", key=site.new_key(name))
    warning(page, f"{engine.url} is failing: answered 500: CUDA error").get_by_role("link").click()
    page.get_by_role("link", name="See its failed requests").click()
    expect(page.get_by_role("row", name="CUDA error: out of memory")).to_have_count(4)
    visit(page, "Models")
    expect(page.get_by_role("row", name="broken")).to_contain_text("failing")


def test_account_that_is_refused_is_named_with_links_to_its_requests_and_to_itself(page, site):
    key = site.new_key("R&D = 100%?", tier="one")
    for _ in range(REFUSALS + 2):
        site.chat(key=key)
    for link, row in (("See the requests", "requests_per_minute is 1"), ("See the account", "R&D = 100%?")):
        warning(page, "R&D = 100%? is being refused").get_by_role("link", name=link).click()
        expect(page.get_by_role("searchbox")).to_have_value("R&D = 100%?")
        expect(page.locator("tbody tr").first).to_contain_text(row)


def test_document_that_is_still_in_its_slot_counts_under_documents(page, site):
    key, documents = site.new_key(), [{"text": "The valve opens to the left. " * 80}]
    assert site.post(
        "/v1/document-caches", {"name": "pumps", "model": "chat", "documents": documents}, key=key
    ).ok
    for number in range(3):
        assert site.chat(f"Question {number}", model="chat@pumps", key=key).ok
    visit(page, "Caches")
    # The first question reads the document itself, unless the new cache has been warmed by then.
    expect(page.get_by_role("region", name="Documents")).to_contain_text(re.compile("Hits[23]Tokens"))


def test_log_has_the_expiry_the_old_tier_and_the_command_line(page, site, admin):
    assert admin.call("POST", "keys", {"name": "eve", "expires_in_days": 2}).ok
    assert admin.call("PATCH", "accounts", {"name": "eve", "tier": "one"}).ok
    assert CliRunner().invoke(main, ["keys", "rotate", "eve", "--config", str(site.file)]).exit_code == 0
    visit(page, "Log")
    rows = (
        r"\(command line\).*Replaced a key",
        r"tier one \(was default\)",
        r"Created a key.*expires 20\d\d-",
    )
    expect(page.get_by_role("row", name="eve")).to_have_text([re.compile(row) for row in rows])


def test_usage_moves_on_at_midnight(browser, site, admin):
    assert site.chat(key=site.new_key("owl")).ok
    aggregate(site.store)
    with watched_page(browser, site.url) as page:
        page.clock.set_system_time(time.time() - 86_400)  # the tab was opened yesterday
        sign_in(page, admin.key, "usage")
        expect(page.get_by_role("link", name="owl")).to_be_visible()
        expect(page.get_by_label("To", exact=True)).to_have_value(admin.get("usage")["to"])
        assert site.chat(key=site.new_key("lark")).ok
        poll_now(page)
        expect(page.get_by_role("link", name="lark")).to_be_visible()


def test_playground_offers_chat_models_shows_the_prompt_past_a_dead_engine_and_acts_once(page, site):
    dead, engine = site.engines["first"], site.engines["second"]
    visit(page, "Playground")
    expect(page.get_by_label("Model").locator("option")).to_have_text(["chat", "broken", "pair"])
    page.get_by_label("Model").select_option("pair")
    page.get_by_label("Message", exact=True).fill("Hi")
    engine.hold(after=2)
    dead.stop()
    try:
        button(page, "Send").dblclick()
        expect(page.locator(".turn.assistant")).to_have_text("Hello from")
        assert page.locator("#inspector pre").text_content() == engine.requests[-1].prompt
        page.get_by_label("Message", exact=True).fill("A draft")
        button(page, "Stop").dblclick()
        expect(page.locator(".turn")).to_have_text(["Hi", "stoppedHello from"])
        wait_until(lambda: engine.cancelled == len(engine.requests) == 1)
    finally:
        engine.release()
        dead.start()


def test_examples_run_with_a_key_for_another_model_and_with_no_key(browser, site):
    def run_examples(**variables):
        environment = {
            name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"
        } | variables
        curl, python = page.locator(".snippet pre").all_text_contents()
        for words in (["sh", "-c", curl], [sys.executable, "-c", python]):
            ran = subprocess.run(words, env=environment, capture_output=True, text=True)
            assert site.engines["second"].reply in ran.stdout, ran

    with watched_page(browser, site.url) as page:
        page.goto("/")
        expect(page.get_by_role("row", name="chat chat")).to_contain_text("2,048")
        limited = site.new_key(models=["pair"])
        for key, told in (("sk-wrong", "wrong"), ("ключ", "ASCII"), (limited, "models: pair")):
            page.get_by_label("Your API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#mine")).to_contain_text(told)
        run_examples(OPENAI_API_KEY=limited)
        page.keyboard.press("Enter")
        expect(page.locator("#mine")).to_contain_text("Last 30 days2")

        site.reload(auth={"anonymous_tier": "guest"})
        wait_until(lambda: "You need no key" in site.get("/").text)
        page.reload()
        expect(page.get_by_role("button", name="Copy").first).to_be_visible()
        run_examples()


def test_cold_model_is_no_problem_and_a_killed_engines_end_outlasts_its_reload(browser, tmp_path):
    trace, hangs, name = (
        tmp_path / "trace",
        tmp_path / "hangs",
        "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL",
    )
    models = {
        name: {"command": command("a", trace=trace, fails="hang", fails_while=hangs)},
        "spare": {"command": command("spare")},
    }
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps({"devices": {"gpu0": {"memory_gb": 10}}, "models": models}))
    with Serve(tmp_path, "--config", settings) as serve, watched_page(browser, serve.url) as page:
        sign_in(page, serve.key)
        expect(page.get_by_text("All is well.")).to_be_visible()
        hangs.touch()
        os.kill(read_trace(trace)[-1][-1], signal.SIGKILL)
        wait_until(lambda: [event for _, event, _, _ in read_trace(trace)].count("start") == 2)
        visit(page, "Backends")
        backend = page.locator("section").filter(has_text=name)
        expect(backend.locator(".badge")).to_have_text("loading")
        expect(backend).to_contain_text("was killed")
        visit(page, "Models")
        assert_legible(page, "Models")
        page.goto("/")
        expect(page.get_by_role("row", name="spare").locator(".badge")).to_have_text("cold")


def test_backends_give_the_cause_behind_a_drain_and_a_frozen_worker(page, site, admin):
    engine = site.engines["embedder"]
    visit(page, "Backends")
    drained, other = (
        page.locator("section").filter(has_text=site.engines[n].url) for n in ("embedder", "broken")
    )
    button(drained, "Drain").click()
    button(page.get_by_role("dialog"), "Drain").click()
    engine.stop()
    expect(drained.locator(".badge")).to_have_text(["drained", "down"])
    expect(drained.locator(".notice")).to_contain_text("refused")
    expect(warning(page, f"{engine.url} is drained and down")).to_be_visible()

    visit(page, "Backends")
    site.workers[0].process.send_signal(signal.SIGSTOP)
    try:
        expect(other.locator(".notice")).to_contain_text("No worker has checked it lately")
        expect(page.get_by_text("No worker is running.")).to_be_visible()
    finally:
        site.workers[0].process.send_signal(signal.SIGCONT)
