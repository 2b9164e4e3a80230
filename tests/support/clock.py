"""A clock that a test moves, for all the Lua that is linked while it is installed."""

from llm_server.store import linker

DAY_MS = 86_400_000
START_MS = 50_000 * DAY_MS  # a midnight in 2106, so that Redis's own clock expires nothing
_MODULE, _KEY = "store/lua/lib/clock.lua", "test-clock"


class Clock:
    """Scripts are linked once for each key prefix, so give the store under test a new one."""

    def __init__(self, monkeypatch, redis):
        source, reading = linker.SOURCES[_MODULE], "redis.call('TIME')"
        assert reading in source
        replacement = f"redis.call('HMGET', '{_KEY}', 'seconds', 'microseconds')"
        monkeypatch.setitem(linker.SOURCES, _MODULE, source.replace(reading, replacement))
        self._redis, self.now = redis, START_MS
        self.advance(0)

    def advance(self, seconds):
        self.now += round(seconds * 1000)
        self._redis.hset(_KEY, mapping={"seconds": self.now // 1000, "microseconds": self.now % 1000 * 1000})
