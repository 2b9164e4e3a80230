import os
from contextlib import ExitStack

import pytest

from tests.support.gateway import Gateway
from tests.support.parts import llama_server, redis_server
from tests.support.scripted import Options, ScriptedEngine

# No process that a test starts may try to download tiktoken's vocabulary.
os.environ["LLM_SERVER_TIKTOKEN"] = "false"


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """One Redis for all tests. Each gateway has its own prefix in it."""
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def shared_gateway(tmp_path_factory, redis_url):
    with (
        ScriptedEngine(slots=2, context=2048) as engine,
        Gateway(tmp_path_factory.mktemp("shared"), redis_url, [engine]) as gateway,
    ):
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    """A gateway with default settings on a scripted llama.cpp (`.engine`), and a new account for each test.

    A test may change the engine's reply, pace and faults, but not what the engine says of itself.
    """
    engine = shared_gateway.engine
    shared_gateway.key = shared_gateway.new_key()
    engine.requests.clear()
    engine.peak = engine.cancelled = engine.completed = engine.evaluated = 0
    yield shared_gateway
    for name in ("reply", "pace", "fault", "fault_after", "faults", "comments", "bytewise"):
        setattr(engine, name, getattr(Options(), name))
    engine.release()
    shared_gateway.wait_idle()
    shared_gateway.wait_ready()


@pytest.fixture
def client(gateway):
    with gateway.client() as client:
        yield client


@pytest.fixture
def start_gateway(tmp_path, redis_url):
    """Start a gateway with other settings: start_gateway(engine, ..., **sections). It takes a second or two.

    An engine is one that runs already, or a dict of a scripted engine's options. The default is `{}`.
    """
    with ExitStack() as stack:

        def start(*engines, redis=redis_url, **settings):
            engines = [
                stack.enter_context(ScriptedEngine(**each)) if isinstance(each, dict) else each
                for each in engines or [{}]
            ]
            folder = tmp_path / f"gateway-{len(list(tmp_path.glob('gateway-*')))}"
            return stack.enter_context(Gateway(folder, redis, engines, **settings))

        yield start


@pytest.fixture(scope="session")
def real_gateway(tmp_path_factory, redis_url):
    """A gateway on a real llama-server with the starter model, as "chat" and as "instruct"."""
    folder = tmp_path_factory.mktemp("real")
    with llama_server(folder, args=["--embeddings", "--pooling", "mean"]) as engine:
        backends = [{"url": engine.url, "state_dir": str(engine.state_dir)}]
        models = {"instruct": {"prompt_format": "instruct", "backends": backends}}
        with Gateway(folder, redis_url, [engine], models=models) as gateway:
            yield gateway
