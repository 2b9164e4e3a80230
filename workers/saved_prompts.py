"""What a job restores before its engine call, and what it saves for later jobs.

Two kinds of snapshot are saved. A shared prefix is read by itself and saved before the rest of the prompt.
A whole prompt is saved with its reply, after the last token has gone and while the job still has the slot:
saving only when the slot is overwritten would make another user wait, and lose it in a restart. A job that
pauses saves its slot in the same way.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from llm_server.cache.snapshot_store import (
    PrefixMatch,
    SnapshotLookup,
    SnapshotStore,
    identity_of,
    slot_is_undisturbed,
)
from llm_server.cache.snapshots import ANY_SCOPE, Snapshot
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Event, Prefix, Usage
from llm_server.scheduler.leases import SlotCache
from llm_server.store.connection import StoreError
from workers import snapshot_files
from workers.cost_model import MEMORY_MS, CostModel
from workers.run import Run
from workers.save_policy import (
    FEW_TOKENS,
    UNPROVEN_SAVES,
    gain_of_saving,
    has_come_back,
    snapshot_ends_at_prefix,
)
from workers.shared_prefix import prefix_text, read_prefix, shared_prefix_of, snapshot_digests


def saved_prompt_of(run: Run) -> "SavedPrompt | None":
    """None if nothing can be restored or saved for this job. For a short prompt that takes no I/O."""
    payload, bounds = run.payload, run.monitor.config.prompt_cache
    if not (run.info.saves_state and bounds.enabled and run.prefixes):
        return None
    if max(payload.prompt_tokens, run.prefixes[-1].tokens) < _least_tokens(run):
        return None
    with suppress(StoreError, EngineError):
        snapshots = SnapshotStore.of(run.monitor.store, run.monitor.settings, bounds)
        identity, digests = identity_of(run.info), snapshot_digests(payload, run.prefixes)
        found = snapshots.find(identity, run.lease, run.prefixes, digests)
        if not found or _nothing_to_gain(run, found):
            return None
        if not run.backend.check(run.info):
            # The engine restarted since the last check: its slots are empty and its weights may differ.
            run.slot_cache = SlotCache()
            run.monitor.check()
            run.monitor.report()
            run.backend, run.info = run.monitor.current
            if identity_of(run.info) != identity:
                found = snapshots.find(identity_of(run.info), run.lease, run.prefixes, digests)
        if found and run.info.saves_state:
            return SavedPrompt(run, snapshots, found)
    return None


def _nothing_to_gain(run: Run, found: SnapshotLookup) -> bool:
    """The prompt is new, and new prompts are not being saved."""
    if found.unproven_saves < UNPROVEN_SAVES or run.payload.documents or run.payload.save_prompt:
        return False
    return not any(each.seen or each.snapshot for each in found.matches)


def _least_tokens(run: Run) -> int:
    """For a snapshot to be worth it. A document's or a pause's is sure to be used, so it may be short."""
    if run.payload.documents:
        return 0
    paused = run.paused_prefix or run.lease.assignment.paused_prefix
    return FEW_TOKENS if paused else run.monitor.config.prompt_cache.min_tokens


class SavedPrompt:
    """Token counts here are the payload's estimates, unless they come from a Usage or a Snapshot."""

    def __init__(self, run: Run, snapshots: SnapshotStore, found: SnapshotLookup) -> None:
        self._run = run
        self._snapshots = snapshots
        self._costs = CostModel(found.timings, found.now)
        # A document cache's prefixes come first in a payload, though a cut inside its message is shorter.
        self._matches = sorted(found.matches, key=lambda match: match.prefix.tokens, reverse=True)
        self._min_tokens = run.monitor.config.prompt_cache.min_tokens
        self._unproven_saves = found.unproven_saves
        self._saved_prefix_tokens = 0
        self._restored: PrefixMatch | None = None
        self._reading_seconds = 0.0
        self._deadline = time.monotonic() + run.monitor.config.limits.max_generation_seconds

    def restore(self) -> None:
        """Restore as much of the prompt as is worth it."""
        try:
            self._restore()
        except StoreError:
            self._run.slot_cache = SlotCache()

    def save_shared_prefix(self) -> None:
        """Read the shared prefix by itself and save it, if that is due."""
        try:
            if not self._run.output.raw and (shared_prefix := self._unsaved_shared_prefix()):
                self._save_shared_prefix(shared_prefix)
        except StoreError:
            self._run.slot_cache = SlotCache()

    def timed(self, events: Iterator[Event]) -> Iterator[Event]:
        """The first call's events. The time to the first of them is what reading the prompt took."""
        started = time.monotonic()
        for event in events:
            self._reading_seconds = time.monotonic() - started
            yield event
            break
        yield from events

    def learn(self, usage: Usage) -> None:
        """Learn from the first call's usage, as the engine gave it."""
        if (read := usage.prompt_tokens - usage.cached_tokens) >= FEW_TOKENS:
            self._costs.record_time("read", self._reading_seconds, read)
        if self._restored and self._restored.snapshot:
            self._evaluate_restore(self._restored.snapshot, self._restored.prefix, self._run.own_usage(usage))

    def after(self, usage: Usage) -> None:
        """Save the whole prompt and its reply, if later requests are likely to begin with them."""
        run, costs = self._run, self._costs
        run.prefixes = run.payload.prefixes  # without that of a pause
        tokens = usage.prompt_tokens + usage.completion_tokens
        gain = gain_of_saving(run, self._matches, self._saved_prefix_tokens, usage)
        wanted = gain and (gain.proven or self._unproven_saves < UNPROVEN_SAVES)
        with suppress(StoreError):
            if self._unproven_saves and has_come_back(run, self._matches):
                self._snapshots.reset_unproven_saves()
            if gain and wanted and costs.worth_saving(tokens, gain.tokens, gain.share):
                if not gain.proven:
                    self._snapshots.count_unproven_save()
                # An engine that is stopped from here may write a few more tokens before it notices.
                expected = range(usage.prompt_tokens, tokens + FEW_TOKENS)
                draft = self._draft(run.prefixes, tokens, exact=False)
                self._save(structs.replace(draft, unproven=not gain.proven), expected)
            if costs.changed:
                self._snapshots.save_timings(identity_of(run.info), costs.changed)

    def save_paused(self, tokens: int) -> None:
        """Save the slot of a job that is pausing with so many `tokens`, if a restore beats reading them."""
        if self._costs.worth_keeping(tokens, exact=False):
            with suppress(StoreError):
                # The engine has written on until it noticed that it was stopped.
                expected = range(tokens - FEW_TOKENS, tokens + 8 * FEW_TOKENS)
                self._save(self._draft(self._run.prefixes, tokens, exact=False), expected)

    def drop_paused(self) -> None:
        """The choice that was paused is whole, so the snapshot of its pause is of no more use."""
        prefix = self._run.lease.assignment.paused_prefix
        if snapshot := next((each.snapshot for each in self._matches if each.prefix == prefix), None):
            self._forget(snapshot)
            with suppress(StoreError):
                self._snapshots.drop(snapshot)

    def _forget(self, snapshot: Snapshot) -> None:
        self._matches = [
            structs.replace(each, snapshot=None) if each.snapshot == snapshot else each
            for each in self._matches
        ]

    def _tokens_in_slot(self) -> int:
        slot_cache = self._run.slot_cache
        digests = slot_cache.digests if slot_cache.scope == self._run.payload.scope else ()
        return next((each.prefix.tokens for each in self._matches if each.prefix.digest in digests), 0)

    def _restore(self) -> None:
        """Restore the snapshot that holds the most, of those that beat what the slot holds."""
        run, costs, held = self._run, self._costs, self._tokens_in_slot()
        for match in self._matches[:]:
            prefix, snapshot = match.prefix, match.snapshot
            # A few tokens in common are no reason to load a long conversation.
            if prefix.tokens - held < FEW_TOKENS or prefix.tokens < _least_tokens(run):
                return
            if (
                not snapshot
                or match not in self._matches
                or snapshot.scope not in (run.payload.scope, ANY_SCOPE)
            ):
                continue
            if costs.helps(snapshot.exact) and costs.worth_restoring(snapshot.tokens, prefix.tokens - held):
                if snapshot_files.restore(run, self._snapshots, costs, snapshot):
                    run.slot_cache = SlotCache.of(run.payload.scope, self._up_to(prefix))
                    self._restored = match
                    return
                self._forget(snapshot)
                held = self._tokens_in_slot()

    def _unsaved_shared_prefix(self) -> Prefix | None:
        payload, prefix = self._run.payload, shared_prefix_of(self._run.payload)
        match = next((each for each in self._matches if each.prefix == prefix), None)
        if not prefix or not match:
            return None
        if match.snapshot and match.snapshot.exact and snapshot_ends_at_prefix(match):
            return None  # it is saved already
        likely_reused = prefix.tokens >= self._min_tokens and (match.seen or payload.save_prompt)
        if not payload.documents and not likely_reused:
            return None
        if self._tokens_in_slot() > prefix.tokens + 2 * FEW_TOKENS:
            return None  # reading only the prefix would discard the rest that the slot holds
        return prefix if self._costs.worth_keeping(prefix.tokens, exact=True) else None

    def _save_shared_prefix(self, shared_prefix: Prefix) -> None:
        run = self._run
        try:
            text = prefix_text(run.payload, shared_prefix, run.backend, run.info)
        except GatewayError:
            return  # the template rejects it; if that matters, the request itself will fail
        if len(text) < shared_prefix.tokens:
            return  # the template does not put the shared prefix at the start
        started = time.monotonic()
        usage = read_prefix(run, text)
        if (read := usage.prompt_tokens - usage.cached_tokens) >= FEW_TOKENS:
            self._costs.record_time("read", time.monotonic() - started, read)
        held = self._up_to(shared_prefix)
        run.slot_cache = SlotCache.of(run.payload.scope, held)
        expected = range(usage.prompt_tokens, usage.prompt_tokens + 2)
        self._save(self._draft(held, usage.prompt_tokens, exact=True), expected)
        self._saved_prefix_tokens = shared_prefix.tokens
        if not slot_is_undisturbed(run.monitor.store, run.lease):
            run.slot_cache = SlotCache()

    def _save(self, draft: Snapshot, expected: range) -> None:
        """A save that hangs is given up while the job still has time, or it would fail a sound reply."""
        run = self._run
        seconds = min((self._deadline - time.monotonic()) / 2, run.monitor.settings.silence_seconds)
        if seconds > 0:
            snapshot_files.save(run, self._snapshots, self._costs, draft, expected, seconds)

    def _evaluate_restore(self, snapshot: Snapshot, prefix: Prefix, usage: Usage) -> None:
        """Record whether a restore helped. It may not, with a hybrid model or a date in the template."""
        share = prefix.tokens / max(self._run.prefixes[-1].tokens, 1)
        helped = 4 * usage.cached_tokens > min(snapshot.tokens, share * usage.prompt_tokens)
        # With a date in the template all old snapshots fail together, which says nothing of new ones.
        if helped or not usage.cached_tokens or snapshot.made > self._costs.now - MEMORY_MS:
            self._costs.record_outcome(snapshot.exact, helped=helped)
        if helped:
            self._run.reuse = "document" if self._run.payload.documents else "saved"
        else:
            with suppress(StoreError):
                self._snapshots.drop(snapshot)

    def _up_to(self, prefix: Prefix) -> tuple[Prefix, ...]:
        prefixes = self._run.prefixes
        return prefixes[: prefixes.index(prefix) + 1]

    def _draft(self, prefixes: tuple[Prefix, ...], tokens: int, *, exact: bool) -> Snapshot:
        payload = self._run.payload
        # The snapshot of documents alone is their owner's, whichever reader's job makes it.
        owner = payload.documents.owner if payload.documents and exact else ""
        return Snapshot(
            identity=identity_of(self._run.info),
            scope=ANY_SCOPE if owner else payload.scope,
            account=owner or payload.account,
            document=payload.documents.id if payload.documents else "",
            digests=snapshot_digests(payload, prefixes)
            if owner
            else tuple([each.digest for each in prefixes]),
            exact=exact,
            nonce=secrets.token_hex(4),
            tokens=tokens,
            made=self._costs.now,
        )
