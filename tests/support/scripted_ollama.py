"""The scripted engine as Ollama 0.24, for what the starter model on the real one cannot show."""

import json
from contextlib import closing

from tests.support import scripted_openai
from tests.support.scripted_http import Refused


def listed(engine, http):
    return {
        "models": [
            {"name": f"{engine.model}:latest", "digest": engine.weights, "context_length": engine.context}
        ]
    }


def show(engine, http):
    able = {"completion": True, "thinking": True, "tools": engine.has_tools, "vision": engine.vision}
    facts = {"tokens": ["<s>", "<|im_start|>", "<|im_end|>", "a"], "token_type": [3, 3, 3, 1]}
    facts |= {"bos_token_id": 0, "add_bos_token": engine.adds_bos}
    return {
        "template": "{{ .Messages }}" if engine.has_template else "{{ .Prompt }}",
        "parameters": 'stop                           "<|im_end|>"',
        "capabilities": [name for name, has in (able | {"embedding": engine.embeds}).items() if has],
        "model_info": {f"tokenizer.ggml.{key}": value for key, value in facts.items()},
    }


def generate(engine, http):
    body, calls = http.body, {}
    chat, options = "messages" in body, body["options"]
    seen = engine.see(http, engine.render(body) if chat else body["prompt"])
    if len(seen.tokens) > engine.context:
        raise Refused(400, "", body={"error": "the input length exceeds the context length"})
    http.prefix = b""

    def send(text="", thinking="", made=(), **more):
        message = {"role": "assistant", "content": text, "thinking": thinking, "tool_calls": made}
        http.event(({"message": message} if chat else {"response": text}) | {"done": False} | more)

    with closing(engine.run(http, seen, options["num_predict"], options.get("stop", ()))) as tokens:
        for kind, piece in tokens:
            if isinstance(kind, tuple):
                calls[kind] = calls.get(kind, "") + piece
            elif kind == "reasoning":
                send(thinking=piece)
            else:
                odds = [scripted_openai.odds(piece, body["top_logprobs"])] if body.get("logprobs") else None
                send(piece, logprobs=odds)
    for (index, name), text in calls.items():
        send(made=[{"id": f"call_{index}", "function": {"name": name, "arguments": json.loads(text)}}])
    send(done=True, done_reason=seen.finish, prompt_eval_count=len(seen.tokens), eval_count=seen.written)


def embed(engine, http):
    answer = scripted_openai.embeddings(engine, http)
    return {
        "embeddings": [answer["data"][0]["embedding"]],
        "prompt_eval_count": answer["usage"]["prompt_tokens"],
    }


ROUTES = {
    "/api/version": lambda engine, http: {"version": "0.24.0"},
    "/api/tags": listed,
    "/api/ps": listed,
    "/api/show": show,
    "/api/chat": generate,
    "/api/generate": generate,
    "/api/embed": embed,
}
