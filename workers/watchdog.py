"""Stops the jobs that have run too long, or whose engine has stalled or gone down under them."""

from collections import defaultdict
from collections.abc import Iterable

from llm_server.backends import failures
from llm_server.errors import GatewayError
from llm_server.scheduler import leases
from llm_server.store.connection import Store
from workers.health import BackendMonitor
from workers.pausing import can_continue
from workers.run import Run

DOWN_SILENCE_SECONDS = 2  # an engine that fails its health check may still be finishing its streams


def watch(store: Store, runs: Iterable[Run], now: float) -> None:
    by_backend: dict[BackendMonitor, list[Run]] = defaultdict(list)
    for run in runs:
        by_backend[run.monitor].append(run)
        run.end_hold_back_if_due(now)
        if run.output.choice_seconds > (seconds := run.monitor.config.limits.max_generation_seconds):
            message = f"The reply was not whole after {seconds:g} s (max_generation_seconds)."
            run.stop(GatewayError(504, "generation_timeout", message))
    for monitor, its_runs in by_backend.items():
        _watch_engine(store, monitor, its_runs, now)


def _watch_engine(store: Store, monitor: BackendMonitor, runs: list[Run], now: float) -> None:
    """An engine that writes for any job is working, and one that reads long prompts may be silent for all."""
    unread_tokens = sum(run.payload.prompt_tokens for run in runs if not run.events_heard)
    for run in runs:
        silence = now - max(run.started, monitor.heard_at)
        caution = run.lease.caution
        if monitor.down_because and silence > DOWN_SILENCE_SECONDS:
            run.stop(failures.unreachable(monitor.down_because))
        elif run.may_stall and 1000 * silence > caution.stall_ms + unread_tokens * caution.read_ms:
            run.may_stall = False
            error = failures.timed_out(f"{monitor.settings.root} wrote nothing for {silence:.0f} s")
            if leases.report_stall(store, run.lease, error.detail, continues=can_continue(run)):
                run.stop(error)
