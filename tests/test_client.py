"""ChatSession on the scripted engine, and on a server that answers as it is told."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from llm_server import client as module
from llm_server.client import ChatSession, CutShort, SessionError
from tests.support.parts import free_port

OK = (200, {}, {"choices": [{"text": "fine", "finish_reason": "stop"}], "usage": {}})
BUSY = {"error": {"message": "Too busy.", "code": "busy"}}


class City(BaseModel):
    name: str


@pytest.fixture
def session(gateway):
    with ChatSession(gateway.url, api_key=gateway.key, history="Q: ", retry_count=0) as session:
        yield session


@pytest.fixture
def told(monkeypatch):
    """A server that gives `answers` in turn. The client's pauses are noted and not waited out."""
    told = SimpleNamespace(answers=[], seen=[], pauses=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            told.seen.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["content-length"]))))
            )
            status, headers, body = told.answers.pop(0)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=told.pauses.append))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        told.url = f"http://127.0.0.1:{server.server_port}"
        yield told
        server.shutdown()


def test_importing_it_loads_none_of_the_server():
    script = "import sys, llm_server.client; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert [name for name in loaded if name.startswith("llm_server.")] == ["llm_server.client"]
    assert not {"flask", "gevent", "msgspec", "redis", "rq", "workers", "pydantic"} & set(loaded)


def test_the_history_is_edited_by_characters_and_not_by_generating(session, gateway):
    session.add_prompt("你好!")
    session.del_last_prompt(0)
    assert session.generate(max_new_tokens=2) == "Hello from"
    assert session.history == gateway.engine.requests[0].prompt == "Q: 你好!"
    session.del_last_prompt(2)
    assert session.history == "Q: 你"
    session.del_last_prompt(5)
    assert session.history == ""
    assert session.generate(max_new_tokens=1) == "Hello"
    with pytest.raises(ValueError, match="negative"):
        session.del_last_prompt(-1)


@pytest.mark.parametrize(
    ("step", "options", "good", "bad"),
    [
        ("select", {"options": ["C++", "a.b"]}, ["C++", "a.b"], ["CC", "axb"]),
        ("select", {"options": ["C++", "a|b"], "prefix_regex": "x|y"}, ["xC++", "ya|b"], ["x", "b", "C++"]),
        ("generate", {"regex": "^a|b", "prefix_regex": r"\d$"}, ["1a", "2b"], ["b"]),
        ("generate", {"regex": "a", "prefix_regex": r"\$"}, ["$a"], ["a"]),
        ("generate", {"prefix_regex": "So: "}, ["So: any\ntext"], ["any"]),
        ("gen_int", {}, ["0", "-" + "9" * 18], ["1.5", "007", "1" * 19, "٣"]),
        ("gen_float", {}, ["-0.25"], ["1", "1."]),
        ("gen_number", {"prefix_regex": "= "}, ["= 3", "= 3.5"], ["= 3/4"]),
        ("gen_number_v2", {}, ["3", "3.5", "-3/4"], ["3/0"]),
        ("gen_json_object", {"model_or_schema": City}, ['{"name": "北京"}'], ["{}"]),
        ("gen_json_object", {"model_or_schema": '{"type": "array"}'}, ["[]"], ["{}"]),
    ],
)
def test_a_step_holds_the_model_to_its_form(session, gateway, step, options, good, bad):
    session.sampling = {"temperature": 1}
    for text in good:
        gateway.engine.reply = list(text)
        assert getattr(session, step)(**options) == text
    for text in bad:
        gateway.engine.reply = text
        with pytest.raises(SessionError) as raised:
            getattr(session, step)(**options)
        assert (raised.value.status, raised.value.code) == (502, "constraint_violated")


def test_the_model_ends_a_number_or_a_shorter_option_by_writing_on(session, gateway):
    session.sampling = {"temperature": 1}
    for reply, step, text in [
        ("12 years", session.gen_int, "12"),
        ("3.\n", session.gen_number, "3"),
        ("C is", lambda: session.select(["C", "C++", "C-", "C]"]), "C"),
        ("In C++.", lambda: session.select(["C", "C++"], prefix_regex="In "), "In C++"),
    ]:
        gateway.engine.reply = reply
        assert step() == text


def test_only_a_limit_given_to_the_step_can_cut_an_option(session, gateway):
    session.sampling = {"max_new_tokens": 1}
    gateway.engine.reply = ["", "", "北", "", "", "京"]  # a token for each byte
    assert session.select(["北京", "x"]) == "北京"
    assert session.select(["京", "x"], prefix_regex="北+") == "北京"
    with pytest.raises(CutShort) as raised:
        session.select(["北京", "x"], max_new_tokens=3)
    assert raised.value.text == "北"


