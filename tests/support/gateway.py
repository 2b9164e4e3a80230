"""The gateway as its users run it: gunicorn, workers and Redis, each a process of its own."""

import json
import secrets
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import requests

from llm_server.accounts.keys import Accounts
from llm_server.config import load_config
from llm_server.store.connection import connect
from tests.support.parts import Part, answers, free_port, wait_until

# Keys that stand for a job or a waiting request.
_TRANSIENT = (
    "job",
    "job_copies",
    "journal",
    "pausable",
    "rq_queue",
    "wakeups",
    "joined",
    "waiters",
    "job_events",
    "log_readers",
    "payload",
    "upload",
    "staged",
    "queued_bytes",
    "leases",
    "waiting",
    "queues",
    "queue",
    "account_queue",
    "busy",
    "expected_ends",
    "prefill",
    "depth",
    "in_flight",
    "web",
)


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


class _ForkedPart(Part):
    def __init__(self, server, constants, *args):
        super().__init__(*args)
        self._server, self._constants = server, constants

    def _spawn(self):
        self.log.touch()
        return self._server.start(self.command, self.log, self._constants)


class Gateway:
    """`engines` back a model named "chat"; `settings` are config sections, laid over the defaults.

    with Gateway(folder, redis_url, [engine], tiers={"small": {"max_running": 1}}) as gateway:
        gateway.client(gateway.new_key(tier="small")).chat.completions.create(...)
        gateway.chat("Hi", temperature=0).headers["x-cache"]

    Under pytest its processes come from a fork server, unless it is `cold`. Those can be given `constants`,
    such as {"workers.rq_status.TTL_SECONDS": 3}.
    """

    fork_server = None

    def __init__(
        self,
        folder,
        redis_url,
        engines=(),
        *,
        webs=1,
        workers=1,
        ready=True,
        cold=False,
        constants=(),
        **settings,
    ):
        self._cold, self._constants = cold or not self.fork_server, dict(constants)
        assert not (self._cold and constants), "constants need the fork server"
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = self.folder / "config.json"
        self.engines = list(engines)
        self.engine = self.engines[0] if engines else None
        server = {
            "data_dir": str(self.folder / "data"),
            "redis_url": redis_url,
            "redis_prefix": f"t{secrets.token_hex(4)}:",
            "drain_seconds": 5,
            "tiktoken": False,
        }
        models = {"chat": {"backends": [backend_of(each) for each in engines]}} if engines else {}
        self.settings = {"server": server, "models": models}
        self._write(settings)
        self.store = connect(self.config.server)
        self.accounts = Accounts(self.store)
        self.webs = [self._part("web", number) for number in range(webs)]
        self.workers = [self._part("worker", number) for number in range(workers)]
        self.url = self.webs[0].url
        self._ready = ready

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(self.__exit__)
            self.key = self.new_key("tester")
            for worker in self.workers:
                worker.start(wait=False)
            if self._ready:
                self._wait_for_backends()  # so that the web processes know of them from their first beat
            for web in self.webs:
                web.start(wait=False)
            for web in self.webs:
                wait_until(web._up, timeout=60)
            if self._ready:
                self._wait_for_webs()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for part in self.webs + self.workers:
            if part.process:
                part.kill()
        self.store.close()

    def wait_ready(self):
        """Until every backend is up and every web process knows of it."""
        names, redis = self.store.names, self.store.redis
        self._wait_for_backends()
        if len(self.config.backends) > 1:
            before = dict(redis.zrange(names.webs, 0, -1, withscores=True))
            wait_until(
                lambda: not before.items() & dict(redis.zrange(names.webs, 0, -1, withscores=True)).items()
            )
        self._wait_for_webs()

    def _wait_for_backends(self):
        names, redis = self.store.names, self.store.redis

        def up():
            seconds = redis.time()[0]
            return all(
                int(redis.hget(names.backend + each, "up_until") or 0) > seconds * 1000
                for each in self.config.backends
            )

        wait_until(up, timeout=60)

    def _wait_for_webs(self):
        for web in self.webs:
            wait_until(lambda web=web: answers(f"{web.url}/readyz"))

    def new_key(self, name=None, **options):
        """A key of a new account, unless it is named. Options: tier, models, role, expires."""
        return self.accounts.create(name or f"user-{secrets.token_hex(4)}", **options)[0]

    def client(self, key=None, **options):
        """The official SDK, with no retries. Close it, or use it in a `with`."""
        import openai  # takes seconds, and most test files have no need of it

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or self.key, **{"max_retries": 0} | options
        )

    def request(self, method, path, *, key=None, headers=None, web=0, **options):
        """`key=""` sends none."""
        key = self.key if key is None else key
        headers = ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        return requests.request(
            method, self.webs[web].url + path, headers=headers, **{"timeout": 120} | options
        )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, json=body, **options)

    def chat(self, messages="Hi", *, key=None, headers=None, web=0, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"model": "chat", "messages": messages} | fields
        return self.post(
            "/v1/chat/completions", body, key=key, headers=headers, web=web, stream=bool(fields.get("stream"))
        )

    def raw_chat(self, **fields):
        """Send a chat request on a bare socket, for a client that leaves or never reads."""
        body = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "Hi"}]} | fields)
        head = f"Host: x\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(body)}"
        client = self.connect()
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        return client

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), timeout=30)

    def reload(self, **settings):
        """Change the file and send SIGHUP. The caller waits for what it expects to change."""
        self._write(settings)
        for part in self.workers + self.webs:
            part.process.send_signal(signal.SIGHUP)

    def waiting(self):
        return self.store.redis.zcard(self.store.names.waiting)

    def leftovers(self):
        return leftovers(self.store, self.config.backends)

    def wait_idle(self, timeout=20):
        try:
            wait_until(lambda: not self.leftovers(), timeout, 0.05)
        except AssertionError:
            raise AssertionError(f"left in Redis: {self.leftovers()}") from None

    def logs(self):
        return "".join(part.output() for part in self.webs + self.workers)

    def _write(self, settings):
        self.settings = merged(self.settings, settings)
        self.file.write_text(json.dumps(self.settings))
        self.config = load_config(self.file)

    def _part(self, role, number):
        command = [role, "--config", self.file]
        url = ""
        if role == "web":
            url = f"http://127.0.0.1:{(port := free_port())}"
            command += ["--port", port]
        rest = self.folder / f"{role}-{number}.log", url, lambda: not url or answers(f"{url}/healthz")
        if self._cold:
            return Part([sys.executable, "-m", "llm_server", *command], *rest)
        return _ForkedPart(self.fork_server, self._constants, command, *rest)


