"""The `requests` session for every engine call but a generation stream: probes, counts, embeddings, slots."""

import http.client
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidChunkLength, ReadTimeoutError

from llm_server.backends import failures
from llm_server.backends.endpoint import Endpoint
from llm_server.backends.response import read_bounded
from llm_server.backends.transport import EnginePool, StaleConnection
from llm_server.errors import EngineError


class EngineSession(requests.Session):
    """It uses no proxy variable, .netrc, cookie or redirect. Greenlets and threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.trust_env = False
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))
        self.mount(f"{endpoint.url.scheme}://", _Adapter(endpoint))
        self._endpoint = endpoint
        self._base_url = f"{endpoint.url.scheme}://{endpoint.url.netloc}{endpoint.path_prefix}"

    def fetch(
        self, path: str, body: bytes | None, timeout: float, content_type: str = "application/json"
    ) -> tuple[int, bytes]:
        """POST `body`, or GET if there is none. `timeout` bounds the whole response."""
        endpoint = self._endpoint
        headers = endpoint.headers | ({} if body is None else {"Content-Type": content_type})
        request = requests.Request(
            "GET" if body is None else "POST", self._base_url + path, headers, data=body
        )
        while True:
            try:
                with self.send(request.prepare(), timeout=timeout, stream=True) as response:
                    if response.status_code == 429 and (wait := response.headers.get("retry-after")):
                        raise failures.busy(f"{endpoint.root} answered 429", failures.seconds_to_wait(wait))
                    return response.status_code, read_bounded(response.iter_content(65536), endpoint.root)
            except StaleConnection:
                continue  # The pool has dropped that connection, and opens a new one in its place.
            except requests.RequestException as error:
                raise _engine_error(error, endpoint.root) from None

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Even with `allow_redirects=False`, requests would read a redirect's body with no size limit."""
        return


class _Adapter(HTTPAdapter):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._pool = EnginePool(endpoint)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> EnginePool:
        return self._pool

    def close(self) -> None:
        self._pool.close()


def _engine_error(error: requests.RequestException, root: str) -> EngineError:
    """requests and urllib3 each wrap the cause, as the last argument of an exception of their own."""
    cause: BaseException = error
    while cause.args and isinstance(cause.args[-1], BaseException):
        cause = cause.args[-1]
    if isinstance(cause, ReadTimeoutError | TimeoutError):
        return failures.timed_out(f"{root} was silent past its time limit")
    if isinstance(error, requests.exceptions.InvalidURL):
        return failures.unreachable(f"cannot connect to {root}: {cause}")
    if isinstance(cause, http.client.IncompleteRead) and not isinstance(cause, InvalidChunkLength):
        return failures.cut_off(f"{root} closed the connection early")
    if isinstance(cause, http.client.HTTPException) and not isinstance(cause, OSError):
        # Only the type is logged: the message would quote the response, which may hold a prompt.
        return failures.malformed(f"{root} does not speak HTTP: {type(cause).__name__}")
    return failures.cut_off(f"{root}: {cause}")
