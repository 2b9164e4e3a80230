"""Health probes of child processes. Bare sockets keep client libraries out of the supervisor's memory."""

import socket
from pathlib import Path


def redis_reply(path: Path) -> bytes:
    """+PONG when ready, -LOADING before that, and empty if nothing listens."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            connection.connect(str(path))
            connection.sendall(b"PING\r\n")
            return connection.recv(256).strip()
    except OSError:
        return b""


def http_get(address: tuple[str, int], path: str, key: str = "") -> bytes | None:
    """The body, if the status is 200."""
    login = f"Authorization: Bearer {key}\r\n" if key else ""
    try:
        with socket.create_connection(address, timeout=1) as connection, connection.makefile("rb") as reply:
            connection.sendall(f"GET {path} HTTP/1.0\r\nHost: localhost\r\n{login}\r\n".encode())
            head, _, body = reply.read().partition(b"\r\n\r\n")
    except OSError:
        return None
    return body if head[9:12] == b"200" else None
