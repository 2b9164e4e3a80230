"""What each engine is sent, and what is refused, for features that the starter model lacks."""

import json

import pytest

from llm_server.backends.openai_reply import UsageCounter, read_chunks
from llm_server.config import ModelConfig
from llm_server.errors import EngineError
from llm_server.generation import (
    Call,
    Constraint,
    Done,
    Finish,
    Image,
    Message,
    Placement,
    Sampling,
    Tool,
    ToolCall,
    ToolCallPart,
    Toolset,
    Usage,
    Work,
    collect,
)
from llm_server.pipeline.catalog import Engine, Model
from tests.support.scripted import Reply
from tests.support.wire import refusal

CHATTING = ["llama.cpp", "openai", "vllm", "ollama"]
HI = (Message.of("user", "Hi"),)
TOOLS = Toolset((Tool("add"), Tool("sub")))
PICTURE = (Message("user", ("What is it?", Image("data:image/png;base64,AAAA"))),)
OBJECT = Constraint("json", '{"type": "object"}')


def sent(engine, backend, info, call, salt=""):
    assert backend.refusal(Work((call,)), info) is None and not backend.lacking(call)
    list(backend.generate(call, info, Placement(salt=salt)))
    return engine.requests[-1].body


@pytest.mark.parametrize("kind", CHATTING)
def test_reasoning_and_parallel_calls_come_through_and_go_back(scripted, kind):
    reply = Reply("So", reasoning="Let me see", tool_calls=[("add", '{"a":1}'), ("sub", '{"b":2}')])
    engine, backend, info = scripted(kind, has_tools=True, reply=reply)
    events = list(backend.generate(Call(HI, toolset=TOOLS), info, Placement()))
    choice = collect(events).choices[0]
    assert (choice.reasoning, choice.text, choice.finish) == ("Let me see", "So", "tool_calls")
    assert [(made.name, made.arguments) for made in choice.tool_calls] == reply.tool_calls
    assert [
        event.index for event in events if isinstance(event, ToolCallPart) and (event.id or event.name)
    ] == [0, 1]
    history = (
        Message("assistant", reasoning="Hm", tool_calls=(ToolCall("c1", "add", '{"a": 1}'),)),
        Message("tool", ("2",), tool_call_id="c1"),
    )
    body = sent(engine, backend, info, Call(HI + history, toolset=TOOLS))
    _, called, result = body["messages"]
    assert "Hm" in called.values() and called["tool_calls"][0]["function"]["name"] == "add"
    assert (result["tool_call_id"], len(body["tools"])) == ("c1", 2)


@pytest.mark.parametrize("kind", CHATTING)
def test_image_is_passed_on(scripted, kind):
    message = sent(*scripted(kind, vision=True), Call(PICTURE))["messages"][0]
    assert message.get("images") == ["AAAA"] or message["content"][1]["image_url"]["url"].endswith("AAAA")


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "lightllm", "ollama"])
def test_prompt_gets_exactly_one_begin_of_text_token(scripted, kind):
    engine, backend, info = scripted(kind, adds_bos=True)
    for prompt in ("<s>Hi", "Hi"):
        sent(engine, backend, info, Call(prompt=prompt))
        assert engine.detokenize(engine.requests[-1].tokens) == "<s>Hi"


