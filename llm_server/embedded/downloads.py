"""Runs downloads in a short-lived child, so that a long-lived process never holds their libraries."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from llm_server.embedded import programs, sources, starter
from llm_server.errors import SetupError

Run = Callable[[Sequence[str]], subprocess.CompletedProcess[bytes]]

_EXPLAINED = 3  # the exit status of a child whose last line says what went wrong


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, stdout=subprocess.PIPE)


def program(name: str, run: Run = _run) -> Path:
    return programs.find_program(name) or conda_program(name, run)


def conda_program(name: str, run: Run = _run) -> Path:
    if not programs.installed(name):
        _in_child("program", name, run)
    if path := programs.installed(name):
        return path
    raise SetupError(f"conda-forge's package has no program called {name}. Put one on PATH.")


def model(source: str, run: Run = _run) -> sources.ModelFiles:
    if not sources.find_model(source):
        _in_child("model", source, run)
    if files := sources.find_model(source):
        return files
    raise SetupError(f"{source} was deleted from the cache as soon as it was downloaded.")


def starter_model() -> Path:
    return Path(model(starter.REPOSITORY).weights[0])


def _in_child(kind: str, name: str, run: Run) -> None:
    child = run([sys.executable, "-P", "-m", __name__, kind, name])
    if child.returncode == _EXPLAINED:
        raise SetupError(json.loads(child.stdout.splitlines()[-1]))
    if child.returncode:
        raise SetupError(f"Could not get {name}: the download ended with status {child.returncode}.")


def _download(kind: str, name: str) -> int:
    # Let Ctrl-C kill the child with no traceback: a partial download is never taken for a whole one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        (programs.install_program if kind == "program" else sources.download_model)(name)
    except (SetupError, OSError) as error:
        reason = f"Could not get {name}: {error}" if isinstance(error, OSError) else str(error)
        print(json.dumps(reason), flush=True)
        return _EXPLAINED
    return 0


if __name__ == "__main__":
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(_download(*sys.argv[1:]))
