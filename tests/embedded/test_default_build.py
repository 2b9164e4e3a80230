import platform
import sys

import pytest

from llm_server.config import BackendConfig, Config, ModelConfig
from llm_server.embedded import machine
from llm_server.embedded.cache_folder import cache_path
from llm_server.embedded.default_build import build_advice, tuned_options
from llm_server.embedded.programs import built_folder, find_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such a build")

EMBEDDED = Config(models={"chat": ModelConfig(source="model.gguf")})


def add_engine(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "llama-server").touch(mode=0o755)
    return folder / "llama-server"


def set_cpu(flags):
    machine.CPU_INFO.write_text(f"processor\t: 0\nflags\t\t: fpu sse2 {flags}\nbugs\t\t: spectre_v1\n")


@pytest.fixture
def default(tmp_path, monkeypatch):
    """conda-forge's CPU build, on an x86-64 machine with AVX2 and no GPU. Its PATH is `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(machine, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(machine, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    set_cpu("avx avx2 avx512f")
    prefix = cache_path("programs", "llama-server")
    (prefix / "conda-meta").mkdir(parents=True)
    (prefix / "conda-meta/llama.cpp-9222-cpu_mkl_h261e0c4_0.json").touch()
    (prefix / "complete").touch()
    return add_engine(prefix / "bin")


def test_built_engine_is_used_only_on_the_kind_of_machine_that_built_it(default, tmp_path):
    built = add_engine(built_folder())
    set_cpu("avx avx2 avx512f md_clear")  # after an update of the kernel
    assert find_program("llama-server") == built

    set_cpu("avx avx2")
    assert find_program("llama-server") == default

    set_cpu("avx avx2 avx512f")
    machine.NVIDIA_DEVICE.touch()
    assert find_program("llama-server") == default

    machine.NVIDIA_DEVICE.unlink()
    own = add_engine(tmp_path)
    assert find_program("llama-server") == own


@pytest.mark.parametrize(
    "change",
    [
        lambda path: add_engine(built_folder()),
        add_engine,
        lambda path: set_cpu("sse4_2"),
        lambda path: (path / "nvidia-smi").touch(mode=0o755),
    ],
    ids=["built", "own engine", "old CPU", "GPU"],
)
def test_build_is_advised_only_where_it_would_help(default, tmp_path, change):
    assert "llm-server engine build" in build_advice(EMBEDDED)
    assert not build_advice(Config(models={"chat": ModelConfig(backends=(BackendConfig("http://gpu1"),))}))
    change(tmp_path)
    assert not build_advice(EMBEDDED)


@pytest.mark.parametrize(
    ("options", "usual", "larger", "is_tuned"),
    [
        (["-t", "2"], 10, 20, True),
        (["-t", "2"], 10, 30, False),
        (["-t", "2"], 95, 101, False),
        (["--cache_type_v", "q8_0"], 10, 20, False),  # which needs flash attention
    ],
)
def test_f32_cache_takes_only_spare_memory_and_overrides_no_choice(default, options, usual, larger, is_tuned):
    tuned = tuned_options(default, options, 100, lambda each: larger if "f32" in each else usual)
    assert tuned == options + ["-fa", "off", "-ctk", "f32", "-ctv", "f32"] * is_tuned


def test_other_builds_keep_their_own_cache(default):
    assert tuned_options(add_engine(built_folder()), [], 100, len) == []
    (record,) = default.parents[1].glob("conda-meta/*")
    record.rename(record.with_name("llama.cpp-9222-cuda129_h0_0.json"))
    assert tuned_options(default, [], 100, len) == []
