"""Starts `llm-server web` and `llm-server worker` from a process that has already imported them.

Imports are nine tenths of the time that either takes to start, and the tests start hundreds. Each is still
a process of its own that runs the real command. One thing differs: gevent has patched it from the start, so
gunicorn's master is patched too, as with gunicorn's --preload. tests/commands starts them as users do.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

PRELOADED = (
    "llm_server.cli",
    "llm_server.web.master",
    "llm_server.web.worker",
    "llm_server.app",
    "llm_server.backends.session",
    "workers.main",
)


class ForkServer:
    """Closing it, or the end of this process, kills whatever it has started."""

    def __init__(self):
        self._lock = threading.Lock()
        self._process = None

    def close(self):
        if self._process:
            self._process.communicate()

    def start(self, arguments, log, constants):
        """`constants` gives other values to some of the product's, each named as "module.NAME"."""
        pid = self.call(arguments=arguments, log=str(log), constants=constants, env=dict(os.environ))
        return ForkedProcess(self, pid)

    def call(self, **request):
        with self._lock:
            self._process = self._process or subprocess.Popen(
                [sys.executable, __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
                start_new_session=True,
                text=True,
            )
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


class ForkedProcess:
    """Like `subprocess.Popen`."""

    def __init__(self, server, pid):
        self._server = server
        self.pid = pid
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.call(poll=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Answer requests, one JSON line each. Returns only in a new process, with the request for it."""
    # gevent's own versions would start an event loop, which every new process would inherit.
    fork, waitpid = os.fork, os.waitpid
    from gevent import monkey

    monkey.patch_all()
    for module in PRELOADED:
        importlib.import_module(module)
    _compile_url_builders_on_use()
    gc.freeze()  # or each new process would copy all memory at its first collection

    running = set()
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = waitpid(request["poll"], os.WNOHANG)
            running.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := fork():
            running.add(answer)
            # Only then can the caller signal its group.
            while os.getpgid(answer) != answer:
                os.sched_yield()
        else:
            os.setsid()
            return request
        print(json.dumps(answer), flush=True)
    for pid in running:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    sys.exit()


def _compile_url_builders_on_use():
    """Werkzeug compiles two for each route, which is half of what is left of a web process's start."""
    from werkzeug.routing import Rule

    compile_now = Rule._compile_builder

    def compile_later(rule, append_unknown):
        return lambda *args, **values: compile_now(rule, append_unknown)(*args, **values)

    Rule._compile_builder = compile_later


def _run(arguments, log, constants, env):
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    for name, value in constants.items():
        module, _, constant = name.rpartition(".")
        assert hasattr(sys.modules[module], constant), name
        setattr(sys.modules[module], constant, value)
    sys.argv[1:] = arguments
    runpy.run_module("llm_server", run_name="__main__")


if __name__ == "__main__":
    _run(**_serve())
