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

# No handler runs on kill -9, but pipes close. This shell then ends the process groups that it was last told.
_GUARD = """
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
    """A signal has asked for the end."""


@dataclass(eq=False)
class Part:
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
    due: float = 0

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def send(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def obituary(self) -> str:
        status = self.process.returncode if self.process else 0
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        if not self.log_file or not self.log_file.exists():
            return f"{self.name} {how}."
        with self.log_file.open("rb") as file:
            file.seek(max(0, self.log_file.stat().st_size - 8192))
            tail = file.read().decode(errors="replace").splitlines()[-15:]
        return "\n  ".join([f"{self.name} {how}. The end of {self.log_file}:", *tail])


class Supervisor:
    """Looks after the parts whenever the caller waits. `lock` stays held until all of them are gone."""

    def __init__(self, lock: int) -> None:
        self.signals: set[int] = set()
        self._lock = lock
        self._parts: list[Part] = []
        self._groups: set[int] = set()
        self._exit = ExitStack()
        self._handlers = self._exit.enter_context(ExitStack())

    def __enter__(self) -> Self:
        self._guard = self._exit.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "llm-server-guard"],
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
        """Give signals their usual effect again, for a caller that has other things to do than wait here."""
        self._handlers.close()

    def __exit__(self, *_: object) -> None:
        with self._exit:
            for part in self._parts:
                part.restarts = False
            for part in self._parts[::-1]:
                self.stop(part)
            for group in self._groups:
                _signal_group(group, signal.SIGKILL)
            self._tell_guard(set())

    def start(self, part: Part) -> None:
        self._spawn(part)
        self._parts.append(part)

    def await_ready(self, part: Part, ready: Callable[[], object]) -> None:
        """A part that dies before it was ever ready is set up wrongly: say why, and do not try again."""
        self.wait(lambda: not part.running or ready())
        if not part.running:
            raise SetupError(part.obituary())
        part.restarts = True

    def run(
        self, command: Sequence[str], env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command to its end, and collect its standard output."""
        with tempfile.TemporaryFile() as output:
            part = Part(command[0], command, env=env, stdout=output)
            self.start(part)
            self.wait(lambda: not part.running)
            self.stop(part)
            output.seek(0)
            assert part.process
            return subprocess.CompletedProcess(command, part.process.returncode, output.read())

    def wait(self, condition: Callable[[], object], seconds: float = 10**9, interval: float = 0.05) -> bool:
        deadline = time.monotonic() + seconds
        while not self.signals & {signal.SIGINT, signal.SIGTERM}:
            if condition():
                return True
            if time.monotonic() > deadline:
                return False
            self._tend(interval)
        raise Stopping

    def drain(self, part: Part, seconds: float) -> None:
        """Let a part finish its work, unless Ctrl-C says otherwise. The other parts are still restarted."""
        part.restarts = False
        deadline = time.monotonic() + seconds
        if signal.SIGINT not in self.signals:
            part.send(signal.SIGTERM)
        while part.running and signal.SIGINT not in self.signals and time.monotonic() < deadline:
            self._tend(0.2)
        self.stop(part)

    def stop(self, part: Part) -> None:
        if part not in self._parts:
            return
        self._parts.remove(part)
        assert part.process
        part.send(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            part.process.wait(5)
        if part.process.pid in self._groups:
            _signal_group(part.process.pid, signal.SIGKILL)
        part.process.wait()
        self._tell_guard(self._groups - {part.process.pid})

    def _tend(self, seconds: float) -> None:
        if select.select([self._woken], [], [], seconds)[0]:
            os.read(self._woken, 4096)
        now = time.monotonic()
        for part in self._parts:
            _bound_log(part.log_file)
            if not part.restarts or part.running:
                continue
            if not part.due:
                self._mourn(part, now)
            if now >= part.due:
                try:
                    self._spawn(part)
                except (SetupError, OSError) as error:
                    log.error("%s", error)
                    part.due = now + RESTART_DELAYS[-1]
        # The number of a group that has gone may be given to a stranger.
        if gone := {group for group in self._groups if not _signal_group(group, 0)}:
            self._tell_guard(self._groups - gone)

    def _mourn(self, part: Part, now: float) -> None:
        assert part.process
        _signal_group(part.process.pid, signal.SIGTERM)
        part.failures = part.failures + 1 if now - part.started < STEADY_SECONDS else 1
        delay = RESTART_DELAYS[min(part.failures, len(RESTART_DELAYS)) - 1]
        part.due = now + delay
        log.error("Restarting in %g s: %s", delay, part.obituary())

    def _spawn(self, part: Part) -> None:
        with ExitStack() as files:
            output = None
            if part.log_file:
                part.log_file.parent.mkdir(mode=0o700, exist_ok=True)  # it may have been deleted to make room
                output = files.enter_context(part.log_file.open("ab"))
            try:
                # In a session of its own, so that Ctrl-C reaches only us and the parts end in order.
                part.process = subprocess.Popen(
                    [str(word) for word in part.command],
                    stdin=subprocess.DEVNULL,
                    stdout=part.stdout or output,
                    stderr=output,
                    env=part.env,
                    pass_fds=part.fds,
                    start_new_session=True,
                )
            except OSError as error:
                raise SetupError(f"Cannot start {part.name}: {error}") from None
        part.started, part.due = time.monotonic(), 0
        self._tell_guard(self._groups | {part.process.pid})

    def _tell_guard(self, groups: set[int]) -> None:
        self._groups = groups
        assert self._guard.stdin
        with suppress(BrokenPipeError):
            self._guard.stdin.write(" ".join(map(str, groups)).encode() + b"\n")


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _bound_log(path: Path | None) -> None:
    """Keep the newest eighth. The writer appends, so it carries on at the new end."""
    with suppress(OSError):
        if path and path.stat().st_size > MAX_LOG_BYTES:
            with path.open("r+b") as file:
                file.seek(-MAX_LOG_BYTES // 8, os.SEEK_END)
                newest = file.read()
                file.seek(0)
                file.write(newest)
                file.truncate()
