import os
from contextlib import closing

import gevent
import pytest

from llm_server.config import ServerConfig
from llm_server.store.connection import connect
from llm_server.store.memory import check_memory


@pytest.mark.slow
def test_burst_that_finds_a_function_missing_has_it_compiled_once(redis_url, monkeypatch):
    with closing(connect(ServerConfig(redis_url=redis_url, redis_prefix=os.urandom(4).hex()))) as store:
        sent, call = [], store._call

        def answer_later(*commands):
            sent.append(commands[-1][0])
            try:
                return call(*commands)
            finally:
                gevent.sleep(0)

        monkeypatch.setattr(store, "_call", answer_later)
        gevent.joinall([gevent.spawn(check_memory, store) for _ in range(20)], raise_error=True)
    assert (sent.count("FUNCTION"), sent.count("EVAL"), sent.count("FCALL")) == (1, 1, 39)
