"""A failure keeps its cause, and is found by what its client saw."""

import time

import pytest

from tests.support.gateway import sse_data
from tests.support.parts import wait_until
from tests.support.scripted_http import Refused
from tests.support.stored import batch_when, results_of, start_batch

SECRET = "the merger closes on Friday"
HELLO = [{"role": "user", "content": "Hi"}]


def failing(status, message):
    def reply(request):
        raise Refused(status, message)

    return reply


def record_of(admin, id):
    (record,) = wait_until(lambda: admin.get("requests", search=id)["requests"])
    return record


def line_of(gateway, id):
    (line,) = wait_until(lambda: [line for line in gateway.logs().splitlines() if id in line])
    return line


def test_engines_reason_is_kept_whole_without_the_prompt_that_it_quotes(start_gateway, operator_of):
    gateway = start_gateway(models={"chat": {"aliases": ["gpt-4o"]}})
    admin, url = operator_of(gateway), gateway.engine.url
    gateway.engine.reply = failing(500, f"CUDA error: out of memory while reading {SECRET} in slot 0")
    reply = gateway.chat(f"Note that {SECRET}.", model="gpt-4o")
    id, reason = (
        reply.headers["x-request-id"],
        f"{url} answered 500: CUDA error: out of memory while reading […] in slot 0",
    )
    assert reply.status_code == 502 and "CUDA" not in reply.text and url not in reply.text

    record = record_of(admin, id)
    assert (record["model"], record["asked_model"], record["engine"]) == ("chat", "gpt-4o", url)
    assert (record["message"], record["reason"]) == (reply.json()["error"]["message"], reason)
    assert f'asked_model="gpt-4o" engine="{url}" reason="{reason}"' in line_of(gateway, id)
    assert admin.get("backends")["backends"][0]["error"] == reason
    assert "CUDA error: out of memory" in admin.get("stats")["problems"][-1]
    assert gateway.chat("x" * 502, model="502-b").status_code == 404
    assert [record_of(admin, text)["request"] for text in ("502", "cuda MEMORY")] == [id, id]

    gateway.engine.reply = failing(400, f"Template error: no role in {SECRET!r}")
    refused = gateway.chat(SECRET)
    assert SECRET in refused.json()["error"]["message"]
    assert record_of(admin, refused.headers["x-request-id"])["message"].endswith("error: no role in '[…]'")
    line_of(gateway, refused.headers["x-request-id"])
    assert "merger" not in gateway.logs() + str(
        [admin.get(route) for route in ("requests", "stats", "backends")]
    )


def test_refusal_names_the_field_and_the_model_but_no_value(gateway, admin):
    reply = gateway.chat(temperature=-1, model="any-model")
    id = reply.headers["x-request-id"]
    record = record_of(admin, id)
    assert (record["param"], record["asked_model"]) == ("temperature", "any-model")
    assert record["message"] == reply.json()["error"]["message"]
    assert f'message="{record["message"]}" param="temperature" asked_model="any-model"' in line_of(
        gateway, id
    )

    reply = gateway.chat(reasoning_effort=SECRET, model=gateway.key)
    id = reply.headers["x-request-id"]
    assert SECRET in reply.text
    kept = str(record_of(admin, id)) + line_of(gateway, id)
    assert "reasoning_effort" in kept and "merger" not in kept and gateway.key not in kept


