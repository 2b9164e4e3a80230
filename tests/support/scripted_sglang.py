"""The scripted engine as SGLang 1.0, after sglang/srt/entrypoints and its SamplingParams. It always streams.

`has_tools` stands for a template with tools together with --tool-call-parser.
"""

from tests.support import scripted_openai
from tests.support.scripted_http import Refused


def _refuse(message):
    body = {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": 400}
    raise Refused(400, message, body=body)


def _prompt(engine, body):
    if "messages" not in body:
        return body["prompt"]
    if not engine.has_template:
        _refuse("Cannot use chat template functions because tokenizer.chat_template is not set")
    *earlier, last = body["messages"]
    if last["role"] != "assistant" or not isinstance(last["content"], str):
        return engine.render(body)
    if body.get("continue_final_message"):
        return engine.render(body | {"messages": earlier}) + last["content"]
    return engine.render(body | {"messages": [*earlier, last | {"role": "user"}]})


def generate(engine, http):
    body = http.body
    limit, alternatives = scripted_openai.asked(body)
    faults = {
        "max_tokens: Input should be a valid integer": "prompt" in body and limit is None,
        "top_k must be -1 (disable) or at least 1": body.get("top_k") == 0,
        "top_p must be in (0, 1]": body.get("top_p") == 0,
        "repetition_penalty must be in (0, 2]": body.get("repetition_penalty", 1) > 2,
        "min_new_tokens must be in [0, max_new_tokens]": limit and body.get("min_tokens", 0) > limit,
    }
    for message in filter(faults.get, faults):
        _refuse(message)
    seen = engine.see(http, _prompt(engine, body))
    if len(seen.tokens) >= engine.context:
        _refuse(f"Input length ({len(seen.tokens)} tokens) exceeds the maximum allowed length")
    if len(seen.tokens) + (limit or 0) > engine.context:
        _refuse("Requested token count exceeds the model's maximum context length.")
    tokens = engine.run(http, seen, limit, body.get("stop", ()), salt=body.get("cache_salt"))
    scripted_openai.stream(http, seen, tokens, alternatives, lambda: {"matched_stop": seen.stop or 2})


def tokenize(engine, http):
    if http.body.get("continue_final_message") and http.body.get("add_generation_prompt") is False:
        _refuse("continue_final_message needs add_generation_prompt to open the assistant turn.")
    ids = engine.tokenize(_prompt(engine, http.body), begin=True)
    return {"tokens": ids, "count": len(ids), "max_model_len": engine.context}


def detokenize(engine, http):
    def text(ids):
        skip = http.body.get("skip_special_tokens", True)
        return engine.detokenize([id for id in ids if id >= 1000 or not skip])

    tokens = http.body["tokens"]
    return {"text": list(map(text, tokens)) if isinstance(tokens[0], list) else text(tokens)}


def models(engine, http):
    card = {"id": engine.model, "owned_by": "sglang", "root": engine.model, "parent": None}
    return {"object": "list", "data": [card | {"max_model_len": engine.context * 2}]}


def model_info(engine, http):
    return {
        "model_path": engine.weights,
        "weight_version": "default",
        "is_generation": True,
        "has_image_understanding": engine.vision,
        "tool_call_parser": "qwen" if engine.has_tools else None,
    }


ROUTES = {
    "/ready": lambda engine, http: {},
    "/v1/models": models,
    "/model_info": model_info,
    "/server_info": lambda engine, http: {
        "max_running_requests": engine.slots,
        "max_req_len": engine.context,
    },
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/v1/chat/completions": generate,
    "/v1/completions": generate,
}
