"""What one release stored, as a text file that later releases are tested against.

    python -m tests.support.snapshot    # writes tests/snapshots/VERSION.json

Run it for each release that changes a stored format, and list that in tests/test_snapshots.py. Never change
the file of a published release. Its API keys open nothing but the snapshot itself.
"""

import json
import threading
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.gateway import Gateway
from tests.support.parts import redis_server
from tests.support.scripted import Reply, ScriptedEngine
from tests.support.serving import llm_server
from tests.support.stored import batch_when, chat_line, respond, response_when, start_batch

FOLDER = Path(__file__).parents[1] / "snapshots"
SETTINGS = {"tiers": {"staff": {}}, "storage": {"usage_days": 10**6}}

_TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def load(gateway, snapshot):
    """Put a snapshot in a gateway's Redis and files_dir, with its deadlines as far off as they were then."""
    passed = int(time.time()) - snapshot["written"]
    for name, text in snapshot["files"].items():
        path = gateway.config.server.files_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_bytes(text))
    with gateway.store.redis.pipeline() as pipe:
        for name, stored in snapshot["redis"].items():
            key, ((kind, value),) = gateway.config.server.redis_prefix + name, stored.items()
            if name == f"batch:{snapshot['ids'].get('unfinished batch')}":
                record = json.loads(value["record"])
                value = value | {"record": json.dumps(record | {"expires_at": record["expires_at"] + passed})}
            if kind == "string":
                pipe.set(key, _bytes(value))
            elif kind == "hash":
                pipe.hset(key, mapping={field: _bytes(text) for field, text in value.items()})
            elif kind == "zset":
                shift = passed * 1000 if name.endswith("-expiry") else 0
                pipe.zadd(key, {_bytes(member): score + shift for member, score in value.items()})
            else:
                {"list": pipe.rpush, "set": pipe.sadd}[kind](key, *map(_bytes, value))
        pipe.execute()


def reading(gateway, key, path):
    reply = gateway.get(path, key=key)
    assert reply.status_code == 200, f"{path}: {reply.text}"
    return reply.json() if "json" in reply.headers["content-type"] else reply.content.decode()


def command(gateway, *words):
    return llm_server(*words, "--config", gateway.file).stdout


def _record(gateway):
    command(gateway, "keys", "purge", "tester")
    keys = {"admin": command(gateway, "keys", "create", "ops", "--admin").strip()}
    for label, asked in {
        "user": {"name": "Zoë", "tier": "staff", "models": ["chat"], "expires_in_days": 36_500},
        "expired": {"name": "Zoë", "expires_in_days": 1e-9},
        "read-only": {"name": "ops", "role": "read-only"},
        "busy": {"name": "bob"},
    }.items():
        keys[label] = gateway.post("/admin/api/keys", asked, key=keys["admin"]).json()["secret"]
    first_day = datetime.now(UTC).date()
    gateway.key = keys["user"]
    ids, paths = _store_each_kind(gateway)
    period = f"from={first_day}&to={datetime.now(UTC).date()}"
    readings = {
        "user": {path: reading(gateway, keys["user"], path) for path in paths},
        "read-only": {
            path: reading(gateway, keys["read-only"], path)
            for path in (f"/admin/api/usage?{period}", "/admin/api/log")
        },
    }
    totals = reading(gateway, keys["admin"], "/admin/api/stats")["totals"]
    counts = {name: count for name, count in totals.items() if isinstance(count, int)}
    listed = json.loads(command(gateway, "keys", "list", "--json"))
    # Before the unfinished work, so that the figures are those that were just read.
    figures = _dump(gateway, "usage", "totals")
    gateway.key = keys["busy"]
    ids |= _leave_unfinished(gateway)
    folder = gateway.config.server.files_path
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {
        "written": int(time.time()),
        "keys": keys,
        "ids": ids,
        "redis": _dump(gateway, "key", "account", "audit", "document", "response", "file", "batch") | figures,
        "files": {name: _text(path.read_bytes()) for name, path in files.items() if path.is_file()},
        "keys list": listed,
        "totals": counts,
        "readings": readings,
    }


