"""ChatSession builds a text step by step, with a constraint on each. DocumentCaches manages documents.

This module is public, and imports nothing of the server.
"""

import json
import random
import re
import string
import time
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Protocol, Self
from urllib.parse import quote

import requests

__all__ = ["ChatSession", "CutShort", "DocumentCaches", "SessionError"]

# Every run of digits is bounded, since a small model can write digits until its tokens run out.
_INTEGER = r"-?(?:0|[1-9][0-9]{0,17})"
_DECIMALS = r"\.[0-9]{1,15}"
_DENOMINATOR = r"/[1-9][0-9]{0,17}"
_LONGEST_NUMBER = 38
_OVERRUN = 8  # characters; room for a word's first token
_LIMIT_NAMES = ("max_new_tokens", "max_completion_tokens", "max_tokens", "n_predict", "num_predict")
_MAX_RETRY_AFTER = 60  # seconds; a server that asks for a longer one gets no retry

_Document = str | Mapping[str, Any]  # its text, or its `text`, `id` and `metadata`


class SessionError(Exception):
    """A request failed. `status` and `code` are the server's, or None if it did not answer."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code


class CutShort(SessionError):
    """The token limit was reached before the text met its constraint. `text` is what was written."""

    def __init__(self, text: str) -> None:
        message = f"The token limit cut the text short of its form, at {text[-80:]!r}. Raise max_new_tokens."
        super().__init__(message, code="cut_short")
        self.text = text


class _HasSchema(Protocol):
    def model_json_schema(self) -> dict[str, Any]: ...


class _Client:
    """A connection to one server, with one key."""

    def __init__(
        self, url: str, api_key: str | None, headers: Mapping[str, str] | None, timeout: float
    ) -> None:
        if not re.match(r"(?i)https?://[^/]", url):
            raise ValueError(f"url must look like http://host:port, not {url!r}")
        self.url = re.sub(r"(/v1(/completions)?|/generate)?/*$", "", url)
        self.timeout = timeout
        self._http = requests.Session()
        if api_key:
            self._http.headers["authorization"] = f"Bearer {api_key.strip()}"
        self._http.headers.update(headers or {})
        if "authorization" in self._http.headers:
            self._http.auth = lambda request: request  # or a login from ~/.netrc would replace the header

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _request(
        self, method: str, route: str, body: dict[str, Any] | None, retries: int
    ) -> requests.Response:
        data = None if body is None else json.dumps(body).encode()
        backoff = 0.5
        while True:
            usual = backoff * random.uniform(0.75, 1)
            try:
                response = self._http.request(
                    method,
                    self.url + route,
                    data=data,
                    headers={"content-type": "application/json"},
                    timeout=(min(self.timeout, 10), self.timeout),
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                failure = SessionError(f"No answer from {self.url}: {error}")
                # A wrong URL or certificate stays wrong.
                pause = None if isinstance(error, ValueError | requests.exceptions.SSLError) else usual
            else:
                if response.status_code == 200:
                    return response
                failure, pause = _error_of(response), _retry_delay(response, usual)
            if retries <= 0 or pause is None:
                raise failure
            time.sleep(pause)
            retries, backoff = retries - 1, min(backoff * 2, 8)


class ChatSession(_Client):
    """Each step continues `history` and returns the new text. Only the caller changes `history`.

    `sampling` holds fields of /v1/completions for every step; steps are greedy unless it has a
    temperature or `do_sample`. `retry_count` counts the attempts after the first, and `timeout` is
    the seconds that one attempt may wait. `usage` has the token counts of the latest request.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        model: str | None = None,
        history: str = "",
        sampling: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        retry_count: int = 2,
        timeout: float = 600,
    ) -> None:
        super().__init__(url, api_key, headers, timeout)
        self.model = model
        self.history = history
        self.sampling = dict(sampling or {})
        self.retry_count = retry_count
        self.usage: dict[str, Any] = {}

    def add_prompt(self, text: str) -> None:
        self.history += text

    def del_last_prompt(self, n: int) -> None:
        """Delete the last `n` characters, or all if there are fewer."""
        if n < 0:
            raise ValueError("n counts characters, so it cannot be negative")
        self.history = self.history[: max(len(self.history) - n, 0)]

    def generate(
        self,
        regex: str | None = None,
        max_new_tokens: int | None = None,
        prefix_regex: str | None = None,
        retry_count: int | None = None,
    ) -> str:
        """Free text, or text that matches `prefix_regex` followed by `regex`."""
        if prefix_regex:
            regex = _concatenated(prefix_regex, regex or r"[\s\S]*")
        text, cut = self._step({"regex": regex} if regex else None, self._limit(max_new_tokens), retry_count)
        if regex and cut and not _matches(regex, text):
            raise CutShort(text)
        return text

    def select(
        self, options: Iterable[str], max_new_tokens: int | None = None, prefix_regex: str | None = None
    ) -> str:
        """One of `options`, which are literal text."""
        texts = [] if isinstance(options, str) else list(options)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError("options must be a list of one or more strings")
        longest = max(len(text.encode()) for text in texts)
        # If one option is a prefix of another, the model must be free to choose where to stop.
        open_ended = all(texts) and any(b.startswith(a) for a, b in pairwise(sorted(set(texts))))
        if prefix_regex or open_ended:
            endings = "".join(sorted({text[-1] for text in texts})) if open_ended else ""
            regex = f"(?:{'|'.join(map(_escaped, texts))})"
            return self._bounded(regex, max_new_tokens, prefix_regex, longest, endings)
        text, _ = self._step({"choice": texts}, longest + 1 if max_new_tokens is None else max_new_tokens)
        if text not in texts:
            raise CutShort(text)
        return text

    def gen_int(self, max_new_tokens: int | None = None, prefix_regex: str | None = None) -> str:
        """Such as -12."""
        return self._bounded(_INTEGER, max_new_tokens, prefix_regex)

    def gen_float(self, max_new_tokens: int | None = None, prefix_regex: str | None = None) -> str:
        """Such as -1.5: always with decimals."""
        return self._bounded(_INTEGER + _DECIMALS, max_new_tokens, prefix_regex)

    def gen_number(self, max_new_tokens: int | None = None, prefix_regex: str | None = None) -> str:
        """Such as 12 or 1.5."""
        return self._bounded(f"{_INTEGER}(?:{_DECIMALS})?", max_new_tokens, prefix_regex)

    def gen_number_v2(self, max_new_tokens: int | None = None, prefix_regex: str | None = None) -> str:
        """Such as 12, 1.5 or 3/4."""
        regex = f"{_INTEGER}(?:{_DECIMALS}|{_DENOMINATOR})?"
        return self._bounded(regex, max_new_tokens, prefix_regex)

    def gen_json_object(
        self,
        model_or_schema: _HasSchema | type[Any] | Mapping[str, Any] | str,
        max_new_tokens: int | None = None,
        prefix_regex: str | None = None,
        whitespace_pattern: str | None = None,
        ensure_ascii: bool = False,
    ) -> str:
        """JSON text that fits a pydantic model or a JSON schema.

        `whitespace_pattern` is a regex for the space between JSON's tokens, and "" allows none.
        `ensure_ascii` writes the JSON's other characters as escapes.
        """
        form: dict[str, Any] = {"json": _schema_of(model_or_schema) or {"type": "object"}}
        if whitespace_pattern is not None:
            form["whitespace_pattern"] = whitespace_pattern or "(?:)"
        prefix, limit = "", self._limit(max_new_tokens)
        if prefix_regex:
            # No engine joins a regex to a schema, so the prefix is a step of its own. It runs up to the
            # opening brace, so that the model ends it by starting the object, as it would in one step.
            prefix = self.generate(r"\{", limit, prefix_regex)[:-1]
            if limit > 0:
                limit = max(limit - self.usage.get("completion_tokens", 0) + 1, 1)
        text, cut = self._step(form, limit, after=prefix)
        if cut and not _is_json(text):
            raise CutShort(prefix + text)
        if ensure_ascii:
            text = re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
        return prefix + text

    def _bounded(
        self,
        regex: str,
        max_new_tokens: int | None,
        prefix_regex: str | None,
        longest: int = _LONGEST_NUMBER,
        endings: str = string.digits,
    ) -> str:
        """A match of `regex`, which has at most `longest` bytes and ends in one of `endings`.

        A model ends a number by writing what follows it, and seldom with an end-of-text token: held to
        digits alone, it turns 12 into 1266666. So a few other characters may follow, and are dropped.
        """
        if max_new_tokens is None:
            max_new_tokens = -1 if prefix_regex else longest + 1  # no token is shorter than a byte
        if not endings:
            return self.generate(regex, max_new_tokens, prefix_regex)
        others = _escaped(endings).replace("-", r"\-")
        text = self.generate(f"{regex}[^{others}]{{0,{_OVERRUN}}}", max_new_tokens, prefix_regex)
        return text[: max(map(text.rfind, endings)) + 1]

    def _limit(self, given: int | None) -> int:
        limits = [given, *map(self.sampling.get, _LIMIT_NAMES)]
        return next((limit for limit in limits if limit is not None), -1)

    def _step(
        self, form: dict[str, Any] | None, limit: int, retry_count: int | None = None, after: str = ""
    ) -> tuple[str, bool]:
        """The text, and whether the token limit ended it."""
        body = {name: value for name, value in self.sampling.items() if name not in _LIMIT_NAMES}
        if body.get("temperature") is None and not body.get("do_sample"):
            body["temperature"] = 0
        prompt = (self.history or "\n") + after  # an engine cannot start from nothing
        body |= {"model": self.model, "prompt": prompt, "max_tokens": limit, "stream": False}
        if form:
            body["structured_outputs"] = form
        retries = self.retry_count if retry_count is None else retry_count
        response = self._request("POST", "/v1/completions", body, retries)
        try:
            reply = response.json()
            choice, self.usage = reply["choices"][0], reply["usage"]
            return choice["text"], choice["finish_reason"] == "length"
        except (ValueError, LookupError, TypeError):
            message = f"{self.url} did not answer with a completion: {response.text[:200]!r}"
            raise SessionError(message, response.status_code) from None


