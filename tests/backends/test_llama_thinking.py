"""Thinking before a constrained answer, on a real llama-server that is given a template which thinks."""

import json
import random

import pytest
import requests

from llm_server.backends import discover
from llm_server.backends.llama_thinking import ThinkingTags, after_thinking
from llm_server.config import BackendConfig
from llm_server.constraints import to_gbnf, verify
from llm_server.errors import GatewayError
from llm_server.generation import Constraint, Placement, Sampling, Tool, Toolset, collect
from llm_server.prompt.reply import read_reply
from tests.prompt.conversations import prepared, user
from tests.support.parts import llama_server

TEMPLATE = r"""
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\nEND\n\n' }}{% endif %}
  {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\n\nEND\n\n' }}
  {%- else %}{{ 'OPENING' }}{% endif %}
{%- endif %}
"""
# The starter model never learnt to think. So the tags are two of its spare tokens, and biases make it write.
OPEN, CLOSE = "<issue_start>", "<issue_closed>"
BIASES = {OPEN: 90, " maybe": 70, CLOSE: 50}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
YES_OR_NO = Constraint("choice", '["yes", "no"]')


class Engine:
    def __init__(self, url):
        self.url = url
        self.backend, self.info = discover(BackendConfig(url))

    def token(self, text):
        (token,) = requests.post(f"{self.url}/tokenize", json={"content": text}, timeout=30).json()["tokens"]
        return token

    def answer(self, **fields):
        bias = {self.token(text): bias for text, bias in BIASES.items()}
        sampling = Sampling(temperature=0, logit_bias=bias, repetition_penalty=50)
        work = prepared([user("Hi")], engines=[self.info], sampling=sampling, max_tokens=40, **fields).work
        events = self.backend.generate(work.calls[0], self.info, Placement())
        return collect(read_reply(events, work.calls[0], work)).choices[0]


@pytest.fixture(scope="module", params=["", OPEN + r"\n"], ids=["model opens", "prompt opens"])
def real(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    template = folder / "template.jinja"
    template.write_text(
        TEMPLATE.replace("OPENING", request.param).replace("<think>", OPEN).replace("END", CLOSE)
    )
    with llama_server(folder, slots=1, context=512, args=["--chat-template-file", template]) as server:
        engine = Engine(server.url)
        yield engine
        engine.backend.close()


@pytest.mark.parametrize(
    ("constraint", "effort"), [(Constraint("json", json.dumps(SCHEMA)), "high"), (YES_OR_NO, "")]
)
def test_model_thinks_and_then_answers_in_the_form(real, constraint, effort):
    choice = real.answer(constraint=constraint, reasoning_effort=effort)
    assert "maybe" in choice.reasoning
    assert choice.finish == "stop"
    verify(constraint, choice.text)


def test_model_thinks_before_a_described_tool(real):
    choice = real.answer(toolset=Toolset((Tool("now"),), "required", parallel=False))
    assert "maybe" in choice.reasoning
    assert [call.name for call in choice.tool_calls] == ["now"]


def test_model_that_is_told_not_to_think_answers_at_once(real):
    choice = real.answer(constraint=YES_OR_NO, reasoning_effort="none")
    assert (choice.reasoning, choice.text in ("yes", "no")) == ("", True)


def allows(grammar, text):
    try:
        verify(Constraint("grammar", grammar), text)
    except GatewayError as error:
        assert error.code == "constraint_violated"
        return False
    return True


@pytest.mark.parametrize("closing", ["</think>", "aab", "[/T]"])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_grammar_ends_the_thinking_at_the_first_closing_tag(opening, closing):
    nested = to_gbnf(Constraint("grammar", 'root ::= "(" root ")" | "root"'))
    grammar = after_thinking(nested, ThinkingTags(opening, f"{closing}\n"))
    assert allows(grammar, "(root)") == bool(opening)
    assert not allows(grammar, f"{opening}{closing}\n(root")
    rng = random.Random(0)
    for _ in range(60):
        thought = "".join(rng.choices([*closing, closing[:-1], closing, "\n", "é"], k=rng.randint(0, 6)))
        ends_there = (thought + closing).find(closing) == len(thought)
        assert allows(grammar, f"{opening}{thought}{closing}\n(root)") == ends_there
