"""Runs a `command`, and ends all that it has spawned when it ends or is told to.

A process group is not enough, since a program can leave it. On Linux this process adopts every orphan among
its descendants, so each becomes its child in the end. It is run by its path, and imports none of the package.
It must lead a process group of its own.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

UNLOAD = signal.SIGUSR1
UNLOAD_SECONDS = 10  # from SIGTERM to SIGKILL, when it is unloaded
HURRIED_SECONDS = 2  # the same when `serve` ends: less than the supervisor's guard gives this process
_PR_SET_CHILD_SUBREAPER = 36
_STOPS = {signal.SIGINT, signal.SIGTERM}
_AWAITED = {*_STOPS, UNLOAD, signal.SIGCHLD}


def main(command: list[str]) -> int:
    """Returns the command's exit status, which is negative if a signal ended it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that has no handler
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        engine = os.posix_spawnp(command[0], command, os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    ended: dict[int, int] = {}
    received = signal.SIGCHLD
    while received == signal.SIGCHLD and _reap(ended) and engine not in ended:
        received = signal.Signals(signal.sigwait(_AWAITED))
    if engine not in ended:
        _ask_to_end(engine, ended, UNLOAD_SECONDS if received == UNLOAD else HURRIED_SECONDS)
    while _reap(ended):
        for child in _children() | ({engine} - ended.keys()):
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.005)
    return ended[engine]


def _ask_to_end(engine: int, ended: dict[int, int], seconds: float) -> None:
    """The whole process group is asked and awaited: the command may be a script that wraps the engine."""
    os.killpg(0, signal.SIGTERM)
    signal.sigwait({signal.SIGTERM})  # this process is in the group too
    deadline = time.monotonic() + seconds
    while _reap(ended) and time.monotonic() < deadline and (engine not in ended or _children(os.getpgrp())):
        if signal.sigpending() & _STOPS:
            deadline = min(deadline, time.monotonic() + HURRIED_SECONDS)
        time.sleep(0.005)


def _reap(ended: dict[int, int]) -> bool:
    """Collect the statuses of the children that have ended. Returns whether any is left."""
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return False
    return True


def _children(group: int | None = None) -> set[int]:
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            parent, its_group = map(int, file.read().rpartition(b")")[2].split()[1:3])
            if parent == os.getpid() and group in (None, its_group):
                found.add(int(name))
    return found


if __name__ == "__main__":
    status = main(sys.argv[1:])
    if status < 0:  # end the same way, so that the supervisor can name the signal
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.kill(os.getpid(), -status)
    sys.exit(status)
