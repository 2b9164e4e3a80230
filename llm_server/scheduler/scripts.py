"""The scheduler's Lua scripts, and the values that they share with Python."""

from typing import TypeVar

import msgspec

from llm_server.generation import Done, Usage
from llm_server.scheduler import failures
from llm_server.scheduler.job import BATCH_PRIORITY
from llm_server.store.scripts import Script

T = TypeVar("T")

# The kinds of message to a web process. The first letter of a message says which it is.
EVENTS = "e"
BUNDLE = "b"  # the EVENTS of several requests
LAST_EVENTS = "z"
LOG_AND_LAST_EVENTS = "l"  # a whole reply: an EventLog, a space, and the events that follow that log
FAILURE = "x"
STORED = "p"  # too large to publish: the rest names the key that holds it
# Redis drops a subscriber that is sent too much at once, so a larger message is STORED.
MOST_MESSAGE_BYTES = 262_144

_CONSTANTS = {
    "EVENTS": EVENTS,
    "BUNDLE": BUNDLE,
    "LAST_EVENTS": LAST_EVENTS,
    "LOG_AND_LAST_EVENTS": LOG_AND_LAST_EVENTS,
    "FAILURE": FAILURE,
    "STORED": STORED,
    "MOST_MESSAGE_BYTES": MOST_MESSAGE_BYTES,
    "DONE_EVENT": msgspec.json.encode([Done(Usage())]).decode().replace("0", "%d"),
    "BATCH_PRIORITY": BATCH_PRIORITY,
    "CLIENT_LEFT": failures.CLIENT_LEFT,
    "EVICTED": failures.EVICTED,
    "JOB_LOST": failures.JOB_LOST,
    "NO_BACKEND": failures.NO_BACKEND,
    "MODEL_LOADED": failures.MODEL_LOADED,
    "NO_ROOM": failures.NO_ROOM,
    "NOT_LOADED": failures.NOT_LOADED,
    "QUEUE_TIMEOUT": failures.QUEUE_TIMEOUT,
    "STILL_LOADING": failures.STILL_LOADING,
    "WEB_LOST": failures.WEB_LOST,
    "WORKER_LOST": failures.WORKER_LOST,
}


def script(name: str, result: type[T]) -> Script[T]:
    return Script(f"scheduler/lua/{name}.lua", result, _CONSTANTS)
