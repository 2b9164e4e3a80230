from itertools import islice, takewhile

from openai.types.responses import Response

from tests.support.parts import wait_until
from tests.support.scripted import Reply
from tests.support.stored import events_of, ok, refused, respond, response_when, send, text_of

HELLO = "Hello from the scripted engine."


def again(gateway, id, **params):
    return events_of(gateway.get(f"/v1/responses/{id}", params={"stream": "true"} | params, stream=True))


def test_it_is_queued_then_in_progress_then_completed(gateway):
    gateway.engine.hold()
    replies = [send(gateway, background=True) for _ in range(4)]
    first, *_, last = [ok(Response, reply) for reply in replies]
    assert replies[-1].headers["x-queue-position"] == "1"
    response_when(gateway, first["id"], "in_progress")
    assert response_when(gateway, last["id"], "queued")["output"] == []
    assert "not finished" in refused(send(gateway, previous_response_id=last["id"]), 400)["message"]
    gateway.engine.release()
    assert text_of(response_when(gateway, last["id"], "completed")) == HELLO
    respond(gateway, previous_response_id=last["id"])
    assert HELLO in gateway.engine.requests[-1].prompt


def test_refusal_comes_at_once(gateway):
    assert refused(send(gateway, "word " * 5000, background=True), 400)["code"] == "context_length_exceeded"


def test_client_that_leaves_resumes_the_stream_where_it_was(gateway, client):
    gateway.engine.reply = Reply(HELLO, reasoning="Let me think")
    gateway.engine.hold(after=5)
    with send(gateway, background=True, stream=True) as reply:
        start = list(takewhile(lambda event: event["type"] != "response.output_text.delta", events_of(reply)))
    id = start[0]["response"]["id"]
    resumed = again(gateway, id, starting_after=start[-1]["sequence_number"])
    start += islice(resumed, 1)
    gateway.engine.release()
    events = [*start, *resumed]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event["delta"] for event in events if event["type"].endswith("output_text.delta")) == HELLO
    assert events[-1]["response"] == response_when(gateway, id, "completed")
    assert list(again(gateway, id)) == events
    with client.responses.stream(response_id=id, starting_after=3) as stream:
        assert next(iter(stream)).sequence_number == 4
        assert stream.get_final_response().output_text == HELLO


def test_cancel_stops_the_engine_keeps_the_text_so_far_and_ends_the_stream(gateway, client):
    gateway.engine.hold(after=2)
    events = events_of(send(gateway, background=True, stream=True))
    id = next(events)["response"]["id"]
    next(event for event in events if event["type"] == "response.output_text.delta")
    cancelled = ok(Response, gateway.post(f"/v1/responses/{id}/cancel"))
    assert cancelled["status"] == client.responses.cancel(id).status == "cancelled"
    assert text_of(cancelled) in ("Hello", "Hello from")
    assert list(events)[-1]["code"] == "response_cancelled"
    wait_until(lambda: gateway.engine.cancelled == 1)


def test_deleting_a_running_response_stops_the_engine(gateway, client):
    gateway.engine.hold()
    id = respond(gateway, background=True)["id"]
    wait_until(lambda: gateway.engine.running)
    client.responses.delete(id)
    wait_until(lambda: gateway.engine.cancelled == 1)


def test_only_background_responses_are_cancelled_or_streamed_again(gateway):
    id = respond(gateway)["id"]
    refused(gateway.post(f"/v1/responses/{id}/cancel"), 400)
    refused(gateway.get(f"/v1/responses/{id}?stream=true"), 400)


def test_engine_fault_is_tried_again_unless_text_has_been_sent(gateway):
    gateway.engine.faults = ["500"] * 4  # more than the queue itself tries
    assert text_of(response_when(gateway, respond(gateway, background=True)["id"], "completed")) == HELLO
    gateway.engine.fault, gateway.engine.fault_after, gateway.engine.pace = "error", 1, 0.03
    *_, failed, error = events_of(send(gateway, background=True, stream=True))
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"] == response_when(gateway, failed["response"]["id"], "failed")


def test_later_attempt_keeps_to_no_store(gateway):
    gateway.engine.faults = ["500"] * 4
    body = {"model": "chat", "input": "Forget this", "temperature": 0}
    reply = gateway.post("/v1/responses", body | {"background": True}, headers={"cache-control": "no-store"})
    response_when(gateway, reply.json()["id"], "completed")
    assert gateway.post("/v1/responses", body).headers["x-cache"] == "miss"


def test_it_waits_longer_than_other_requests_may(start_gateway):
    gateway = start_gateway({"slots": 1}, limits={"max_wait_seconds": 0.2})
    gateway.engine.hold()
    ids = [respond(gateway, background=True)["id"] for _ in range(2)]
    assert refused(send(gateway), 503)["code"] == "queue_timeout"
    assert gateway.waiting() == 1
    gateway.engine.release()
    assert [text_of(response_when(gateway, id, "completed")) for id in ids] == [HELLO, HELLO]
