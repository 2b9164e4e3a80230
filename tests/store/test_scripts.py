from types import NoneType

import pytest
from msgspec import Struct

from llm_server.config import ServerConfig
from llm_server.store import linker
from llm_server.store.connection import connect
from llm_server.store.scripts import Blob, LuaError, Script
from tests.support.parts import redis_server

ECHO = """#!lua
local script = require('store.script')
local args = script.args()
return script.result({
  data = script.attach(script.blob(args.data)), words = args.words,
  has_more = args.more ~= nil, key = K.ledger,
})
"""
CALLER = """#!lua
local broken = require('store.broken')
local args = require('store.script').args()
if args.inside then broken.fail() end
return args.absent.field
"""
BROKEN = """local now = require('store.clock').now
return {
  fail = function() return now + nil end,
}
"""
COUNTING = """#!lua
local counter = require('store.counter')
return require('store.script').result({ counts = { counter.next(), counter.next() } })
"""
COUNTER = """local counter = {}
local count = 0 -- of this call
counter.step = 1

function counter.next()
  count, counter.step = count + counter.step, 10
  return count
end

return counter
"""


class Echo(Struct):
    data: Blob
    has_more: bool
    key: str
    words: tuple[str, ...] = ()


@pytest.fixture
def store(redis_url, monkeypatch):
    files = {"echo.lua": ECHO, "caller.lua": CALLER, "lib/broken.lua": BROKEN}
    for path, text in (files | {"counting.lua": COUNTING, "lib/counter.lua": COUNTER}).items():
        monkeypatch.setitem(linker.SOURCES, f"store/lua/{path}", text)
    store = connect(ServerConfig(redis_url=redis_url, redis_prefix="p:"))
    yield store
    store.close()


@pytest.mark.parametrize("words", [(), ("é", "K.job")])
def test_arguments_and_results_cross_by_name_and_bytes_stay_whole(store, words):
    data = Blob(bytes(range(256)))
    echo = store.call(Script("store/lua/echo.lua", Echo), data=data, words=words, more=None)
    assert echo == Echo(data, False, "p:ledger", words)


@pytest.mark.parametrize(("inside", "place"), [(True, "lib/broken.lua:3"), (False, "caller.lua:5")])
def test_lua_error_names_its_file_and_line(store, inside, place):
    for _ in range(2):  # the first call is a script's, and later ones are a function's
        with pytest.raises(LuaError, match=f"store/lua/{place}:"):
            store.call(Script("store/lua/caller.lua", NoneType), inside=inside)


def test_modules_variables_start_anew_in_each_call(store):
    counting = Script("store/lua/counting.lua", dict[str, list[int]])
    assert [store.call(counting) for _ in range(3)] == [{"counts": [1, 11]}] * 3


def test_redis_that_forbids_functions_still_runs_scripts(store, tmp_path):
    with redis_server(tmp_path) as server:
        limited = connect(ServerConfig(redis_url=server.url))
        limited.redis.execute_command("ACL", "SETUSER", "default", "-function", "-fcall")
        counting = Script("store/lua/counting.lua", dict[str, list[int]])
        assert [limited.call(counting) for _ in range(2)] == [{"counts": [1, 11]}] * 2
        limited.close()
