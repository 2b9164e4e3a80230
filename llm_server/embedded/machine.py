"""What decides whether an engine that was compiled on one machine suits another."""

import hashlib
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
NVIDIA_DEVICE = Path("/dev/nvidiactl")

# x86's flags also name mitigations and the like, which come and go with updates of the kernel. These are the
# ones that a compiler uses unasked or that ggml has code for. Arm's features are all instructions.
_X86_INSTRUCTIONS = re.compile(r"s?sse|avx|amx|apx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|vaes|xop|tbm")


def instruction_sets() -> list[str]:
    with suppress(OSError), CPU_INFO.open() as lines:
        for line in lines:
            name, _, words = line.partition(":")
            if name.strip() == "flags":
                return sorted(filter(_X86_INSTRUCTIONS.match, words.split()))
            if name.strip() in ("Features", "features", "isa"):
                return sorted(words.split())
    return []


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or NVIDIA_DEVICE.exists()


def machine_kind() -> str:
    """The same for machines that can use one another's build, as they may when they share a home folder."""
    traits = [platform.libc_ver(), instruction_sets(), has_nvidia_driver()]
    return f"{platform.machine()}-{hashlib.sha256(repr(traits).encode()).hexdigest()[:12]}"
