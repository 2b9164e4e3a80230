"""Real servers change roles under a running gateway."""

import select
import signal
import socket
import socketserver
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlencode

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from llm_server.config import ServerConfig
from llm_server.errors import SetupError
from llm_server.store.connection import connect
from tests.support.parts import Part, certificate, free_port, program, redis_server, wait_until
from tests.support.serving import llm_server
from tests.support.stored import chat_line, jsonl, upload


@contextmanager
def moving_address(port):
    """Like a DNS name: new connections go to `.target`, and those that are open stay where they are."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", server.target)) as far:
                other = {self.request: far, far: self.request}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.target, server.daemon_threads = port, True
        server.url = f"redis://127.0.0.1:{server.server_address[1]}/0"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def primary_and_replica(folder, password=""):
    with ExitStack() as stack:
        servers = []
        for name in ("primary", "replica"):
            args = ["--repl-diskless-sync-delay", 0, "--masterauth", password]
            args += ["--replicaof", "127.0.0.1", servers[0].port] if servers else []
            port = free_port()
            server = stack.enter_context(redis_server(folder / name, port=port, password=password, args=args))
            # Sentinel closes every client's connection to a server whose role it changes.
            client = redis.Redis.from_url(server.url, retry=Retry(NoBackoff(), 3))
            server.port, server.client = port, stack.enter_context(client)
            servers.append(server)
        wait_until(lambda: servers[1].client.info()["master_link_status"] == "up")
        yield servers


@contextmanager
def sentinel(folder, primary_port, *lines, **tls):
    port, file = free_port(), folder / "sentinel.conf"
    listen = ["port 0", f"tls-port {port}"] if tls else [f"port {port}"]
    monitor = f"sentinel monitor main 127.0.0.1 {primary_port} 1"
    file.write_text("\n".join([*listen, "bind 127.0.0.1", "requirepass watch", monitor, *lines, ""]))
    with redis.Redis("127.0.0.1", port, password="watch", retry=None, protocol=2, **tls) as client:

        def ready():
            with suppress(redis.RedisError):
                return client.ping()

        with Part([program("valkey-server"), file, "--sentinel"], folder / "sentinel.log", "", ready) as part:
            part.port, part.client = port, client
            yield part


def assert_follows(gateway, primary):
    """A chat takes the multiplexer, the subscription and a blocking read. An upload takes the pool too."""
    names = gateway.store.names
    wait_until(lambda: primary.client.pubsub_channels(names.inbox + "*"))
    wait_until(lambda: gateway.chat().ok, interval=0.2)
    assert [gateway.chat().status_code for _ in range(5)] == [200] * 5
    id = upload(gateway, jsonl([chat_line(1)])).json()["id"]
    assert primary.client.exists(names.file + id)
    assert gateway.get(f"/v1/files/{id}").ok
    key = llm_server("keys", "create", "ann", "--config", gateway.file).stdout.strip()
    assert gateway.chat(key=key).ok


def test_gateway_follows_an_address_that_moves_to_the_new_primary(tmp_path, start_gateway):
    with primary_and_replica(tmp_path) as (old, new), moving_address(old.port) as address:
        gateway = start_gateway(redis=address.url)
        assert_follows(gateway, old)
        new.client.replicaof("NO", "ONE")
        # Of a server that is not there, so that nothing published on the new primary reaches the old.
        old.client.replicaof("127.0.0.1", free_port())
        assert (
            "It is a replica" in llm_server("keys", "create", "x", "--config", gateway.file, status=1).stderr
        )
        address.target = new.port
        assert_follows(gateway, new)

        # This process has a plain pool, which is still connected to the old primary.
        with pytest.raises(redis.ConnectionError, match="replica"):
            gateway.new_key()
        assert gateway.chat(key=gateway.new_key()).ok


@pytest.mark.parametrize("cause", ["command", "freeze"])
def test_gateway_follows_sentinel(tmp_path, start_gateway, cause):
    lines = ["sentinel auth-pass main p@ss", "sentinel down-after-milliseconds main 1500"]
    with primary_and_replica(tmp_path, "p@ss") as (old, new), sentinel(tmp_path, old.port, *lines) as watcher:
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{watcher.port}"  # the first one is down
        gateway = start_gateway(redis=f"redis+sentinel://:p%40ss@{hosts}/main/0?sentinel_password=watch")
        assert_follows(gateway, old)
        wait_until(lambda: [each["flags"] for each in watcher.client.sentinel_slaves("main")] == ["slave"])
        if cause == "command":
            watcher.client.sentinel_failover("main")
        else:
            old.process.send_signal(signal.SIGSTOP)
        assert_follows(gateway, new)


def test_sentinel_over_tls(tmp_path):
    (cert, key), port = certificate(tmp_path), free_port()
    lines = [f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"]
    lines += ["tls-auth-clients no", "tls-replication yes"]
    with (
        redis_server(tmp_path, tls=True, port=port),
        sentinel(tmp_path, port, *lines, ssl=True, ssl_ca_certs=str(cert)) as watcher,
    ):
        options = urlencode({"ssl_ca_certs": cert, "sentinel_password": "watch"})
        url = f"rediss+sentinel://127.0.0.1:{watcher.port}/main/3?{options}"
        with closing(connect(ServerConfig(redis_url=url))) as store:
            assert store.redis.client_info()["db"] == 3
        failed = llm_server("keys", "list", "--redis-url", url.replace("main", "other"), status=1).stderr
        assert "No master found for 'other'" in failed and "watch" not in failed


@pytest.mark.parametrize("rest", ["127.0.0.1", "/main", "127.0.0.1:port/main", "127.0.0.1/main/first"])
def test_sentinel_url_that_lacks_a_part_is_explained(rest):
    with pytest.raises(SetupError, match=r"must look like redis\+sentinel://HOST:PORT"):
        connect(ServerConfig(redis_url=f"redis+sentinel://{rest}"))
