"""What a job restores before its engine call, and what it saves for later jobs.

Two kinds of state are saved. A head that requests share is read by itself and saved before the rest of the
prompt. A conversation is saved with its reply, after the last token has gone and while the job still has the
slot: saving only when the slot is overwritten would make another user wait, and lose it in a restart.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Call, Done, Event, Prefix, Usage
from llm_server.store.connection import StoreError
from llm_server.store.leases import Hold
from llm_server.store.shelves import Findings, Shelf, Sighting, identity_of
from llm_server.store.states import State
from workers import state_files
from workers.gains import MEMORY_MS, Gains
from workers.heads import head_of, head_text, is_conversation
from workers.run import Run

FEW_TOKENS = 32  # so few are not worth a save or a restore


def saved_prompt_of(run: Run) -> "SavedPrompt | None":
    """None if nothing can be restored or saved for this job. For a short prompt that takes no I/O."""
    order, bounds = run.order, run.engine.config.prompt_cache
    if not (run.info.saves_state and bounds.enabled and order.prefixes):
        return None
    if max(order.prompt_tokens, order.prefixes[-1].tokens) < bounds.min_tokens and not order.documents:
        return None
    with suppress(StoreError, EngineError):
        if not run.backend.check(run.info):
            # It has restarted since the last look, so its slots are empty and its weights may be others.
            run.hold = Hold()
            run.engine.look()
            run.engine.report()
            run.backend, run.info = run.engine.current
        shelf = Shelf.of(run.engine.store, run.engine.settings, bounds)
        if run.info.saves_state and (found := shelf.find(identity_of(run.info), run.lease, order.prefixes)):
            return SavedPrompt(run, shelf, found)
    return None


class SavedPrompt:
    """Its token counts are the estimates of the order's prefixes, unless they come from a Usage or State."""

    def __init__(self, run: Run, shelf: Shelf, found: Findings) -> None:
        self._run = run
        self._shelf = shelf
        self._gains = Gains(found.measured, found.now)
        self._sightings = found.sightings
        self._least = run.engine.config.prompt_cache.min_tokens
        self._head_saved = 0
        self._restored: Sighting | None = None
        self._head_usage: Usage | None = None
        self._reading_seconds = 0.0
        self._deadline = time.monotonic() + run.engine.config.limits.max_generation_seconds

    def before(self) -> None:
        """Get as much of the prompt into the slot as is worth it, and save its head if that is due."""
        run = self._run
        try:
            self._restore()
            if head := self._unsaved_head():
                self._save_head(head)
        except StoreError:
            run.hold = Hold()

    def timed(self, events: Iterator[Event]) -> Iterator[Event]:
        """The first call's events. The time to the first of them is what reading the prompt took."""
        started = time.monotonic()
        for event in events:
            self._reading_seconds = time.monotonic() - started
            yield event
            break
        yield from events

    def account(self, usage: Usage) -> Usage:
        """Learn from the first call's usage, and return it with the head's tokens counted as read."""
        if (read := usage.prompt_tokens - usage.cached_tokens) >= FEW_TOKENS:
            self._gains.timed("read", self._reading_seconds, read)
        if head := self._head_usage:
            usage = Usage(
                usage.prompt_tokens, usage.completion_tokens, min(usage.cached_tokens, head.cached_tokens)
            )
        if self._restored and self._restored.state:
            self._judge(self._restored.state, self._restored.prefix, usage)
        return usage

    def after(self) -> None:
        """Save the whole prompt and its reply, if later requests are likely to begin with them."""
        run, usage = self._run, self._run.usage
        tokens = usage.prompt_tokens + usage.completion_tokens
        with suppress(StoreError):
            gained = self._unsaved()
            if gained and self._gains.worth_saving(tokens, gained, exact=False):
                # An engine that is stopped from here may write a few more tokens before it notices.
                expected = range(usage.prompt_tokens, tokens + FEW_TOKENS)
                self._save(self._draft(run.order.prefixes, tokens, exact=False), expected)
            if self._gains.changed:
                self._shelf.note(identity_of(run.info), self._gains.changed)

    def _held(self) -> int:
        hold = self._run.hold
        digests = hold.digests if hold.scope == self._run.order.scope else ()
        return next((each.prefix.tokens for each in self._sightings if each.prefix.digest in digests), 0)

    def _restore(self) -> None:
        """Restore the state that holds the most, of those that beat what the slot holds."""
        run, gains, held = self._run, self._gains, self._held()
        for sighting in self._sightings[:]:
            prefix, state = sighting.prefix, sighting.state
            # A few tokens in common are no reason to load a long conversation.
            if prefix.tokens - held < FEW_TOKENS or (prefix.tokens < self._least and not run.order.documents):
                return
            if not state or sighting not in self._sightings or state.scope != run.order.scope:
                continue
            if gains.helps(state.exact) and gains.worth_restoring(state.tokens, prefix.tokens - held):
                if state_files.restore(run, self._shelf, gains, state):
                    run.hold, self._restored = Hold.of(run.order.scope, self._up_to(prefix)), sighting
                    return
                self._sightings = [
                    Sighting(each.prefix, each.seen, None) if each.state == state else each
                    for each in self._sightings
                ]
                held = self._held()

    def _unsaved_head(self) -> Prefix | None:
        order, head = self._run.order, head_of(self._run.order)
        sighting = next((each for each in self._sightings if each.prefix == head), None)
        if not head or not sighting or (sighting.state and sighting.state.exact and _ends_there(sighting)):
            return None
        if not order.documents and not (head.tokens >= self._least and (sighting.seen or order.save_prompt)):
            return None
        if self._held() > head.tokens + 2 * FEW_TOKENS:
            return None  # reading the head alone would cut off the rest, and the conversation's state has it
        return head if self._gains.worth_saving(head.tokens, head.tokens, exact=True) else None

    def _save_head(self, head: Prefix) -> None:
        run, usage = self._run, Usage()
        try:
            text = head_text(run.order, head, run.backend, run.info)
        except GatewayError:
            return  # the template will not have it, and the request itself shows whether that matters
        if len(text) < head.tokens:
            return  # the template puts the head elsewhere than at the start
        started = time.monotonic()
        with closing(run.backend.generate(Call(prompt=text, max_tokens=1), run.info, run.place())) as events:
            for event in events:
                usage = event.usage if type(event) is Done else usage
        if (read := usage.prompt_tokens - usage.cached_tokens) >= FEW_TOKENS:
            self._gains.timed("read", time.monotonic() - started, read)
        held = self._up_to(head)
        run.hold, self._head_usage = Hold.of(run.order.scope, held), usage
        expected = range(usage.prompt_tokens, usage.prompt_tokens + 2)
        self._save(self._draft(held, usage.prompt_tokens, exact=True), expected)
        self._head_saved = head.tokens
        if not self._shelf.trusts(run.lease, None):
            run.hold = Hold()

    def _save(self, draft: State, expected: range) -> None:
        """A save that hangs is given up while the job still has time, or it would fail a sound reply."""
        run = self._run
        seconds = min((self._deadline - time.monotonic()) / 2, run.engine.settings.silence_seconds)
        if seconds > 0:
            state_files.save(run, self._shelf, self._gains, draft, expected, seconds)

    def _judge(self, state: State, prefix: Prefix, usage: Usage) -> None:
        """A restore can succeed and be of no use: to a hybrid model, or if the template has the date."""
        share = prefix.tokens / max(self._run.order.prefixes[-1].tokens, 1)
        helped = 4 * usage.cached_tokens > min(state.tokens, share * usage.prompt_tokens)
        # Yesterday's states all fail together, which says nothing of those that are made today.
        if helped or not usage.cached_tokens or state.made > self._gains.now - MEMORY_MS:
            self._gains.ended(state.exact, helped=helped)
        if helped:
            self._run.reuse = "document" if self._run.order.documents else "saved"
        else:
            with suppress(StoreError):
                self._shelf.drop(state)

    def _unsaved(self) -> int:
        """How many more tokens a later request could reuse if the slot were saved now, if that is many."""
        order = self._run.order
        if len(order.work.calls) > 1:
            return 0
        if order.save_prompt or is_conversation(order.work.calls[0]):
            wanted = order.prefixes[-1].tokens
        else:
            wanted = next((each.prefix.tokens for each in self._sightings if each.seen), 0)
        best = next((each for each in self._sightings if each.state), None)
        gained = wanted - max(self._head_saved, best.prefix.tokens if best else 0)
        # Requests that each go their own way from one state must not each leave another.
        enough = self._least if best and not _ends_there(best) else FEW_TOKENS
        return gained if wanted >= self._least and gained >= enough else 0

    def _up_to(self, prefix: Prefix) -> tuple[Prefix, ...]:
        prefixes = self._run.order.prefixes
        return prefixes[: prefixes.index(prefix) + 1]

    def _draft(self, prefixes: tuple[Prefix, ...], tokens: int, *, exact: bool) -> State:
        order = self._run.order
        return State(
            identity=identity_of(self._run.info),
            scope=order.scope,
            account=order.account,
            document=order.documents.id if order.documents else "",
            digests=tuple([prefix.digest for prefix in prefixes]),
            exact=exact,
            nonce=secrets.token_hex(4),
            tokens=tokens,
            made=self._gains.now,
        )


def _ends_there(sighting: Sighting) -> bool:
    return sighting.state is not None and sighting.state.digests[-1] == sighting.prefix.digest
