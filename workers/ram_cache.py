"""Finds out whether a llama-server's RAM cache would hand one scope's prompt to another.

That cache holds the prompts that have left their slots, whoever sent them. Newer builds search it even for a
request that names its slot, unless all that the slot holds is a start of the prompt. No route tells whether
the cache is on, so the first job on such a build tries it out.
"""

import logging

from llm_server.backends.llama_cpp import LlamaCpp
from workers.run import Run
from workers.shared_prefix import read_prefix

log = logging.getLogger(__name__)

_FIRST, _OTHER = (300, 301, 302, 303), (310, 311, 312, 313)  # token ids that any model has


def probe_ram_cache(run: Run) -> None:
    """Once for each run of an engine. It overwrites the job's slot."""
    backend = run.backend
    if not isinstance(backend, LlamaCpp) or backend.loads_into_pinned_slots is not None:
        return
    if run.payload.work.task != "generate" or not _has_several_scopes(run):
        return
    for prompt in (_FIRST, _OTHER, _FIRST + _OTHER):
        usage = read_prefix(run, prompt, reuse=True)
    run.cached_at_start = None
    backend.loads_into_pinned_slots = usage.cached_tokens > 0
    if backend.loads_into_pinned_slots:
        log.warning(
            "%s shares its RAM cache among all accounts, and keeping them apart costs some reuse: "
            "start it with --cache-ram 0",
            run.monitor.settings.root,
        )


def mixes_scopes(run: Run) -> bool:
    backend = run.backend
    return (
        isinstance(backend, LlamaCpp) and bool(backend.loads_into_pinned_slots) and _has_several_scopes(run)
    )


def _has_several_scopes(run: Run) -> bool:
    config = run.monitor.config
    return config.cache.scope != "global" or bool(config.auth.anonymous_tier)
