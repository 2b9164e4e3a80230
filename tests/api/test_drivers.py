"""Batches and background responses through the death of each kind of process."""

import os
import signal
import time

import pytest
from openai.types.responses import Response

from llm_server.records.base import LeaseLost, RecordLease
from llm_server.records.batches import Batches
from llm_server.records.files import FileRecord, Files
from tests.support.parts import redis_server, wait_until
from tests.support.stored import (
    batch_when,
    chat_line,
    echo,
    events_of,
    lapse_leases,
    ok,
    refused,
    respond,
    response_when,
    results_of,
    send,
    start_batch,
    text_of,
)

LINES = 150


def begin(gateway):
    gateway.engine.reply, gateway.engine.pace = echo, 0.01
    return advanced(gateway, start_batch(gateway, [chat_line(n) for n in range(LINES)]))


def advanced(gateway, batch, web=0):
    done = batch["request_counts"]["completed"]
    batch = batch_when(gateway, batch, lambda now: now["request_counts"]["completed"] > done, web=web)
    assert batch["status"] == "in_progress"
    return batch


def assert_answered_once(gateway, batch, web=0):
    gateway.engine.pace = 0
    batch = batch_when(gateway, batch, web=web)
    assert batch["request_counts"] == {"total": LINES, "completed": LINES, "failed": 0}
    results = results_of(gateway, batch, web=web)
    texts = {id: line["response"]["body"]["choices"][0]["message"]["content"] for id, line in results.items()}
    assert texts == {str(n): f"Say {n}" for n in range(LINES)}


def test_another_web_process_takes_over_after_kill_9(start_gateway):
    gateway = start_gateway({"slots": 4}, webs=2)
    batch = begin(gateway)
    gateway.engine.reply = lambda seen: echo(seen) if "Say" in seen.prompt else ["word "] * 400
    streamed = events_of(send(gateway, background=True, stream=True))
    begun = next(streamed)["response"]["id"]
    next(event for event in streamed if event["type"] == "response.output_text.delta")
    streamed.close()
    silent = respond(gateway, background=True)["id"]

    gateway.webs[0].kill()
    gateway.engine.reply = echo
    (segment,) = (gateway.config.server.files_path / batch["id"]).glob("*.output")
    with segment.open("ab") as file:
        file.write(segment.read_bytes()[:-30])  # lines that Redis has not heard of, the last of them torn

    assert text_of(response_when(gateway, silent, "completed", web=1)) == "Hi"
    failed = response_when(gateway, begun, "failed", web=1)
    assert text_of(failed).startswith("word") and "stopped" in failed["error"]["message"]
    assert_answered_once(gateway, batch, web=1)
    assert len(gateway.engine.requests) < 1.5 * LINES


def test_batch_outlives_a_drain_a_frozen_driver_and_a_killed_worker(start_gateway):
    gateway = start_gateway(webs=2)
    batch = begin(gateway)
    gateway.webs[0].stop()
    batch = advanced(gateway, batch_when(gateway, batch, bool, web=1), web=1)

    os.killpg(gateway.webs[1].pid, signal.SIGSTOP)
    gateway.webs[0].start()
    lapse_leases(gateway)
    batch = advanced(gateway, batch_when(gateway, batch, bool))
    os.killpg(gateway.webs[1].pid, signal.SIGCONT)

    gateway.workers[0].kill()
    gateway.workers[0].start()
    assert_answered_once(gateway, batch)


def test_batch_and_response_outlive_a_redis_that_forgets_its_last_writes(start_gateway, tmp_path):
    with redis_server(tmp_path / "redis") as redis:
        gateway = start_gateway(redis=redis.url)
        batch = begin(gateway)
        gateway.engine.hold()
        id = respond(gateway, background=True)["id"]
        gateway.store.redis.save()
        gateway.engine.release()
        advanced(gateway, batch_when(gateway, batch, bool))
        redis.kill()
        redis.start()
        gateway.store.close()
        gateway.wait_ready()
        assert text_of(response_when(gateway, id, "completed")) == "Hi"
        assert_answered_once(gateway, batch)


def test_any_web_process_follows_and_cancels(start_gateway):
    gateway = start_gateway(webs=2)
    gateway.engine.hold(after=2)
    with send(gateway, background=True, stream=True) as reply:
        id = next(events_of(reply))["response"]["id"]
    events = events_of(gateway.get(f"/v1/responses/{id}?stream=true", web=1, stream=True))
    assert next(event for event in events if "delta" in event)["delta"] == "Hello"
    assert ok(Response, gateway.post(f"/v1/responses/{id}/cancel", web=1))["status"] == "cancelled"
    assert list(events)[-1]["code"] == "response_cancelled"
    wait_until(lambda: gateway.engine.cancelled == 1)


@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_work_ends_with_its_accounts_last_key(gateway, end):
    name, redis, names = f"last-key-{end}", gateway.store.redis, gateway.store.names
    gateway.key = gateway.new_key(name)
    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(n) for n in range(20)])
    id = respond(gateway, background=True)["id"]
    first, gateway.key = gateway.key, gateway.new_key(name, expires=int(time.time()) + 600)
    gateway.accounts.rotate(first)  # which leaves the response's job running
    for key in gateway.accounts.find(name):
        if not key.expires:
            gateway.accounts.revoke(key.id)
    for _ in range(2):  # the second renewal comes after a whole check of the keys
        lease_end = redis.zscore(names.batches_active, batch["id"])
        wait_until(lambda before=lease_end: redis.zscore(names.batches_active, batch["id"]) != before)
    assert batch_when(gateway, batch, bool)["status"] == "in_progress"

    if end == "expired":
        gateway.new_key(name, expires=int(time.time()) + 1)
    gateway.accounts.revoke(gateway.key)
    wait_until(lambda: not redis.exists(names.batches_active, names.responses_active))
    gateway.wait_idle()
    gateway.key = gateway.new_key(name)
    ended = batch_when(gateway, batch)
    assert (ended["status"], ended["request_counts"]["failed"]) == ("cancelled", 20)
    assert ok(Response, gateway.get(f"/v1/responses/{id}"))["status"] == "cancelled"


def test_driver_without_the_lease_changes_nothing(gateway):
    gateway.engine.hold()
    gateway.key = gateway.new_key("fenced")
    shown = batch_when(gateway, start_batch(gateway, [chat_line(1)]), lambda now: now["in_progress_at"])
    batches, files = Batches(gateway.store, gateway.config), Files(gateway.store, gateway.config)
    batch, stale = batches.find("fenced", shown["id"]), RecordLease(shown["id"])
    batch.become("completed")
    file = FileRecord(files.new_id(), 0, 0, 0, "stale", "batch_output")
    for change in (batches.save, batches.finish, lambda *_: files.publish("fenced", file, 60, stale)):
        with pytest.raises(LeaseLost):
            change(stale, batch)
    assert batches.renew([stale]) == [stale]
    assert batch_when(gateway, shown, bool) == shown
    gateway.engine.release()
    assert batch_when(gateway, shown)["status"] == "completed"


def test_record_of_a_newer_format_is_refused_and_not_misread(gateway):
    id = respond(gateway)["id"]
    assert gateway.store.redis.hincrby(gateway.store.names.response + id, "version") == 2
    assert refused(gateway.get(f"/v1/responses/{id}"), 503)["code"] == "version_mismatch"
