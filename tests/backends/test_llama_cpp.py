"""What is particular to llama-server, on the real one."""

import json
import os
import urllib.request

import pytest
from msgspec.structs import replace

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import (
    Call,
    Constraint,
    Finish,
    Message,
    Placement,
    Sampling,
    Tool,
    ToolCall,
    Toolset,
    collect,
)
from tests.support.parts import llama_server, wait_until

GREEDY = Sampling(temperature=0)
FOX = Call(prompt="The quick brown fox jumps over the", max_tokens=1, sampling=GREEDY)
TOOL_TEMPLATE = """{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("System must be first") }}{% endif -%}
<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Engine:
    def __init__(self, server):
        self.server = server
        self.backend, self.info = discover(BackendConfig(server.url))

    def run(self, call, slot=0, reuse=True):
        return collect(self.backend.generate(call, self.info, Placement(slot, reuse)))

    def slots(self):
        with urllib.request.urlopen(f"{self.server.url}/slots") as answer:
            return json.load(answer)


@pytest.fixture(scope="module")
def llama(real_llama):
    return Engine(real_llama)


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    """The starter model with tools in a strict template, a begin-of-text token, and no embeddings."""
    folder = tmp_path_factory.mktemp("variant")
    (folder / "tools.jinja").write_text(TOOL_TEMPLATE)
    args = ["--chat-template-file", folder / "tools.jinja"]
    args += ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
    with llama_server(folder, slots=1, context=512, args=args) as server:
        yield Engine(server)


def test_probe_finds_every_control_token_that_the_file_declares(llama, real_ollama):
    _, declared = discover(
        BackendConfig(real_ollama.url, context=512)
    )  # Ollama gives the file's token types.
    assert {"<|im_start|>", "<repo_name>"} < set(llama.info.control_tokens) == set(declared.control_tokens)


def test_probe_finds_what_is_switched_on_and_harms_no_slot(llama, variant):
    assert (llama.info.slots, llama.info.saves_state, llama.info.embeds, llama.info.has_tools) == (
        2,
        True,
        True,
        False,
    )
    assert (variant.info.slots, variant.info.embeds, variant.info.has_tools) == (1, False, True)
    assert llama.info.state_format != variant.info.state_format
    llama.run(FOX)
    assert Engine(llama.server).run(FOX).usage.cached_tokens == 6


def test_call_runs_in_its_slot_and_reuses_only_what_it_may(llama):
    llama.backend.erase_slot(1)
    llama.run(FOX, slot=0)
    cached = [llama.run(FOX, *place).usage.cached_tokens for place in ((1, True), (1, True), (1, False))]
    assert cached == [0, 6, 0]


def test_state_is_restored_into_another_slot_and_a_missing_one_is_the_engines_fault(llama):
    llama.run(FOX, slot=0)
    saved = llama.backend.save_state(0, "fox.bin")
    assert (saved.tokens, saved.bytes) == (7, (llama.server.state_dir / "fox.bin").stat().st_size)
    llama.backend.erase_slot(1)
    assert llama.backend.restore_state(1, "fox.bin") == 7
    assert llama.run(FOX, slot=1).usage.cached_tokens == 6
    with pytest.raises(EngineError) as raised:
        llama.backend.restore_state(1, "none.bin")
    assert not raised.value.down


def test_abandoned_call_frees_its_slot(llama):
    events = llama.backend.generate(
        replace(FOX, max_tokens=500, sampling=Sampling(ignore_eos=True)), llama.info, Placement()
    )
    next(events)
    assert llama.backend.check(llama.info)
    events.close()
    wait_until(lambda: not llama.slots()[0]["is_processing"])
    assert llama.backend.save_state(0, "left.bin").tokens < 400


def test_trailing_assistant_messages_are_continued_and_not_repeated(llama):
    said = (
        Message.of("user", "Count"),
        Message.of("assistant", "Here:"),
        Message.of("assistant", "1, 2, 3,"),
    )
    call = Call(said, max_tokens=2, sampling=GREEDY)
    assert llama.backend.render(call, llama.info).endswith("assistant\nHere:\n\n1, 2, 3,")
    assert llama.run(call).choices[0].text == " 4"


def test_stop_string_in_a_chat_is_named_with_exact_usage(llama):
    call = Call((Message.of("user", "Hi"),), stop=("!",), sampling=GREEDY)
    llama.run(call)
    result = llama.run(call)
    size = llama.backend.count(call, llama.info)
    assert (result.choices[0].text, result.choices[0].stop) == ("Hello", "!")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.usage.cached_tokens) == (
        size,
        2,
        size - 1,
    )


def test_every_sampler_reaches_the_engine_under_its_own_name(llama):
    given = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.25, "typical_p": 0.5, "top_n_sigma": 2}
    given |= {"seed": 9, "presence_penalty": 0.5, "frequency_penalty": 0.25, "repeat_last_n": 11}
    given |= {
        "ignore_eos": True,
        "mirostat": 2,
        "mirostat_tau": 3,
        "mirostat_eta": 0.5,
        "dynatemp_range": 0.25,
    }
    given |= {"dynatemp_exponent": 2, "xtc_probability": 0.5, "xtc_threshold": 0.25, "dry_multiplier": 0.5}
    given |= {"dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 12}
    sampling = Sampling(repetition_penalty=1.5, logit_bias={28: 100}, dry_sequence_breakers=(";",), **given)
    assert llama.run(replace(FOX, sampling=sampling)).choices[0].text == ","
    assert llama.slots()[0]["params"].items() >= (given | {"repeat_penalty": 1.5}).items()


def test_empty_prompt_is_the_requests_fault(llama):
    with pytest.raises(GatewayError, match="empty"):
        llama.run(replace(FOX, prompt=""))


def test_input_past_the_batch_size_is_embedded_in_pieces(llama):
    short, _ = llama.backend.embed("a", llama.info, Placement())
    vector, usage = llama.backend.embed("a " * 100, llama.info, Placement())
    assert len(vector) == len(short)
    assert usage.prompt_tokens == 101


def test_engine_sees_exactly_one_begin_of_text_token(llama, variant):
    chat = Call((Message.of("system", "a"), Message.of("user", "Hi")), max_tokens=1)
    for call in (replace(FOX, prompt="<|im_start|>Hi"), chat):
        used = variant.run(call).usage.prompt_tokens
        assert used == variant.backend.count(call, variant.info) == llama.backend.count(call, llama.info)
    assert variant.run(replace(FOX, prompt="Hi")).usage.prompt_tokens == 2


def test_named_tool_is_called_by_the_engines_own_support(variant):
    form = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    toolset = Toolset((Tool("other"), Tool("lamp", parameters=form)), "required", named="lamp")
    # The engine allows text before a required call, and the small model needs an example to leave it out.
    example = Message("assistant", tool_calls=(ToolCall("c", "lamp", '{"on": true}'),))
    ask = Message.of("user", "Lamp on")
    call = Call((ask, example, ask, example, ask), max_tokens=40, sampling=GREEDY, toolset=toolset)
    events = list(variant.backend.generate(call, variant.info, Placement()))
    (made,) = collect(events).choices[0].tool_calls
    assert (made.name, list(json.loads(made.arguments))) == ("lamp", ["on"])
    assert events[-2] == Finish("tool_calls")
    assert variant.backend.count(call, variant.info) == events[-1].usage.prompt_tokens


def test_other_weights_in_the_same_file_are_noticed_once_they_are_loaded(scripted, tmp_path):
    weights = tmp_path / "model.gguf"
    weights.write_bytes(b"one")
    engine, backend, info = scripted(weights=str(tmp_path / "model"))
    weights.write_bytes(b"two")
    os.utime(weights, (1, 1))
    assert backend.check(info)
    engine.stop()
    engine.start()
    assert not backend.check(info)
    assert backend.probe().fingerprint != info.fingerprint


def test_restart_with_other_flags_is_noticed_and_keeps_the_fingerprint(scripted, tmp_path):
    engine, backend, info = scripted(config={"slots": 8, "context": 1000})
    assert (info.slots, info.context, info.saves_state) == (2, 1000, False)
    engine.stop()
    engine.state_dir = tmp_path
    engine.start()
    assert not backend.check(info)
    again = backend.probe()
    assert again == replace(info, saves_state=True) and backend.check(again)


def test_killed_engine_cuts_the_stream_is_down_and_comes_back_as_the_same_model(variant):
    endless = replace(FOX, max_tokens=500, sampling=Sampling(ignore_eos=True))
    events = variant.backend.generate(endless, variant.info, Placement())
    next(events)
    variant.server.kill()
    try:
        with pytest.raises(EngineError, match="broke off"):
            list(events)
        with pytest.raises(EngineError) as raised:
            variant.backend.check(variant.info)
        assert raised.value.down
    finally:
        variant.server.start()
    assert not variant.backend.check(variant.info)
    assert variant.backend.probe() == variant.info


def test_late_system_message_becomes_the_users_only_where_the_template_needs_it(llama, variant):
    turns = [("system", "A"), ("user", "B"), ("assistant", "C"), ("system", "D"), ("user", "E")]
    call = Call(tuple([Message.of(*turn) for turn in turns]), max_tokens=1)
    assert "<|im_start|>system\nD<|im_end|>" in llama.backend.render(call, llama.info)
    assert "<|im_start|>user\nD\n\nE<|im_end|>" in variant.backend.render(call, variant.info)
    assert variant.run(call).usage.prompt_tokens == variant.backend.count(call, variant.info)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(xtc_probability=1, xtc_threshold=0, top_k=0, min_p=0, top_p=1),
        Sampling(dry_multiplier=1, dry_base=64, dry_allowed_length=0),
    ],
)
def test_sampler_at_its_extreme_does_not_end_an_engine_that_has_a_grammar(llama, sampling):
    call = Call(prompt="7" * 24, max_tokens=6, sampling=sampling, constraint=Constraint("regex", "7787"))
    assert llama.run(call).choices[0].text == "7787"


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "string", "pattern": "unanchored"}, "unanchored"),
        ({"type": "string", "minLength": 5, "maxLength": 1}, "minLength"),
        ({"type": "array", "items": True, "minItems": 5, "maxItems": 1}, "minItems"),
        ({"anyOf": [True, {"$ref": "#"}, {"type": "any", "description": "Whatever"}]}, "Whatever"),
    ],
)
def test_tool_schema_that_the_engine_cannot_convert_is_still_shown(variant, schema, shown):
    tool = Tool("f", parameters={"type": "object", "properties": {"x": schema}})
    call = Call((Message.of("user", "Hi"),), toolset=Toolset((tool,)))
    assert shown in variant.backend.render(call, variant.info)
