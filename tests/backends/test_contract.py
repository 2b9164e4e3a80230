"""What every adapter promises, on each real and scripted engine, or on the one of `make test-engine`."""

import json
import re
import struct
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from llm_server.backends import connect, discover
from llm_server.config import BackendConfig
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import (
    Call,
    Constraint,
    Done,
    Finish,
    Message,
    Placement,
    Sampling,
    Text,
    Work,
    collect,
)
from tests.support.engine_check import given_engine
from tests.support.scripted import ScriptedEngine

GREEDY = Sampling(temperature=0, repetition_penalty=1)
COUNTING = Call(prompt="1, 2, 3,", max_tokens=6, sampling=GREEDY)
REAL = ["real llama.cpp", "real openai", "real ollama"]
SCRIPTED = [f"scripted {kind}" for kind in ("llama.cpp", "openai", "vllm", "sglang", "lightllm", "ollama")]
GIVEN = given_engine()


@pytest.fixture(scope="module", params=["given"] if GIVEN else REAL + SCRIPTED)
def engine(request):
    """`.known` is whether the model is the starter or a script, so that its very tokens can be expected."""
    origin, _, kind = request.param.partition(" ")
    with ScriptedEngine(kind=kind or "openai", context=512, reply=list(" 4, 5, 6, 7, 8")) as fake:
        if origin == "given":
            config = BackendConfig(**GIVEN)
        elif origin == "scripted":
            config = BackendConfig(f"{fake.url}/v1/", context=512 if kind == "openai" else None)
        elif kind == "ollama":
            config = BackendConfig(request.getfixturevalue("real_ollama").url)
        else:
            url = request.getfixturevalue("real_llama").url
            config = BackendConfig(f"{url}/v1", kind="openai" if kind == "openai" else "auto")
        _, info = discover(config)
        backend = connect(config, info.kind)  # as in a process that has the info but never probed

        def run(call):
            refusal = backend.refusal(Work((call,)), info)
            if refusal and GIVEN:
                pytest.skip(refusal.message)
            assert refusal is None
            assert backend.lacking(call, strict=True) == []
            return list(backend.generate(call, info, Placement()))

        def chat(text, **fields):
            call = Call((Message.of("user", text),)) if info.has_template else Call(prompt=text)
            effort = (
                "none" if GIVEN and call.messages and info.kind in ("llama.cpp", "vllm", "ollama") else ""
            )
            return replace(call, sampling=GREEDY, reasoning_effort=effort, **fields)

        yield SimpleNamespace(
            backend=backend, info=info, kind=kind or info.kind, known=not GIVEN, fake=fake, run=run, chat=chat
        )


def text_of(events):
    return collect(events).choices[0].text


def refused(engine, work):
    """The refusal of work that this kind of engine cannot do. `make test-engine` reports it as such."""
    refusal = engine.backend.refusal(work, engine.info)
    assert refusal.status == 400
    if GIVEN:
        pytest.skip(refusal.message)
    return refusal


def assert_counts_on(engine, text, expected):
    """Another model's tokens may be longer, so that it counts further within the same limit."""
    assert text == expected if engine.known else text.startswith(expected)


def test_kind_and_context_are_found_by_asking(engine):
    if engine.known:
        assert (engine.info.kind, engine.info.context) == (engine.kind, 512)
    assert engine.backend.probe() == engine.info
    assert engine.backend.check(engine.info)
    assert not engine.backend.check(replace(engine.info, fingerprint="other", model="other"))


def test_raw_prompt_is_continued_up_to_its_limit(engine):
    *pieces, finish, done = engine.run(COUNTING)
    assert all(isinstance(piece, Text) for piece in pieces)
    assert_counts_on(engine, text_of(pieces), " 4, 5,")
    assert finish == Finish("length")
    assert (done.usage.prompt_tokens > 4, done.usage.completion_tokens) == (True, 6)


def test_chat_needs_no_limit(engine):
    *pieces, finish, done = engine.run(engine.chat("Hi", stop=("!", ",", ".")))
    assert text_of(pieces)
    assert (finish.reason, type(done)) == ("stop", Done)


def test_raw_reply_with_no_limit_is_not_cut_at_sixteen_tokens(engine, monkeypatch):
    monkeypatch.setattr(engine.fake, "reply", list(" 4, 5, 6, 7, 8, 9, 10, 11"))
    assert text_of(engine.run(replace(COUNTING, max_tokens=None, stop=("10",)))) == " 4, 5, 6, 7, 8, 9, "


def test_stop_string_is_left_out_and_named_where_the_engine_can_tell(engine):
    named = "" if engine.kind in ("openai", "ollama") else ", 5"
    events = engine.run(replace(COUNTING, stop=("zz", ", 5")))
    assert (text_of(events), events[-2].reason) == (" 4", "stop")
    assert events[-2].stop in ([named] if engine.known else ["", ", 5"])


