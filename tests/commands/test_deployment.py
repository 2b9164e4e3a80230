"""docker-compose.yml, the Dockerfile and the recipes of docs/deployment.md, without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import requests

from llm_server.config import ServerConfig
from llm_server.store.connection import connect
from llm_server.usage.daily import today, usage_of
from tests.support.nginx import recipe
from tests.support.parts import Part, answers, free_port, program, starter_gguf, wait_until
from tests.support.serving import LLM_SERVER, Serve, chat, llm_server, text_of

CHECKOUT = Path(__file__).parents[2]


def compose_services(**variables):
    command = [program("docker-compose"), "-f", CHECKOUT / "docker-compose.yml", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))["services"]


def test_compose_file_is_valid_as_it_stands_and_publishes_only_the_api_on_loopback():
    published = {name: service.get("ports") for name, service in compose_services().items()}
    (port,) = published.pop("web")
    assert (port["host_ip"], port["target"]) == ("127.0.0.1", 8000)
    assert published == {"worker": None, "redis": None, "llama": None}


def test_commands_of_the_compose_file_serve_a_chat(tmp_path):
    services = compose_services(LLAMA_MODEL=f"-m '{starter_gguf()}'")
    ports = {port: str(free_port()) for port in ("6379", "8080", "8000")}

    def local(text):
        text = re.sub(r"//(redis|llama):", "//127.0.0.1:", text).replace("0.0.0.0", "127.0.0.1")
        text = re.sub(r"(?:^|(?<=:))(6379|8080|8000)\b", lambda found: ports[found[1]], text)
        return re.sub(r'(?:^|(?<="))(?=/data|/etc/llm-server|/models)', str(tmp_path), text)

    for volume in services["worker"]["volumes"]:
        target = Path(local(volume["target"]))
        target.mkdir(parents=True)
        if volume["type"] == "bind":
            for file in Path(volume["source"]).iterdir():
                (target / file.name).write_text(local(file.read_text()))

    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    assert 'ENTRYPOINT ["llm-server"]' in dockerfile
    image_env = dict(pair.split("=") for pair in re.search(r"(?m)^ENV (.*)", dockerfile)[1].split())
    path = f"{program('valkey-server').parent}{os.pathsep}{os.environ['PATH']}"

    def environment(name):
        given = image_env | services[name].get("environment", {})
        return {key: local(value) for key, value in given.items()} | {"PATH": path, "LLAMA_ARG_THREADS": "1"}

    def healthy(name):
        if "healthcheck" not in services[name]:
            return True
        tool, *words = services[name]["healthcheck"]["test"][1:]
        tool = LLM_SERVER[0] if tool == "python" else cli()
        return not subprocess.run([tool, *map(local, words)], capture_output=True).returncode

    commands = {name: [*map(local, service["command"])] for name, service in services.items()}
    commands = {
        "redis": [program(commands["redis"][0]), *commands["redis"][1:], "--bind", "127.0.0.1"],
        "llama": [program("llama-server"), *commands["llama"]],
        "worker": [*LLM_SERVER, *commands["worker"]],
        "web": [*LLM_SERVER, *commands["web"]],
    }
    with ExitStack() as running:
        for name, command in commands.items():
            log = tmp_path / f"{name}.log"
            running.enter_context(Part(command, log, "", lambda name=name: healthy(name), environment(name)))
        inside = os.environ | environment("web")
        key = llm_server("keys", "create", "admin", "--admin", env=inside).stdout.strip()
        assert text_of(chat(f"http://127.0.0.1:{ports['8000']}", key, max_tokens=3, temperature=0))
        assert "warning" not in llm_server("check", env=inside).stdout


def cli():
    server = program("valkey-server")
    return server.with_name(server.name.replace("server", "cli"))


def tokens_of_ann(serve):
    with closing(connect(ServerConfig(data_dir=str(serve.data)))) as store:
        return sum(used.prompt_tokens for *_, used in usage_of(store, ["ann"], 0, today(store)))


def test_keys_and_usage_survive_a_restart_and_both_kinds_of_backup(tmp_path, engine):
    original, restored, copied = (Serve(tmp_path / name, "--backend", engine.url) for name in "abc")
    with original:
        admin = original.key
        key = llm_server("keys", "create", "ann", "--data-dir", original.data).stdout.strip()
        used = chat(original.url, key).json()["usage"]["prompt_tokens"]
        wait_until(lambda: tokens_of_ann(original) == used)
        llm_server("backup", tmp_path / "backup.zip", "--data-dir", original.data)
        original.process.terminate()
        assert original.process.wait(30) == 0
    llm_server("restore", tmp_path / "backup.zip", "--data-dir", restored.data)
    shutil.copytree(original.data, copied.data)

    for serve in (original, restored, copied):
        with serve:
            assert tokens_of_ann(serve) == used
            assert (serve.key == admin) == (serve is not restored)
            assert [text_of(chat(serve.url, each)) for each in (key, admin, serve.key)] == ["one"] * 3


def test_create_app_example_serves_its_own_route_and_the_api(gateway, tmp_path):
    example = recipe("from llm_server.app").replace("llm-server.toml", str(gateway.file))
    (tmp_path / "wsgi.py").write_text(example)
    url = f"http://127.0.0.1:{(port := free_port())}"
    line = recipe("llm-server worker").splitlines()[-1].replace("8000", str(port))
    command = [sys.executable, "-m", *line.split(), "--chdir", tmp_path, "--no-control-socket"]
    with Part(command, tmp_path / "log", url, lambda: answers(f"{url}/readyz")):
        assert requests.get(f"{url}/hello", timeout=20).json() == {"hello": "world"}
        chat = {"model": "", "messages": [{"role": "user", "content": "Hi"}]}
        headers = {"x-api-key": gateway.key}
        reply = requests.post(f"{url}/v1/chat/completions", json=chat, headers=headers, timeout=20)
        assert reply.json()["choices"][0]["message"]["content"]
