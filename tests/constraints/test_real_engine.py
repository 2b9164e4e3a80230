"""Constraints and described tools through the gateway, on llama-server with the starter model."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


class Person(BaseModel):
    颜色: Literal["红", "绿"]
    zip: str = Field(pattern=r"^\d{5}$")
    age: int = Field(ge=90, le=99)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r'(?=.*7)[\]"^\\-]\d{2}[一-龥]😀'}, r'(?=.*7)[\]"^\\-]\d{2}[一-龥]😀'),
        ({"choice": ["C++", "C#"]}, r"C\+\+|C#"),
        # Sent as it stands, the engine drops this grammar for its count, its underscore or its line break.
        ({"grammar": 'root ::= my_rule\n  | "7"\nmy_rule ::= "7" "~"{0,2500}'}, "7~*"),
    ],
    ids=["regex", "choice", "grammar"],
)
def test_engine_follows_the_grammar_that_we_write(real_gateway, constraint, pattern):
    response = real_gateway.chat("Hi", structured_outputs=constraint, max_tokens=16, temperature=0)
    assert re.fullmatch(pattern, response.json()["choices"][0]["message"]["content"])


def test_sdk_parses_a_pydantic_model(real_gateway):
    with real_gateway.client() as client:
        messages = [{"role": "user", "content": "A person."}]
        reply = client.chat.completions.parse(
            model="chat", messages=messages, response_format=Person, max_tokens=80, temperature=0
        )
    assert 90 <= reply.choices[0].message.parsed.age <= 99


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_starter_model_calls_a_tool_and_answers_from_its_result(real_gateway, model):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    tools = [{"type": "function", "function": WEATHER}]
    fields = {"model": model, "messages": messages, "tools": tools, "temperature": 0}
    with real_gateway.client() as client:
        with client.chat.completions.stream(**fields, max_tokens=80) as stream:
            first = stream.get_final_completion().choices[0]
        assert first.finish_reason == "tool_calls"
        messages.append(first.message)
        for call in first.message.tool_calls:
            assert (call.function.name, list(json.loads(call.function.arguments))) == (
                "get_weather",
                ["city"],
            )
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "18 degrees and sunny"})
        second = client.chat.completions.create(**fields, max_tokens=80).choices[0]
    assert second.finish_reason == "stop" and second.message.content and not second.message.tool_calls
