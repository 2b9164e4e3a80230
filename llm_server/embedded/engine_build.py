"""Compiles llama-server for this machine's CPU. It is installed only once it has passed a check."""

import hashlib
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from llm_server.embedded import downloads
from llm_server.embedded.cache_folder import cache_path, creation_lock
from llm_server.embedded.engine_source import Release, unpacked
from llm_server.embedded.engine_trial import require_right_answer
from llm_server.embedded.machine import machine_kind
from llm_server.embedded.programs import built_folder
from llm_server.embedded.progress import Progress, say
from llm_server.errors import SetupError

PROGRAMS = ("llama-fit-params", "llama-server")  # installed in this order, so the engine is never there alone
_BYTES_FOR_A_JOB = 1.5 * 2**30
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "BUILD_SHARED_LIBS": "OFF",  # each program is one file, which can be replaced in one step
    # Nearly all of the engine's time is spent in ggml, which gets -O3. The rest compiles sooner at -O1.
    "CMAKE_C_FLAGS_RELEASE": "-O1 -DNDEBUG",
    "CMAKE_CXX_FLAGS_RELEASE": "-O1 -DNDEBUG",
    "LLAMA_ALL_WARNINGS": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_APP": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # a download that nothing would check
    "LLAMA_OPENSSL": "OFF",
}
_GGML_OPTIONS = "add_compile_options(-O3)\n"
_NINJA_STEP = re.compile(r"\[(\d+)/(\d+)\] ")


class _Tools(NamedTuple):
    cmake: Path
    ninja: Path
    compilers: dict[str, str]  # CC and CXX


def work_folder() -> Path:
    """Holds the source and the objects until a build succeeds, so that another attempt can go on."""
    return cache_path("builds", machine_kind())


def build_engine(release: Release, jobs: int | None = None, conda_tools: bool = False) -> Path:
    work = work_folder()
    with creation_lock(work):
        work.mkdir(exist_ok=True)
        model = downloads.starter_model()  # before the long part, in case it cannot be had
        tools = _find_tools(conda_tools)
        objects = _configure(unpacked(release, work, tools.cmake), release, tools, work)
        _compile(objects, tools, jobs or _default_jobs(), work / "compile.log")
        say("Checking it on the starter model")
        require_right_answer(objects / "bin/llama-server", model, work / "check.log")
        built_folder().mkdir(parents=True, exist_ok=True)
        for name in PROGRAMS:
            partial = shutil.copy(objects / "bin" / name, built_folder() / f"{name}.partial")
            os.replace(partial, built_folder() / name)
        shutil.rmtree(work)
    return built_folder() / "llama-server"


def remove_engine() -> bool:
    """Delete this kind of machine's build, whole or not. Returns whether there was a whole one."""
    with creation_lock(work_folder()):
        was_built = (built_folder() / "llama-server").exists()
        for folder in (built_folder(), work_folder()):
            if folder.exists():
                shutil.rmtree(folder)
    return was_built


def _find_tools(conda_tools: bool) -> _Tools:
    find = downloads.conda_program if conda_tools else downloads.program
    c = os.environ.get("CC") or shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    cxx = os.environ.get("CXX") or shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")
    if conda_tools or not (c and cxx):
        found = downloads.conda_program("g++")
        c, cxx = str(found.with_name("gcc")), str(found)
    return _Tools(find("cmake"), find("ninja"), {"CC": c, "CXX": cxx})


def _default_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), int(memory / _BYTES_FOR_A_JOB)))


def _configure(source: Path, release: Release, tools: _Tools, work: Path) -> Path:
    options = _OPTIONS | {
        "CMAKE_MAKE_PROGRAM": str(tools.ninja),
        "CMAKE_PROJECT_ggml_INCLUDE": str(work / "ggml.cmake"),
        # The engine reports this, which is how the gateway tells the prompts that another build has saved.
        "LLAMA_BUILD_COMMIT": release.sha256[:8],
    }
    command = [str(tools.cmake), "-G", "Ninja", "-S", str(source)]
    command += [f"-D{name}={value}" for name, value in options.items()]
    recipe = repr([command, tools.compilers, _GGML_OPTIONS])
    objects = work / f"objects-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not (objects / "build.ninja").exists():
        say(f"Configuring, with {tools.compilers['CXX']}")
        shutil.rmtree(objects, ignore_errors=True)  # cmake would remember what a failed attempt did not find
        (work / "ggml.cmake").write_text(_GGML_OPTIONS)
        _run("Configuring", [*command, "-B", str(objects)], tools.compilers, work / "configure.log")
    return objects


def _compile(objects: Path, tools: _Tools, jobs: int, log: Path) -> None:
    say(f"Compiling, {jobs} at a time (log: {log})")
    command = [str(tools.ninja), "-C", str(objects), "-j", str(jobs), *PROGRAMS]
    _run("Compiling", command, {"NINJA_STATUS": "[%f/%t] "}, log)


def _run(step: str, command: Sequence[str], env: dict[str, str], log: Path) -> None:
    progress = Progress("steps", step=5)
    tail: deque[str] = deque(maxlen=20)
    with log.open("w", buffering=1) as file, _started(command, env) as process:
        assert process.stdout
        for line in process.stdout:
            file.write(line)
            if counts := _NINJA_STEP.match(line):
                progress.update(int(counts[1]), int(counts[2]))
            else:
                tail.append(line.rstrip())
    if process.returncode:
        report = "\n  ".join([f"{step} failed. From {log}:", *tail])
        raise SetupError(f"{report}\nIf this machine's compiler or cmake is too old, add --conda-tools.")


@contextmanager
def _started(command: Sequence[str], env: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | env,
        errors="replace",
    ) as process:
        try:
            yield process
        except BaseException:
            process.terminate()  # ninja then stops its compilers, which it would not if it were killed
            process.communicate()
            raise
