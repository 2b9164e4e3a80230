"""What went wrong with an engine, as an error that a client may read and a detail for the operator."""

import re
import time
from email.utils import parsedate_to_datetime

import msgspec

from llm_server.errors import CONTEXT_EXCEEDED, EngineError, GatewayError, invalid
from llm_server.prompt.redaction import redact_engine_message

_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length|maximum model length"
    r"|exceeds (the )?(available |maximum )?context|too large to process"
    r"|(prompt|input) is too long|max_req_total_len"
    r"|tokens, but the model takes at most"  # transformers serve
    r"|trying to keep the first \d+ tokens|number of tokens to keep from the initial prompt"  # LM Studio
    r"|longer than the model's context length|exceeds the maximum allowed length",  # SGLang
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderation|flagged|guardrail|content[_ ](filter|policy)", re.IGNORECASE)
_LOADING = re.compile(r"\b(loading|starting|not ready)\b", re.IGNORECASE)
# Some engines answer 500 or 404 when a chat template rejects a conversation or the model takes no images.
_REQUEST_AT_FAULT = re.compile(
    r"Jinja Exception|image input|Failed to load image|not a multimodal model|not support (image|vision)"
)
_ADDRESS = re.compile(r"\w{1,10}://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|\[[\da-f]*:[\da-f:]+\](:\d+)?")
_MAX_MESSAGE_CHARS = 500
_MAX_WAIT_SECONDS = 86400


def unreachable(detail: str) -> EngineError:
    message = "The model's engine cannot be reached."
    return EngineError(503, "engine_unavailable", message, down=True, detail=detail)


def loading(detail: str) -> EngineError:
    return EngineError(503, "engine_loading", "The model is still loading.", down=True, detail=detail)


def busy(detail: str, retry_after: float | None = None) -> EngineError:
    error = EngineError(503, "engine_busy", "The model's engine is overloaded.", detail=detail)
    error.retry_after = retry_after
    return error


def seconds_to_wait(retry_after: str) -> float | None:
    """A Retry-After header, which is a number of seconds or a date. None if it is neither."""
    try:
        if re.fullmatch(r"\s*\d+(\.\d+)?\s*", retry_after):
            seconds = float(retry_after)
        else:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), _MAX_WAIT_SECONDS)


def timed_out(detail: str) -> EngineError:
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


def from_status(status: int, body: bytes, root: str, sent: object = None) -> GatewayError:
    """The error that an engine's response stands for. An error event inside a stream has status 0.

    `sent` is the body of the request, which the engine may quote.
    """
    code, kind, message = _parse_error(body)
    status = status or code or 500
    reason = redact_engine_message(message, sent)
    detail = f"{root} answered {status}: {reason}"

    def refusal(code: str, summary: str) -> GatewayError:
        shown = _ADDRESS.sub("(address)", message).replace(root.partition("://")[2], "(address)")
        return GatewayError(400, code, f"{summary}: {shown}", detail=detail, redacted=f"{summary}: {reason}")

    # A 400 may quote the prompt, so there only the error's type and code count.
    if status in (400, 403) and _MODERATED.search(f"{kind} {message}" if status == 403 else kind):
        return refusal("content_filter", "The model's provider refused the content")
    if status in (401, 403):
        return misconfigured(f"{root} answered {status}: name the variable with its key in api_key_env")
    if status == 503 and _LOADING.search(message):
        return loading(f"{root} is loading its model")
    if _OVERFLOW.search(f"{kind} {message}"):
        return refusal(CONTEXT_EXCEEDED, "The input does not fit the model")
    if status in (400, 413, 417, 422) or _REQUEST_AT_FAULT.search(message):
        return refusal("engine_refused", "The model's engine refused the request")
    if status in (429, 503):
        return busy(detail)
    if status in (404, 405) or 300 <= status < 400:
        return misconfigured(f"{detail}: check the backend's url, kind and model")
    return EngineError(502, "engine_error", f"The model's engine failed with status {status}.", detail=detail)


def _parse_error(body: bytes) -> tuple[int, str, str]:
    """The status, type and message in an error body, whichever of the usual shapes it has."""
    try:
        error = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        error = body[:_MAX_MESSAGE_CHARS].decode(errors="replace")
    if isinstance(error, list) and len(error) == 1:  # as Google's API sends it
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return 0, "", str(error)[:_MAX_MESSAGE_CHARS]
    code = error.get("code")
    message = str(error.get("message") or error.get("detail") or "no reason given")[:_MAX_MESSAGE_CHARS]
    return code if isinstance(code, int) else 0, f"{error.get('type')} {code}", message
