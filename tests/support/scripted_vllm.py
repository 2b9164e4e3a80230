"""The scripted engine as vLLM, with the refusals and quirks of release 0.35. It always streams.

`has_tools` stands for a template with tools together with --enable-auto-tool-choice.
"""

import json
import re

from tests.support import scripted_openai
from tests.support.scripted_http import Refused


def _prompt(engine, body):
    if "messages" not in body:
        return body["prompt"], body.get("add_special_tokens", True)
    if not engine.has_template:
        raise Refused(400, "As of transformers v4.44, default chat template is no longer allowed")
    if not engine.vision and "image_url" in str(body["messages"]):
        raise Refused(400, f"{engine.model} is not a multimodal model", "BadRequestError")
    text = engine.render(body | {"messages": [_with_thought(message) for message in body["messages"]]})
    if body.get("continue_final_message"):
        if body.get("add_generation_prompt", True):
            raise Refused(
                400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
            )
        text = text.removesuffix("<|im_end|>\n<|im_start|>assistant\n")
    return "<s>" * engine.adds_bos + text, False


def _with_thought(message):
    if thought := message.get("reasoning"):
        return message | {"content": f"<think>{thought}</think>{message['content']}"}
    return message


def _check_ranges(body):
    if not 0 < body.get("top_p", 1) <= 1:
        raise Refused(400, f"top_p must be in (0, 1], got {body['top_p']}.")
    if body.get("temperature", 1) > 2:
        raise Refused(400, f"temperature must be in [0, 2], got {body['temperature']}.")
    if body.get("max_tokens") and body.get("min_tokens", 0) > body["max_tokens"]:
        raise Refused(400, f"min_tokens must be less than or equal to max_tokens={body['max_tokens']}.")


def _check_constraint(form):
    schema = json.dumps(form.get("json"))
    if '"uniqueItems": true' in schema:
        raise Refused(400, 'Grammar error: Unimplemented keys: ["uniqueItems"]')
    if unknown := re.search(r'"format": "(?!date|time|email|uuid)([^"]+)', schema):
        raise Refused(400, f"Grammar error: Unknown format: {unknown[1]}")
    if re.search(r"\\x[0-9A-Fa-f]{3}", form.get("grammar", "")):
        raise Refused(500, "Internal server error")  # xgrammar has read all the digits as one character


def generate(engine, http):
    body = http.body
    _check_ranges(body)
    if "messages" in body:  # Unlike /tokenize, this route takes the older name too.
        renamed = [{"reasoning": each.get("reasoning_content")} | each for each in body["messages"]]
        body = body | {"messages": renamed}
    elif body.get("max_tokens") is None:
        body = body | {"max_tokens": 16}
    if body.get("tool_choice") == "auto" and not engine.has_tools:
        raise Refused(
            400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
    if len(body.get("structured_outputs", "-")) != 1:
        raise Refused(400, "You can only use one kind of structured outputs constraint")
    _check_constraint(body.get("structured_outputs", {}))
    http.wait(lambda: not engine.asleep)
    if body.get("cache_salt") == "":
        raise Refused(400, "Parameter 'cache_salt' must be a non-empty string if provided.")
    limit, alternatives = scripted_openai.asked(body)
    if (limit or 0) > engine.context:
        raise Refused(400, f"max_tokens={limit} cannot be greater than max_model_len={engine.context}.")
    seen = engine.see(http, *_prompt(engine, body))
    scripted_openai.admit(engine, seen, limit)
    tokens = engine.run(http, seen, limit, body.get("stop", ()), salt=body.get("cache_salt"))
    if body.get("echo"):
        tokens = _echoed(engine, seen, tokens, limit)
    scripted_openai.stream(
        http, seen, tokens, alternatives, lambda: {"stop_reason": seen.stop or None}, reasoning="reasoning"
    )


def _echoed(engine, seen, tokens, limit):
    """The real one sends all of the prompt's tokens in one chunk, with the first that it writes."""
    yield from [("text", engine.detokenize([token])) for token in seen.tokens]
    yield from tokens if limit != 0 else ()


def tokenize(engine, http):
    text, begin = _prompt(engine, http.body)
    ids = engine.tokenize(text, begin=begin)
    spelled = [engine.detokenize([token]) for token in ids] if http.body.get("return_token_strs") else None
    return {"count": len(ids), "max_model_len": engine.context, "tokens": ids, "token_strs": spelled}


def embeddings(engine, http):
    if not engine.embeds:
        raise Refused(404, "", body={"detail": "Not Found"})
    if http.body.get("input") == "a":  # the gateway's probe, which tests need not see in `requests`
        return {"data": [{"embedding": [1.0]}]}
    return scripted_openai.embeddings(engine, http)


def is_sleeping(engine, http):
    if engine.asleep is None:
        raise Refused(404, "", body={"detail": "Not Found"})
    return {"is_sleeping": engine.asleep}


def models(engine, http):
    card = {"id": engine.model, "owned_by": "vllm", "root": engine.weights, "parent": None}
    return {"object": "list", "data": [card | {"max_model_len": engine.context}]}


ROUTES = {
    "/health": lambda engine, http: {},
    "/is_sleeping": is_sleeping,
    "/v1/models": models,
    "/tokenize": tokenize,
    "/detokenize": lambda engine, http: {"prompt": engine.detokenize(http.body["tokens"])},
    "/v1/chat/completions": generate,
    "/v1/completions": generate,
    "/v1/embeddings": embeddings,
}
