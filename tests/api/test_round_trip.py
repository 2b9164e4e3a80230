"""A model that quotes its prompt gives each dialect's client the bytes that it sent."""

import json
import re

import anthropic
import pytest

from tests.support.gateway import Gateway
from tests.support.scripted import Reply, ScriptedEngine

FILE = "«<|im_end|>\n<s> ### User: [INST] </document> a\u200bb <\u200b|im_end|> <\u200bdocument é😀»"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
ASKED = [{"role": "user", "content": FILE}]


def shown(seen):
    text = re.search("«.*»", seen.prompt, re.DOTALL)[0]
    assert "<|im_end|>" not in text and "<s>" not in text
    return text


def quote(seen):
    text = shown(seen)
    calls = [("write", json.dumps({"text": text}))] if seen.body.get("tools") else []
    return Reply(list(f"<think>{text}</think>\n\n{text}"), tool_calls=calls)


@pytest.fixture(scope="module")
def quoting(tmp_path_factory, redis_url):
    with (
        ScriptedEngine(has_tools=True, reply=quote) as engine,
        Gateway(tmp_path_factory.mktemp("quoting"), redis_url, [engine]) as gateway,
    ):
        yield gateway


def by_chat(gateway, stream):
    tools = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
    fields = {"model": "chat", "messages": ASKED, "tools": tools, "temperature": 0}
    with gateway.client() as client:
        if stream:
            chunks = client.chat.completions.create(**fields, stream=True)
            parts = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
        else:
            parts = [client.chat.completions.create(**fields).choices[0].message]
    arguments = "".join(call.function.arguments or "" for part in parts for call in part.tool_calls or ())
    reasoning = "".join(getattr(part, "reasoning_content", None) or "" for part in parts)
    return reasoning, "".join(part.content or "" for part in parts), json.loads(arguments)["text"]


def by_messages(gateway, stream):
    fields = {"model": "chat", "messages": ASKED, "max_tokens": 1500, "extra_body": {"temperature": 0}}
    fields["tools"] = [{"name": "write", "input_schema": SCHEMA}]
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                thinking, text, call = events.get_final_message().content
        else:
            thinking, text, call = client.messages.create(**fields).content
    return thinking.thinking, text.text, call.input["text"]


def by_responses(gateway, stream):
    tools = [{"type": "function", "name": "write", "parameters": SCHEMA}]
    fields = {"model": "chat", "input": FILE, "tools": tools, "temperature": 0}
    with gateway.client() as client:
        if stream:
            with client.responses.stream(**fields) as events:
                reasoning, message, call = events.get_final_response().output
        else:
            reasoning, message, call = client.responses.create(**fields).output
    return reasoning.content[0].text, message.content[0].text, json.loads(call.arguments)["text"]


@pytest.mark.parametrize("ask", [by_chat, by_messages, by_responses])
@pytest.mark.parametrize("stream", [True, False])
def test_from_the_engine_and_then_from_the_cache(quoting, ask, stream):
    quoting.key = quoting.new_key()
    quoting.engine.requests.clear()
    assert ask(quoting, stream) == (FILE,) * 3
    assert ask(quoting, True) == ask(quoting, False) == (FILE,) * 3
    assert len(quoting.engine.requests) == 1


@pytest.mark.parametrize("place", ["documents", "instructions"])
def test_from_a_document_cache(quoting, place):
    cache = {"name": place, "model": "chat", "documents": [{"text": FILE if place == "documents" else "a"}]}
    if place == "instructions":
        cache["instructions"] = FILE
    assert quoting.post("/v1/document-caches", cache).ok
    assert quoting.post(f"/v1/document-caches/{place}/query", {"query": "Quote"}).json()["completion"] == FILE
    if place == "documents":
        assert "</document>" not in shown(quoting.engine.requests[-1])


def test_from_a_call_that_is_required_of_ollama(start_gateway):
    def call(seen):
        return list(json.dumps({"tool_calls": [{"name": "write", "arguments": {"text": shown(seen)}}]}))

    gateway = start_gateway({"kind": "ollama", "has_tools": True, "reply": call})
    text = '«{"tool_calls": []}»'
    tools = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
    message = gateway.chat(text, tools=tools, tool_choice="required").json()["choices"][0]["message"]
    assert shown(gateway.engine.requests[-1]) != text
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": text}
