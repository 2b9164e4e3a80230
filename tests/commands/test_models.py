"""`serve` with more models than memory, as its operator and its clients meet it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in, watched_page
from tests.support.parts import free_port, wait_until
from tests.support.serving import Serve, alive, chat, llm_server, text_of
from tests.support.shallow_model import shallow_gguf
from tests.support.slow_engine import command, read_trace

pytestmark = pytest.mark.slow
COUNTED = "".join(f" {number}" for number in range(200))
NEVER_RUN = ("messages", "embedder", "counted", "commented")


def write_settings(folder, models, **sections):
    file = folder / "settings.json"
    file.write_text(json.dumps({"devices": {"gpu0": {"memory_gb": 10}}, "models": models} | sections))
    return file


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Each model takes the whole device, but for `small`, which fits beside `a`."""
    folder = tmp_path_factory.mktemp("models")
    trace, broken = folder / "trace", folder / "broken"

    def model(name, **options):
        return {"command": command(name, trace=trace, **options)}

    models = {
        "a": model("a") | {"memory_gb": 8},
        "b": model("b"),
        "small": model("small") | {"memory_gb": 2, "idle_seconds": 0.5, "preload": False},
        "long": model("long", tokens=200, pace=0.02),
        "oom": model("oom", fails="oom", fails_while=broken),
        "warms": model("warms", kind="openai", warms=3),
        "hangs": model("hangs", fails="hang") | {"load_seconds": 1},
        "missing": {"command": ["no-such-engine; echo", "{port}"]},
    }
    models |= {name: model(name, load_seconds=int(name == "commented")) for name in NEVER_RUN}
    server = {"stream_grace_seconds": 0.05, "stream_comment_seconds": 0.1}
    with Serve(folder, "--config", write_settings(folder, models, server=server)) as serve:
        serve.trace, serve.broken = trace, broken
        yield serve


@pytest.fixture
def client(serve):
    with openai.OpenAI(base_url=f"{serve.url}/v1", api_key=serve.key, max_retries=0) as client:
        yield client


def models(serve, *words, **options):
    return llm_server("models", *words, "--data-dir", serve.data, **options)


def call(serve, path, body=None, key=None):
    headers = {"Authorization": f"Bearer {key or serve.key}"}
    return requests.request("GET" if body is None else "POST", serve.url + path, json=body, headers=headers)


def viewed(serve, name):
    return next(each for each in call(serve, "/admin/api/models").json()["models"] if each["name"] == name)


def public_states(serve):
    return {each["id"]: each["state"] for each in requests.get(f"{serve.url}/stats").json()["models"]}


def test_cold_models_are_listed_and_load_when_asked_for(serve, client):
    assert {"a", "b", "small"} <= {model.id for model in client.models.list()}
    for name, other in ("ab", "ba"):
        reply = client.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}])
        assert reply.choices[0].message.content == f"I am {name}."
        states = public_states(serve)
        assert (states[name], states[other]) == ("loaded", "cold")
    events = [(event, model) for _, event, model, _ in read_trace(serve.trace)]
    assert events[-3:] == [("stop", "a"), ("start", "b"), ("ready", "b")]


def test_every_kind_of_request_can_be_the_first_that_a_model_ever_gets(serve, client):
    assert client.embeddings.create(model="embedder", input="Hi").data[0].embedding
    assert call(serve, "/tokenize", {"model": "counted", "content": "Hi there"}).json()["tokens"]
    body = {"model": "messages", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    assert "message_stop" in call(serve, "/v1/messages", body | {"stream": True}).text
    commented = chat(serve.url, serve.key, "commented", stream=True)
    assert text_of(commented) == "I am commented."
    assert ": waiting for the model to load" in commented.text
    recorded = call(serve, "/admin/api/requests").json()["requests"]
    assert [each["status"] for each in recorded if each["model"] == "commented"] == [200]


def test_an_engine_that_listens_early_is_not_loaded_while_its_health_says_so(serve):
    assert text_of(chat(serve.url, serve.key, "warms")) == "I am warms."


def test_a_model_that_has_only_just_left_can_tokenize_and_count(serve):
    for name in "abab":
        assert call(serve, "/tokenize", {"model": name, "content": "Hi there"}).json()["tokens"]
        body = {"model": "b" if name == "a" else "a", "messages": [{"role": "user", "content": "Hi"}]}
        assert chat(serve.url, serve.key, body["model"]).ok
        assert call(serve, "/v1/messages/count_tokens", body | {"model": name}).json()["input_tokens"]


def test_a_reply_is_whole_although_its_model_is_unloaded_meanwhile(serve):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat, serve.url, serve.key, "long", stream=True, max_tokens=500)
        wait_until(lambda: viewed(serve, "long")["engines"][0]["running"])
        assert call(serve, "/admin/api/models/long/unload", {}).ok
        assert text_of(reply.result()) == COUNTED


def test_an_idle_model_leaves_and_the_one_beside_it_stays(serve):
    assert chat(serve.url, serve.key, "a").ok and chat(serve.url, serve.key, "small").ok
    wait_until(lambda: public_states(serve)["small"] == "cold")
    assert public_states(serve)["a"] == "loaded"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("oom", "ended with status 1. Its log says: CUDA error: out of memory for oom.gguf"),
        ("hangs", "did not answer within 1 s (load_seconds)"),
        ("missing", "Cannot start no-such-engine; echo: No such file"),
    ],
)
def test_a_model_that_cannot_load_fails_alone_and_says_why(serve, name, cause):
    serve.broken.touch()
    failed = chat(serve.url, serve.key, name)
    assert failed.status_code == 503 and cause in failed.json()["error"]["message"]
    assert text_of(chat(serve.url, serve.key, "b")) == "I am b."
    assert requests.get(f"{serve.url}/readyz").ok and public_states(serve)[name] == "down"


