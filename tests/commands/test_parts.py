"""`web` and `worker`, run apart."""

import http.client
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from tests.support.parts import Part, answers, free_port, redis_server, wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.serving import LLM_SERVER, alive, chat, llm_server, text_of


@contextmanager
def halves(folder, engine, server=""):
    file, port = folder / "settings.toml", free_port()
    url = f"http://127.0.0.1:{port}"
    with redis_server(folder / "redis") as redis:
        file.write_text(
            f'[server]\nport = {port}\ndata_dir = "data"\nredis_url = "{redis.url}"\n{server}\n'
            f'[models.any]\nbackends = [{{ url = "{engine.url}" }}]\n'
        )
        few_files = ["/bin/sh", "-c", 'ulimit -S -n 200; exec "$@"', "sh", *LLM_SERVER]
        worker = Part([*few_files, "worker", "--config", file], folder / "worker.log", "", lambda: True)

        def ready():
            assert worker.process.poll() is None, worker.output()
            return answers(f"{url}/readyz")

        web = Part([*few_files, "web", "--config", file], folder / "web.log", url, ready)
        key = llm_server("keys", "create", "ann", "--config", file).stdout.strip()
        with worker, web:
            yield SimpleNamespace(web=web, worker=worker, file=file, port=port, url=url, key=key)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ScriptedEngine(reply="one") as engine, halves(tmp_path_factory.mktemp("parts"), engine) as parts:
        yield parts


def test_more_connections_are_kept_alive_than_the_inherited_file_limit(shared):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 250
    clients = [http.client.HTTPConnection("127.0.0.1", shared.port, timeout=20) for _ in range(210)]
    try:
        for client in clients * 2:
            client.request("GET", "/healthz")
            response = client.getresponse()
            response.read()
            assert (response.status, response.will_close) == (200, False)
    finally:
        for client in clients:
            client.close()


def test_reload_survives_a_wrong_file_and_reaches_a_respawned_web_process(tmp_path, engine):
    with ScriptedEngine(reply="two") as other, halves(tmp_path, engine) as parts:

        def reload(text):
            parts.file.write_text(text)
            for part in (parts.web, parts.worker):
                part.process.send_signal(signal.SIGHUP)

        reload(parts.file.read_text().replace(engine.url, other.url))
        wait_until(lambda: text_of(chat(parts.url, parts.key)) == "two")
        reload("[server")
        for part in (parts.worker, parts.web):
            wait_until(lambda part=part: "Keeping the old settings" in part.output())

        (child,) = psutil.Process(parts.web.pid).children()
        child.kill()
        wait_until(lambda: not alive([child]))
        assert text_of(chat(parts.url, parts.key)) == "two"


def test_request_that_outlasts_the_drain_gets_an_error(tmp_path, engine):
    with halves(tmp_path, engine, "drain_seconds = 0.2") as parts, ThreadPoolExecutor(1) as pool:
        engine.hold()
        reply = pool.submit(chat, parts.url, parts.key)
        wait_until(lambda: engine.running)
        parts.web.process.terminate()
        assert reply.result().status_code == 503
        assert reply.result().json()["error"]["message"]
        assert parts.web.process.wait(20) == 0
        wait_until(lambda: engine.cancelled)


@pytest.mark.parametrize("part", ["web", "worker"])
def test_model_with_a_source_needs_serve(tmp_path, part):
    (tmp_path / "settings.toml").write_text('[models.chat]\nsource = "acme/model"\n')
    failed = llm_server(part, "--config", tmp_path / "settings.toml", status=1)
    assert "models.chat has no backends" in failed.stderr


def modules_after(imports):
    script = f"import sys, {imports}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.slow
def test_web_and_worker_load_nothing_embedded():
    loaded = modules_after("llm_server.cli, llm_server.web.worker, llm_server.app, workers.main")
    assert not loaded & {"llm_server.embedded", "rattler", "huggingface_hub", "numpy"}


def test_supervisor_loads_no_heavy_library_and_ssl_waits_for_gevent():
    loaded = modules_after("llm_server.cli, llm_server.embedded.stack")
    assert not loaded & {"ssl", "redis", "flask", "gevent", "rattler", "huggingface_hub", "numpy"}


def test_gunicorns_master_leaves_the_heavy_libraries_to_its_workers():
    assert not modules_after("llm_server.cli, llm_server.web.master") & {"redis", "flask", "gevent"}
