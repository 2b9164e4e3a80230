import subprocess

import pytest

from llm_server.embedded import downloads
from llm_server.embedded.programs import builds, find_program
from llm_server.errors import SetupError


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_program_on_path_is_preferred(bare_machine):
    own = bare_machine / "bin" / "valkey-server"
    own.touch(mode=0o755)
    assert downloads.program("valkey-server") == own


@pytest.mark.slow
def test_interrupted_install_is_redone_from_conda_forge(bare_machine):
    broken = bare_machine / "cache/llm-server/programs/valkey-server/bin/valkey-server"
    broken.parent.mkdir(parents=True)
    broken.touch(mode=0o755)
    assert find_program("valkey-server") is None

    assert downloads.program("valkey-server") == broken
    assert b"Valkey" in subprocess.check_output([broken, "--version"])


@pytest.mark.slow
def test_cache_folder_that_cannot_be_written_is_named(bare_machine):
    (bare_machine / "cache").touch()
    with pytest.raises(SetupError, match=r"Could not get valkey-server: .*cache/llm-server"):
        downloads.program("valkey-server")


@pytest.mark.parametrize(
    ("machine", "order"),
    [(["__osx"], ["mps*", "cpu*"]), (["__linux", "__cuda"], ["cuda*", "cpu*"]), (["__linux"], ["cpu*"])],
)
def test_engine_build_suits_the_machine(machine, order):
    *specific, _ = builds("llama-server", machine)
    assert [spec.split()[-1] for spec in specific] == order