class DocumentCaches(_Client):
    """The key's document caches, and those that are shared with it. Methods return the server's JSON."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600,
    ) -> None:
        super().__init__(url, api_key, headers, timeout)

    def create(self, name: str, documents: Iterable[_Document], **fields: Any) -> dict[str, Any]:
        """`fields` may be `model`, `instructions` and `filters`."""
        return self._call("POST", body={**fields, "name": name, "documents": _as_objects(documents)})

    def add(self, name: str, documents: Iterable[_Document]) -> dict[str, Any]:
        return self._call("POST", name, "documents", body={"documents": _as_objects(documents)})

    def ask(self, name: str, query: str, **fields: Any) -> dict[str, Any]:
        return self._call("POST", name, "query", body={**fields, "query": query})

    def list(self) -> dict[str, Any]:
        return self._call("GET")

    def share(self, name: str, *, team: str | None = None, everyone: bool = False) -> dict[str, Any]:
        return self._call("POST", name, "share", body={"team": team, "everyone": everyone})

    def unshare(self, name: str) -> dict[str, Any]:
        return self._call("DELETE", name, "share")

    def delete(self, name: str) -> dict[str, Any]:
        return self._call("DELETE", name)

    def _call(self, method: str, *path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        route = "/".join(["/v1/document-caches", *[quote(part, safe="") for part in path]])
        # No retries: a second `create` or `delete` would fail because the first had worked.
        response = self._request(method, route, body, retries=0)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            message = f"{self.url} did not answer with a JSON object: {response.text[:200]!r}"
            raise SessionError(message, response.status_code) from None


def _as_objects(documents: Iterable[_Document]) -> list[dict[str, Any]]:
    if isinstance(documents, str | Mapping):
        raise TypeError("documents must be a list, even if there is only one")
    return [{"text": each} if isinstance(each, str) else dict(each) for each in documents]


def _escaped(text: str) -> str:
    """Not re.escape: some engines' regex libraries refuse its escapes of spaces and signs."""
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)


