"""What `transformers serve`, or another OpenAI-compatible server, would silently ignore is refused."""

import pytest

from llm_server.errors import CONTEXT_EXCEEDED
from llm_server.generation import (
    Call,
    Constraint,
    Message,
    Placement,
    Sampling,
    Tool,
    Toolset,
    Work,
    collect,
)
from tests.support.wire import refusal

HI = (Message.of("user", "Hi"),)


def reply(backend, info, call):
    return collect(backend.generate(call, info, Placement()))


@pytest.mark.parametrize(
    ("call", "param"),
    [
        (Call(HI, logprobs=0), "logprobs"),
        (Call((*HI, Message.of("assistant", "I")), continues=True), "continue_final_message"),
        (Call(HI, constraint=Constraint("json", "{}")), "response_format"),
        (Call(HI, constraint=Constraint("regex", "a")), "structured_outputs"),
        (Call(HI, toolset=Toolset((Tool("add"),), "required")), "tool_choice"),
        (Call(prompt=(1, 2)), "prompt"),
    ],
)
def test_promise_that_it_would_ignore_is_refused(scripted, call, param):
    _, backend, info = scripted("transformers")
    error = backend.refusal(Work((call,)), info)
    assert (info.kind, error.status, error.param) == ("transformers", 400, param)


def test_preferences_that_it_would_ignore_are_named(scripted):
    call = Call(HI, sampling=Sampling(top_k=3, presence_penalty=1, top_p=0.5), reasoning_effort="low")
    lacking = scripted("transformers")[1].lacking(call)
    assert {each.param for each in lacking} == {"top_k", "presence_penalty", "reasoning_effort"}


def test_tools_that_may_not_be_called_are_not_shown(scripted):
    engine, backend, info = scripted("transformers")
    reply(backend, info, Call(HI, toolset=Toolset((Tool("add"),), "none")))
    assert "tools" not in engine.requests[-1].body


def test_stop_string_is_taken_out_and_the_usage_is_the_engines(scripted):
    _, backend, info = scripted("transformers", reply="one two three")
    result = reply(backend, info, Call(prompt="a b c", stop=("two",)))
    assert (result.choices[0].text, result.choices[0].stop) == ("one ", "two")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (3, 2)


def test_its_words_for_a_long_prompt_are_understood(scripted):
    _, backend, info = scripted("transformers", context=4)
    assert refusal(reply, backend=backend, info=info, call=Call(prompt="a b c d e")).code == CONTEXT_EXCEEDED


def test_unknown_server_that_sends_no_logprobs_is_refused_before_any_text(scripted):
    _, backend, info = scripted("transformers", config={"kind": "openai"})
    events = backend.generate(Call(HI, logprobs=0), info, Placement())
    error = refusal(lambda: next(events))
    assert (error.status, error.param) == (400, "logprobs")