def _store_each_kind(gateway):
    """Returns ids by label, and the paths that show all of it."""
    engine, caches = gateway.engine, "/v1/document-caches"
    documents = [{"id": "leave", "text": "Staff get 25 days. 假期", "metadata": {"year": 2026}}]
    cache = {
        "name": "handbook",
        "instructions": "Be brief.",
        "filters": {"year": 2026},
        "documents": documents,
    }
    assert gateway.post(caches, cache).ok

    engine.reply = Reply(reasoning="Look it up.", tool_calls=[("weather", '{"city": "Tromsø"}')])
    first = respond(gateway, "Is it cold in Tromsø?", tools=[_TOOL], metadata={"topic": "weather"})
    engine.reply = "Yes, it is."
    result = {
        "type": "function_call_output",
        "call_id": first["output"][-1]["call_id"],
        "output": "Minus nine",
    }
    second = respond(gateway, [result], tools=[_TOOL], previous_response_id=first["id"])
    background = response_when(gateway, respond(gateway, "And now?", background=True)["id"], "completed")

    lines = [chat_line("good"), chat_line("bad", temperature=-1)]
    batch = batch_when(gateway, start_batch(gateway, lines, metadata={"run": "nightly"}))
    ids = {"chained": second["id"], "background": background["id"], "input": batch["input_file_id"]}
    return ids, [
        *(caches, f"{caches}/handbook", f"{caches}/handbook/export"),
        *(f"/v1/responses/{each['id']}{part}" for each in (first, second) for part in ("", "/input_items")),
        *("/v1/files", "/v1/batches"),
        *(f"/v1/files/{batch[f'{kind}_file_id']}/content" for kind in ("input", "output", "error")),
    ]


def _leave_unfinished(gateway):
    """Kill the gateway with one line of a batch answered, and a background response waiting."""
    answers, killed = iter(["Before."]), threading.Event()
    gateway.engine.reply = lambda _: next(answers, None) or (killed.wait(60) and "Never seen.")
    batch = start_batch(gateway, [chat_line("one"), chat_line("two")])
    batch_when(gateway, batch, lambda now: now["request_counts"]["completed"])
    response = respond(gateway, "Still there?", background=True)
    for part in gateway.webs + gateway.workers:
        part.kill()
    killed.set()
    return {"unfinished batch": batch["id"], "unfinished response": response["id"]}


def _dump(gateway, *starts):
    redis, prefix = gateway.store.redis, gateway.config.server.redis_prefix
    readers = {
        "string": lambda key: _text(redis.get(key)),
        "hash": lambda key: {_text(field): _text(value) for field, value in redis.hgetall(key).items()},
        "zset": lambda key: {_text(each): score for each, score in redis.zrange(key, 0, -1, withscores=True)},
        "list": lambda key: [*map(_text, redis.lrange(key, 0, -1))],
        "set": lambda key: sorted(map(_text, redis.smembers(key))),
    }
    keys = sorted(key.decode() for start in starts for key in redis.keys(f"{prefix}{start}*"))
    kinds = {key: redis.type(key).decode() for key in keys}
    return {key.removeprefix(prefix): {kind: readers[kind](key)} for key, kind in kinds.items()}


def _text(data):
    return data.decode(errors="surrogateescape")


def _bytes(text):
    return text.encode(errors="surrogateescape")


def write(name, record, settings):
    """Save what `record` gives for a new gateway. A sample that exists is not replaced."""
    path = FOLDER / f"{name}.json"
    if path.exists():
        raise SystemExit(f"{path} exists, and later releases are tested against it as it is.")
    with (
        TemporaryDirectory() as folder,
        redis_server(Path(folder, "redis")) as server,
        ScriptedEngine(slots=1, has_tools=True) as engine,
        Gateway(folder, server.url, [engine], **settings) as gateway,
    ):
        path.write_text(json.dumps(record(gateway), indent=1) + "\n")


if __name__ == "__main__":
    write(version("llm-server"), _record, SETTINGS)