def test_the_commands_load_pin_and_unload(serve):
    serve.broken.touch()
    assert "CUDA error: out of memory" in models(serve, "load", "oom", status=1).stderr
    serve.broken.unlink()
    assert models(serve, "pin", "oom").stderr == "oom is loaded, and pinned.\n"
    assert "Pinned models leave no room" in chat(serve.url, serve.key, "a").text
    row = next(line for line in models(serve, "list").stdout.splitlines() if line.startswith("oom "))
    assert row.split()[:6] == ["oom", "loaded,", "pinned", "gpu0", "10", "GB"]
    assert models(serve, "log", "oom").stdout == "loading oom\n"
    assert models(serve, "unload", "oom").stderr == "oom is unloaded.\n"
    wait_until(lambda: chat(serve.url, serve.key, "a").ok)
    actions = [(each["action"], each["target"]) for each in call(serve, "/admin/api/log").json()["actions"]]
    assert actions[:2] == [("unload_model", "oom"), ("pin_model", "oom")]
    assert call(serve, "/admin/api/models/nothing/load", {}).status_code == 404


def test_the_models_page_shows_and_changes_them(serve):
    with chromium() as browser, watched_page(browser, serve.url) as page:
        sign_in(page, serve.key, "models")
        row = page.get_by_role("row", name="Log b")
        page.get_by_role("button", name="Pin b").click()
        expect(row).to_contain_text("loaded pinned", timeout=30_000)
        page.get_by_role("button", name="Log b").click()
        expect(page.get_by_role("dialog")).to_contain_text("loading b")
        page.get_by_role("button", name="Close").click()
        page.get_by_role("button", name="Unload b").click()
        page.get_by_role("dialog").get_by_role("button", name="Unload").click()
        expect(row).to_contain_text("unloaded", timeout=30_000)


def test_a_reload_keeps_a_set_port_and_nothing_outlives_a_killed_serve(tmp_path):
    trace, port = tmp_path / "trace", free_port()

    def write(name):
        return write_settings(
            tmp_path, {"m": {"command": command(name, trace=trace, spawns=True), "port": port}}
        )

    def traced():
        return alive(psutil.Process(pid) for *_, pid in read_trace(trace) if psutil.pid_exists(pid))

    with Serve(tmp_path, "--config", write("old")) as serve:
        assert text_of(chat(serve.url, serve.key, "m")) == "I am old."
        assert requests.get(f"http://127.0.0.1:{port}/props").status_code == 401
        old = traced()
        write("new")
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: text_of(chat(serve.url, serve.key, "m")) == "I am new.", 60, 0.2)
        assert len(set(old)) == 2 and alive(old) == []
        everything = serve.descendants()
        assert set(traced()) <= set(everything)
        serve.process.kill()
        wait_until(lambda: not alive(everything))


def test_a_broken_model_does_not_stop_a_reload(tmp_path):
    listed = {name: {"command": command(name, fails="oom"), "preload": False} for name in ("broken", "added")}
    with Serve(tmp_path, "--config", write_settings(tmp_path, {"broken": listed["broken"]})) as serve:
        assert "out of memory" in chat(serve.url, serve.key, "broken").text
        write_settings(tmp_path, listed)
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "added" in public_states(serve))


def test_a_folder_of_real_models_takes_turns_and_saved_prompts_outlive_a_swap(tmp_path):
    (folder := tmp_path / "ggufs").mkdir()
    for name in ("one", "two", "mmproj-one"):
        (folder / f"{name}.gguf").symlink_to(shallow_gguf())
    # Each takes about 0.25 GB, most of it for compute buffers.
    file = write_settings(tmp_path, {}, devices={"cpu": {"memory_gb": 0.3}}, prompt_cache={"min_tokens": 32})
    flags = ("--config", file, "--models-dir", folder, "--slots", 1, "--context", 512)
    env = {"LLAMA_ARG_THREADS": "1", "LLAMA_ARG_FIT": "off"}
    messages = [{"role": "system", "content": "Be brief. " * 40}, {"role": "user", "content": "Hi"}]

    def cached_tokens(model):
        fields = {"messages": messages, "max_tokens": 1, "prompt_cache_key": "k"}
        reply = chat(serve.url, serve.key, model, **fields, logit_bias={"504": 100}, user=model)
        assert reply.ok and reply.headers["x-cache"] != "hit", reply.text
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Serve(tmp_path, *flags, env=env) as serve:
        assert public_states(serve) == {"one": "cold", "two": "cold"}
        assert cached_tokens("one") == cached_tokens("two") == 0
        assert public_states(serve) == {"one": "cold", "two": "loaded"}
        messages[1]["content"] = "Hello"
        assert cached_tokens("one") > 100


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"command": ["engine", "{port}"], "memory_gb": 11}, "it needs 11 GB, and gpu0 has 10 GB"),
        ({"source": "GGUF", "slots": 200, "context": 100_000}, "m can never fit: it needs 1"),
    ],
)
def test_a_model_that_can_never_fit_is_refused_with_the_numbers(tmp_path, model, said):
    model = model | ({"source": str(shallow_gguf())} if "source" in model else {})
    file = write_settings(tmp_path, {"m": model})
    assert said in llm_server("serve", "--config", file, "--data-dir", tmp_path, "--port", 0, status=1).stderr