def test_usage_is_the_whole_prompt_even_when_most_of_it_is_reused(engine):
    call = engine.chat("What is the capital of France?", max_tokens=1)
    first, second = (engine.run(call)[-1].usage for _ in range(2))
    assert first.prompt_tokens == second.prompt_tokens > 6
    whole = first.prompt_tokens - 1
    if engine.known:
        reused = {"ollama": 0, "lightllm": 0}
        assert second.cached_tokens == reused.get(engine.kind, whole)
    assert second.cached_tokens <= first.prompt_tokens
    if engine.info.counts:
        assert engine.backend.count(call, engine.info) == first.prompt_tokens


def test_template_adds_no_more_than_is_declared(engine):
    used = engine.run(engine.chat("a", max_tokens=1))[-1].usage.prompt_tokens
    assert used <= engine.info.template_tokens + 1


def test_prompt_past_the_context_is_refused_and_never_trimmed(engine):
    text = "word " * (engine.info.context + 188)
    for call in (engine.chat(text, max_tokens=2), Call(prompt=text, max_tokens=2)):
        with pytest.raises(GatewayError) as raised:
            engine.run(call)
        assert (raised.value.status, raised.value.code) == (400, CONTEXT_EXCEEDED)


def test_logprobs_cover_each_token_with_as_many_alternatives_as_asked(engine):
    for alternatives in (0,) if engine.kind == "lightllm" else (0, 2):
        for call in (COUNTING, engine.chat("Hi")):
            choice = collect(engine.run(replace(call, max_tokens=2, logprobs=alternatives))).choices[0]
            assert "".join(entry.token for entry in choice.logprobs) == choice.text
            assert [len(entry.top) for entry in choice.logprobs] == [alternatives] * 2
            assert all(
                entry.logprob <= 0 and bytes(entry.utf8) == entry.token.encode() for entry in choice.logprobs
            )


def test_token_ids_are_taken_as_they_are_or_refused(engine):
    call = Call(prompt=(1000, 2000, 3000), max_tokens=1)
    if engine.kind == "ollama":
        assert refused(engine, Work((call,))).param == "prompt"
    else:
        assert engine.run(call)[-1].usage.prompt_tokens == 3


def test_samplers_that_are_switched_off_need_no_support(engine):
    off = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1, "top_n_sigma": -1, "repetition_penalty": 1}
    off |= {"logit_bias": {}, "ignore_eos": False, "min_tokens": 0, "mirostat": 0, "mirostat_tau": 5}
    off |= {"xtc_probability": 0, "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": ()}
    sampling = Sampling(temperature=0, seed=-1, **off)
    assert_counts_on(engine, text_of(engine.run(replace(COUNTING, max_tokens=2, sampling=sampling))), " 4")


def test_schema_shapes_the_reply(engine, monkeypatch):
    monkeypatch.setattr(engine.fake, "reply", '{"n": "yes"}')
    schema = {"type": "object", "properties": {"n": {"enum": ["yes", "no"]}}, "required": ["n"]}
    constraint = Constraint("json", json.dumps(schema | {"additionalProperties": False}))
    events = engine.run(engine.chat("Hi", max_tokens=40, constraint=constraint))
    assert json.loads(text_of(events)) in ({"n": "yes"}, {"n": "no"})
    assert all("yes" in str(seen.body) for seen in engine.fake.requests[-1:])


def test_pattern_shapes_the_reply_or_is_refused(engine, monkeypatch):
    monkeypatch.setattr(engine.fake, "reply", " 12-你")
    call = engine.chat("Hi", max_tokens=20, constraint=Constraint("regex", r" \d{2}-[你好]"))
    if engine.kind in ("openai", "ollama"):
        assert refused(engine, Work((call,))).param == "structured_outputs"
    else:
        assert re.fullmatch(call.constraint.source, text_of(engine.run(call)))


def test_embedding_is_a_unit_vector_that_depends_on_the_text_or_is_refused(engine):
    if not engine.info.embeds:
        assert refused(engine, Work((COUNTING,), task="embed")).param == "model"
        return
    (cat, usage), (dog, _) = (
        engine.backend.embed(text, engine.info, Placement()) for text in ("a cat", "a dog")
    )
    assert sum(x * x for x in struct.unpack(f"<{len(cat) // 4}f", cat)) == pytest.approx(1, abs=1e-3)
    assert cat != dog
    assert usage.prompt_tokens in ([2] if engine.known else range(2, 6))  # it may add tokens of its own


def test_engine_serves_the_next_call_after_one_is_abandoned(engine):
    events = engine.backend.generate(replace(COUNTING, max_tokens=400), engine.info, Placement())
    next(events)
    events.close()
    assert_counts_on(engine, text_of(engine.run(replace(COUNTING, max_tokens=2))), " 4")