def _concatenated(first: str, second: str) -> str:
    """Join two regexes, dropping the anchors between them, which could never match."""
    if first.endswith("$") and (len(first) - len(first[:-1].rstrip("\\"))) % 2:
        first = first[:-1]
    return f"(?:{first})(?:{second.removeprefix('^')})"


def _matches(regex: str, text: str) -> bool:
    try:
        return re.fullmatch(regex, text) is not None
    except re.error:  # the server reads more kinds of pattern than Python does
        return False


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _schema_of(given: Any) -> Any:
    if hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    if not isinstance(given, Mapping | str):
        raise TypeError("model_or_schema must be a pydantic model, or a JSON schema as a dict or as text")
    return given if isinstance(given, str) else dict(given)


def _error_of(response: requests.Response) -> SessionError:
    status = response.status_code
    try:
        error = response.json()["error"]
        return SessionError(error["message"], status, error.get("code"))
    except (ValueError, LookupError, TypeError):  # a proxy's page, say
        return SessionError(f"HTTP {status}: {response.text[:200]}", status)


def _retry_delay(response: requests.Response, usual: float) -> float | None:
    """The seconds to wait before another attempt, or None if none is worth making."""
    status, headers = response.status_code, response.headers
    if headers.get("x-should-retry") == "false" or (status < 500 and status not in (408, 409, 429)):
        return None
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if headers.get(name, "").isdecimal():
            asked = int(headers[name]) * unit
            return asked if asked <= _MAX_RETRY_AFTER else None
    return usual
