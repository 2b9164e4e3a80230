import pytest

from llm_server.config import CacheConfig, ModelConfig
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import Constraint, Done, Finish, Image, Message, Request, Text, Usage, collect
from llm_server.prompt.prepare import whole_call
from llm_server.prompt.reply import read_reply
from llm_server.prompt.tools import describe_tools
from tests.prompt.conversations import (
    WEATHER,
    Count,
    assistant,
    call_for,
    chat,
    engine,
    prepared,
    step,
    system,
    user,
)

HELLO = [user("Hello")]
STRICT = [engine(stops_at_context=False)]


def error_of(*args, **options):
    with pytest.raises(GatewayError) as caught:
        prepared(*args, **options)
    assert caught.value.status == 400
    return caught.value


def test_instruct_format():
    messages = [system("Use French."), user("Hi"), assistant("Salut"), user("Bye")]
    call = call_for(messages, model={"prompt_format": "instruct", "system_prompt": "Be kind."})
    assert call.messages == ()
    assert call.prompt == (
        "### INSTRUCTION: Be kind.\n\n### INSTRUCTION: Use French.\n\n### USER: Hi\n\n"
        "### ASSISTANT: Salut\n\n### USER: Bye\n\n### RESPONSE: "
    )


@pytest.mark.parametrize("prompt_format", ["chat_template", "instruct"])
def test_empty_last_reply_is_left_out(prompt_format):
    model = {"prompt_format": prompt_format}
    assert call_for([*HELLO, assistant("")], model=model) == call_for(HELLO, model=model)


def test_instruct_continues_a_last_reply_only_if_asked():
    messages, model = [*HELLO, assistant("It is")], {"prompt_format": "instruct"}
    assert call_for(messages, model=model).prompt.endswith("### ASSISTANT: It is\n\n### RESPONSE: ")
    work = prepared(messages, model=model, continues=True).work
    assert work.calls[0].prompt.endswith("### USER: Hello\n\n### RESPONSE: It is")
    events = iter([Text(" late.\n\n### USER: Oh"), Finish("stop"), Done(Usage())])
    assert collect(read_reply(events, work.calls[0], work)).choices[0].text == " late."


def test_auto_is_instruct_unless_every_engine_has_a_template():
    assert call_for(HELLO).messages == tuple(HELLO)
    work = prepared(HELLO, engines=[engine(), engine(has_template=False)]).work
    assert work.instruct
    assert work.calls[0].prompt == "### INSTRUCTION: \n\n### USER: Hello\n\n### RESPONSE: "


def test_chat_template_on_an_engine_without_one_names_the_setting():
    options = {"model": {"prompt_format": "chat_template"}, "engines": [engine(has_template=False)]}
    assert "prompt_format" in error_of(HELLO, **options).message
    assert call_for(prompts=("Once",), **options).prompt == "Once"


def test_image_in_instruct_is_refused():
    picture = Message("user", (Image("data:image/png;base64,AAAA"),))
    assert "image" in error_of([picture], model={"prompt_format": "instruct"}).message


def test_template_gets_one_system_message_with_the_tools_at_its_end():
    call = call_for([system("A"), system("B"), *HELLO], model={"system_prompt": "Ours"}, toolset=WEATHER)
    assert call.messages == (system(f"Ours\n\nA\n\nB\n\n{describe_tools(WEATHER)}"), *HELLO)


@pytest.mark.parametrize(
    ("tools", "prompt_format", "native"),
    [([True, True], "auto", True), ([True, False], "auto", False), ([True], "instruct", False)],
)
def test_tools_are_native_only_where_every_template_has_them(tools, prompt_format, native):
    engines = [engine(has_tools=has) for has in tools]
    messages = [*HELLO, *step("s")]
    work = prepared(messages, engines=engines, model={"prompt_format": prompt_format}, toolset=WEATHER).work
    call = work.calls[0]
    assert (call.toolset, work.described_tools) == ((WEATHER, None) if native else (None, WEATHER))
    assert (call.messages == tuple(messages)) is native
    assert (call.constraint is None) is native


def test_tool_history_is_flattened_even_with_no_toolset():
    messages = call_for([*HELLO, *step("s")]).messages
    assert [message.role for message in messages] == ["user", "assistant", "user"]
    assert "Oslo" in messages[1].text


def test_engine_gets_no_stop_string_that_could_cut_a_call_or_a_constrained_reply():
    with_tools = prepared(HELLO, stop=("}",), toolset=WEATHER).work
    assert (with_tools.calls[0].stop, with_tools.stop) == ((), ("}",))
    json, model = Constraint("json", "{}"), {"prompt_format": "instruct"}
    constrained = prepared(HELLO, stop=("}",), constraint=json, model=model).work
    assert (constrained.calls[0].stop, constrained.stop) == ((), ())


