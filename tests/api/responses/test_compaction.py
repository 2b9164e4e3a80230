import re

from openai.types.responses import CompactedResponse

from tests.support.stored import checked, events_of, refused, respond, send

TALK = [
    {"role": "developer", "content": "Use metres."},
    {"role": "user", "content": "How high is the mast?"},
    {"type": "function_call", "call_id": "a", "name": "measure", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "reading 4711"},
    {"role": "assistant", "content": "Twelve."},
]


def compact(gateway, input, key=None, **fields):
    return gateway.post("/v1/responses/compact", {"model": "chat", "input": input} | fields, key=key)


def test_summary_stands_in_for_the_assistants_turns(gateway):
    gateway.engine.reply = "The mast is 12 m 高."
    compacted = compact(gateway, TALK, instructions="Be exact.").json()
    *kept, item = compacted["output"]
    checked(CompactedResponse, compacted | {"output": [item]})  # the SDK's type has no user message
    assert [(each["role"], each["content"][0]["text"]) for each in kept] == [
        ("developer", "Use metres."),
        ("user", "How high is the mast?"),
    ]
    seen = gateway.engine.requests[0]
    assert all(text in seen.prompt for text in ("Be exact.", "reading 4711", "Twelve."))
    assert compacted["usage"]["input_tokens"] == len(seen.tokens)
    respond(gateway, [*compacted["output"], {"role": "user", "content": "And in feet?"}])
    assert "The mast is 12 m 高." in gateway.engine.requests[1].prompt
    assert "reading 4711" not in gateway.engine.requests[1].prompt


def test_conversation_longer_than_the_context_is_read_whole_in_pieces(gateway):
    gateway.engine.reply = lambda seen: " ".join(re.findall(r"fact\d+", seen.prompt)) or "Nothing."
    log = "".join(f"fact{number} " + "word " * 500 for number in range(8))
    items = [{"role": "user", "content": log}, *TALK[2:], {"role": "user", "content": "fact8"}]
    compacted = compact(gateway, items).json()
    assert [item.get("role") for item in compacted["output"]] == ["user", None]
    assert compacted["usage"]["input_tokens"] == sum(len(seen.tokens) for seen in gateway.engine.requests)
    respond(gateway, compacted["output"][1:])
    assert " ".join(f"fact{number}" for number in range(9)) in gateway.engine.requests[-1].prompt


def test_stored_conversation_is_compacted_and_counted_through_the_sdk(gateway, client):
    first = client.responses.create(model="chat", input="My boat is Tern.")
    options = {"model": "chat", "input": "Its name?", "previous_response_id": first.id}
    tools = [{"type": "function", "name": "look", "parameters": {}, "strict": False}]
    count = client.responses.input_tokens.count(instructions="Be brief.", tools=tools, **options)
    assert (count.object, len(gateway.engine.requests)) == ("response.input_tokens", 1)
    gateway.engine.reply = '{"final_answer": "Tern"}'
    ran = client.responses.create(instructions="Be brief.", tools=tools, **options)
    assert count.input_tokens == ran.usage.input_tokens
    assert client.responses.compact(**options).output[-1].type == "compaction"
    assert "My boat is Tern." in gateway.engine.requests[-1].prompt


def test_what_cannot_be_compacted_is_an_error(gateway):
    assert refused(compact(gateway, TALK, model=None), 400)["param"] == "model"
    error = refused(compact(gateway, TALK, instructions="word " * 3000), 400)
    assert error["code"] == "context_length_exceeded"
    gateway.engine.reply = " "
    assert "no summary" in refused(compact(gateway, TALK), 502)["message"]


def test_input_that_ends_in_a_trigger_gets_one_compaction_item(gateway):
    gateway.engine.reply = "The mast is 12 m."
    events = list(events_of(send(gateway, [*TALK, {"type": "compaction_trigger"}], stream=True, store=False)))
    (item,) = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", [item])
    assert events[-1]["response"]["usage"]["input_tokens"] == len(gateway.engine.requests[0].tokens)
    respond(gateway, [item, {"role": "user", "content": "And in feet?"}])
    assert "The mast is 12 m." in gateway.engine.requests[-1].prompt


def test_stored_conversation_goes_on_from_its_compaction(gateway):
    first = respond(gateway, [*TALK, {"role": "user", "content": "Thanks."}])
    gateway.engine.reply = "The mast is 12 m."
    second = respond(gateway, [{"type": "compaction_trigger"}], previous_response_id=first["id"])
    respond(gateway, "And in feet?", previous_response_id=second["id"])
    prompt = gateway.engine.requests[-1].prompt
    assert "Use metres." in prompt and "The mast is 12 m." in prompt and "reading 4711" not in prompt
