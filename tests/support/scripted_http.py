"""The scripted engine's HTTP server, and the faults that happen on the wire."""

import json
import select
import selectors
import socket
import socketserver
import threading
import time
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from tests.support.ports import free_port


class Gone(Exception):
    """The client closed its socket."""


class Dropped(Exception):
    """The engine closes the socket."""


class Refused(Exception):
    def __init__(self, status, message, kind="server_error", body=None, headers=None, **more):
        self.status, self.headers = status, headers or {}
        self.body = body or {"error": {"code": status, "message": message, "type": kind, **more}}


class Exchange(socketserver.StreamRequestHandler):
    """One connection. A route is a function of (engine, exchange) that returns JSON or sends events."""

    disable_nagle_algorithm = True
    prefix = b"data: "

    def handle(self):
        self.engine = self.server.engine
        self.engine.connections += 1
        with suppress(Gone, Dropped, OSError):
            while line := self.rfile.readline():
                self.method, target = line.decode().split()[:2]
                self._serve(target)
                if self.headers.get("connection") == "close":
                    break

    def _serve(self, target):
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        self.headers = {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self.data = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_form = self.headers.get("content-type", "").startswith("multipart/")
        self.body = {} if is_form else json.loads(self.data or "{}")
        url = urlsplit(target)
        self.path, self.query, self.streaming = url.path, dict(parse_qsl(url.query)), False
        headers = {}
        try:
            status, answer = 200, self._route()
        except Refused as refused:
            status, answer, headers = refused.status, refused.body, refused.headers
            if self.streaming:
                self.event(answer)
        if self.streaming:
            self.write(b"0\r\n\r\n")
            if self.engine.kind == "llama.cpp":
                raise Dropped
        else:
            data = json.dumps(answer).encode()
            head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%b\r\n"
            more = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
            self.write(head % (status, len(data), more) + data)

    def _route(self):
        engine = self.engine
        if self.path == "/scripted":
            return engine.control(self.body)
        engine.paths.append(self.path)
        self.wait(lambda: engine.fault != "frozen")
        if engine.fault == "loading":
            raise Refused(503, "Loading model", "unavailable_error")
        if engine.api_key and self.headers.get("authorization") != f"Bearer {engine.api_key}":
            raise Refused(401, "Invalid API Key", "authentication_error")
        route = engine.routes.get(self.path, self.server.routes.get(self.path.rstrip("0123456789")))
        if not route:
            raise Refused(404, "File Not Found", "not_found_error")
        return route(engine, self)

    def write(self, data):
        try:
            for piece in [data[at : at + 1] for at in range(len(data))] if self.engine.bytewise else [data]:
                self.connection.sendall(piece)
        except OSError:
            raise Gone from None

    def chunk(self, data):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        pieces = [data[at : at + 1] for at in range(len(data))] if self.engine.bytewise else [data]
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
        self.write(chunks if self.streaming else head + chunks)
        self.streaming = True

    def event(self, value):
        data = value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()
        self.chunk((b": ping\n\n" if self.engine.comments else b"") + self.prefix + data + b"\n\n")

    def wait(self, condition, changed=None, step=0.005):
        """Wait for the condition, or raise Gone as soon as the client leaves."""
        while True:
            if changed:
                with changed:
                    if changed.wait_for(condition, step):
                        return
            elif condition():
                return
            poll = select.poll()
            poll.register(self.connection, select.POLLIN)
            if poll.poll(0 if changed else step * 1000):
                raise Gone

    def fail(self, fault):
        if fault == "error":
            self.chunk(b": error follows\n\n")
            raise Refused(500, "scripted failure")
        if fault == "silent":
            self.wait(lambda: False)
        while fault == "chatter":
            self.chunk(b": still here\n\n")
            time.sleep(0.01)
        if fault == "garbage":
            self.event(b'{"content": "Hel')
        if fault in ("ended", "garbage"):
            self.chunk(b"\n")
            self.write(b"0\r\n\r\n")
        raise Dropped


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, engine, routes):
        super().__init__(("127.0.0.1", engine.port or free_port()), Exchange)
        self.engine, self.routes, self.clients = engine, routes, set()
        self._stopped, self._stopper = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self):
        """Unlike `serve_forever`, this does not wake again and again to see whether it should stop."""
        with self._stopped, selectors.DefaultSelector() as selector:
            for each in (self.socket, self._stopped):
                selector.register(each, selectors.EVENT_READ)
            while [key.fileobj for key, _ in selector.select()] == [self.socket]:
                self._handle_request_noblock()

    def get_request(self):
        client, address = super().get_request()
        if self.engine.tls:
            client = self.engine.tls.wrap_socket(client, server_side=True)
        self.clients.add(client)
        return client, address

    def close_request(self, client):
        self.clients.discard(client)
        super().close_request(client)

    def stop(self):
        self._stopper.close()
        self._acceptor.join()
        self.server_close()
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + 2
        while self.clients and time.monotonic() < deadline:
            time.sleep(0.002)
