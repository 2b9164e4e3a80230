"""Real Redis and llama-server for tests and benchmarks, obtained the way the product obtains them."""

import os
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import redis

from llm_server.embedded import downloads
from tests.support.ports import free_port

quick = False  # set by pytest's --quick


def needs(part):
    """With --quick, skip the test that asks for this."""
    if quick:
        import pytest

        pytest.skip(f"needs {part}")


def program(name):
    needs(name)
    return downloads.program(name)


def starter_gguf():
    needs("the starter model")
    return downloads.starter_model()


def wait_until(condition, timeout=30, interval=0.02):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
            raise AssertionError(f"still not true after {timeout} s: {where}")
        time.sleep(interval)
    return value


def answers(url):
    """Whether a GET of `url` succeeds."""
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return False


class Part:
    """A server process that can be stopped and started again at the same address. A context manager."""

    def __init__(self, command, log, url, ready, env=None, cwd=None):
        self.command = [str(word) for word in command]
        self.log = Path(log)
        self.url = url
        self.ready = ready
        self.env = env
        self.cwd = cwd
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    def start(self, wait=True):
        needs("a server process")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.process = self._spawn()
        try:
            if wait:
                wait_until(self._up, timeout=120)
        except BaseException:
            self.kill()
            raise

    def _spawn(self):
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (self.env or {}),
                cwd=self.cwd,
                start_new_session=True,
            )

    def _up(self):
        assert self.process.poll() is None, f"{self.command[0]} ended:\n{self.output()[-3000:]}"
        return self.ready()

    def output(self):
        return self.log.read_text(errors="replace")

    def stop(self):
        """SIGTERM, and SIGKILL if that takes 20 s. Also ends a process that was frozen with SIGSTOP."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self):
        """kill -9 of the process and its group."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


def certificate(folder):
    """A self-signed (certificate, key) for localhost and 127.0.0.1. The certificate is its own CA file."""
    cert, key = Path(folder, "cert.pem"), Path(folder, "key.pem")
    if not cert.exists():
        command = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost -addext"
        names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
        subprocess.run(
            [program("openssl"), *command.split(), names, "-keyout", key, "-out", cert],
            check=True,
            capture_output=True,
        )
    return cert, key


@contextmanager
def redis_server(
    folder,
    *,
    unix_socket=None,
    append_only=False,
    password="",
    tls=False,
    port=None,
    args=(),
    name="valkey-server",
):
    """Listens on TCP, or at `unix_socket` (a path, or True for one in `folder`). `.url` holds all options."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    command = [program(name), "--dir", folder, "--save", ""]
    command += ["--appendonly", "yes" if append_only else "no"]
    login = f":{quote(password, safe='')}@" if password else ""
    if password:
        command += ["--requirepass", password]
    port = port or free_port()
    if unix_socket:
        path = folder / "redis.sock" if unix_socket is True else Path(unix_socket)
        path.parent.mkdir(parents=True, exist_ok=True)
        command += ["--port", 0, "--unixsocket", path]
        url = f"unix://{login}{quote(str(path))}"
    elif tls:
        cert, key = certificate(folder)
        command += ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
        command += ["--tls-cert-file", cert, "--tls-key-file", key]
        url = f"rediss://{login}127.0.0.1:{port}/0?{urlencode({'ssl_ca_certs': cert})}"
    else:
        command += ["--bind", "127.0.0.1", "--port", port]
        url = f"redis://{login}127.0.0.1:{port}/0"

    def ready():
        with suppress(redis.RedisError), redis.Redis.from_url(url, retry=None) as client:
            return client.ping()

    with Part([*command, *args], folder / "redis.log", url, ready) as part:
        yield part


@contextmanager
def llama_server(folder, *, slots=2, context=2048, threads=1, model=None, port=None, args=()):
    """`context` is for one slot. Saved states go to `.state_dir`. Later `args` beat earlier ones."""
    folder = Path(folder)
    state_dir = folder / "states"
    state_dir.mkdir(parents=True, exist_ok=True)
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program("llama-server"), "-m", model or starter_gguf(), "--host", "127.0.0.1", "--port", port]
    command += ["-np", slots, "-c", slots * context, "-t", threads, "--no-webui", "--cache-ram", 0]
    command += ["--slot-save-path", state_dir, *args]
    env = {"LLAMA_ARG_FIT": "off"}  # fitting to memory loads the model a second time
    part = Part(command, folder / "llama-server.log", url, lambda: answers(f"{url}/health"), env)
    part.state_dir = state_dir
    with part:
        yield part


if __name__ == "__main__":
    from tests.support.shallow_model import shallow_gguf

    programs = map(program, ["valkey-server", "redis-server", "llama-server", "ollama"])
    print(starter_gguf(), shallow_gguf(), *programs, sep="\n")
