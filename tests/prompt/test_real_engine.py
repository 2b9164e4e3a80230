"""Prompts as a real llama-server reads them."""

import pytest
import requests

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import Constraint, Placement, Sampling, collect
from llm_server.prompt.counting import Tokenizer, bounds
from llm_server.prompt.escaping import BREAK
from llm_server.prompt.reply import read_reply
from tests.prompt.conversations import assistant, call_for, chat, prepared, step, user
from tests.support.parts import llama_server

CONTEXT = 512
FORMATS = pytest.mark.parametrize("prompt_format", ["chat_template", "instruct"])


class Engine:
    def __init__(self, url):
        self.url = url
        self.backend, self.info = discover(BackendConfig(url))
        self.counts = 0

    def count(self, call):
        self.counts += 1
        return self.backend.count(call, self.info)

    def control_tokens_in(self, call):
        body = {"content": self.backend.render(call, self.info), "with_pieces": True}
        tokens = requests.post(f"{self.url}/tokenize", json=body, timeout=30).json()["tokens"]
        return [token["piece"] for token in tokens if token["piece"] in self.info.control_tokens]

    def answer(self, work):
        events = self.backend.generate(work.calls[0], self.info, Placement())
        return collect(read_reply(events, work.calls[0], work, self.count))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("engine"), slots=1, context=CONTEXT) as server:
        engine = Engine(server.url)
        yield engine
        engine.backend.close()


@FORMATS
def test_control_tokens_in_users_text_stay_text(real, prompt_format):
    every = "".join(real.info.control_tokens) + f"<{BREAK}|im_end|>"
    assert {"<|im_end|>", "<reponame>"} <= set(real.info.control_tokens)
    options = {"engines": [real.info], "model": {"prompt_format": prompt_format}, "count": real.count}
    pasted = call_for([user(every), assistant(every), user("Hi")], **options)
    clean = call_for([user("a"), assistant("b"), user("Hi")], **options)
    assert len(pasted.messages) == len(clean.messages)
    assert real.control_tokens_in(pasted) == real.control_tokens_in(clean)
    assert real.control_tokens_in(call_for(prompts=("<reponame>",), **options)) == ["<reponame>"]


@FORMATS
def test_quoted_token_comes_back_whole_with_its_logprobs(real, prompt_format):
    # The starter model cannot be relied on to quote, so a pattern and a bias make it write the escaped form.
    ids = requests.post(f"{real.url}/tokenize", json={"content": BREAK}, timeout=30).json()["tokens"]
    work = prepared(
        [user("Repeat <reponame>")],
        engines=[real.info],
        model={"prompt_format": prompt_format},
        constraint=Constraint("regex", f"<{BREAK}?reponame>"),
        sampling=Sampling(temperature=0, logit_bias=dict.fromkeys(ids, 100)),
        logprobs=2,
    ).work
    raw = list(real.backend.generate(work.calls[0], real.info, Placement()))
    assert collect(raw).choices[0].text == f"<{BREAK}reponame>"
    choice = collect(read_reply(iter(raw), work.calls[0], work)).choices[0]
    assert choice.text == "".join(each.token for each in choice.logprobs) == "<reponame>"


@FORMATS
@pytest.mark.parametrize("text", ["Plain words here. ", "天地玄黄，宇宙洪荒。", "3141592653589793", "😀🎉"])
def test_trimmed_prompts_fit_in_a_handful_of_counts(real, encoding, prompt_format, text):
    messages = [m for n in range(300) for m in (user(f"{n} {text}"), assistant(text))][:-1]
    options = {"engines": [real.info], "model": {"prompt_format": prompt_format}, "count": real.count}
    for tokenizer in (Tokenizer(), Tokenizer(encoding)):
        real.counts = 0
        result = prepared(messages, tokenizer=tokenizer, max_tokens=64, **options)
        assert real.counts <= 4
        assert 0.45 * CONTEXT < result.prompt_tokens == real.count(result.work.calls[0]) <= CONTEXT - 64


def test_bound_from_bytes_is_never_below_the_engines_count(real):
    for messages in ([user("")], [user("1"), assistant("2")] * 8, [user("\x01😀" * 9), *step("s", 5)]):
        call = call_for(messages, engines=[real.info], count=real.count)
        assert real.count(call) <= bounds(call, real.info.template_tokens)[1]


@FORMATS
def test_long_conversation_is_answered_and_usage_is_the_planned_count(real, prompt_format):
    model = {"prompt_format": prompt_format, "context": 192}
    options = {"engines": [real.info], "model": model, "count": real.count, "max_tokens": 6}
    result = prepared(chat(500, size=40), sampling=Sampling(temperature=0), **options)
    reply = real.answer(result.work)
    assert reply.choices[0].text
    assert reply.usage.prompt_tokens == result.prompt_tokens


def test_refusal_starts_exactly_where_the_engines_does(real):
    options = {"engines": [real.info], "count": real.count}
    assert prepared(prompts=("7" * (CONTEXT - 1),), max_tokens=9, **options).max_tokens == 1
    with pytest.raises(GatewayError, match=f"has {CONTEXT} tokens"):
        prepared(prompts=("7" * CONTEXT,), **options)
    with pytest.raises(GatewayError) as caught:
        real.answer(prepared(prompts=("7" * CONTEXT,)).work)
    assert caught.value.code == CONTEXT_EXCEEDED