def test_a_cut_text_is_returned_only_if_it_has_its_form(session, gateway):
    gateway.engine.reply = list("123456")
    assert session.gen_int(max_new_tokens=2) == "12"
    with pytest.raises(CutShort):
        session.generate(r"\d{6}", max_new_tokens=2)
    gateway.engine.reply = ['{"name"', ': "x"}']
    with pytest.raises(CutShort):
        session.gen_json_object(City, max_new_tokens=1)


def test_the_json_continues_the_prompt_of_its_prefix_when_the_history_is_empty(session, gateway):
    session.history = ""
    gateway.engine.reply = lambda seen: '{"name":"x"}' if seen.prompt.endswith("So ") else "So {"
    session.gen_json_object(City, prefix_regex="So ")
    assert [seen.prompt for seen in gateway.engine.requests] == ["\n", "\nSo "]


def test_a_prefix_comes_before_the_json_which_alone_is_escaped(session, gateway):
    gateway.engine.reply = lambda seen: '{"name":"北😀"}' if seen.prompt.endswith("答 ") else "答 {"
    text = session.gen_json_object(City, prefix_regex="答 ", whitespace_pattern="", ensure_ascii=True)
    assert text == '答 {"name":"\\u5317\\ud83d\\ude00"}'
    assert [seen.prompt for seen in gateway.engine.requests] == ["Q: ", "Q: 答 "]


def test_sampling_holds_the_defaults_of_every_step(session, gateway):
    session.generate()
    session.sampling = {"do_sample": True, "top_k": 3, "max_new_tokens": 2}
    assert [session.generate(), session.generate(max_new_tokens=1)] == ["Hello from", "Hello"]
    assert [(seen.body.get("temperature"), seen.body.get("top_k")) for seen in gateway.engine.requests] == [
        (0, None),
        (None, 3),
        (None, 3),
    ]


def test_a_step_that_takes_too_long_fails(session, gateway):
    gateway.engine.hold()
    session.timeout = 0.2
    with pytest.raises(SessionError, match="timed out"):
        session.generate()


def test_an_error_carries_the_servers_message(session):
    with pytest.raises(SessionError, match="backreference") as raised:
        session.generate(r"(a)\1")
    assert raised.value.status == 400


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/completions", "/generate"])
def test_the_url_may_name_the_server_or_a_route(told, tail):
    told.answers = [OK]
    with ChatSession(f"{told.url}/llm{tail}", api_key="k", model="m", headers={"x-team": "a"}) as session:
        session.generate()
    path, headers, body = told.seen[0]
    assert (path, headers["authorization"], headers["x-team"], body["model"]) == (
        "/llm/v1/completions",
        "Bearer k",
        "a",
        "m",
    )


def test_a_netrc_file_does_not_replace_the_key(told, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ann password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    told.answers = [OK]
    with ChatSession(told.url, api_key="k") as session:
        session.generate()
    assert told.seen[0][1]["authorization"] == "Bearer k"


def test_retries_back_off_or_wait_as_long_as_the_server_asks(told):
    told.answers = [(502, {}, b"<html>"), (503, {}, BUSY), (429, {"retry-after-ms": "1500"}, BUSY), OK]
    with ChatSession(told.url, retry_count=3) as session:
        assert session.generate() == "fine"
    assert 0 < told.pauses[0] <= 0.5 < told.pauses[1] <= 1
    assert told.pauses[2:] == [1.5]


@pytest.mark.parametrize(
    ("status", "headers", "attempts"),
    [(503, {}, 3), (400, {}, 1), (503, {"x-should-retry": "false"}, 1), (429, {"retry-after": "3600"}, 1)],
)
def test_only_what_may_pass_is_retried(told, status, headers, attempts):
    told.answers = [(status, headers, BUSY)] * 4
    with ChatSession(told.url) as session, pytest.raises(SessionError, match="Too busy") as raised:
        session.generate()
    assert (raised.value.status, raised.value.code, len(told.seen)) == (status, "busy", attempts)


def test_no_server_and_the_wrong_server_are_clear_errors(told):
    with (
        ChatSession(f"http://127.0.0.1:{free_port()}") as session,
        pytest.raises(SessionError, match="No answer"),
    ):
        session.generate(retry_count=1)
    assert len(told.pauses) == 1
    told.answers = [(200, {}, b"<html>")]
    with ChatSession(told.url) as session, pytest.raises(SessionError, match="not answer with a completion"):
        session.generate()
