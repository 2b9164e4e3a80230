"""The command line as a user runs it: real processes, and plain HTTP."""

import json
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import requests

from tests.support.parts import Part, needs, wait_until

LLM_SERVER = [sys.executable, "-m", "llm_server"]


def llm_server(*words, status=0, **options):
    """Run a command to its end, and check its exit status."""
    needs("the llm-server command, which may download programs")
    done = subprocess.run(
        [*LLM_SERVER, *map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Serve(Part):
    """`llm-server serve` on a free port, ready once it has printed its banner."""

    def __init__(self, folder, *flags, program=LLM_SERVER, **options):
        self.data = Path(folder, "data")
        command = [*program, "serve", "--data-dir", self.data, "--port", 0, *flags]
        super().__init__(command, Path(folder, "serve.log"), "", self._announced, **options)

    def start(self, wait=True):
        self.log.unlink(missing_ok=True)
        super().start(wait)

    def stop(self):
        """Ctrl-C, which takes a second less than a drain."""
        self.process.send_signal(signal.SIGINT)
        super().stop()

    def _announced(self):
        if found := re.search(r"llm-server is \w+ at (\S+)", self.output()):
            self.url = found[1]
        return found

    @property
    def key(self):
        return (self.data / "admin.key").read_text().strip()

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def child(self, word):
        """The direct child that has `word` in its command line, or None."""
        for child in psutil.Process(self.pid).children():
            try:
                if any(re.fullmatch(word, Path(each).name) for each in " ".join(child.cmdline()).split()):
                    return child
            except psutil.Error:
                continue
        return None


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def chat(url, key, model="any", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, **fields}
    headers = {"Authorization": f"Bearer {key}"}
    return requests.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60)


def text_of(response):
    """The whole reply, streamed or not. Fails if it is an error or was cut off."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["Content-Type"]:
        return response.json()["choices"][0]["message"]["content"]
    *events, last = re.findall(r"(?m)^data: (.*)$", response.content.decode())
    assert last == "[DONE]" and '"error"' not in response.text, response.text
    return "".join(c["delta"].get("content") or "" for event in events for c in json.loads(event)["choices"])


class Load:
    """Clients that ask again and again, half of them streaming. `outcomes` counts texts and failures."""

    def __init__(self, url, key, clients=4):
        self.outcomes = Counter()
        self._counting = threading.Lock()
        self._over = threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(url, key, n % 2 == 0)) for n in range(clients)
        ]

    def _ask(self, url, key, stream):
        while not self._over.is_set():
            try:
                outcome = text_of(chat(url, key, stream=stream))
            except (AssertionError, requests.RequestException) as error:
                outcome = f"failed: {error}"
            with self._counting:
                self.outcomes.update([outcome])

    def await_more(self, text, count=5):
        goal = self.outcomes[text] + count
        wait_until(lambda: self.outcomes[text] >= goal)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()
