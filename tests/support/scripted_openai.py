"""The scripted engine as a plain OpenAI-compatible server. It always streams."""

import base64
import hashlib
import struct
from contextlib import closing

from tests.support.scripted_http import Refused


def odds(piece, alternatives):
    def entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    top = [entry(f"other{rank}" if rank else piece, -0.25 - rank) for rank in range(alternatives)]
    return entry(piece, -0.25) | {"top_logprobs": top}


def stream(http, seen, tokens, alternatives, ending=dict, extra=dict, reasoning="reasoning_content"):
    """Send chat or completion chunks. `ending` adds to the last choice, and `extra` to its chunk."""
    chat, calls = "messages" in seen.body, set()

    def send(choice, **more):
        kind = "chat.completion.chunk" if chat else "text_completion"
        choices = [] if choice is None else [{"index": 0, "finish_reason": None} | choice]
        http.event({"id": "chatcmpl-1", "object": kind, "created": 1, "choices": choices} | more)

    with closing(tokens):
        for kind, piece in tokens:
            if chat and not http.streaming:
                send({"delta": {"role": "assistant", "content": None}})
            if isinstance(kind, tuple):
                call = {"index": kind[0], "function": {"arguments": piece}}
                if kind not in calls:
                    calls.add(kind)
                    call |= {"id": f"call_{kind[0]}", "type": "function"}
                    call["function"]["name"] = kind[1]
                send({"delta": {"tool_calls": [call]}})
                continue
            choice = (
                {"delta": {"content" if kind == "text" else reasoning: piece}} if chat else {"text": piece}
            )
            if alternatives is not None:
                entry = odds(piece, alternatives)
                top = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
                legacy = {"tokens": [piece], "token_logprobs": [entry["logprob"]], "top_logprobs": [top]}
                choice["logprobs"] = {"content": [entry]} if chat else legacy
            send(choice, **(extra() if seen.body.get("timings_per_token") else {}))
    reason = "tool_calls" if calls and seen.finish == "stop" else seen.finish
    send(({"delta": {}} if chat else {"text": ""}) | {"finish_reason": reason} | ending(), **extra())
    if seen.body.get("stream_options", {}).get("include_usage"):
        usage = {"prompt_tokens": len(seen.tokens), "completion_tokens": seen.written}
        send(None, usage=usage | {"prompt_tokens_details": {"cached_tokens": seen.cached}})
    http.event(b"[DONE]")


def admit(engine, seen, limit):
    if len(seen.body.get("stop", ())) > 4 and engine.kind in ("openai", "vllm"):
        raise Refused(400, "Too many stop strings. The max number is 4.", "BadRequestError")
    if seen.body.get("model") != engine.model:
        raise Refused(404, f"The model `{seen.body.get('model')}` does not exist.", "NotFoundError")
    if len(seen.tokens) + (limit or 1) > engine.context:
        message = (
            f"This model's maximum context length is {engine.context} tokens. However, you requested "
            f"{limit or 0} output tokens and your prompt contains {len(seen.tokens)} input tokens."
        )
        raise Refused(400, message, "BadRequestError")


def asked(body):
    """The token limit and the number of alternatives."""
    if "messages" in body:
        return body.get("max_tokens"), body.get("top_logprobs", 0) if body.get("logprobs") else None
    return body.get("max_tokens", 16), body.get("logprobs")


def generate(engine, http):
    body = http.body
    seen = engine.see(http, engine.render(body) if "messages" in body else body["prompt"])
    limit, alternatives = asked(body)
    admit(engine, seen, limit)
    stream(http, seen, engine.run(http, seen, limit, body.get("stop", ())), alternatives)


def embeddings(engine, http):
    """A vector that depends on the tokens alone."""
    if not engine.embeds:
        raise Refused(501, "This server does not support embeddings.", "not_supported_error")
    if "input" not in http.body:
        raise Refused(400, '"input" or "content" must be provided', "invalid_request_error")
    seen = engine.see(http, http.body["input"])
    if len(seen.tokens) > engine.context:
        raise Refused(400, f"This model's maximum context length is {engine.context} tokens.")
    list(engine.run(http, seen, reuse=False, script=[("text", "")]))
    raw = [byte - 127.5 for byte in hashlib.sha256(repr(seen.tokens).encode()).digest()[:8]]
    repeats = engine.dimensions // 8
    vector = [number / (repeats * sum(each * each for each in raw)) ** 0.5 for number in raw] * repeats
    if http.body.get("encoding_format") == "base64":
        vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    usage = {"prompt_tokens": len(seen.tokens), "total_tokens": len(seen.tokens)}
    return {"object": "list", "data": [{"index": 0, "embedding": vector}], "usage": usage}


def models(engine, http):
    return {"object": "list", "data": [{"id": engine.model, "object": "model", "root": engine.weights}]}


ROUTES = {
    "/v1/models": models,
    "/v1/chat/completions": generate,
    "/v1/completions": generate,
    "/v1/embeddings": embeddings,
}
