"""The socket that clients connect to."""

import errno
import socket

from llm_server.config import ServerConfig
from llm_server.errors import SetupError


def bind(server: ServerConfig) -> socket.socket:
    """Claim the port without listening yet, so that early clients are refused and not kept waiting."""
    listener = socket.socket(socket.AF_INET6 if ":" in server.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((server.host, server.port))
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {server.port} is in use. Choose another with --port.") from None
        raise SetupError(f"Cannot listen on {server.host} port {server.port}: {error.strerror}") from None
    return listener


def local_address(listener: socket.socket) -> tuple[str, int]:
    """The host and port at which a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
