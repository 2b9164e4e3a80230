"""Each dialect with its own client, on llama-server and the starter model."""

import json
import math
import re
from typing import Literal

import anthropic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from llm_server.client import ChatSession
from tests.support.gateway import sse_data, streamed_text
from tests.support.wire import strictly

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


class Capital(BaseModel):
    city: Literal["Paris", "北京"]
    large: bool


@pytest.fixture
def gateway(real_gateway):
    real_gateway.key = real_gateway.new_key()
    return real_gateway


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_a_chat_is_the_same_whole_and_streamed(gateway, model):
    fields = {"model": model, "temperature": 0, "max_tokens": 10, "logprobs": True, "top_logprobs": 2}
    # The engine's greedy text can differ between a cold slot and a warm one, so both requests get a warm one.
    gateway.chat(FRANCE, model=model, max_tokens=1)
    reply = strictly(ChatCompletion, gateway.chat(FRANCE, **fields).json())
    response = gateway.chat(
        FRANCE,
        headers={"cache-control": "no-cache"},
        stream=True,
        stream_options={"include_usage": True},
        **fields,
    )
    *events, _ = sse_data(response)
    usage = [strictly(ChatCompletionChunk, event) for event in events][-1].usage
    assert "Paris" in reply.choices[0].message.content
    assert streamed_text(events) == reply.choices[0].message.content
    assert usage.prompt_tokens == reply.usage.prompt_tokens > usage.prompt_tokens_details.cached_tokens > 0
    assert all(token.logprob <= 0 for token in reply.choices[0].logprobs.content)


def test_characters_of_several_tokens_are_streamed_whole(gateway):
    events = sse_data(gateway.chat(FRANCE, stream=True, guided_choice=["你好👩‍👧"]))
    assert streamed_text(events) == "你好👩‍👧"


def test_a_completion_ends_at_its_stop_string_and_obeys_a_bias(gateway):
    body = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 10}
    choice = strictly(Completion, gateway.post("/v1/completions", body | {"stop": ", 6"}).json()).choices[0]
    assert (choice.text, choice.finish_reason) == (" 4, 5", "stop")
    biased = gateway.post("/v1/completions", body | {"max_tokens": 3, "logit_bias": {"49": 100}}).json()
    assert biased["choices"][0]["text"] == "AAA"


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_parse_gives_the_pydantic_model(client, model):
    reply = client.chat.completions.parse(
        model=model, messages=FRANCE, response_format=Capital, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Capital)


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_an_agent_calls_a_tool_and_then_answers(client, model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    messages = [{"role": "user", "content": "How is the weather in Paris?"}]
    fields = {
        "model": model,
        "tools": tools,
        "temperature": 0,
        "max_tokens": 60,
        "parallel_tool_calls": False,
    }
    with client.chat.completions.stream(messages=messages, tool_choice="required", **fields) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = client.chat.completions.create(messages=messages, **fields).choices[0]
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert answer.message.content


def test_embeddings_put_like_texts_together(client):
    texts = ["The cat sleeps.", "The dog sleeps.", "int main(void);"]
    cat, dog, code = [each.embedding for each in client.embeddings.create(model="chat", input=texts).data]
    assert len(cat) == 576
    assert math.dist(cat, dog) < math.dist(cat, code)


def test_an_embedding_input_may_be_longer_than_the_engines_batch_but_not_than_the_context(gateway, client):
    cats, code = "The cat sleeps on the mat. " * 38, "int main(void) { return 0; } " * 29
    whole = client.embeddings.create(model="chat", input=cats + code)
    cat, program = client.embeddings.create(model="chat", input=[cats[:54], code[:58]]).data
    vector = whole.data[0].embedding
    assert whole.usage.prompt_tokens > 512
    assert math.hypot(*vector) == pytest.approx(1, abs=1e-4)
    apart = math.dist(cat.embedding, program.embedding)
    assert math.dist(vector, cat.embedding) < apart > math.dist(vector, program.embedding)
    context = client.models.retrieve("chat").max_model_len
    refused = gateway.post("/v1/embeddings", {"input": " cat" * (context + 1)})
    assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_anthropics_sdk_streams_counts_and_uses_a_tool(gateway):
    asked = {"model": "chat", "messages": FRANCE, "system": "Be brief."}
    greedy = {"max_tokens": 60, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as sdk:
        with sdk.messages.stream(**asked, **greedy, stop_sequences=["."]) as stream:
            message = stream.get_final_message()
        assert ("Paris" in message.content[0].text, message.stop_sequence) == (True, ".")
        prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert sdk.messages.count_tokens(**asked).input_tokens == prompt
        assert isinstance(sdk.messages.parse(**asked, **greedy, output_format=Capital).parsed_output, Capital)
        tools = [{"name": "visit", "input_schema": CITY}]
        message = sdk.messages.create(
            **asked, **greedy, tools=tools, tool_choice={"type": "tool", "name": "visit"}
        )
        assert (message.stop_reason, message.content[0].input) == ("tool_use", {"city": "Paris"})


def test_lightllms_routes_hold_a_regex(gateway):
    body = {"inputs": "The year is ", "parameters": {"regular_constraint": r"\d{4}"}}
    [text] = gateway.post("/generate", body).json()["generated_text"]
    assert re.fullmatch(r"\d{4}", text)
    assert (
        "".join(event["token"]["text"] for event in sse_data(gateway.post("/generate_stream", body))) == text
    )


def test_each_step_of_a_session_reuses_the_one_before(gateway):
    history = "Here are some facts about France.\nCapital:"
    with ChatSession(gateway.url, api_key=gateway.key, history=history) as session:
        steps = [
            (lambda: session.select(["Paris", "C++"], prefix_regex=" "), " Paris", "\nRegions: "),
            (session.gen_int, r"\d{1,4}", "\nShare of farm land: "),
            (session.gen_number_v2, r"[\d./]{1,8}", "\nAs JSON:"),
            (
                lambda: session.gen_json_object(Capital, prefix_regex=r"\s", whitespace_pattern=""),
                r'\s\{"city":"\w+","large":\w+\}',
                "",
            ),
        ]
        before = 0
        for step, form, more in steps:
            text = step()
            assert re.fullmatch(form, text)
            # The last token may merge with the text that is added after it.
            assert session.usage["prompt_tokens_details"]["cached_tokens"] >= before - 1
            before = session.usage["prompt_tokens"]
            session.add_prompt(text + more)


def test_a_session_ends_numbers_and_options_where_the_model_would(gateway):
    with ChatSession(gateway.url, api_key=gateway.key, history="10, 11, 12, ") as session:
        assert session.gen_int() == "13"
        assert session.select(["13", "130"]) == "13"
