"""Every id that a client sees holds the digits of its request's id, so a record is found with no index."""

import re

from llm_server.generation import new_id

_REQUEST = "req_"
_SHARED_DIGITS = 18  # a response's id has room for no more, after the 14 digits of its time
_OF_REPLY = re.compile(r"(?:req_|chatcmpl-|cmpl-|msg_|batch_req_)([0-9a-f]{24})")
_OF_RESPONSE = re.compile(r"[a-z]+_[0-9a-f]{14}([0-9a-f]{18})[0-9a-f]*")  # or of one of its items


def reply_id(prefix: str, request_id: str) -> str:
    return prefix + request_id.removeprefix(_REQUEST)


def response_digits(request_id: str) -> str:
    """What the id of this request's response ends in."""
    return request_id.removeprefix(_REQUEST)[:_SHARED_DIGITS]


def request_prefix(id: str) -> str | None:
    """What the ids of the requests behind a reply begin with. None if `id` is not a reply's."""
    found = _OF_REPLY.fullmatch(id) or _OF_RESPONSE.fullmatch(id)
    return _REQUEST + found[1] if found else None


def retry_id(response_id: str) -> str:
    """A new request id for another attempt at a background response."""
    fresh, prefix = new_id(_REQUEST), request_prefix(response_id) or ""
    return prefix + fresh[len(prefix) :]
