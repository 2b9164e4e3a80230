"""Hosted OpenAI-compatible APIs and LM Studio, as a scripted server that answers in their words."""

import json
import time
from email.utils import formatdate

import pytest

from llm_server.backends import connect, discover, failures
from llm_server.config import BackendConfig
from llm_server.errors import CONTEXT_EXCEEDED, EngineError
from llm_server.generation import Call, Message, Placement, collect
from tests.support import scripted_openai
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_http import Refused

CHAT = "/v1/chat/completions"
HI = Call((Message.of("user", "Hi"),), max_tokens=2)


def reasoning_model(engine, http):
    if "max_tokens" in http.body:
        message = (
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead."
        )
        raise Refused(400, message, "invalid_request_error")
    http.body["max_tokens"] = http.body.get("max_completion_tokens")
    scripted_openai.generate(engine, http)


def refusing(*args, **options):
    def route(engine, http):
        raise Refused(*args, **options)

    return route


def streaming(delta, reason):
    def route(engine, http):
        http.event({"choices": [], "prompt_filter_results": []})
        http.event({"choices": [{"delta": delta}]})
        http.event({"choices": [{"delta": {}, "finish_reason": reason}]})
        http.event(b"[DONE]")

    return route


def test_limit_is_sent_by_its_newer_name_once_the_old_is_refused(scripted):
    engine, backend, info = scripted("openai", routes={CHAT: reasoning_model})
    for tries in (2, 3):
        result = collect(backend.generate(HI, info, Placement()))
        assert (result.choices[0].text, engine.paths.count(CHAT)) == ("Hello from", tries)


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize(
    ("path", "base"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("", ""),
        ("/v2/abc/openai", "/v2/abc/openai/v1"),
        ("/openai/v1", "/openai/v1"),
    ],
)
def test_v1_is_added_only_where_the_server_has_it(path, base, lists):
    def chat(engine, http):
        if not http.body:
            raise Refused(400, "messages is required")
        scripted_openai.generate(engine, http)

    routes = dict.fromkeys(scripted_openai.ROUTES)
    routes |= {f"{base}/chat/completions": chat, f"{base}/embeddings": scripted_openai.embeddings}
    routes[f"{base}/models"] = scripted_openai.models if lists else None
    with ScriptedEngine(kind="openai", routes=routes) as engine:
        config = BackendConfig(engine.url + path, model="scripted")
        info = discover(config)[1]
        backend = connect(config, info.kind)
        assert backend.check(info) and backend.embed("a", info, Placement())[0]
        assert collect(backend.generate(HI, info, Placement())).choices[0].text == "Hello from"


def test_ids_are_those_of_the_release():
    urls = ("http://gpu:80", "http://gpu:80/v1/", "https://gpu/v2/abc/openai")
    assert [BackendConfig(url, model="m").id for url in urls] == [
        "eeacd27646c8",
        "eeacd27646c8",
        "5960be75664e",
    ]


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("0.5", 0.5), ("soon", None), ("9" * 400, 86400)])
def test_wait_that_a_429_asks_for_is_kept(scripted, header, seconds):
    engine, backend, info = scripted("openai")
    limited = refusing(429, "Rate limit reached", headers={"Retry-After": header})
    engine.routes |= {CHAT: limited, "/v1/embeddings": limited, "/v1/models": limited}
    for ask in (
        lambda: list(backend.generate(HI, info, Placement())),
        lambda: backend.embed("a", info, Placement()),
    ):
        with pytest.raises(EngineError) as raised:
            ask()
        assert (raised.value.code, raised.value.retry_after) == ("engine_busy", seconds)
    assert backend.check(info)


def test_wait_may_be_a_date():
    assert failures.seconds_to_wait(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=10)


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (403, {"error": {"message": "It requires moderation. Your input was flagged"}}, "content_filter"),
        (400, {"error": {"code": "content_filter", "message": "Filtered"}}, "content_filter"),
        (400, {"error": {"message": "Bad value near 'flagged'"}}, "engine_refused"),
        (403, {"error": {"message": "Forbidden"}}, "engine_misconfigured"),
        (400, [{"error": {"message": "The input is too long"}}], CONTEXT_EXCEEDED),
        (
            400,
            {"error": "Trying to keep the first 9120 tokens when context the overflows."},
            CONTEXT_EXCEEDED,
        ),
        (0, {"error": {"message": "Trying to keep the first 5000 tokens when"}}, CONTEXT_EXCEEDED),
    ],
)
def test_refusals_are_told_apart(status, body, code):
    assert failures.from_status(status, json.dumps(body).encode(), "http://api").code == code


def test_clients_get_the_providers_waits_and_refusals(start_gateway):
    gateway = start_gateway({"kind": "openai"})
    routes = gateway.engine.routes
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
    for route in (streaming({"refusal": "No."}, "stop"), streaming({"content": "No."}, "content_filter")):
        routes[CHAT] = route
        (choice,) = gateway.chat(response_format=schema).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("No.", "content_filter")
    message = {"model": "chat", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    assert gateway.post("/v1/messages", message).json()["stop_reason"] == "refusal"
    response = gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}).json()
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "content_filter"},
    )

    routes[CHAT] = refusing(403, "Your input was flagged for violence")
    refused = gateway.chat()
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "content_filter")
    assert "api_key_env" not in gateway.logs()

    def lm_studio(engine, http):
        if len(http.body["messages"]) > 2:
            raise Refused(
                400, "", body={"error": "Trying to keep the first 9120 tokens when context overflows."}
            )
        scripted_openai.generate(engine, http)

    routes[CHAT] = lm_studio
    turns = [{"role": role, "content": "word " * 200} for role in ("user", "assistant")]
    trimmed = gateway.chat([*turns, {"role": "user", "content": "Hi"}])
    assert (trimmed.status_code, trimmed.headers["x-trimmed-messages"]) == (200, "2")

    routes[CHAT] = refusing(429, "Rate limit reached", headers={"Retry-After": "17"})
    gateway.engine.paths.clear()
    limited = gateway.chat()
    assert (limited.status_code, limited.headers["retry-after"]) == (503, "17")
    assert gateway.engine.paths.count(CHAT) == 1
