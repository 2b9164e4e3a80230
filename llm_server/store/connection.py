"""The connection to Redis, and the Lua scripts that make each step atomic."""

import logging
import re
from collections import Counter
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

import gevent
import redis
from gevent.monkey import is_module_patched

from llm_server.config import ServerConfig
from llm_server.errors import GatewayError
from llm_server.store.multiplexer import Argument, Command, Multiplexer
from llm_server.store.names import Names
from llm_server.store.pools import SentinelPool, is_demotion, not_primary, open_pool
from llm_server.store.scripts import Script, raise_if_lua_error

T = TypeVar("T")
StoreError = redis.RedisError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3.0
SENTINEL_POLL_SECONDS = 0.5
_NO_FUNCTION = re.compile(r"Function not found|'fcall'", re.IGNORECASE)


def _raise_unless_function_is_missing(error: redis.ResponseError) -> None:
    if not _NO_FUNCTION.search(str(error)):
        raise error


class Store:
    """A process has one, and those made from it. When any of them meets a switch-over, all reconnect."""

    def __init__(
        self,
        server: ServerConfig,
        *,
        connections: int = 32,
        timeout: float = TIMEOUT_SECONDS,
        parent: "Store | None" = None,
    ) -> None:
        self.server = server
        self.names = Names().prefixed(server.redis_prefix)
        url = server.redis_url or f"unix://{server.socket_path}"
        self._pool = open_pool(url, connections, timeout, self.reconnect)
        self.redis: Any = redis.Redis(connection_pool=self._pool)
        self._multiplexer = Multiplexer(self._pool, timeout) if is_module_patched("socket") else None
        self._family: WeakSet[Store] = parent._family if parent else WeakSet()
        self._family.add(self)
        self._loads: Counter[str] = Counter()  # how often it has sent each function to Redis
        follows = self._multiplexer and not parent and isinstance(self._pool, SentinelPool)
        self._follower = gevent.spawn(self._follow_sentinels) if follows else None

    def with_own_connection(self, *, timeout: float = TIMEOUT_SECONDS) -> "Store":
        """The same Redis on connections of its own, for work that blocks or must not wait its turn."""
        return Store(self.server, connections=1, timeout=timeout, parent=self)

    def reconnect(self) -> None:
        """Drop the connections, so that later calls look for the primary. Calls under way may fail."""
        for store in list(self._family):
            if store._multiplexer:
                store._multiplexer.reconnect()
            store._pool.disconnect(inuse_connections=False)

    def call(self, script: Script[T], /, *, after: Command = (), **args: object) -> T:
        """Run a script with arguments by name. `after` is a command to run first, in the same round trip."""
        return script.decode(self.call_raw(script, *script.encode(args), after=after))

    def call_raw(self, script: Script[Any], *args: Argument, after: Command = ()) -> Any:
        """Run a script with ARGV as given, and return Redis's own reply. For the path of each token."""
        program = script.link(self.server.redis_prefix)
        fcall, loads = ("FCALL", program.function, 0, *args), self._loads[program.function]
        try:
            try:
                return self._call(*filter(None, (after, fcall)))
            except redis.ResponseError as error:
                _raise_unless_function_is_missing(error)
            # Compiling takes Redis milliseconds, so of a burst of calls only the first loads the function.
            if self._loads[program.function] != loads:
                try:
                    return self._call(fcall)
                except redis.ResponseError as error:
                    _raise_unless_function_is_missing(error)
            else:
                self._loads[program.function] += 1
                with suppress(redis.ResponseError):
                    self._call(("FUNCTION", "LOAD", "REPLACE", program.library))
            # A Redis that is full, or whose ACL forbids it, loads no function. It still runs scripts.
            return self._call(("EVAL", program.script, 0, *args))
        except redis.ResponseError as error:
            if is_demotion(error):
                self.reconnect()
                raise not_primary() from None
            raise_if_lua_error(error, program)
            raise

    def close(self) -> None:
        if self._follower is not None:
            self._follower.kill()
        if self._multiplexer:
            self._multiplexer.close()
        self._pool.disconnect()
        if isinstance(self._pool, SentinelPool):
            self._pool.sentinel_manager.close()

    def _follow_sentinels(self) -> None:
        # A replaced primary takes writes for some seconds more, and then loses them, so do not wait for it
        # to refuse one.
        known = None
        while True:
            with suppress(StoreError):
                address = self._pool.get_master_address()
                if known not in (None, address):
                    log.warning("Redis's primary is now %s:%s", *address)
                    self.reconnect()
                known = address
            gevent.sleep(SENTINEL_POLL_SECONDS)

    def _call(self, *commands: Command) -> Any:
        if self._multiplexer:
            return self._multiplexer.call(*commands)
        return [self.redis.execute_command(*command) for command in commands][-1]


def connect(server: ServerConfig) -> Store:
    return Store(server)


def execute_unquoted(pipe: Any) -> list[Any]:
    """Run a pipeline of what users stored. redis-py's own error would quote some of their text."""
    try:
        replies: list[Any] = pipe.execute()
    except redis.ResponseError as error:
        raise type(error)(str(error).rpartition(" of pipeline caused error: ")[2]) from None
    return replies


def cannot_persist(error: Exception | None) -> bool:
    """Whether Redis refused a command because it cannot write to its disk."""
    return isinstance(error, redis.ResponseError) and "MISCONF " in str(error)


def unavailable(error: Exception | None = None) -> GatewayError:
    """What a client is told when Redis fails."""
    if isinstance(error, redis.exceptions.OutOfMemoryError):
        return GatewayError(
            503, "store_full", "The server's Redis is out of memory. Try again later.", retry_after=5
        )
    if cannot_persist(error):
        message = "The server's Redis cannot write to its disk. Try again later."
        return GatewayError(503, "store_full", message, retry_after=5)
    return GatewayError(
        503, "store_unavailable", "The server cannot reach its Redis. Try again.", retry_after=1
    )
