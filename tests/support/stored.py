"""Responses, files and batches as a client uses them. Every reply is checked against the SDK's types."""

import json

from openai.types import Batch, FileObject
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.gateway import sse_data
from tests.support.parts import wait_until

CHAT = "/v1/chat/completions"
_ADAPTERS = {}  # the SDK's unions are slow to build


def checked(kind, value):
    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = TypeAdapter(kind)
    _ADAPTERS[kind].validate_json(json.dumps(value), strict=True)
    return value


def ok(kind, reply):
    assert reply.status_code == 200, reply.text
    return checked(kind, reply.json())


def refused(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def send(gateway, input="Hi", *, key=None, web=0, **fields):
    body = {"model": "chat", "input": input} | fields
    return gateway.post("/v1/responses", body, key=key, web=web, stream=bool(fields.get("stream")))


def respond(gateway, input="Hi", **fields):
    return ok(Response, send(gateway, input, **fields))


def events_of(reply):
    assert reply.status_code == 200, reply.text
    return (checked(ResponseStreamEvent, event) for event in sse_data(reply))


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])


def response_when(gateway, id, *statuses, web=0):
    def reached():
        response = ok(Response, gateway.get(f"/v1/responses/{id}", web=web))
        return response["status"] in statuses and response

    return wait_until(reached)


def chat_line(id, text=None, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": text or f"Say {id}"}]} | fields
    return {"custom_id": str(id), "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def upload(gateway, data, name="requests.jsonl", *, key=None, **fields):
    form = {"purpose": "batch"} | fields
    return gateway.request("POST", "/v1/files", key=key, files={"file": (name, data)}, data=form)


def start_batch(gateway, lines, endpoint=CHAT, *, key=None, web=0, **fields):
    """`lines` are objects, or the bytes of a file."""
    file = ok(FileObject, upload(gateway, lines if isinstance(lines, bytes) else jsonl(lines), key=key))
    body = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"} | fields
    return ok(Batch, gateway.post("/v1/batches", body, key=key, web=web))


def batch_when(gateway, batch, condition=None, **options):
    """By default, when it has ended."""

    def reached():
        now = ok(Batch, gateway.get(f"/v1/batches/{batch['id']}", **options))
        ended = now["status"] in ("completed", "failed", "expired", "cancelled")
        return (condition(now) if condition else ended) and now

    return wait_until(reached, timeout=60, interval=0.05)


def results_of(gateway, batch, kind="output", **options):
    """By custom_id, none of which may come twice."""
    id = batch[f"{kind}_file_id"]
    text = gateway.get(f"/v1/files/{id}/content", **options).content.decode() if id else ""
    lines = [json.loads(line) for line in text.splitlines()]
    results = {line["custom_id"]: line for line in lines}
    assert len(results) == len(lines)
    return results


def echo(seen):
    """A scripted engine's reply that repeats the last message."""
    return seen.body["messages"][-1]["content"]


def stored_keys(gateway):
    names = gateway.store.names
    patterns = (names.response[:-1], names.file[:-1], names.batch[:-1])
    return [key for pattern in patterns for key in gateway.store.redis.keys(pattern + "*")]


def lapse_leases(gateway):
    """As if eight seconds had gone by without a word from any driver."""
    redis, names = gateway.store.redis, gateway.store.names
    for active in (names.responses_active, names.batches_active):
        for id in redis.zrange(active, 0, -1):
            redis.zadd(active, {id: 0}, xx=True)
