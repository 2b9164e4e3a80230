"""The connection to Redis, and the Lua scripts that make each step atomic."""

import hashlib
import re
from importlib.resources import files
from typing import Any

import redis
from gevent.monkey import is_module_patched
from redis.backoff import NoBackoff
from redis.retry import Retry

from llm_server.config import ServerConfig
from llm_server.errors import GatewayError, SetupError
from llm_server.store.names import Names
from llm_server.store.wire import Argument, Command, Wire

StoreError = redis.RedisError

TIMEOUT_SECONDS = 3.0
LEASE_SECONDS = 8  # how long a lease lasts unless it is renewed

# Read with the code, so that an upgrade in place cannot give a running process the next version's scripts.
_LUA = {
    file.name.removesuffix(".lua"): file.read_text(encoding="utf-8")
    for file in files("llm_server.store").joinpath("lua").iterdir()
}


class Store:
    def __init__(
        self, server: ServerConfig, *, connections: int = 32, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        self.server = server
        self.names = Names().prefixed(server.redis_prefix)
        self._scripts: dict[str, tuple[str, str]] = {}
        try:
            pool = redis.BlockingConnectionPool.from_url(
                server.redis_url or f"unix://{server.socket_path}",
                max_connections=connections,
                timeout=30,
                protocol=2,
                socket_timeout=timeout,
                socket_connect_timeout=TIMEOUT_SECONDS,
                # A script that timed out may still have run, so nothing is sent twice.
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            raise SetupError("redis_url must start with redis://, rediss:// or unix://") from None
        self.redis: Any = redis.Redis(connection_pool=pool)
        self._wire = Wire(pool, timeout) if is_module_patched("socket") else None

    def apart(self, *, timeout: float = TIMEOUT_SECONDS) -> "Store":
        """The same Redis on connections of its own, for work that blocks or must not wait its turn."""
        return Store(self.server, connections=1, timeout=timeout)

    def run(self, script: str, *args: Argument, after: Command = ()) -> Any:
        """Run lua/`script`.lua. `after` is a command to run first, in the same round trip."""
        if script not in self._scripts:
            source = self._source(script)
            self._scripts[script] = hashlib.sha1(source.encode()).hexdigest(), source
        digest, source = self._scripts[script]
        try:
            return self._call(*filter(None, (after, ("EVALSHA", digest, 0, *args))))
        except redis.exceptions.NoScriptError:
            return self._call(("EVAL", source, 0, *args))

    def close(self) -> None:
        if self._wire:
            self._wire.close()
        self.redis.connection_pool.disconnect()

    def _call(self, *commands: Command) -> Any:
        if self._wire:
            return self._wire.call(*commands)
        return [self.redis.execute_command(*command) for command in commands][-1]

    def _source(self, script: str) -> str:
        """A script's text, with each `--include NAME` replaced by lua/_NAME.lua once, and names filled in."""
        seen: set[str] = set()

        def expand(name: str) -> str:
            if name in seen:
                return ""
            seen.add(name)
            return re.sub(r"(?m)^--include (\w+)$", lambda match: expand(f"_{match[1]}"), _LUA[name])

        source = expand(script).replace("LEASE_SECONDS", str(LEASE_SECONDS))
        return re.sub(r"\bK\.(\w+)", lambda match: f"'{getattr(self.names, match[1])}'", source)


def connect(server: ServerConfig) -> Store:
    return Store(server)


def unavailable(error: Exception | None = None) -> GatewayError:
    """What a client is told when Redis fails."""
    if isinstance(error, redis.exceptions.OutOfMemoryError):
        return GatewayError(
            503, "store_full", "The server's Redis is out of memory. Try again later.", retry_after=5
        )
    return GatewayError(
        503, "store_unavailable", "The server cannot reach its Redis. Try again.", retry_after=1
    )
