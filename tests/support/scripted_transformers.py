"""The scripted engine as `transformers serve` 5.25 behaved. It ignores logprobs and schemas."""

from contextlib import closing

from tests.support import scripted_openai
from tests.support.scripted_http import Refused

_NOT_OPENAI = {"top_k", "min_p", "repetition_penalty", "continue_final_message", "add_generation_prompt"}


def generate(engine, http):
    body = http.body
    if unexpected := body.keys() & _NOT_OPENAI:
        raise Refused(422, "", body={"detail": f"Unexpected fields in the request: {unexpected}"})
    seen = engine.see(http, engine.render(body) if "messages" in body else body["prompt"])
    if (length := len(seen.tokens)) >= engine.context:
        detail = (
            f"The prompt has {length} tokens, but the model takes at most {engine.context}, prompt and answer"
        )
        raise Refused(400, "", body={"detail": detail})
    tokens = engine.run(http, seen, body.get("max_tokens", 1024), reuse=False)
    scripted_openai.stream(http, seen, _through_stop(tokens, body.get("stop", ())), None)


def _through_stop(tokens, stops):
    text = ""
    with closing(tokens):
        for kind, piece in tokens:
            yield kind, piece
            text += piece
            if any(stop in text for stop in stops):
                return


ROUTES = {
    "/openapi.json": lambda engine, http: {
        "paths": {path: {} for path in (*ROUTES, "/load_model", "/reset")}
    },
    "/v1/models": scripted_openai.models,
    "/v1/chat/completions": generate,
    "/v1/completions": generate,
}
