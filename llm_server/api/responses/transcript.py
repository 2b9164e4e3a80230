"""A reply's events as a response's items, and as the numbered events of its stream.

The same events always give the same numbers, which is what lets any process resume a stream.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.json import encode

from llm_server.api.failures import openai_shape
from llm_server.api.openai.replies import logprobs_of
from llm_server.api.responses.builtin_tools import BUILTIN_CALLS
from llm_server.api.responses.items import Item, item_id
from llm_server.api.responses.record import Record, unfinished
from llm_server.api.responses.tools import CUSTOM_FIELD, callable_tools
from llm_server.errors import GatewayError
from llm_server.generation import Done, Event, Finish, Logprob, Reasoning, Text, ToolCallPart, Usage

# By item type: the prefix of its events' names, and the field that its deltas add up to.
_STREAMS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_FAILURES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # clients know only a few codes


class _OpenItem(Struct):
    """An item that is being written."""

    item: Item
    index: int
    place: dict[str, Any]  # item_id, output_index and content_index, as its events carry them
    pieces: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)


class Transcript:
    def __init__(self, record: Record, after: float = -1) -> None:
        """Only events numbered above `after` are written out."""
        self.record = record
        self.output: list[Item] = []
        self.usage = Usage()
        self._after = after
        self._number = -1
        self._frames: list[bytes] = []
        self._text_item: _OpenItem | None = None
        self._calls: dict[int, _OpenItem] = {}
        self._cut_short = ""  # why, if it was

    @property
    def response(self) -> Record:
        return self.record | {"output": self.output}

    def frames(self) -> bytes:
        """What has been written since the last call."""
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def write_status(self, name: str, status: str) -> None:
        self._write(f"response.{name}", {"response": self.record | unfinished(status) | {"output": []}})

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Text):
                if event.text or event.logprobs:
                    self._append_delta(self._open_text_item("message"), event.text, event.logprobs)
            elif isinstance(event, Reasoning):
                self._append_delta(self._open_text_item("reasoning"), event.text)
            elif isinstance(event, ToolCallPart):
                self._call(event)
            elif isinstance(event, Finish):
                self._cut_short = _INCOMPLETE.get(event.reason, "")
            elif isinstance(event, Done):
                self.usage = event.usage

    def add_whole(self, item: Item) -> None:
        """An item that has no deltas."""
        for stage in ("added", "done"):
            self._write(f"response.output_item.{stage}", {"output_index": len(self.output), "item": item})
        self.output.append(item)

    def complete(self) -> None:
        self.close("incomplete" if self._cut_short else "completed")
        self.record["usage"] = usage_of(self.usage)
        if self._cut_short:
            self.record["incomplete_details"] = {"reason": self._cut_short}
        else:
            self.record["completed_at"] = int(time.time())

    def fail(self, error: GatewayError) -> None:
        self.close("failed")
        failure = {"code": _FAILURES.get(error.status, "server_error"), "message": error.message}
        self.record |= unfinished("failed") | {"error": failure}

    def close(self, status: str) -> None:
        """Set the response's status, and end its open items to match."""
        if status == "completed" and all(item["type"] == "reasoning" for item in self.output):
            self._open_text_item("message")
        for each in filter(None, [*self._calls.values(), self._text_item]):
            whole = status == "completed" or (status == "incomplete" and each.index < len(self.output) - 1)
            self._end(each, "completed" if whole else "incomplete")
        self._text_item, self._calls = None, {}
        self.record = self.record | {"status": status}

    def write_final_events(self, error: GatewayError | None = None) -> None:
        """A failure also writes an `error` event: to clients, a stream that just ends looks like success."""
        status = self.record["status"]
        if status == "cancelled":
            return self.interrupt(GatewayError(400, "response_cancelled", "The response was cancelled."))
        self._write(f"response.{status}", {"response": self.response})
        if failure := self.record["error"]:
            self.interrupt(error or GatewayError(500, failure["code"], failure["message"]))
        return None

    def interrupt(self, error: GatewayError) -> None:
        fields = {"code": error.code, "message": error.message, "param": error.param}
        self._write("error", fields | openai_shape(error))

    def _open_text_item(self, kind: str) -> _OpenItem:
        if self._text_item is None or self._text_item.item["type"] != kind:
            fields: Item = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._text_item = self._begin(kind, fields | {"content": []})
            self._text_item.place["content_index"] = 0
            self._write(
                "response.content_part.added", self._text_item.place | {"part": _part(self._text_item, "")}
            )
        return self._text_item

    def _call(self, part: ToolCallPart) -> None:
        if part.index not in self._calls:
            known = (each for each in callable_tools(self.record["tools"]) if each[0] == part.name)
            _, namespace, tool = next(known, ("", "", {"type": "function", "name": part.name}))
            kind = "custom_tool_call" if tool["type"] == "custom" else f"{tool['type']}_call"
            if builtin := BUILTIN_CALLS.get(kind):
                fields = {"call_id": part.id} | builtin.call_fields("{}")
            else:
                fields = {"call_id": part.id, "name": tool["name"], _STREAMS[kind][1]: ""}
            self._calls[part.index] = self._begin(
                kind, fields | {"namespace": namespace} if namespace else fields
            )
        call = self._calls[part.index]
        if call.item["type"] != "function_call":
            call.pieces.append(part.arguments)  # its fields are known only once its JSON is whole
        elif part.arguments:
            self._append_delta(call, part.arguments)

    def _begin(self, kind: str, fields: Item) -> _OpenItem:
        if self._text_item:
            self._end(self._text_item, "completed")
            self._text_item = None
        index = len(self.output)
        item = {"id": item_id(kind, self.record["id"], index), "type": kind, "status": "in_progress"} | fields
        self.output.append(item)
        self._write("response.output_item.added", {"output_index": index, "item": item})
        return _OpenItem(item, index, {"item_id": item["id"], "output_index": index})

    def _append_delta(self, open: _OpenItem, delta: str, logprobs: Iterable[Logprob] = ()) -> None:
        kind, fields = open.item["type"], {**open.place, "delta": delta}
        open.pieces.append(delta)
        if kind == "message":
            fields["logprobs"] = logprobs_of(logprobs)
            open.logprobs += fields["logprobs"]
        self._write(f"response.{_STREAMS[kind][0]}.delta", fields)

    def _end(self, open: _OpenItem, status: str) -> None:
        item, text = open.item, "".join(open.pieces)
        if builtin := BUILTIN_CALLS.get(item["type"]):
            item |= builtin.call_fields(text)
            status = status if status == "completed" else builtin.unfinished
        else:
            self._end_text(open, text)
        item["status"] = status
        self._write("response.output_item.done", {"output_index": open.index, "item": item})

    def _end_text(self, open: _OpenItem, text: str) -> None:
        item = open.item
        stream, whole = _STREAMS[item["type"]]
        if item["type"] == "custom_tool_call":
            with suppress(msgspec.DecodeError, KeyError):
                text = msgspec.json.decode(text, type=dict[str, str])[CUSTOM_FIELD]
            self._append_delta(open, text)
        fields = {**open.place, whole: text}
        if item["type"] == "message":
            fields["logprobs"] = open.logprobs
        elif item["type"] == "function_call":
            fields["name"] = item["name"]
        self._write(f"response.{stream}.done", fields)
        if "content" in item:
            item["content"] = [_part(open, text)]
            self._write("response.content_part.done", open.place | {"part": item["content"][0]})
        else:
            item[whole] = text

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        self._number += 1
        if self._number > self._after:
            data = encode({"type": name, "sequence_number": self._number, **fields})
            self._frames.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))


def usage_of(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},  # engines do not count them apart
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _part(open: _OpenItem, text: str) -> Item:
    if open.item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": open.logprobs}