def leftovers(store, backends):
    """All that Redis still holds of jobs, slots and counts. Empty once every request has ended."""
    names, redis = store.names, store.redis
    keys = redis.keys(store.server.redis_prefix + "*")

    def named(*patterns):
        """One that ends in a colon is a prefix."""
        prefixes = tuple(each.encode() for each in patterns if each.endswith(":"))
        return [key for key in keys if key.startswith(prefixes) or key.decode(errors="replace") in patterns]

    left = named(*(getattr(names, name) for name in _TRANSIENT))
    for key in named(names.account_load, names.pool):
        counts = (b"jobs", b"running", b"waiting", b"paused", b"queued", b"depth")
        left += [
            key + b" " + field
            for field, value in redis.hgetall(key).items()
            if field.split(b"|")[0] in counts and value != b"0"
        ]
    # An event log may stay only for an entry of the response cache, which then is all that holds it.
    cached = {name.decode() for name in redis.hvals(names.cache_logs)}
    for prefix in (names.event_log, names.event_log_holds):
        left += set(named(prefix)) ^ {(prefix + name).encode() for name in cached}
    left += [name.encode() for name in cached if redis.get(names.event_log_holds + name) != b"1"]
    for backend in backends:
        if redis.zcard(names.free + backend) != int(redis.hget(names.backend + backend, "slots") or 0):
            left.append(f"a slot of {backend}".encode())
    return left


def backend_of(engine):
    state_dir = getattr(engine, "state_dir", "")
    return {"url": engine.url} | ({"state_dir": str(state_dir)} if state_dir else {})


def sse_data(response):
    """The JSON of each event of a streamed response, as it comes. [DONE] is given as a string."""
    with response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data:"):
                data = line[5:].strip()
                yield "[DONE]" if data == b"[DONE]" else json.loads(data)


def streamed_text(events):
    choices = [choice for event in events if isinstance(event, dict) for choice in event.get("choices", ())]
    return "".join(choice["delta"].get("content") or "" for choice in choices)
