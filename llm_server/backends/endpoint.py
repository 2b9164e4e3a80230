"""How to reach one engine: its address, its certificate and its key. Streams and other calls share this."""

import os
import socket
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from llm_server.backends import failures
from llm_server.config import BackendConfig

if TYPE_CHECKING:
    import ssl

# Firewalls drop idle connections silently, and a request on a dropped one would wait out its time limit.
MAX_IDLE_SECONDS = 30


class LaunchedBackend(BackendConfig, frozen=True):
    """An engine that a launcher starts. It comes from Redis, and never from the settings."""

    fixed_id: str = ""  # so that what is known of it outlives its address
    device: str = ""
    key: str = ""
    takes_turns: bool = False  # its device cannot hold all its models at once

    @property
    def id(self) -> str:
        return self.fixed_id

    def __repr__(self) -> str:
        return f"LaunchedBackend({self.url!r})"  # without the key


class Endpoint:
    def __init__(self, config: BackendConfig) -> None:
        self.root = config.root
        self.url = urlsplit(config.root)
        self.path_prefix = quote(self.url.path, safe="/%:@")
        self._config = config
        self._address: tuple[socket.AddressFamily, Any] | None = None

    @cached_property
    def headers(self) -> dict[str, str]:
        """The headers of every request."""
        headers = {
            "Host": self.url.netloc.encode("idna").decode(),
            "User-Agent": "llm-server",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
        }
        if isinstance(self._config, LaunchedBackend):
            headers["Authorization"] = f"Bearer {self._config.key}"
        elif name := self._config.api_key_env:
            key = os.environ.get(name, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise failures.misconfigured(f"{self.root}: api_key_env names {name}, which holds no key")
            headers["Authorization"] = f"Bearer {key}"
        return headers

    def connect(self) -> socket.socket:
        """A new connection, made within `connect_seconds` and never through a proxy."""
        tls = self._tls if self.url.scheme == "https" else None
        sock = None
        try:
            # Under gevent a DNS look-up costs a trip to a thread, so the address is kept until it fails.
            if known := self._address:
                sock = socket.socket(known[0])
                sock.settimeout(self._config.connect_seconds)
                sock.connect(known[1])
            else:
                port = self.url.port or (443 if tls else 80)
                sock = socket.create_connection((self.url.hostname, port), self._config.connect_seconds)
                self._address = (sock.family, sock.getpeername())
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return tls.wrap_socket(sock, server_hostname=self.url.hostname) if tls else sock
        except BaseException as error:
            if sock:
                sock.close()
            if not isinstance(error, OSError):
                raise
            self._address = None
            raise failures.unreachable(f"cannot connect to {self.root}: {error}") from None

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        try:
            return ssl.create_default_context(cafile=self._config.ca_file or None)
        except OSError as error:
            raise failures.misconfigured(f"ca_file {self._config.ca_file}: {error}") from None
