"""One client's connection: each request goes to the app, and its answer back.

gunicorn's own parsing and writing took a quarter of the web process's time.
"""

import functools
import logging
import socket
import time
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any
from wsgiref.handlers import format_date_time
from wsgiref.types import WSGIApplication

import msgspec

from llm_server.api.context import ENVIRON_KEY, RequestContext
from llm_server.api.failures import openai_shape
from llm_server.errors import GatewayError, kind_and_place
from llm_server.runtime.sockets import send_all
from llm_server.scheduler.failures import CLIENT_LEFT
from llm_server.web.requests import HttpRequest, RequestReader

log = logging.getLogger(__name__)

_date = functools.lru_cache(maxsize=1)(format_date_time)


class Connections:
    """`app` must call start_response before it returns, as Flask does."""

    def __init__(self, app: WSGIApplication, environ: dict[str, Any]) -> None:
        self.answering = 0
        self.draining = False
        self._app = app
        self._environ = environ

    def serve(self, client: socket.socket, address: tuple[Any, ...]) -> None:
        environ = self._environ | {"REMOTE_ADDR": address[0], "gunicorn.socket": client}
        with closing(RequestReader(client, environ)) as reader, suppress(OSError):
            try:
                while self._answer(request := reader.next(), client):
                    del request  # free the request's memory while the connection is idle
                if request.ended:
                    return
            except GatewayError as error:
                log.info("Refused a request from %s: %s", address[0], error.message)
                body = msgspec.json.encode(openai_shape(error))
                headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
                status = f"{error.status} {HTTPStatus(error.status).phrase}"
                send_all(client, _head(status, headers, "Connection: close") + body)
            reader.linger()

    def _answer(self, request: HttpRequest, client: socket.socket) -> bool:
        """Returns whether the connection can take another request."""
        self.answering += 1
        try:
            return self._run_app(request, client)
        except (ConnectionError, TimeoutError):  # the client has gone, or has stopped reading
            raise
        except Exception as error:
            log.error("%s", kind_and_place(error))
            return False  # close early, so that the client sees an incomplete response
        finally:
            self.answering -= 1
            request.environ.pop("wsgi.input")  # break the reference cycle
            request.unread.clear()

    def _run_app(self, request: HttpRequest, client: socket.socket) -> bool:
        started: list[Any] = []
        environ = request.environ
        body = self._app(environ, lambda *response: started.extend(response))  # type: ignore[arg-type]
        try:
            status, headers = started[:2]
            if environ["REQUEST_METHOD"] == "HEAD" or status.startswith(("204", "304")):
                length: int | None = 0
            else:
                length = next((int(text) for name, text in headers if name.lower() == "content-length"), None)
            chunked = length is None and environ["SERVER_PROTOCOL"] == "HTTP/1.1"
            # Close if a client still awaits "100 Continue": it may or may not send its body.
            keep = request.keep_alive and not (self.draining or request.expects_continue)
            keep = keep and (chunked or length is not None)
            framing = "Connection: keep-alive" if keep else "Connection: close"
            # Send the headers in one write with the first chunk of the body.
            head = _head(status, headers, f"{framing}\r\nTransfer-Encoding: chunked" if chunked else framing)
            sent = 0
            for data in body:
                sent += len(data)
                frame = b"%X\r\n%b\r\n" % (len(data), data) if chunked and data else data
                _send_part(client, head + frame, environ)
                head = b""
            send_all(client, head + b"0\r\n\r\n" if chunked else head)
            return keep and length in (None, sent)
        finally:
            if close := getattr(body, "close", None):
                close()


def _send_part(client: socket.socket, data: bytes, environ: dict[str, Any]) -> None:
    try:
        send_all(client, data)
    except OSError:
        ctx: RequestContext = environ[ENVIRON_KEY]
        ctx.error = ctx.error or CLIENT_LEFT.error()  # or a reply that was cut off would be logged as a 200
        raise


def _head(status: str, headers: list[tuple[str, str]], framing: str) -> bytes:
    fields = "\r\n".join(map(": ".join, headers))
    if not fields.count("\r") == fields.count("\n") == len(headers) - 1:
        raise ValueError("a header holds a line break")
    date = _date(int(time.time()))
    return f"HTTP/1.1 {status}\r\nDate: {date}\r\n{framing}\r\n{fields}\r\n\r\n".encode("latin-1")
