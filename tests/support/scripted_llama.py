"""The scripted engine as llama-server (build 9222). It always streams."""

import json
from contextlib import closing
from pathlib import Path

from tests.support import scripted_openai
from tests.support.scripted_http import Refused


def props(engine, http):
    return {
        "default_generation_settings": {"n_ctx": engine.context, "params": {}},
        "total_slots": engine.slots,
        "model_path": f"{engine.weights}.gguf",
        "modalities": {"vision": engine.vision, "audio": False},
        "media_marker": f"<__media_{id(engine)}_{engine.starts}__>",
        "chat_template": "{{ chatml }}" if engine.has_template else "",
        "chat_template_caps": {"supports_tools": engine.has_tools, "supports_tool_calls": engine.has_tools},
        "build_info": "b9222-scripted",
    }


def models(engine, http):
    meta = {"n_vocab": 16, "n_ctx": engine.context, "n_embd": 8, "n_params": 1000, "size": 1000}
    meta["vocab_type"] = 2 if engine.task == "chat" else 3
    return {"object": "list", "data": [{"id": engine.model, "owned_by": "llamacpp", "meta": meta}]}


def tokenize(engine, http):
    body = http.body
    return {
        "tokens": engine.tokenize(body["content"], body.get("parse_special", True), body.get("add_special"))
    }


def start(engine, http, prompt):
    body = http.body
    seen = engine.see(http, prompt)
    size = len(seen.tokens)
    if size >= engine.context:
        message = f"request ({size} tokens) exceeds the available context size ({engine.context} tokens)"
        raise Refused(400, message, "exceed_context_size_error", n_prompt_tokens=size, n_ctx=engine.context)
    limit = body.get("n_predict", body.get("max_tokens"))
    slot, reuse = body.get("id_slot", -1), body.get("cache_prompt", True)
    return seen, engine.run(http, seen, limit, body.get("stop", ()), slot, reuse)


def chat(engine, http):
    seen, tokens = start(engine, http, engine.render(http.body))
    alternatives = http.body.get("n_probs") or http.body.get("top_logprobs")

    def extra():
        read = len(seen.tokens) - seen.cached
        return {"timings": {"cache_n": seen.cached, "prompt_n": read, "predicted_n": seen.written}}

    scripted_openai.stream(http, seen, tokens, alternatives, extra=extra)


def infill(engine, http):
    body = http.body
    if not engine.infills:
        raise Refused(
            501, "Infill is not supported by this model: prefix token is missing.", "not_supported_error"
        )
    if any("text" not in each for each in body["input_extra"]):
        raise Refused(400, 'extra_context chunk must contain a "text" field', "invalid_request_error")
    files = "".join(f"{each['filename']}\n{each['text']}" for each in body["input_extra"])
    completion(engine, http, f"{files}\n{body['input_prefix']}\n{body['input_suffix']}\n")


def completion(engine, http, before=""):
    seen, tokens = start(engine, http, before + http.body["prompt"] if before else http.body["prompt"])
    with closing(tokens):
        for _, piece in tokens:
            event = {"index": 0, "content": piece, "stop": False, "tokens_predicted": seen.written}
            if alternatives := http.body.get("n_probs"):
                event["completion_probabilities"] = [scripted_openai.odds(piece, alternatives)]
            http.event(event)
    http.event(
        {
            "content": "",
            "stop": True,
            "id_slot": seen.slot,
            "stop_type": "limit" if seen.finish == "length" else "word" if seen.stop else "eos",
            "stopping_word": seen.stop,
            "tokens_evaluated": len(seen.tokens),
            "tokens_predicted": seen.written,
            "tokens_cached": len(engine.held[seen.slot]),
            "timings": {"cache_n": seen.cached, "prompt_n": len(seen.tokens) - seen.cached},
        }
    )


def slot_action(engine, http):
    if not engine.state_dir:
        raise Refused(501, "This server does not support slots action.", "not_supported_error")
    slot, action = int(http.path.rpartition("/")[2]), http.query.get("action")
    if action not in ("save", "restore", "erase"):
        raise Refused(400, "Invalid action", "invalid_request_error")
    name = http.body.get("filename", "")
    if slot >= engine.slots or "/" in name:
        raise Refused(400, "Invalid slot ID or filename", "invalid_request_error")
    engine.actions.append((action, slot, name))
    path, tokens = Path(engine.state_dir, name), engine.held[slot]
    if action == "save":
        written = path.write_text(json.dumps([engine.slots, tokens]))
        return {"id_slot": slot, "n_saved": len(tokens), "n_written": written}
    engine.held[slot] = []
    if action == "erase":
        return {"id_slot": slot, "n_erased": len(tokens)}
    try:
        slots, tokens = json.loads(path.read_text())
    except (OSError, ValueError):
        slots = None
    if slots != engine.slots:
        raise Refused(400, "Unable to restore slot, no available space in KV cache or invalid slot save file")
    engine.held[slot] = tokens if engine.restores_help else []
    return {"id_slot": slot, "n_restored": len(tokens), "n_read": path.stat().st_size}


ROUTES = {
    "/health": lambda engine, http: {"status": "ok"},
    "/props": props,
    "/v1/models": models,
    "/tokenize": tokenize,
    "/detokenize": lambda engine, http: {"content": engine.detokenize(http.body["tokens"])},
    "/apply-template": lambda engine, http: {"prompt": engine.render(http.body)},
    "/v1/chat/completions": chat,
    "/completion": completion,
    "/infill": infill,
    "/v1/embeddings": scripted_openai.embeddings,
    "/slots/": slot_action,
}
