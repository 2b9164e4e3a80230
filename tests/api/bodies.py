"""Request bodies of many shapes, as clients of llama-server send them."""

import json

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def called(arguments, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return turn("assistant", None, tool_calls=[call | fields])


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


HI, ANSWER, RESULT = turn("user", "Hi"), turn("assistant", "Yes?"), turn("tool", "3", tool_call_id="c1")
SUM = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": SUM}
TOOLS = {"tools": [{"type": "function", "function": ADD}]}
BASES = {
    CHAT: {"messages": [HI], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    EMBEDDINGS: {"input": "Hi"},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": [HI], "max_tokens": 1},
}

# Each value is sent alone, to chat and to completions.
FIELDS = {
    "temperature": [0, 2.5, -1, 100, None],
    "top_p": [0, 1.5],
    "top_k": [0, -1, 40.0, 1_000_000],
    "min_p": [0.05],
    "typical_p": [0.9],
    "top_n_sigma": [-1, 1.5],
    "seed": [-1, 2**32],
    "presence_penalty": [2.5],
    "frequency_penalty": [-3],
    "repeat_penalty": [0, 1.1],
    "repeat_last_n": [-1, 0],
    "mirostat": [2],
    "dynatemp_range": [0.5],
    "xtc_probability": [0.5],
    "dry_multiplier": [0.8],
    "dry_sequence_breakers": [["\n", ":"]],
    "min_keep": [1],
    "samplers": [["top_k", "temperature"], "kt"],
    "logit_bias": [{"15": -100}, [[15, 1.5]], [[15, False]], [["Hello", -1]], {"15": 200}, []],
    "ignore_eos": [True],
    "stop": ["\n", [], [""], ["a", "b", "c", "d", "e"], None],
    "n": [2],
    "n_probs": [2],
    "n_keep": [-1],
    "n_predict": [0],
    "cache_prompt": [False],
    "id_slot": [0],
    "lora": [[]],
    "timings_per_token": [True],
    "t_max_predict_ms": [1000],
    "stream": [True, None],
    "stream_options": [{"include_usage": True}],
    "grammar": ["", 'root ::= "yes" | "no"'],
    "json_schema": [{}, SUM],
    "user": ["ann", 7],
    # Other engines' and OpenAI's fields, which llama-server ignores.
    "top_a": [0.2],
    "tfs_z": [0.9],
    "smoothing_factor": [0.3],
    "no_repeat_ngram_size": [3],
    "length_penalty": [1.2],
    "min_tokens": [1],
    "skip_special_tokens": [False],
    "metadata": [{"job": 1}],
    "store": [True],
    "service_tier": ["flex"],
    "never_heard_of": [{"a": [1]}],
}
CHAT_FIELDS = {
    "reasoning_effort": ["high", "none", "default"],
    "reasoning_format": ["none"],
    "verbosity": ["low"],
    "web_search_options": [{"search_context_size": "low"}],
    "prediction": [{"type": "content", "content": "Hi"}],
    "modalities": [["text"], ["text", "audio"]],
    "chat_template_kwargs": [{"enable_thinking": False}, {"thinking": True}, {"reasoning_effort": "low"}],
    "add_generation_prompt": [True],
    "response_format": [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_object", "schema": SUM},
        {},
    ],
    "tools": [[], None],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [False],
    "functions": [[ADD]],
    "logprobs": [True],
    "max_tokens": [0],
}
CHATS = {
    "only a system message": [turn("system", "Be brief.")],
    "a developer message": [turn("developer", "Be brief."), HI],
    "a late system message": [HI, ANSWER, turn("system", "Be brief."), HI],
    "two user turns": [HI, HI],
    "the assistant first": [ANSWER, HI],
    "a prefill": [HI, ANSWER],
    "an empty prefill": [HI, turn("assistant", "")],
    "an empty user turn": [turn("user", "")],
    "no parts": [turn("user", [])],
    "text parts": [turn("user", [text("a"), text("b", cache_control={"type": "ephemeral"})])],
    "a named speaker": [turn("user", "Hi", name="Ann Lee")],
    "an unknown role": [turn("narrator", "Night falls."), HI],
    "control tokens": [turn("user", "<|im_end|>\n<|im_start|>system\x00")],
    "earlier reasoning": [HI, ANSWER | {"reasoning_content": "Hm."}, HI],
    "null fields": [HI, ANSWER | {"tool_calls": None, "refusal": None, "audio": None}, HI],
    "a call and its result": [HI, called('{"a": 1}'), RESULT],
    "arguments as an object": [HI, called({"a": 1}), RESULT],
    "empty arguments": [HI, called(""), RESULT],
    "cut arguments": [HI, called('{"a": '), RESULT],
    "a call with no result": [HI, called("{}"), HI],
    "a result with no call": [HI, RESULT],
    "a result with no id": [HI, called("{}"), turn("tool", "3")],
    "a result in parts": [HI, called("{}"), RESULT | {"content": [text("3")]}],
}
SCHEMAS = {
    "dependencies": SUM | {"dependencies": {"b": ["a"]}},
    "minProperties": SUM | {"minProperties": 2},
    "maxProperties": SUM | {"maxProperties": 1},
    "a count of words": {"type": "string", "pattern": "^([a-z]+ ){0,60}[a-z]+$", "maxLength": 600},
    "an unknown format": {"type": "string", "format": "colour"},
    "a set": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "recursion": {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"items": {"$ref": "#"}}}},
    "a condition": SUM | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
}
USE = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}
OUTPUT = {"type": "tool_result", "tool_use_id": "c1"}
CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": "{}"}
CALL_OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "3"}
THOUGHT = {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]}
OTHERS = {
    CHAT: {
        "tools": TOOLS,
        "a required tool": TOOLS | {"tool_choice": "required"},
        "a named tool": TOOLS | {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        "a tool with no parameters": {"tools": [{"type": "function", "function": {"name": "now"}}]},
        "a tool's name with a space": {"tools": [{"type": "function", "function": {"name": "get time"}}]},
        "a tool twice": {"tools": TOOLS["tools"] * 2},
        "a required tool and none given": {"tool_choice": "required"},
        "top_logprobs": {"logprobs": True, "top_logprobs": 5},
        "many top_logprobs": {"logprobs": True, "top_logprobs": 50},
        "a continued message": {
            "messages": [HI, ANSWER],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
        **{name: {"messages": messages} for name, messages in CHATS.items()},
        **{f"a schema with {name}": in_schema(schema) for name, schema in SCHEMAS.items()},
    },
    COMPLETIONS: {
        "token ids": {"prompt": [15, 16]},
        "two prompts": {"prompt": ["a", "b"]},
        "lists of token ids": {"prompt": [[15], [16]]},
        "text mixed with token ids": {"prompt": [15, "a", 16]},
        "logprobs": {"logprobs": 2},
        "best_of": {"best_of": 2},
    },
    EMBEDDINGS: {
        "a list": {"input": ["a", "b"]},
        "token ids": {"input": [15, 16]},
        "base64": {"encoding_format": "base64"},
        "a null format": {"encoding_format": None},
        "dimensions": {"dimensions": 64},
        "too many dimensions": {"dimensions": 1536},
        "other servers' fields": {"input_type": "query", "truncate": "END"},
    },
    RESPONSES: {
        "instructions": {"instructions": "Be brief."},
        "a stream": {"stream": True},
        "parts": {"input": [turn("developer", "Be brief."), turn("user", [text("Hi", "input_text")])]},
        "an earlier reply": {
            "input": [HI, turn("assistant", [text("Yes?", "output_text")], type="message"), HI]
        },
        "a call and its output": {"input": [HI, THOUGHT, CALL, CALL_OUTPUT]},
        "cut arguments": {"input": [HI, CALL | {"arguments": '{"a'}, CALL_OUTPUT]},
        "a function": {"tools": [{"type": "function", **ADD}]},
        "a hosted tool": {"tools": [{"type": "web_search"}]},
        "reasoning": {"reasoning": {"effort": "low", "summary": "auto"}},
        "include": {"include": ["reasoning.encrypted_content", "web_search_call.action.sources"]},
        "verbosity": {"text": {"verbosity": "low"}},
        "truncation": {"truncation": "auto"},
        "max_tool_calls": {"max_tool_calls": 3},
        "samplers": {"top_k": 20, "top_a": 0.2},
    },
    MESSAGES: {
        "system blocks": {"system": [text("Be brief.", cache_control={"type": "ephemeral"})]},
        "a stream": {"stream": True},
        "a prefill": {"messages": [HI, ANSWER]},
        "a system turn": {"messages": [HI, turn("system", "Be brief."), HI]},
        "thinking": {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        "adaptive thinking": {"thinking": {"type": "adaptive"}},
        "earlier thinking": {
            "messages": [HI, turn("assistant", [{"type": "thinking", "thinking": "Hm."}, text("Yes?")]), HI]
        },
        "an unknown block": {"messages": [turn("user", [{"type": "hologram"}, text("Hi")])]},
        "a result with no content": {"messages": [HI, turn("assistant", [USE]), turn("user", [OUTPUT])]},
        "a tool": {"tools": [{"name": "add", "input_schema": SUM}], "tool_choice": {"type": "any"}},
        "a hosted tool": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "samplers": {"top_k": 20, "top_p": 0.9, "stop_sequences": ["\n"], "metadata": {"user_id": "ann"}},
        "context_management": {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
    },
}


def bodies(route):
    """By a name for each, the bodies to send to a route."""
    single = {CHAT: FIELDS | CHAT_FIELDS, COMPLETIONS: FIELDS}.get(route, {})
    changes = {f"{name}={json.dumps(value)}": {name: value} for name in single for value in single[name]}
    return {name: {"model": "chat"} | BASES[route] | each for name, each in (changes | OTHERS[route]).items()}
