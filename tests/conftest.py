import gc
import os
from contextlib import ExitStack, contextmanager

import pytest

from llm_server.embedded import downloads
from tests.support import parts
from tests.support.fake_redis import fake_redis
from tests.support.fork_server import ForkServer
from tests.support.gateway import Gateway
from tests.support.parts import llama_server, redis_server
from tests.support.scripted import Options, ScriptedEngine
from tests.support.shallow_model import SEEDED, shallow_gguf

# No process that a test starts may try to download tiktoken's vocabulary.
os.environ["LLM_SERVER_TIKTOKEN"] = "false"
# conda-forge's llama-server multiplies matrices on every core, whatever its -t, and idle threads spin.
os.environ["MKL_NUM_THREADS"] = "1"

# --quick leaves out a test that has one of these, directly or through another fixture.
SLOW_FIXTURES = {
    "shared_gateway",
    "start_gateway",
    "real_gateway",
    "shallow_gateway",
    "shared_lab",
    "browser",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only unit tests, on fakeredis, with no downloads")


def pytest_configure(config):
    Gateway.fork_server = ForkServer()
    config.add_cleanup(Gateway.fork_server.close)
    if config.getoption("quick"):
        parts.quick = True
        downloads.program = parts.program  # also skips a test in which the product itself asks for one


def pytest_collection_modifyitems(config, items):
    def slow(item):
        return SLOW_FIXTURES & {*item.fixturenames} or item.get_closest_marker("slow")

    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if slow(item)])
        items[:] = [item for item in items if not slow(item)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the SDKs makes millions of objects, which the garbage collector would scan many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def collect_garbage():
    """So a socket left open fails the test that left it, and no later test stalls in a long collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory, pytestconfig):
    """One Redis for all tests, or fakeredis with --quick. Each gateway has its own prefix in it."""
    if pytestconfig.getoption("quick"):
        with fake_redis() as url:
            yield url
    else:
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


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory, redis_url):
    engines = {  # only a generic engine does not tell its task
        "ranker": ScriptedEngine(task="rerank", context=512),
        "chat": ScriptedEngine(),
        "embedder": ScriptedEngine(task="embedding"),
        "whisper": ScriptedEngine(kind="vllm", task="transcription", context=448),
        "vllm-ranker": ScriptedEngine(kind="vllm", task="rerank"),
        "vllm-embedder": ScriptedEngine(kind="vllm", task="embedding"),
        "other-ranker": ScriptedEngine(kind="openai", task="rerank"),
        "other-whisper": ScriptedEngine(kind="openai", task="transcription"),
    }
    with ExitStack() as stack:
        models = {
            name: {"backends": [{"url": stack.enter_context(engine).url}]}
            | ({"task": engine.task} if engine.kind == "openai" else {})
            for name, engine in engines.items()
        }
        tiers = {"small": {"tokens_per_day": 100}}
        with Gateway(tmp_path_factory.mktemp("lab"), redis_url, models=models, tiers=tiers) as gateway:
            gateway.engines = engines
            yield gateway


@pytest.fixture
def lab(shared_lab):
    """A gateway with models of every task, and a new account for each test. `.engines` is by model."""
    shared_lab.key = shared_lab.new_key()
    for engine in shared_lab.engines.values():
        engine.requests.clear()
    yield shared_lab
    for engine in shared_lab.engines.values():
        engine.reply, engine.fault = Options().reply, None
        engine.release()
    shared_lab.wait_idle()
    shared_lab.wait_ready()


@pytest.fixture
def client(gateway):
    with gateway.client() as client:
        yield client


@pytest.fixture
def start_gateway(tmp_path, redis_url):
    """Start a gateway with other settings: start_gateway(engine, ..., **sections).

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


@contextmanager
def on_llama_server(folder, redis_url, model=None, args=()):
    with llama_server(folder, model=model, args=["--embeddings", "--pooling", "mean", *args]) as engine:
        backends = [{"url": engine.url, "state_dir": str(engine.state_dir)}]
        models = {"instruct": {"prompt_format": "instruct", "backends": backends}}
        # On a loaded machine, the engine can take longer to count than a stream would wait.
        patient = {"llm_server.api.anthropic.routes.START_COUNT_SECONDS": 60}
        with Gateway(folder, redis_url, [engine], models=models, constants=patient) as gateway:
            yield gateway


@pytest.fixture(scope="session")
def real_gateway(tmp_path_factory, redis_url):
    """A gateway on a real llama-server with the starter model, as "chat" and as "instruct"."""
    with on_llama_server(tmp_path_factory.mktemp("real"), redis_url) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def shallow_gateway(tmp_path_factory, redis_url):
    """Like `real_gateway` but far quicker, for a test in which the model's text does not matter."""
    folder = tmp_path_factory.mktemp("shallow")
    with on_llama_server(folder, redis_url, shallow_gguf(), SEEDED) as gateway:
        yield gateway
