"""redis-py's connection pool for a `redis_url`, which names either Redis itself or its Sentinels."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import Encoder, PythonRespSerializer, parse_url  # type: ignore[attr-defined]
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from llm_server.errors import SetupError

CONNECT_SECONDS = 3.0
SENTINEL_SECONDS = 1.0  # short, since the next Sentinel is asked only after this
SENTINEL_PORT = 26379

# It sends an argument of more than 6,000 bytes as it is, where hiredis's packer would make two copies.
_PACKER = PythonRespSerializer(6000, Encoder("utf-8", "strict", False).encode)  # type: ignore[no-untyped-call]


class SentinelPool(SentinelConnectionPool, redis.BlockingConnectionPool):
    """Asks the Sentinels for the primary's address at each connect, and waits for a free connection."""


def open_pool(url: str, connections: int, timeout: float, on_demotion: Callable[[], None]) -> Any:
    """`on_demotion` is called when a connection finds that its server is no longer the primary."""
    options: dict[str, Any] = {
        "max_connections": connections,
        "timeout": 30,
        "protocol": 2,
        "command_packer": _PACKER,
        "socket_timeout": timeout,
        "socket_connect_timeout": CONNECT_SECONDS,
        # A script that timed out may still have run, so nothing is sent twice.
        "retry": Retry(NoBackoff(), 0),
    }
    if url.lower().startswith(("redis+sentinel://", "rediss+sentinel://")):
        return _sentinel_pool(url, options)
    try:
        pool = redis.BlockingConnectionPool.from_url(url, **options)
    except ValueError:
        raise SetupError(
            "redis_url must start with redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://"
        ) from None
    pool.connection_class = _leaving_replicas(pool.connection_class, on_demotion)
    return pool


def is_demotion(error: redis.ResponseError) -> bool:
    """Whether the server refused a write, or ended a blocking read, because it has become a replica."""
    return isinstance(error, redis.ReadOnlyError) or str(error).startswith("UNBLOCKED force unblock")


def not_primary() -> redis.ConnectionError:
    return redis.ConnectionError("It is a replica, and takes no writes. Give the address of its primary.")


def _leaving_replicas(base: Any, on_demotion: Callable[[], None]) -> Any:
    """redis-py keeps a connection that gets READONLY, and so would never look the server's name up again."""

    class Connection(base):  # type: ignore[misc]
        def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return super().read_response(*args, **options)
            except redis.ResponseError as error:
                if not is_demotion(error):
                    raise
                self.disconnect()
                on_demotion()
                raise not_primary() from None

    return Connection


def _sentinel_pool(url: str, options: dict[str, Any]) -> SentinelPool:
    location, _, query = url.partition("://")[2].partition("?")
    authority, _, path = location.partition("/")
    login, _, hosts = authority.rpartition("@")
    service, _, database = path.partition("/")
    try:
        addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        sentinels = [(each.hostname or "", each.port or SENTINEL_PORT) for each in addresses]
        given = parse_url(f"redis://{login}@/{int(database or 0)}?{query}")  # type: ignore[no-untyped-call]
        if not (service and all(host for host, _ in sentinels)):
            raise ValueError
    except ValueError:
        raise SetupError("redis_url must look like redis+sentinel://HOST:PORT,HOST:PORT/SERVICE/0") from None
    given["ssl"] = url.lower().startswith("rediss")
    sentinel_options = {name: value for name, value in given.items() if name.startswith("ssl")} | {
        "username": given.pop("sentinel_username", None),
        "password": given.pop("sentinel_password", None),
        "protocol": 2,
        "socket_timeout": SENTINEL_SECONDS,
        "socket_connect_timeout": SENTINEL_SECONDS,
    }
    try:
        manager = Sentinel(sentinels, sentinel_kwargs=sentinel_options)
    except TypeError as error:
        raise SetupError(f"redis_url has an option that cannot be used: {error}") from None
    return SentinelPool(unquote(service), manager, **options | given)  # type: ignore[no-untyped-call]