@pytest.mark.parametrize(
    ("kind", "call", "expected"),
    [
        (
            "llama.cpp",
            Call(HI, reasoning_effort="none"),
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("openai", Call(HI, reasoning_effort="low"), {"reasoning_effort": "low", "model": "scripted"}),
        (
            "openai",
            Call(HI, toolset=Toolset(TOOLS.tools, "required", parallel=False)),
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            "vllm",
            Call(HI, toolset=Toolset(TOOLS.tools, "required", "sub")),
            {"tool_choice": {"type": "function", "function": {"name": "sub"}}},
        ),
        ("vllm", Call(HI, sampling=Sampling(top_k=3, min_tokens=2)), {"top_k": 3, "min_tokens": 2}),
        (
            "vllm",
            Call(HI, reasoning_effort="low", template_kwargs={"thinking": True}),
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
        ),
        ("openai", Call(HI, sampling=Sampling(top_k=0, min_p=0.1)), {"top_k": None, "min_p": 0.1}),
        ("vllm", Call(HI, constraint=OBJECT), {"structured_outputs": {"json": {"type": "object"}}}),
        (
            "vllm",
            Call(HI, constraint=Constraint("choice", '["a"]')),
            {"structured_outputs": {"choice": ["a"]}},
        ),
        ("vllm", Call((*HI, Message.of("assistant", "I"))), {"continue_final_message": True}),
        ("ollama", Call(HI, reasoning_effort="xhigh"), {"think": "high", "truncate": False, "shift": False}),
        (
            "ollama",
            Call(HI, stop=("x",)),
            {"options": {"num_ctx": 2048, "num_predict": 2048, "stop": ["x", "<|im_end|>"]}},
        ),
    ],
)
def test_field_is_sent_in_the_engines_own_form(scripted, kind, call, expected):
    body = sent(*scripted(kind, has_tools=True), call)
    assert {name: body.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "call", "param"),
    [
        ("llama.cpp", Call(HI, sampling=Sampling(min_tokens=2)), "min_tokens"),
        ("llama.cpp", Call(PICTURE), "messages"),
        ("llama.cpp", Call(HI, sampling=Sampling(ignore_eos=True), constraint=OBJECT), "ignore_eos"),
        ("llama.cpp", Call(HI, sampling=Sampling(dry_multiplier=5), toolset=TOOLS), "dry_multiplier"),
        (
            "llama.cpp",
            Call(HI, sampling=Sampling(repetition_penalty=1e-300), constraint=OBJECT),
            "repetition_penalty",
        ),
        ("llama.cpp", Call(HI, toolset=TOOLS, constraint=OBJECT), "response_format"),
        ("openai", Call(HI, sampling=Sampling(top_k=5)), "top_k"),
        ("llama.cpp", Call(HI, sampling=Sampling(samplers=("xtc",)), constraint=OBJECT), "samplers"),
        ("ollama", Call(HI, template_kwargs={"a": 1}), "chat_template_kwargs.a"),
        ("openai", Call(HI, logprobs=21), "logprobs"),
        ("openai", Call(prompt="a", constraint=OBJECT), "response_format"),
        ("vllm", Call(PICTURE), "messages"),
        ("vllm", Call(HI, sampling=Sampling(repetition_penalty=1.1, repeat_last_n=8)), "repeat_last_n"),
        ("vllm", Call(HI, toolset=TOOLS, constraint=OBJECT), "response_format"),
        ("lightllm", Call(HI), "messages"),
        ("lightllm", Call(prompt="a", sampling=Sampling(seed=1)), "seed"),
        ("lightllm", Call(prompt="a", sampling=Sampling(presence_penalty=-1)), "presence_penalty"),
        ("lightllm", Call(prompt="a", logprobs=1), "logprobs"),
        ("lightllm", Call(prompt="a", constraint=Constraint("regex", "你" * 700)), "structured_outputs"),
        ("ollama", Call(HI, sampling=Sampling(logit_bias={1: 2})), "logit_bias"),
        ("ollama", Call(HI, sampling=Sampling(mirostat=2)), "mirostat"),
    ],
)
def test_what_an_engine_cannot_honour_is_named(scripted, kind, call, param):
    _, backend, info = scripted(kind, has_tools=True)
    model = Model("m", ModelConfig(strict_fields=True), None, (Engine("e", backend, info),), [], None)
    error = refusal(model.unfit_for, work=Work((call, Call(prompt="a"))))
    assert (error.status, error.param) == (400, param)


