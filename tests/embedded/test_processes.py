import os
import re
import shutil
import signal

import psutil
import pytest

from llm_server.embedded import processes
from llm_server.embedded.processes import Child, Stopping, Supervisor
from llm_server.errors import SetupError


@pytest.fixture
def supervisor(tmp_path):
    with (tmp_path / "lock").open("w") as lock, Supervisor(lock.fileno()) as supervisor:
        yield supervisor


def shell(script, folder):
    return Child("The part", ["/bin/sh", "-c", script], folder / "part.log")


def test_part_that_fails_at_first_start_is_reported_with_the_end_of_its_log(supervisor, tmp_path):
    part = shell("seq 100; echo no such model >&2; exit 7", tmp_path)
    supervisor.start(part)
    with pytest.raises(SetupError, match=r"(?s)The part ended with status 7.*100\n  no such model$") as error:
        supervisor.await_ready(part, lambda: False)
    assert "  50\n" not in str(error.value)


def test_part_that_keeps_dying_is_restarted_ever_more_slowly(supervisor, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(processes, "RESTART_DELAYS", (0, 0.01, 0.02))
    part = shell("echo up", tmp_path)
    part.restarts = True
    supervisor.start(part)
    assert supervisor.wait(lambda: part.log_file.read_text().count("up") >= 5, 20)
    assert re.findall(r"Restarting in (\S+) s", caplog.text)[:4] == ["0", "0.01", "0.02", "0.02"]


def test_program_that_cannot_run_is_named(supervisor, tmp_path):
    with pytest.raises(SetupError, match=r"Cannot start Redis: .*missing"):
        supervisor.start(Child("Redis", [tmp_path / "missing"]))


def test_part_is_stopped_together_with_its_children(supervisor, tmp_path):
    part = shell("trap exit INT; sleep 100 & echo $!; wait", tmp_path)
    supervisor.start(part)
    supervisor.await_ready(part, part.log_file.read_text)
    child = psutil.Process(int(part.log_file.read_text()))
    supervisor.stop(part)
    assert supervisor.wait(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 10)


def test_signal_interrupts_a_long_command(supervisor):
    with pytest.raises(Stopping):
        supervisor.run(["/bin/sh", "-c", f"kill -TERM {os.getpid()}; exec sleep 100"])
    assert signal.SIGTERM in supervisor.signals


def test_log_is_bounded_and_keeps_its_newest_lines(supervisor, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MAX_LOG_BYTES", 800)
    part = shell("", tmp_path)
    part.log_file.write_text("old\n" * 1000 + "newest\n")
    supervisor.start(part)
    assert supervisor.wait(lambda: part.log_file.stat().st_size <= 800, 10)
    assert part.log_file.read_text().endswith("old\nnewest\n")


def test_part_is_restarted_after_its_logs_have_been_deleted(supervisor, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    part = shell("echo up; exec sleep 100", logs)
    supervisor.start(part)
    supervisor.await_ready(part, part.log_file.read_text)
    shutil.rmtree(logs)
    part.send(signal.SIGKILL)
    assert supervisor.wait(lambda: part.log_file.exists() and part.log_file.read_text() == "up\n", 20)
