import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Batch, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.parts import wait_until
from tests.support.stored import (
    CHAT,
    batch_when,
    chat_line,
    checked,
    echo,
    jsonl,
    ok,
    refused,
    results_of,
    start_batch,
)


def asked(gateway):
    return [echo(seen) for seen in gateway.engine.requests]


def test_batch_answers_each_line_with_the_sdk(gateway, client):
    gateway.engine.reply = echo
    lines = [chat_line(n, f"Grüße\u2028{n}") for n in range(30)]
    lines += [chat_line("hot", temperature=99), chat_line("lost", model="absent")]
    file = client.files.create(file=jsonl(lines), purpose="batch")
    made = client.batches.create(
        input_file_id=file.id,
        endpoint=CHAT,
        completion_window="24h",
        metadata={"job": "night"},
        output_expires_after={"anchor": "created_at", "seconds": 3600},
    )
    client.files.delete(file.id)
    batch = batch_when(gateway, made.to_dict())
    assert (batch["status"], batch["metadata"]) == ("completed", {"job": "night"})
    assert made.model == batch["model"] == ""
    assert batch["request_counts"] == {"total": 32, "completed": 30, "failed": 2}
    assert batch["created_at"] <= batch["in_progress_at"] <= batch["finalizing_at"] <= batch["completed_at"]
    bodies = {id: line["response"]["body"] for id, line in results_of(gateway, batch).items()}
    texts = {
        id: checked(ChatCompletion, body)["choices"][0]["message"]["content"] for id, body in bodies.items()
    }
    assert texts == {str(n): f"Grüße\u2028{n}" for n in range(30)}
    assert batch["usage"]["total_tokens"] == sum(body["usage"]["total_tokens"] for body in bodies.values())
    errors = {id: line["response"] for id, line in results_of(gateway, batch, "error").items()}
    assert (errors["hot"]["status_code"], errors["hot"]["body"]["error"]["param"]) == (400, "temperature")
    assert errors["lost"]["status_code"] == 404

    output = client.files.retrieve(batch["output_file_id"])
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    assert [each.id for each in client.batches.list()] == [batch["id"]]
    folder = gateway.config.server.files_path
    wait_until(lambda: not (folder / file.id).exists() and not (folder / batch["id"]).exists())
    refused(gateway.post(f"/v1/batches/{batch['id']}/cancel"), 409)


@pytest.mark.parametrize(
    ("endpoint", "body", "kind"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}, ChatCompletion),
        ("/v1/completions", {"prompt": "Once", "max_tokens": 3}, Completion),
        ("/v1/embeddings", {"input": ["one", "two"]}, CreateEmbeddingResponse),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}, Response),
    ],
)
def test_every_endpoint_runs_on_the_real_engine(shallow_gateway, endpoint, body, kind):
    line = {"custom_id": "a", "method": "POST", "url": endpoint, "body": {"model": "chat"} | body}
    batch = batch_when(shallow_gateway, start_batch(shallow_gateway, [line], endpoint))
    assert checked(kind, results_of(shallow_gateway, batch)["a"]["response"]["body"])["model"] == "chat"
    assert (batch["model"], batch["error_file_id"]) == ("chat", None)


def test_bad_file_fails_the_batch_before_any_line_runs(gateway):
    batch = batch_when(gateway, start_batch(gateway, jsonl([chat_line(1), chat_line(1)]) + b"\n{"))
    assert (batch["status"], batch["output_file_id"]) == ("failed", None)
    assert [error["line"] for error in batch["errors"]["data"]] == [2, 4]
    assert not gateway.engine.requests
    for field, value in (("endpoint", "/v1/moderations"), ("completion_window", "1h")):
        body = {"input_file_id": batch["input_file_id"], "endpoint": CHAT, field: value}
        assert refused(gateway.post("/v1/batches", body), 400)["param"] == field


