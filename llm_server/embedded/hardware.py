"""The devices of a machine whose settings declare none."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from llm_server.config import GIB, DeviceConfig
from llm_server.embedded.downloads import Run

GPU, RAM = "gpu", "ram"
_RAM_SHARE = 0.9  # the rest is for the system and the gateway
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LISTED = re.compile(rb"\((\d+) MiB, \d+ MiB free\)")


def find_devices(llama_server: Path | None, run: Run) -> dict[str, DeviceConfig]:
    """All GPUs are one device, since llama-server spreads a model over them. It knows which it can use."""
    sizes = []
    if llama_server:
        sizes = _LISTED.findall(run([str(llama_server), "--list-devices"]).stdout)
    elif shutil.which("nvidia-smi"):
        listed = run(["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]).stdout
        sizes = re.findall(rb"(?m)^(\d+)\s*$", listed)
    gpu_mib = sum(map(int, sizes))
    devices = {GPU: DeviceConfig(gpu_mib / 1024)} if gpu_mib else {}
    return devices | {RAM: DeviceConfig(round(_RAM_SHARE * _ram_bytes() / GIB, 2))}


def _ram_bytes() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            total = min(total, int(Path(path).read_text()))
    return total
