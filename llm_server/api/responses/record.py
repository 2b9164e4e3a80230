"""The response object without its output: the settings that it echoes, and its status."""

import time
from typing import Any

import msgspec
from msgspec import structs

from llm_server.api.responses.request import ResponseBody
from llm_server.api.responses.tools import ResponseToolChoice, ToolJson
from llm_server.generation import Request

Record = dict[str, Any]

# Open Responses requires each of these, and allows null only in the last. They are the API's defaults.
_DEFAULTS: Record = {
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "truncation": "auto",
    "max_tool_calls": None,
}
_SCHEMA_DEFAULTS: Record = {"name": "output", "description": "", "strict": False}

decode_record = msgspec.json.Decoder(Record).decode


def record_of(body: ResponseBody, id: str, request: Request, tools: list[ToolJson], stored: bool) -> Record:
    form, choice = body.format, body.tool_choice
    if isinstance(choice, ResponseToolChoice) and choice.type == "allowed_tools":
        choice = ResponseToolChoice(choice.type, mode=choice.mode or "auto", tools=choice.tools or ())
    record = {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "background": body.background,
        "store": stored,
        "previous_response_id": body.previous_response_id or None,
        "instructions": body.instructions or None,
        "max_output_tokens": request.max_tokens,
        "max_tool_calls": body.max_tool_calls,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "top_logprobs": body.top_logprobs,
        "text": {"format": structs.asdict(form) if form.type == "json_schema" else {"type": form.type}},
        "reasoning": {"effort": request.reasoning_effort or None, "summary": None},
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": body.truncation,
        "metadata": body.metadata or {},
        "user": body.user or None,
        "safety_identifier": body.safety_identifier or None,
        "prompt_cache_key": body.prompt_cache_key or None,
        "service_tier": "default",
    }
    return _with_defaults(record | unfinished("queued"))


def unfinished(status: str) -> Record:
    return {"status": status, "completed_at": None, "error": None, "incomplete_details": None, "usage": None}


def _with_defaults(record: Record) -> Record:
    if (form := record["text"]["format"])["type"] == "json_schema":
        _fill(form, _SCHEMA_DEFAULTS)
    _fill(record, _DEFAULTS)
    return record


def _fill(fields: Record, defaults: Record) -> None:
    for name, default in defaults.items():
        if fields.get(name) in (None, ""):
            fields[name] = default