def test_window_is_bounded_and_an_interactive_request_goes_first(gateway):
    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(n) for n in range(40)])
    wait_until(lambda: gateway.waiting() == 4 and gateway.engine.running == 2)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, "Urgent")
        wait_until(lambda: gateway.waiting() == 5)
        gateway.engine.pace = 0.003
        gateway.engine.release()
    assert reply.result().headers["x-queue-position"] == "0"
    assert batch_when(gateway, batch)["request_counts"]["completed"] == 40
    assert "Urgent" in asked(gateway)[2:5]


def test_accounts_share_equally_and_so_do_one_accounts_batches(gateway):
    gateway.engine.hold()
    keys = {"a": gateway.key, "b": gateway.key, "c": gateway.new_key()}
    batches = {
        name: start_batch(gateway, [chat_line(n, f"{name} {n:02}") for n in range(45)], key=key)
        for name, key in keys.items()
    }
    wait_until(lambda: gateway.waiting() == 16)
    gateway.engine.pace = 0.003
    gateway.engine.release()
    for name, batch in batches.items():
        batch_when(gateway, batch, key=keys[name])
    shares = Counter(text[0] for text in asked(gateway)[:72])
    assert 29 <= shares["c"] <= 43
    assert abs(shares["a"] - shares["b"]) <= 8


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_batch_that_ends_early_gives_what_it_has_and_names_the_rest(gateway, ending):
    def reply(seen):
        if len(gateway.engine.requests) > 10:
            gateway.engine.hold()
        return "Yes"

    gateway.engine.reply = reply
    batch = start_batch(gateway, [chat_line(n) for n in range(100)])
    batch_when(gateway, batch, lambda now: 0 < now["request_counts"]["completed"] == gateway.engine.completed)
    if ending == "cancelled":
        assert ok(Batch, gateway.post(f"/v1/batches/{batch['id']}/cancel"))["status"] == "cancelling"
    else:
        redis, key = gateway.store.redis, gateway.store.names.batch + batch["id"]
        redis.hset(key, "driver", "gone")
        redis.hset(key, "record", json.dumps(json.loads(redis.hget(key, "record")) | {"expires_at": 1}))
        redis.zadd(gateway.store.names.batches_active, {batch["id"]: 0})
    batch = batch_when(gateway, batch)
    answers, errors = results_of(gateway, batch), results_of(gateway, batch, "error")
    assert batch["status"] == ending and batch[f"{ending}_at"]
    assert batch["request_counts"] == {"total": 100, "completed": len(answers), "failed": len(errors)}
    assert answers and len(answers) + len(errors) == len(answers | errors) == 100
    assert {(line["response"], line["error"]["code"]) for line in errors.values()} == {
        (None, f"batch_{ending}")
    }
    wait_until(lambda: not gateway.engine.running)


def test_passing_engine_faults_cost_no_line(gateway):
    gateway.engine.faults = ["500"] * 12 + ["cut"] * 3
    batch = batch_when(gateway, start_batch(gateway, [chat_line(n) for n in range(4)]))
    assert batch["request_counts"] == {"total": 4, "completed": 4, "failed": 0}


def test_daily_limit_pauses_a_batch_and_limits_for_a_minute_do_not(start_gateway):
    tier = {"requests_per_minute": 5, "tokens_per_minute": 10, "tokens_per_day": 300, "max_waiting": 1}
    gateway = start_gateway(tiers={"default": tier})
    batch = start_batch(gateway, [chat_line(n, max_tokens=8) for n in range(20)])
    paused = batch_when(gateway, batch, lambda now: now["usage"]["total_tokens"] > 200)
    assert (paused["status"], paused["request_counts"]["failed"]) == ("in_progress", 0)
    assert gateway.engine.completed < 20
    gateway.reload(tiers={"default": {"tokens_per_day": 10_000}})
    assert batch_when(gateway, batch)["request_counts"] == {"total": 20, "completed": 20, "failed": 0}
