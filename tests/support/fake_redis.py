"""fakeredis in place of Redis, for pytest's --quick."""

import hashlib
from contextlib import contextmanager
from unittest.mock import patch

import redis

URL = "unix:///dev/null/fakeredis"  # where no other process can find a Redis


@contextmanager
def fake_redis():
    """Yields a URL that leads to one fakeredis, from any store made in this process."""
    from fakeredis import FakeRedisConnection, FakeServer
    from fakeredis.commands_mixins.scripting_mixin import ScriptingCommandsMixin

    server = FakeServer()
    real_from_url, real_eval = redis.BlockingConnectionPool.from_url, ScriptingCommandsMixin.eval

    def from_url(url, **options):
        if url != URL:
            return real_from_url(url, **options)
        return real_from_url("redis://", connection_class=FakeRedisConnection, server=server, **options)

    def eval_with_flags(self, script, *args):
        """fakeredis takes a script's first line, `#!lua flags=...`, for a syntax error."""
        if script.startswith(b"#!"):
            digest, script = hashlib.sha1(script).hexdigest().encode(), b"--" + script
            server.script_cache[digest] = script
        return real_eval(self, script, *args)

    with (
        patch.object(redis.BlockingConnectionPool, "from_url", from_url),
        patch.object(ScriptingCommandsMixin, "eval", eval_with_flags),
    ):
        yield URL
