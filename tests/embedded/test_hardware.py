"""Finding a machine's devices, and what a GGUF file takes of them."""

import subprocess
from pathlib import Path

import pytest

from llm_server.embedded.gguf_memory import from_header
from llm_server.embedded.hardware import find_devices
from tests.support.parts import starter_gguf

TWO_GPUS = b"""Available devices:
  CUDA0: NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)
  CUDA1: NVIDIA GeForce RTX 3060 (12288 MiB, 11000 MiB free)
"""


@pytest.mark.parametrize(("listed", "gpu"), [(TWO_GPUS, 36), (b"Available devices:\n", None)])
def test_the_gpus_that_llama_server_lists_are_one_device_beside_the_ram(listed, gpu):
    found = find_devices(
        Path("llama-server"), lambda command: subprocess.CompletedProcess(command, 0, listed)
    )
    assert found.pop("ram").memory_gb > 0
    assert {name: device.memory_gb for name, device in found.items()} == ({"gpu": gpu} if gpu else {})


def test_the_header_gives_about_what_llama_cpp_works_out():
    """llama-fit-params gives 136 MiB for the weights, 360 for this cache and 196 for compute buffers."""
    weights = [str(starter_gguf())]
    assert from_header(weights, {"-c": "16384"}) == pytest.approx(136 + 360 + 196, rel=0.03)
    quantised = {"-c": "16384", "-ctk": "q8_0", "-ctv": "q8_0"}
    assert from_header(weights, quantised) == pytest.approx(136 + 191 + 196, rel=0.03)
