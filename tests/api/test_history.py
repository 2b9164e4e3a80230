"""A conversation goes on whatever its history holds, through the whole gateway."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import psutil
import pytest

from tests.backends.test_llama_cpp import TOOL_TEMPLATE
from tests.support.parts import llama_server, wait_until
from tests.support.pdfs import pdf, slow_page
from tests.support.shallow_model import SEEDED, shallow_gguf

ASK = {"role": "user", "content": "Open it"}
SHOWN = {
    "role": "user",
    "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}],
}
LATER = [SHOWN, {"role": "assistant", "content": "No"}, {"role": "user", "content": "Never mind"}]
PIXEL = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def after_reading(*blocks):
    call = {"type": "tool_use", "id": "t1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": blocks}
    messages = [ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"model": "chat", "max_tokens": 2, "messages": messages}


def document(data):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def test_an_agent_that_read_an_image_and_a_pdf_goes_on(gateway):
    body = after_reading(PIXEL, document(pdf("Rent is due")))
    assert gateway.post("/v1/messages", body).status_code == 200
    assert "[image omitted: the model cannot see it]Rent is due" in gateway.engine.requests[-1].prompt
    assert gateway.post("/v1/messages/count_tokens", body).json()["input_tokens"] > 0


def test_others_are_served_while_a_pdf_is_read(start_gateway):
    gateway = start_gateway()
    web = psutil.Process(gateway.webs[0].process.pid)

    def extractors():
        return [each for each in web.children(recursive=True) if "pdf_extractor" in " ".join(each.cmdline())]

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(gateway.post, "/v1/messages", after_reading(document(pdf(slow_page()))))
        wait_until(extractors)
        assert gateway.chat().status_code == 200
        assert not slow.done()
        extractors()[0].kill()
        assert slow.result().status_code == 200
    assert "[PDF omitted: " in gateway.engine.requests[-1].prompt


@pytest.mark.parametrize("kind", ["llama.cpp", "openai"])
def test_a_model_that_cannot_see_refuses_only_the_newest_image(start_gateway, kind):
    gateway = start_gateway({"kind": kind})
    refused = gateway.chat([SHOWN])
    assert (refused.status_code, "image" in refused.json()["error"]["message"]) == (400, True)
    assert gateway.chat(LATER).status_code == 200
    assert "[image omitted" in gateway.engine.requests[-1].prompt
    gateway.engine.vision = True  # only the generic engine is still offered images
    assert gateway.chat(LATER).status_code == 200
    assert ("<image>" in gateway.engine.requests[-1].prompt) == (kind == "openai")


@pytest.mark.parametrize("kind", ["llama.cpp", "openai"])
def test_real_engine_with_tools_takes_a_damaged_history(start_gateway, tmp_path, kind):
    (tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    call = {"id": "c1", "type": "function", "function": {"name": "run", "arguments": '{"path": "a.t'}}
    cut = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "Not JSON"}
    tools = [{"type": "function", "function": {"name": "run"}}]
    args = ["--chat-template-file", tmp_path / "tools.jinja", *SEEDED]
    with llama_server(tmp_path, slots=1, model=shallow_gguf(), args=args) as engine:
        gateway = start_gateway(engine, models={"chat": {"backends": [{"url": engine.url, "kind": kind}]}})
        for messages in ([ASK, cut, result], [ASK, cut, ASK], [ASK, cut], [result, ASK], LATER):
            response = gateway.chat(messages, tools=tools, max_tokens=2)
            assert response.status_code == 200, response.text


def test_message_start_has_the_real_engines_count_of_the_prompt(shallow_gateway):
    body = {"model": "chat", "max_tokens": 2, "messages": [ASK], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=shallow_gateway.url, api_key=shallow_gateway.new_key()) as sdk:
        for _ in ("generated", "from the cache"):
            start, *_, delta, _ = sdk.messages.create(**body, stream=True)
            whole = delta.usage.input_tokens + delta.usage.cache_read_input_tokens
            assert start.message.usage.input_tokens == whole > 0


def test_message_start_has_an_estimate_where_the_engine_cannot_count(start_gateway):
    gateway = start_gateway({"kind": "openai"})
    messages = [{"role": "user", "content": "Plain words here. " * 50}]
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key) as sdk:
        start, *_, delta, _ = sdk.messages.create(model="chat", max_tokens=2, messages=messages, stream=True)
    assert 0.5 < start.message.usage.input_tokens / delta.usage.input_tokens < 2
