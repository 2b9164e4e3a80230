"""Programs come from PATH, else from `engine build`, else from conda-forge. None of them needs root."""

import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from llm_server.embedded.cache_folder import cache_path, creation_lock
from llm_server.embedded.machine import machine_kind
from llm_server.errors import SetupError

_PACKAGES = {
    "llama-server": "llama.cpp >=7700",
    "valkey-server": "valkey-server >=7.2",
    "redis-server": "redis-server >=7.2",
    "ollama": "ollama *",
    "g++": "gxx >=12",
    "cmake": "cmake >=3.19",
}
_BUILT_FOR_GPUS = ("llama-server", "ollama")


def find_program(name: str) -> Path | None:
    if found := shutil.which(name) or shutil.which(name, path=built_folder()):
        return Path(found).absolute()
    return installed(name)


def built_folder() -> Path:
    """Where `engine build` puts its programs. A machine of another kind looks in another folder."""
    return cache_path("programs", f"built-{machine_kind()}")


def install_program(name: str) -> None:
    prefix = cache_path("programs", name)
    with creation_lock(prefix):
        if not installed(name):
            print(f"Installing {name} from conda-forge into {prefix}", file=sys.stderr)
            # A conda prefix cannot be moved, so it is built in place and marked once it is whole.
            shutil.rmtree(prefix, ignore_errors=True)
            _install(name, prefix)
            (prefix / "complete").touch()


def builds(name: str, machine: Collection[str]) -> list[str]:
    """Package specifications to try, best first. `machine` holds conda's virtual packages, such as __cuda."""
    package = _PACKAGES.get(name, name)
    if name not in _BUILT_FOR_GPUS:
        return [package]
    gpu = ["mps*"] if "__osx" in machine else ["cuda*"] if "__cuda" in machine else []
    return [*(f"{package} {build}" for build in (*gpu, "cpu*")), package]


def installed(name: str) -> Path | None:
    """conda-forge's program, if it has been installed whole."""
    prefix = cache_path("programs", name)
    if not (prefix / "complete").exists():
        return None
    found = shutil.which(name, path=os.pathsep.join([f"{prefix}/bin", f"{prefix}/sbin"]))
    return Path(found) if found else None


def _install(name: str, prefix: Path) -> None:
    import asyncio

    import rattler
    from rattler.exceptions import SolverError

    machine = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    gateway = rattler.Gateway(cache_dir=cache_path("conda", "index"))

    async def install(spec: str) -> None:
        records = await rattler.solve(["conda-forge"], [spec], gateway, virtual_packages=machine)
        await rattler.install(records, prefix, cache_dir=cache_path("conda", "packages"))

    failure = None
    for spec in builds(name, [package.name.normalized for package in machine]):
        try:
            return asyncio.run(install(spec))
        except Exception as error:  # rattler's errors share no narrower base
            failure = error
            if not isinstance(error, SolverError):
                break
    raise SetupError(f"Could not install {name} from conda-forge: {failure}. Or put your own on PATH.")