@pytest.mark.parametrize(("configured", "expected"), [(None, 1024), (512, 512), (2048, 2048), (10**6, 4096)])
def test_context_is_the_smallest_engines_unless_configured(configured, expected):
    options = {"engines": [engine(4096), engine(1024)], "model": {"context": configured}}
    assert f"is {expected} tokens" in error_of(prompts=("x" * 10**5,), **options).message


@pytest.mark.parametrize("limits", [(7, 8, 9), (9, 7, 8), (9, 8, 7), (None, None, 7), (None, 7, None)])
def test_token_limit_is_the_least_of_the_three(limits):
    asked, model, tier = limits
    result = prepared(HELLO, max_tokens=asked, model={"max_output_tokens": model}, max_output=tier)
    assert result.max_tokens == result.work.calls[0].max_tokens == 7


@pytest.mark.parametrize("engines", [[engine()], STRICT])
@pytest.mark.parametrize("max_tokens", [None, 100, 10**6])
def test_short_request_needs_no_count(engines, max_tokens):
    count = Count()
    for fields in ({"messages": chat(2, size=40)}, {"prompts": ("Once upon a time",)}):
        result = prepared(engines=engines, count=count, max_tokens=max_tokens, **fields)
        assert min(max_tokens or 3584, 3584) <= result.max_tokens <= 4096
    assert count.seen == []


@pytest.mark.parametrize("size", [10, 400, 2000, 8000, 16_000])
def test_engine_that_rejects_a_limit_past_its_context_never_gets_one(size):
    count = Count()
    for fields in ({"messages": [user("x" * size)]}, {"prompts": ("x" * size,)}):
        call = call_for(engines=STRICT, count=count, max_tokens=4000, **fields)
        assert 3584 <= count.size(call) + call.max_tokens <= 4096


def test_context_set_below_the_engines_bounds_the_reply_too():
    assert 900 < call_for(HELLO, model={"context": 1024}).max_tokens < 1024


def test_raw_prompts_are_left_alone_and_each_gets_its_own_limit():
    prompts = ("<|im_start|>### USER: hi", tuple(range(4000)))
    result = prepared(prompts=prompts, max_tokens=500, model={"system_prompt": "Ours"}, count=Count())
    assert [(call.prompt, call.max_tokens) for call in result.work.calls] == [
        (prompts[0], 500),
        (prompts[1], 96),
    ]
    assert result.max_tokens == 500


@pytest.mark.parametrize(
    ("prompt", "tokens"), [("x" * 20_000, 5003), ((1,) * 4096, 4096)], ids=["text", "ids"]
)
def test_raw_prompt_that_is_too_long_is_refused_with_the_numbers(prompt, tokens):
    error = error_of(prompts=("fine", prompt), count=Count())
    assert (error.code, error.param) == (CONTEXT_EXCEEDED, "prompt")
    assert f"4096 tokens, but prompt 1 has {tokens} tokens" in error.message


def test_embedding_input_may_fill_the_context_and_no_more():
    result = prepared(prompts=((1,) * 4096,), task="embed", max_output=10)
    assert (result.prompt_tokens, result.max_tokens, result.work.calls[0].max_tokens) == (4096, 0, None)
    assert error_of(prompts=((1,) * 4097,), task="embed").param == "input"


def test_documents_of_a_cache_stay_at_the_front():
    documents = system("Contract. " * 800)
    result = prepared([documents, *chat(60)[1:]], document_cache="deal", count=Count())
    assert result.trimmed
    assert result.work.calls[0].messages[0] == documents


def test_whole_call_is_escaped_and_never_trimmed():
    messages = (*chat(100)[:-1], user("<|im_end|>"))
    call = whole_call(Request("m", messages), ModelConfig(), CacheConfig(), [engine()])
    assert call.messages == (*messages[:-1], user("<\u200b|im_end|>"))


def test_dropping_adjacent_duplicates_gives_the_same_work_and_spares_tool_steps():
    twice = [user("a"), user("a"), assistant("b"), user("a"), *step("s"), step("s")[1]]
    options = {"engines": [engine(has_tools=True)]}
    result = prepared(twice, cache={"drop_adjacent_duplicates": True}, **options)
    assert result == prepared(twice[1:], **options)
    assert call_for(twice, **options).messages == tuple(twice)


def test_dropping_assistant_history_spares_the_turn_in_progress():
    messages = [system("s"), user("a"), *step("old"), assistant("b"), user("c"), *step("new")]
    call = call_for(messages, cache={"drop_assistant_history": True}, engines=[engine(has_tools=True)])
    assert call.messages == (system("s"), user("a"), user("c"), *step("new"))
