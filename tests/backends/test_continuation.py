"""The real llama-server goes on with a reply that was cut short."""

import json

import pytest
from msgspec import structs

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.generation import Call, Message, Placement, Reasoning, Sampling, Text, Tool, Toolset, collect
from llm_server.prompt.continuation import continuation, without_repeated_space
from llm_server.prompt.tools import call_constraint
from tests.support.parts import llama_server

TOKENS = 14
GREEDY = {"max_tokens": TOKENS, "sampling": Sampling(temperature=0)}
CHAT = Call((Message.of("user", "List three colours, one on each line."),), **GREEDY)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def run(engine, call):
    return list(engine[0].generate(call, engine[1], Placement()))


def resumed(engine, call, raw):
    rest = continuation(call, raw)
    assert engine[0].continues(rest, engine[1])
    written = engine[0].count(rest, engine[1]) - engine[0].count(call, engine[1])
    rest = structs.replace(rest, max_tokens=call.max_tokens - written)
    return collect([*raw, *without_repeated_space(iter(run(engine, rest)), call, raw)])


def assert_every_cut_goes_on_as_uncut(engine, call, kind):
    run(engine, call)  # greedy text can differ between a cold slot and a warm one
    whole = run(engine, call)
    assert {type(event) for event in whole[:-2]} == {kind}
    for cut in range(2, len(whole) - 3, 3):
        result = resumed(engine, call, whole[:cut])
        assert result.choices == collect(whole).choices
        assert result.usage.prompt_tokens - result.usage.cached_tokens <= 2


@pytest.mark.parametrize("call", [CHAT, Call(prompt="1, 2, 3,", **GREEDY)], ids=["chat", "raw"])
def test_text_goes_on_as_if_uncut(real_llama, call):
    assert_every_cut_goes_on_as_uncut(discover(BackendConfig(real_llama.url)), call, Text)


def test_thinking_goes_on_as_if_uncut(tmp_path):
    (tmp_path / "thinking.jinja").write_text(THINKING)
    with llama_server(
        tmp_path, context=256, args=["--chat-template-file", tmp_path / "thinking.jinja"]
    ) as server:
        assert_every_cut_goes_on_as_uncut(discover(BackendConfig(server.url)), CHAT, Reasoning)


def test_answer_beside_described_tools_goes_on_and_closes_its_envelope(real_llama):
    constraint = call_constraint(Toolset((Tool("look"),)), None)
    call = Call((Message.of("user", "What is the capital of France?"),), constraint=constraint, **GREEDY)
    begun = [Text('{"final_answer": "'), Text("The capital of France is")]
    result = resumed(discover(BackendConfig(real_llama.url)), structs.replace(call, max_tokens=40), begun)
    assert json.loads(result.choices[0].text)["final_answer"].startswith("The capital of France is Paris")
    for unfit in ('{"tool_calls": [', '{"final_answer": "A\\', '{"final_answer": "A"'):
        assert continuation(call, [Text(unfit)]) is None


def test_engine_that_was_told_not_to_prefill_is_seen_not_to_continue(tmp_path):
    with llama_server(tmp_path, context=256, args=["--no-prefill-assistant"]) as server:
        backend, info = discover(BackendConfig(server.url))
        assert not backend.continues(continuation(CHAT, [Text("Red")]), info)
