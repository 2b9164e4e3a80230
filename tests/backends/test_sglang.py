"""What is particular to SGLang, on its scripted twin."""

from llm_server.constraints import to_gbnf
from llm_server.generation import Call, Constraint, Message, Placement, Sampling

USER = Message.of("user", "Hi")


def sent(engine, backend, info, call, salt=""):
    list(backend.generate(call, info, Placement(salt=salt)))
    return engine.requests[-1]


def test_slots_tools_and_control_tokens_are_found_without_generating(scripted):
    engine, backend, info = scripted("sglang", slots=24, context=1000, has_tools=True)
    assert (info.kind, info.slots, info.context, info.counts) == ("sglang", 24, 1000, True)
    assert (info.has_tools, info.has_images, info.embeds) == (True, False, False)
    assert info.control_tokens == ("<|im_end|>", "<|im_start|>")
    assert backend.check(info) and not engine.requests and "/health" not in engine.paths


def test_base_model_has_no_template_and_still_counts(scripted):
    _, _, info = scripted("sglang", has_template=False)
    assert (info.has_template, info.counts) == (False, True)


def test_prefill_is_continued_and_counted_as_it_is_sent(scripted):
    engine, backend, info = scripted("sglang")
    for parts in (("Once upon",), ("Once", " upon")):
        call = Call((USER, Message("assistant", parts)))
        seen = sent(engine, backend, info, call)
        assert seen.prompt.endswith(f"<|im_start|>assistant\n{call.messages[-1].text}")
        assert (backend.count(call, info), backend.render(call, info)) == (len(seen.tokens), seen.prompt)


def test_accounts_do_not_share_a_prefix(scripted):
    engine, backend, info = scripted("sglang", slots=1)
    cached = [bool(sent(engine, backend, info, Call((USER,)), salt).cached) for salt in "aab"]
    assert cached == [False, True, False]


def test_samplers_and_patterns_are_sent_in_its_ranges(scripted):
    engine, backend, info = scripted("sglang")
    sampling = Sampling(top_k=40, min_tokens=9)
    call = Call(prompt="a", max_tokens=3, sampling=sampling, constraint=Constraint("regex", "yes|no"))
    body = sent(engine, backend, info, call).body
    assert (body["top_k"], body["min_tokens"], body["ebnf"]) == (40, 3, to_gbnf(call.constraint))
    assert sent(engine, backend, info, Call(prompt="a", sampling=Sampling(top_p=0))).body["top_k"] == 1
    lacking = backend.lacking(Call(prompt="a", sampling=Sampling(repetition_penalty=3)))
    assert [each.param for each in lacking] == ["repetition_penalty"]
