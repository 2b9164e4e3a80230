"""What went wrong with an engine, as an error that a client may read and a detail for the operator."""

import re

import msgspec

from llm_server.errors import CONTEXT_EXCEEDED, EngineError, GatewayError, invalid

_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length|maximum model length"
    r"|exceeds (the )?(available |maximum )?context|too large to process"
    r"|(prompt|input) is too long|max_req_total_len",
    re.IGNORECASE,
)
_LOADING = re.compile(r"\b(loading|starting|not ready)\b", re.IGNORECASE)
# Some builds answer 500 when a chat template rejects a conversation or the model takes no images.
_REQUEST_AT_FAULT = re.compile(r"Jinja Exception|image input is not supported|Failed to load image")
_ADDRESS = re.compile(r"\w{1,10}://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|\[[\da-f]*:[\da-f:]+\](:\d+)?")
_MAX_WORDS = 500


def unreachable(detail: str) -> EngineError:
    message = "The model's engine cannot be reached."
    return EngineError(503, "engine_unavailable", message, down=True, detail=detail)


def loading(detail: str) -> EngineError:
    return EngineError(503, "engine_loading", "The model is still loading.", down=True, detail=detail)


def silent(detail: str) -> EngineError:
    return EngineError(504, "engine_timeout", "The model's engine did not answer in time.", detail=detail)


def cut_off(detail: str) -> EngineError:
    message = "The model's engine broke off before the reply was complete."
    return EngineError(502, "engine_cut_off", message, detail=detail)


def malformed(detail: str) -> EngineError:
    message = "The model's engine sent a reply that cannot be read."
    return EngineError(502, "engine_bad_reply", message, detail=detail)


def misconfigured(detail: str) -> EngineError:
    message = "The model's engine is not set up correctly. The server's log has the cause."
    return EngineError(502, "engine_misconfigured", message, detail=detail)


def empty_prompt() -> GatewayError:
    return invalid("The prompt is empty, and the model cannot start from nothing.", "prompt")


def from_status(status: int, body: bytes, root: str) -> GatewayError:
    """The error that an engine's answer stands for. An error event inside a stream has status 0."""
    code, kind, words = _parts(body)
    status = status or code or 500
    shown = _ADDRESS.sub("(address)", words).replace(root.partition("://")[2], "(address)")
    # Engines quote the input after a colon or in quotation marks, and the log must not hold it.
    gist = re.split(r"[:\n\"'`{\[]", words, maxsplit=1)[0].strip()[:120]
    detail = f"{root} answered {status}: {gist}"
    if status in (401, 403):
        return misconfigured(f"{root} answered {status}: name the variable with its key in api_key_env")
    if status == 503 and _LOADING.search(words):
        return loading(f"{root} is loading its model")
    if _OVERFLOW.search(f"{kind} {words}"):
        return invalid(f"The input does not fit the model: {shown}", code=CONTEXT_EXCEEDED)
    if status in (400, 413, 417, 422) or _REQUEST_AT_FAULT.search(words):
        return invalid(f"The model's engine refused the request: {shown}", code="engine_refused")
    if status in (429, 503):
        return EngineError(503, "engine_busy", "The model's engine is overloaded.", detail=detail)
    if status in (404, 405) or 300 <= status < 400:
        return misconfigured(f"{detail}: check the backend's url, kind and model")
    return EngineError(502, "engine_error", f"The model's engine failed with status {status}.", detail=detail)


def _parts(body: bytes) -> tuple[int, str, str]:
    """The status, type and message in an error body, whichever of the usual shapes it has."""
    try:
        error = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        error = body[:_MAX_WORDS].decode(errors="replace")
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return 0, "", str(error)[:_MAX_WORDS]
    code = error.get("code")
    words = str(error.get("message") or error.get("detail") or "no reason given")[:_MAX_WORDS]
    return code if isinstance(code, int) else 0, f"{error.get('type')} {code}", words