def test_job_that_moves_to_a_sound_engine_is_a_success(start_gateway, operator_of):
    gateway = start_gateway({}, {})
    first, second = gateway.engines
    for engine in gateway.engines:
        engine.reply = lambda _: (
            failing(500, "no")(_) if len(first.requests + second.requests) == 1 else "Yes"
        )
    assert gateway.chat().ok and len(first.requests) == len(second.requests) == 1
    (record,) = operator_of(gateway).get("requests")["requests"]
    assert (record["status"], record["message"], record["reason"]) == (200, "", "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "prefix"),
    [
        ("chat/completions", {"messages": HELLO}, "chatcmpl-"),
        ("completions", {"prompt": "Hi"}, "cmpl-"),
        ("responses", {"input": "Hi"}, "resp_"),
        ("responses", {"input": "Hi", "background": True}, "resp_"),
        ("messages", {"messages": HELLO, "max_tokens": 9}, "msg_"),
    ],
)
def test_request_is_found_by_the_id_of_its_reply(gateway, admin, path, body, prefix, stream):
    reply = gateway.post(f"/v1/{path}", {"model": "chat", "stream": stream} | body)
    first, *_ = sse_data(reply) if stream else [reply.json()]
    id = (first.get("response") or first.get("message") or first)["id"]
    assert id.startswith(prefix)
    assert record_of(admin, id)["request"] == reply.headers["x-request-id"]


def test_every_attempt_at_a_background_response_is_found_by_its_id(gateway, admin):
    gateway.engine.faults = ["500"]
    id = gateway.post("/v1/responses", {"model": "chat", "input": "Hi", "background": True}).json()["id"]
    wait_until(
        lambda: [each["status"] for each in admin.get("requests", search=id)["requests"]] == [200, 502]
    )


def test_batch_line_is_found_by_its_ids_even_if_it_never_reached_the_queue(gateway, admin):
    bodies = {"good": {}, "bad": {"temperature": -1}}
    lines = [
        {"custom_id": name, "body": {"model": "chat", "messages": HELLO} | bodies[name]} for name in bodies
    ]
    batch = batch_when(gateway, start_batch(gateway, lines))
    good, bad = results_of(gateway, batch)["good"], results_of(gateway, batch, "error")["bad"]
    for id in (good["id"], good["response"]["body"]["id"]):
        assert record_of(admin, id)["request"] == good["response"]["request_id"]
    record = record_of(admin, bad["id"])
    assert (record["status"], record["param"], record["asked_model"]) == (400, "temperature", "chat")
    assert record_of(admin, batch["id"]) == record


def test_failed_get_wrong_path_and_wrong_key_are_records_that_usage_does_not_count(gateway, admin):
    before = admin.get("stats")["totals"]["requests"]
    replies = [
        gateway.get("/v1/files/none"),
        gateway.post("/v1/chat"),
        gateway.get("/v1/models", key="sk-no"),
    ]
    records = [record_of(admin, reply.headers["x-request-id"]) for reply in replies]
    assert [(each["status"], each["route"]) for each in records] == [
        (404, "GET /v1/files/none"),
        (404, "POST /v1/chat"),
        (401, "GET /v1/models"),
    ]
    assert admin.get("stats")["totals"]["requests"] == before


def test_key_that_is_pasted_into_a_path_is_in_neither_record_nor_log(gateway, admin):
    id = gateway.get(f"/v1/files/{gateway.key}").headers["x-request-id"]
    assert record_of(admin, id)["route"] == "GET /v1/files/[…]"
    assert gateway.key not in line_of(gateway, id)


def test_failure_after_the_engine_has_answered_is_one_record_with_its_usage(gateway, admin):
    reply = gateway.post("/v1/embeddings", {"model": "chat", "input": "Hi", "dimensions": 4000})
    wait_until(lambda: record_of(admin, reply.headers["x-request-id"])["status"] == reply.status_code == 400)
    record = record_of(admin, reply.headers["x-request-id"])
    assert record["param"] == "dimensions" and record["prompt_tokens"] > 0


def test_recorded_time_includes_what_came_before_the_queue(gateway, admin):
    def slowly():
        yield b'{"model": "chat", '
        time.sleep(0.4)
        yield b'"prompt": "Hi"}'

    reply = gateway.request("POST", "/v1/completions", data=slowly())
    assert reply.ok and record_of(admin, reply.headers["x-request-id"])["total_ms"] >= 200
