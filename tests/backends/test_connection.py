"""HTTP and stream framing: the same result wherever the bytes are cut, and safe reuse of connections."""

import itertools
import json
import ssl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.backends import discover, framing
from llm_server.backends.response import StreamResponse
from llm_server.config import BackendConfig
from llm_server.errors import EngineError
from llm_server.generation import Call, Placement, collect
from tests.support.parts import certificate
from tests.support.scripted import ScriptedEngine

SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)
CUTS = st.lists(st.integers(0, 400), max_size=30)
CALL = Call(prompt="Hi", max_tokens=1)


class Packets:
    """Stands in for a socket from which these packets come."""

    def __init__(self, packets):
        self.packets = iter(packets)

    def recv(self, _):
        return next(self.packets, b"")

    def settimeout(self, _):
        pass

    def sendall(self, _):
        pass

    def close(self):
        pass


def cut(data, cuts):
    edges = sorted({0, len(data), *(at for at in cuts if at < len(data))})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def framed(body, how, cuts):
    if how == "chunked":
        chunks = b"".join(b"%X;x=1\r\n%b\r\n" % (len(piece), piece) for piece in cut(body, cuts))
        return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"
    if how == "sized":
        return b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length:%d\r\n\r\n%b" % (
            len(body),
            body,
        )
    return b"HTTP/1.0 200 OK\r\n\r\n" + body


def opened(packets, idle=None):
    reply = StreamResponse(Packets(packets), "http://engine", 60, idle)
    reply.start(b"")
    return reply


@pytest.mark.slow
@SEEDED
@given(
    st.lists(st.text('a:{ "\r\n\x85\u2028é你🙂'), max_size=6),
    st.sampled_from(["data: %s\n\n", "data:%s\r\n\r\n", "%s\n", ": ping\nevent: x\nid: 1\ndata: %s\n\n"]),
    st.sampled_from(["chunked", "sized", "closed"]),
    CUTS,
    CUTS,
)
def test_documents_are_the_same_wherever_chunks_and_packets_are_cut(texts, line, how, chunks, packets):
    body = "".join(line % json.dumps({"t": text}, ensure_ascii=False) for text in texts).encode()
    idle = []
    reply = opened(cut(framed(body, how, chunks), packets), idle)
    assert [json.loads(payload)["t"] for payload in framing.payloads(reply.pieces())] == texts
    reply.close()
    assert len(idle) == (how != "closed")


@SEEDED
@given(st.binary(min_size=1), st.sampled_from(["chunked", "sized"]), CUTS, CUTS, st.integers(1, 400))
def test_answer_that_is_cut_short_anywhere_is_an_error(body, how, chunks, packets, lost):
    with pytest.raises(EngineError, match="broke off"):
        opened(cut(framed(body, how, chunks)[:-lost], packets)).read()


@pytest.mark.parametrize(
    "packets",
    [
        [b"-ERR unknown command\r\n\r\n"],
        [b"x" * 60_000] * 3,
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"],
    ],
)
def test_answer_that_is_not_http_is_an_error(packets):
    with pytest.raises(EngineError, match="cannot be read"):
        opened(packets).read()


def test_endless_headers_are_refused():
    with pytest.raises(EngineError, match="cannot be read"):
        opened(itertools.chain([b"HTTP/1.1 200 OK\r\nX: "], itertools.repeat(b"x" * 1000)))


@pytest.mark.parametrize("stray", [b"junk", framed(b"second", "sized", [])])
def test_bytes_after_the_response_spoil_only_the_connection(stray):
    idle = []
    reply = opened([framed(b"first", "chunked", []) + stray], idle)
    assert reply.read() == b"first"
    reply.close()
    assert not idle


def test_sloppy_but_unambiguous_framing_is_read():
    head = b"HTTP/1.1 200\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\nX-Empty:\r\n\r\n"
    assert opened([head + b"2 \r\nok\r\n0\r\nX-Trailer: 1\r\n\r\n"]).read() == b"ok"


def test_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(framing, "MAX_LINE", 100)
    with pytest.raises(EngineError, match="cannot be read"):
        list(framing.payloads(iter(lambda: b"x", None)))


def test_connection_is_reused_after_a_stream_and_replaced_when_stale(scripted):
    engine, backend, info = scripted("vllm")
    before = engine.connections
    for _ in range(20):
        list(backend.generate(CALL, info, Placement()))
    assert engine.connections - before < 10
    engine.stop()
    engine.start()
    assert collect(backend.generate(CALL, info, Placement())).choices[0].text == "Hello"
    assert len(engine.requests) == 21


def test_key_is_read_from_the_named_variable(monkeypatch):
    with ScriptedEngine(api_key="sesame") as engine:
        for config, cause in (
            (BackendConfig(engine.url), "401"),
            (BackendConfig(engine.url, api_key_env="K"), "K"),
        ):
            monkeypatch.delenv("K", raising=False)
            with pytest.raises(EngineError) as raised:
                discover(config)
            assert cause in raised.value.detail and "api_key_env" in raised.value.detail
        monkeypatch.setenv("K", "sesame\r\n")
        assert discover(config)[1].kind == "llama.cpp"


def test_certificate_is_checked_against_the_ca_file(tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    cert, key = certificate(tmp_path)
    tls.load_cert_chain(cert, key)
    with ScriptedEngine(tls=tls) as engine:
        for ca_file, cause in (("", "CERTIFICATE_VERIFY_FAILED"), (str(tmp_path / "none"), "ca_file")):
            with pytest.raises(EngineError) as raised:
                discover(BackendConfig(engine.url, ca_file=ca_file))
            assert cause in raised.value.detail
        backend, info = discover(BackendConfig(engine.url, ca_file=str(cert)))
        assert collect(backend.generate(CALL, info, Placement())).choices[0].text == "Hello"


def test_proxy_variables_are_ignored(scripted, monkeypatch):
    with ScriptedEngine() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert scripted()[0].paths and not proxy.connections
