"""Runs downloads in a short-lived child, so that a long-lived process never holds their libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

from llm_server.embedded import programs, starter
from llm_server.errors import SetupError


def program(name: str) -> Path:
    return programs.find_program(name) or _in_child("program", name)[0]


def starter_model() -> Path:
    path = starter.starter_path()
    return path if path.exists() else _in_child("starter", starter.REPOSITORY)[0]


def _in_child(kind: str, name: str) -> list[Path]:
    child = subprocess.run([sys.executable, "-P", "-m", __name__, kind, name], stdout=subprocess.PIPE)
    if child.returncode:
        raise SetupError(f"Could not get {name}: the download ended with status {child.returncode}.")
    answer = json.loads(child.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise SetupError(answer)
    return [Path(path) for path in answer]


def _get(kind: str, name: str) -> list[str] | str:
    try:
        return [str(programs.install_program(name) if kind == "program" else starter.make_starter())]
    except SetupError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps(_get(*sys.argv[1:])), flush=True)
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
