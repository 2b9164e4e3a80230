"""The scripted engine as vLLM, after its request models (vllm/entrypoints). It always streams.

`has_tools` stands for a template with tools together with --enable-auto-tool-choice.
"""

from tests.support import scripted_openai
from tests.support.scripted_http import Refused


def _prompt(engine, body):
    if "messages" not in body:
        return body["prompt"], body.get("add_special_tokens", True)
    if not engine.has_template:
        raise Refused(400, "As of transformers v4.44, default chat template is no longer allowed")
    if not engine.vision and "image_url" in str(body["messages"]):
        raise Refused(400, f"{engine.model} is not a multimodal model", "BadRequestError")
    text = engine.render(body)
    if body.get("continue_final_message"):
        if body.get("add_generation_prompt", True):
            raise Refused(
                400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
            )
        text = text.removesuffix("<|im_end|>\n<|im_start|>assistant\n")
    return "<s>" * engine.adds_bos + text, False


def generate(engine, http):
    body = http.body
    if body.get("tool_choice") == "auto" and not engine.has_tools:
        raise Refused(
            400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
    if len(body.get("structured_outputs", "-")) != 1:
        raise Refused(400, "You can only use one kind of structured outputs constraint")
    if body.get("cache_salt") == "":
        raise Refused(400, "Parameter 'cache_salt' must be a non-empty string if provided.")
    limit, alternatives = scripted_openai.asked(body)
    if (limit or 0) > engine.context:
        raise Refused(400, f"max_tokens={limit} cannot be greater than max_model_len={engine.context}.")
    seen = engine.see(http, *_prompt(engine, body))
    scripted_openai.admit(engine, seen, limit)
    tokens = engine.run(http, seen, limit, body.get("stop", ()), salt=body.get("cache_salt"))
    scripted_openai.stream(
        http, seen, tokens, alternatives, lambda: {"stop_reason": seen.stop or None}, reasoning="reasoning"
    )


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


def models(engine, http):
    card = {"id": engine.model, "owned_by": "vllm", "root": engine.weights, "parent": None}
    return {"object": "list", "data": [card | {"max_model_len": engine.context}]}


ROUTES = {
    "/health": lambda engine, http: {},
    "/v1/models": models,
    "/tokenize": tokenize,
    "/detokenize": lambda engine, http: {"prompt": engine.detokenize(http.body["tokens"])},
    "/v1/chat/completions": generate,
    "/v1/completions": generate,
    "/v1/embeddings": embeddings,
}
