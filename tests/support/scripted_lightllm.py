"""The scripted engine as LightLLM of July 2025, after lightllm/server/api_lightllm.py and its parameters."""

from contextlib import closing

from tests.support.scripted_http import Dropped, Refused


def _refuse(message):
    raise Refused(417, message, body={"message": message})


def _checked(parameters):
    """Its parameters are a C struct, so a null is an error, as is a value out of range."""
    if None in parameters.values():
        _refuse("must be real number, not NoneType")
    given = parameters.get
    faults = {
        "top_k must be -1 (disable), or at least 1": given("top_k", -1) == 0,
        "top_p must be in (0.0, 1.0]": not 0 < given("top_p", 1) <= 1,
        "penalty too low": min(given("presence_penalty", 0), given("repetition_penalty", 1) - 1) < 0,
        "min_new_tokens out of range": not 1 <= given("min_new_tokens", 1) <= given("max_new_tokens", 16),
        "Too many stop sequence groups.": len(given("stop_sequences", ())) > 10,
        "constraint is too long.": any(len(str(value).encode()) >= 2048 for value in parameters.values()),
    }
    for message, found in faults.items():
        if found:
            _refuse(message)
    return given("max_new_tokens", 16)


def generate(engine, http):
    """Only its refusal of a request that is too long; the gateway generates by the other route."""
    limit, size = _checked(http.body["parameters"]), engine.count(http.body["inputs"])
    assert size + limit > engine.context
    _refuse(f"the input prompt token len {size} + max_new_tokens         {limit} > {engine.context}")


def generate_stream(engine, http):
    parameters = http.body["parameters"]
    limit = _checked(parameters)
    seen = engine.see(http, http.body["inputs"], parameters.get("add_special_tokens", True))
    http.prefix = b"data:"
    if not seen.tokens or len(seen.tokens) + limit > engine.context:
        http.chunk(b"\n")  # The length is checked only once the stream has begun.
        raise Dropped

    def send(text, count, reason=None):
        token = {"id": 7, "text": text, "logprob": -0.25, "special": False, "count_output_tokens": count}
        token["prompt_tokens"] = len(seen.tokens)
        http.event(
            {"token": token, "generated_text": None, "finished": bool(reason), "finish_reason": reason}
        )

    with closing(engine.run(http, seen, limit)) as tokens:
        last = None
        for _, piece in tokens:
            if seen.written == limit:
                last = piece
            else:
                send(piece, seen.written)
    if last is None:
        send("", seen.written + 1, "stop")  # the end-of-text token
    else:
        send(last, limit, "length")


def tokens(engine, http):
    begin = http.body.get("parameters", {}).get("add_special_tokens", True)
    return {"ntokens": len(engine.tokenize(http.body["text"], begin=begin))}


ROUTES = {
    "/health": lambda engine, http: {"message": "Ok"},
    "/get_model_name": lambda engine, http: {"model_name": f"{engine.model}-{engine.weights}"},
    "/generate": generate,
    "/generate_stream": generate_stream,
    "/tokens": tokens,
}
