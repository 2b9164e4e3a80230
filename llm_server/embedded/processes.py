"""Child processes: started, watched, restarted with back-off, and never left behind."""

import logging
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from llm_server.errors import SetupError

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 * 2**20
RESTART_DELAYS = (0, 0.5, 1, 2, 4, 8)
STEADY_SECONDS = 30

# A shell that kills the children if the supervisor dies, even by kill -9, which closes its pipe. Each line
# that it reads lists the current process groups.
_WATCHDOG = """
while read -r line; do groups=$line; done
for signal in TERM 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 KILL; do
    alive=
    for group in $groups; do kill -s $signal -- -$group && alive="$alive $group"; done
    groups=$alive
    [ -n "$groups" ] || exit
    sleep 0.2
done
"""


class Stopping(BaseException):
    """SIGINT or SIGTERM has arrived."""


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str | Path | int]
    log_file: Path | None = None  # None: our own stderr
    env: Mapping[str, str] | None = None
    fds: Sequence[int] = ()
    stdout: IO[bytes] | None = None
    process: subprocess.Popen[bytes] | None = None
    restarts: bool = False
    failures: int = 0
    started: float = 0
    restart_at: float = 0

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def send(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def how_it_ended(self) -> str:
        status = self.process.returncode if self.process else 0
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        return f"{self.name} {how}"

    def exit_report(self) -> str:
        if not self.log_file or not self.log_file.exists():
            return f"{self.how_it_ended()}."
        with self.log_file.open("rb") as file:
            file.seek(max(0, self.log_file.stat().st_size - 8192))
            tail = file.read().decode(errors="replace").splitlines()[-15:]
        return "\n  ".join([f"{self.how_it_ended()}. The end of {self.log_file}:", *tail])


class Supervisor:
    """Restarts dead children whenever the caller waits. `lock` stays held until all of them are gone."""

    def __init__(self, lock: int) -> None:
        self.signals: set[int] = set()
        self.on_wait: Callable[[], float] | None = None  # returns the seconds until it is due again
        self._lock = lock
        self._children: list[Child] = []
        self._groups: set[int] = set()
        self._exit = ExitStack()
        self._handlers = self._exit.enter_context(ExitStack())

    def __enter__(self) -> Self:
        self._watchdog = self._exit.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "llm-server-guard"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
                pass_fds=[self._lock],
                start_new_session=True,
                bufsize=0,
            )
        )
        self._woken, wake = os.pipe()
        self._exit.callback(os.close, self._woken)
        self._exit.callback(os.close, wake)
        os.set_blocking(wake, False)
        self._exit.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake, warn_on_full_buffer=False))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            before = signal.signal(number, lambda number, _: self.signals.add(number))
            self._handlers.callback(signal.signal, number, before)
        return self

    def release_signals(self) -> None:
        """Restore the previous signal handlers, for a caller that will not be calling `wait`."""
        self._handlers.close()

    def __exit__(self, *_: object) -> None:
        with self._exit:
            for child in self._children:
                child.restarts = False
            for child in self._children[::-1]:
                self.stop(child)
            for group in self._groups:
                _signal_group(group, signal.SIGKILL)
            self._tell_watchdog(set())

    def start(self, child: Child) -> None:
        self._spawn(child)
        self._children.append(child)

    def await_ready(self, child: Child, ready: Callable[[], object]) -> None:
        """Wait until a child is ready. One that dies first is misconfigured, and is not restarted."""
        self.wait(lambda: not child.running or ready())
        if not child.running:
            raise SetupError(child.exit_report())
        child.restarts = True

    def run(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, *, quiet: bool = False
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command to its end, and collect its standard output. `quiet` drops its standard error."""
        with tempfile.TemporaryFile() as output:
            child = Child(command[0], command, Path(os.devnull) if quiet else None, env=env, stdout=output)
            self.start(child)
            self.wait(lambda: not child.running)
            self.stop(child)
            output.seek(0)
            assert child.process
            return subprocess.CompletedProcess(command, child.process.returncode, output.read())

    def wait(self, condition: Callable[[], object], seconds: float = 10**9, interval: float = 0.05) -> bool:
        deadline = time.monotonic() + seconds
        while not self.signals & {signal.SIGINT, signal.SIGTERM}:
            if condition():
                return True
            if time.monotonic() > deadline:
                return False
            self._supervise(interval)
        raise Stopping

    def drain(self, child: Child, seconds: float) -> None:
        """Let a child finish its work, unless SIGINT arrives. Other children are still restarted."""
        child.restarts = False
        deadline = time.monotonic() + seconds
        if signal.SIGINT not in self.signals:
            child.send(signal.SIGTERM)
        while child.running and signal.SIGINT not in self.signals and time.monotonic() < deadline:
            self._supervise(0.2)
        self.stop(child)

    def stop(self, child: Child) -> None:
        if child not in self._children:
            return
        self._children.remove(child)
        assert child.process
        child.send(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(5)
        if child.process.pid in self._groups:
            _signal_group(child.process.pid, signal.SIGKILL)
        child.process.wait()
        self._tell_watchdog(self._groups - {child.process.pid})

    def _supervise(self, seconds: float) -> None:
        if self.on_wait:
            seconds = min(seconds, self.on_wait())
        if select.select([self._woken], [], [], seconds)[0]:
            os.read(self._woken, 4096)
        now = time.monotonic()
        for child in self._children:
            _truncate_log(child.log_file)
            if not child.restarts or child.running:
                continue
            if not child.restart_at:
                self._schedule_restart(child, now)
            if now >= child.restart_at:
                try:
                    self._spawn(child)
                except (SetupError, OSError) as error:
                    log.error("%s", error)
                    child.restart_at = now + RESTART_DELAYS[-1]
        # Forget process groups that have ended: the system may reuse their ids.
        if gone := {group for group in self._groups if not _signal_group(group, 0)}:
            self._tell_watchdog(self._groups - gone)

    def _schedule_restart(self, child: Child, now: float) -> None:
        assert child.process
        _signal_group(child.process.pid, signal.SIGTERM)
        child.failures = child.failures + 1 if now - child.started < STEADY_SECONDS else 1
        delay = RESTART_DELAYS[min(child.failures, len(RESTART_DELAYS)) - 1]
        child.restart_at = now + delay
        log.error("Restarting in %g s: %s", delay, child.exit_report())

    def _spawn(self, child: Child) -> None:
        with ExitStack() as files:
            output = None
            if child.log_file:
                child.log_file.parent.mkdir(
                    mode=0o700, exist_ok=True
                )  # it may have been deleted to make room
                output = files.enter_context(child.log_file.open("ab"))
            try:
                # A new session, so that Ctrl-C reaches only the supervisor, which stops children in order.
                child.process = subprocess.Popen(
                    [str(word) for word in child.command],
                    stdin=subprocess.DEVNULL,
                    stdout=child.stdout or output,
                    stderr=output,
                    env=child.env,
                    pass_fds=child.fds,
                    start_new_session=True,
                )
            except OSError as error:
                raise SetupError(f"Cannot start {child.name}: {error}") from None
        child.started, child.restart_at = time.monotonic(), 0
        self._tell_watchdog(self._groups | {child.process.pid})

    def _tell_watchdog(self, groups: set[int]) -> None:
        self._groups = groups
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(" ".join(map(str, groups)).encode() + b"\n")


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _truncate_log(path: Path | None) -> None:
    """Cut an oversized log to its newest eighth. The child appends, so it carries on at the new end."""
    with suppress(OSError):
        if path and path.stat().st_size > MAX_LOG_BYTES:
            with path.open("r+b") as file:
                file.seek(-MAX_LOG_BYTES // 8, os.SEEK_END)
                newest = file.read()
                file.seek(0)
                file.write(newest)
                file.truncate()
