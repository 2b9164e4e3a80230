"""The scripted engine's `task`: its rerank and transcription routes, and which routes each task has.

A document's score is the number of the query's words in it. A transcript is the engine's `reply`, and
every recording lasts `HEARD_SECONDS` on vLLM, while other engines do not tell.
"""

import io

from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from tests.support.scripted_http import Refused

HEARD_SECONDS = 3725.5
_VLLM_ROUTES = {
    "chat": ("/v1/chat/completions", "/v1/completions"),
    "embedding": ("/v1/embeddings", "/v1/rerank"),
    "rerank": ("/v1/rerank",),
    "transcription": ("/v1/audio/transcriptions",),
}


def rerank(engine, http):
    if "query" not in http.body:
        raise Refused(400, '"query" must be provided', "invalid_request_error")
    query, documents = http.body["query"], http.body["documents"]
    seen = engine.see(http, "".join(f"{query}\n{document}" for document in documents))
    if any(engine.count(f"{query}\n{document}") > engine.context for document in documents):
        raise Refused(400, f"This model's maximum context length is {engine.context} tokens.")
    list(engine.run(http, seen, reuse=False, script=[("text", "")]))
    results = [
        {"index": index, "relevance_score": len(set(query.split()) & set(document.split()))}
        for index, document in enumerate(documents)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return {"results": results[: http.body.get("top_n")], "usage": {"total_tokens": len(seen.tokens)}}


def transcribe(engine, http):
    kind, options = parse_options_header(http.headers["content-type"])
    _, form, files = FormDataParser().parse(io.BytesIO(http.data), kind, len(http.data), options)
    with files["file"].stream as file:
        http.body = form.to_dict(flat=False) | {"file": file.read(), "filename": files["file"].filename}
    if http.body["file"].startswith(b"not audio"):
        raise Refused(400, "Invalid or unsupported audio file.", "BadRequestError")
    list(engine.run(http, engine.see(http, "a"), reuse=False, script=[("text", "")]))
    if engine.kind != "vllm":
        return {"text": engine.reply}
    if form["response_format"] == "json":
        return {"text": engine.reply, "usage": {"type": "duration", "seconds": round(HEARD_SECONDS + 0.5)}}
    first, _, rest = engine.reply.partition(" ")
    more = {"seek": 0, "tokens": [1], "temperature": 0.0, "avg_logprob": -0.1, "compression_ratio": 1.0}
    segments = [
        {"id": 0, "start": 0.0, "end": 1.25, "text": f" {first}", "no_speech_prob": None} | more,
        {"id": 1, "start": 1.25, "end": HEARD_SECONDS, "text": f" {rest}", "no_speech_prob": None} | more,
    ]
    verbose = {"duration": HEARD_SECONDS, "language": "en", "segments": segments, "words": None}
    return {"text": engine.reply} | verbose


def routes_for(engine, routes):
    own = {"rerank": {"/v1/rerank": rerank}, "transcription": {"/v1/audio/transcriptions": transcribe}}
    if engine.kind != "vllm":
        return routes | own.get(engine.task, {})
    routes = routes | own["rerank"] | own["transcription"]
    return routes | {path: _of_vllm(routes[path]) for paths in _VLLM_ROUTES.values() for path in paths}


def _of_vllm(route):
    def serve(engine, http):
        paths = _VLLM_ROUTES[engine.task] + ("/v1/embeddings",) * (engine.task == "chat" and engine.embeds)
        if http.path not in paths:
            raise Refused(404, "", body={"detail": "Not Found"})
        if http.method == "GET":
            raise Refused(405, "", body={"detail": "Method Not Allowed"})
        return route(engine, http)

    return serve