@pytest.mark.parametrize(("kind", "of"), [("string", "Length"), ("array", "Items")])
def test_ollama_is_never_sent_a_minimum_count_above_its_maximum(scripted, kind, of):
    _, backend, info = scripted("ollama")
    schema = {"properties": {"optional": {"type": kind, f"min{of}": 5, f"max{of}": 2}}}
    error = backend.refusal(Work((Call(HI, constraint=Constraint("json", json.dumps(schema))),)), info)
    assert (error.status, error.param) == (400, "response_format")
    assert f"'min{of}' above its 'max{of}'" in error.message


def test_vllm_keeps_prefixes_apart_by_salt(scripted):
    engine, backend, info = scripted("vllm", slots=1)
    for salt in ("ann", "ann", "bob"):
        sent(engine, backend, info, Call(HI), salt)
    assert [seen.cached > 0 for seen in engine.requests] == [False, True, False]


def test_vllm_is_asked_what_its_model_can_do_without_generating(scripted):
    engine, backend, info = scripted("vllm", has_tools=True, vision=True, embeds=False)
    assert (info.has_tools, info.has_images, info.embeds, engine.requests) == (True, True, False, [])
    assert backend.render(Call(HI), info) == engine.render({"messages": [{"role": "user", "content": "Hi"}]})
    assert not scripted("vllm")[2].has_tools
    assert not scripted("vllm", has_template=False)[2].has_template


def test_lightllm_samples_and_gets_a_limit_that_fits(scripted):
    call = Call(prompt="a b c", max_tokens=999, sampling=Sampling(top_k=0, min_tokens=500))
    parameters = sent(*scripted("lightllm", context=100), call)["parameters"]
    assert parameters == {"do_sample": True, "top_k": -1, "max_new_tokens": 97, "min_new_tokens": 97}


def test_guessed_settings_are_reported_to_the_operator(scripted):
    _, backend, info = scripted("openai")
    assert (info.slots, info.context, sorted(backend.assumptions)) == (1, 4096, ["context", "slots"])
    _, backend, info = scripted("openai", config={"slots": 4, "context": 9000, "model": "unlisted"})
    assert (info.slots, info.context, info.model, backend.assumptions) == (4, 9000, "unlisted", {})


def chunks(*choices, end=(b"[DONE]",)):
    payloads = [json.dumps({"choices": [choice]}).encode() for choice in choices]
    return list(read_chunks(UsageCounter(Call(prompt="12345678")), iter([*payloads, *end])))


def test_calls_are_renumbered_for_a_server_that_repeats_ids_and_indices():
    def piece(call_id, arguments):
        return {
            "delta": {
                "tool_calls": [{"index": 0, "id": call_id, "function": {"name": "f", "arguments": arguments}}]
            }
        }

    *parts, finish, _ = chunks(piece("a", "{"), piece("a", "}"), piece("b", "{}"), {"finish_reason": "stop"})
    assert parts == [ToolCallPart(0, "{", "a", "f"), ToolCallPart(0, "}"), ToolCallPart(1, "{}", "b", "f")]
    assert finish == Finish("tool_calls")


def test_reply_with_no_usage_is_estimated_and_one_with_no_end_is_not_finished():
    last = {"text": "a", "finish_reason": "stop"}
    assert chunks(last)[-1] == Done(Usage(3, 1))
    assert len(chunks(last, end=())) == len(chunks({"text": "a"})) == 1
    with pytest.raises(EngineError, match="broke off"):
        chunks({"text": "", "finish_reason": "abort"})


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
@pytest.mark.parametrize(("drops", "roles"), [(False, ["user", "system"]), (True, ["user"])])
def test_system_message_that_the_template_would_drop_becomes_the_users(scripted, kind, drops, roles):
    engine, backend, info = scripted(kind)
    if drops:
        whole = engine.render
        engine.render = lambda body: whole(
            body | {"messages": [each for each in body["messages"] if each["role"] != "system"]}
        )
    body = sent(engine, backend, info, Call((*HI, Message.of("system", "Be brief."))))
    assert [message["role"] for message in body["messages"]] == roles
    assert body["messages"][-1]["content"].endswith("Be brief.")
