"""Giving a slot up in the middle of a job: when that is offered, and what it takes.

A job is offered only while all that its pauses cost stays a small part of the time that it has run. So a job
that is dear to resume runs for longer first, and pausing takes little from the engines under any load.
"""

import hashlib
from contextlib import suppress
from functools import partial
from time import monotonic

from llm_server.errors import GatewayError
from llm_server.generation import Call, Prefix
from llm_server.prompt.continuation import continuation
from llm_server.scheduler.job import Offer
from llm_server.scheduler.leases import Renewal, Report, SlotCache
from workers.run import Run
from workers.saved_prompts import saved_prompt_of

SHORTEST_TURN_SECONDS = 1.5  # before it yields to a job that has not begun
LONG_TURN_SECONDS = 10  # and to one that has
TIME_PER_COST = 25  # so pauses cost at most 4% of a job's time; long turns may use only half of that
REPORT_SECONDS = 1
FEW_EVENTS = 8  # a turn, or the rest of a reply, that is shorter is not worth a pause
ENDING_SECONDS = 1  # nor is a rest that takes less time
# What a snapshot is taken to cost, to save and restore, until a resume has been timed.
SNAPSHOT_MS, SNAPSHOT_MS_PER_TOKEN = 20, 0.02


class Paused(BaseException):
    """Raised inside a job that gives its slot up."""


def renewal_of(run: Run, now: float) -> Renewal:
    """A long job's has a report once a second, and as soon as it can first be paused."""
    due = now - run.reported_at >= REPORT_SECONDS
    offer = _offer(run, now) if due or not run.offer else None
    if not (due or offer):
        return Renewal(run.lease.job, run.lease.fencing_token)
    run.reported_at, run.offer, usage = now, offer, run.usage_so_far()
    report = Report(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, offer)
    return Renewal(run.lease.job, run.lease.fencing_token, report)


def can_continue(run: Run) -> bool:
    """Whether the choice under way could go on later, as far as that can be told without the engine."""
    if not run.output.raw or type(run.output.raw[-1]) in run.not_continued_after:
        return False
    call = _call_of(run)
    return (run.info.counts or not call.messages) and continuation(call, run.output.raw) is not None


def pause_inside_choice(run: Run) -> None:
    """The scheduler wants the slot. Raises Paused if the job can give it up just now."""
    if run.offer and run.offer.kind == "inside" and can_continue(run):
        with suppress(GatewayError):  # an engine that cannot tell is not trusted to continue
            if (rest := continuation(_call_of(run), run.output.raw)) and run.backend.continues(
                rest, run.info
            ):
                raise Paused(rest)
        run.not_continued_after.add(type(run.output.raw[-1]))
    elif run.offer and run.offer.kind == "inside":
        run.pause_wanted = False  # it has come to a tool call, say; the scheduler asks again if need be
    if run.offer and run.offer.kind == "restart" and run.output.can_discard_choice:
        run.resume_ms = (run.resume_ms or 0) + round(1000 * run.output.choice_seconds)
        run.output.discard_choice()
        run.calling = False
        raise Paused(None)


def leave_slot(run: Run, rest: Call | None) -> None:
    """Note what the slot holds, and save it if that beats reading it again. `rest` goes on from there."""
    run.paused, run.may_stall = True, False
    if rest is None:
        return
    began, payload, output = monotonic(), run.payload, run.output
    digest = hashlib.blake2b(f"{run.lease.fencing_token} {output.choice}".encode(), digest_size=8).hexdigest()
    known = run.prefixes
    read = run.usage_so_far().prompt_tokens - output.usage.prompt_tokens or payload.prompt_tokens
    run.paused_prefix = Prefix(digest, max(read + len(output.raw), known[-1].tokens + 1 if known else 0), 0)
    run.prefixes += (run.paused_prefix,)
    run.slot_cache = SlotCache.of(payload.scope, run.prefixes)
    with suppress(GatewayError):  # the reply goes on without it
        if saved := saved_prompt_of(run):
            saved.save_paused(run.backend.count(rest, run.info))
    run.resume_ms = (run.resume_ms or 0) + round(1000 * (monotonic() - began))


def keep_progress_after_fault(run: Run) -> bool:
    """Leave the output as the next attempt should find it. Returns False if that can only start again."""
    output = run.output
    resumable = can_continue(run) or run.choice_finished
    if output.can_discard_choice and (len(output.raw) < 2 * FEW_EVENTS or not resumable):
        output.discard_choice()
    return resumable or not output.raw


def _call_of(run: Run) -> Call:
    return run.payload.work.whole_call(run.output.choice // run.payload.work.n)


def _offer(run: Run, now: float) -> Offer | None:
    turn, earlier = now - run.started, run.lease.assignment
    if turn < SHORTEST_TURN_SECONDS or not run.monitor.config.limits.pausing or run.choices_left < 1:
        return None
    nearly_whole = _is_nearly_whole(run)
    spent, time_run = earlier.resume_ms + (run.resume_ms or 0), earlier.ran_ms + 1000 * turn
    if run.events_heard >= FEW_EVENTS and not nearly_whole and can_continue(run):
        resume_ms = _next_resume_ms(run)
        cost = TIME_PER_COST * (spent + resume_ms)
        stall = resume_ms / 1000 if run.info.slots > 1 else 0
        engine_affords = partial(run.monitor.pause_budget.allows, stall, now)
        if time_run >= cost and engine_affords(for_newcomer=True):
            long_turn = (
                turn >= LONG_TURN_SECONDS and time_run >= 2 * cost and engine_affords(for_newcomer=False)
            )
            return Offer("inside", long_turn, run.choices_left)
    elif run.payload.batch and run.output.raw and run.output.can_discard_choice and not nearly_whole:
        return Offer("restart", False, run.choices_left)
    if run.choices_left > 1 and time_run >= TIME_PER_COST * spent:
        return Offer("between", turn >= LONG_TURN_SECONDS, run.choices_left)
    return None


def _is_nearly_whole(run: Run) -> bool:
    """Whether the choice under way will soon reach its token limit."""
    if (limit := _call_of(run).max_tokens) is None:
        return False
    left = limit - len(run.output.raw)
    return left < FEW_EVENTS or left * run.pace.seconds_per_event < ENDING_SECONDS


def _next_resume_ms(run: Run) -> float:
    """A guess that is too low is made up for, since the true cost then delays the next pause."""
    if run.resume_ms is not None:
        return run.resume_ms
    tokens = run.payload.prompt_tokens + len(run.output.raw)
    seconds = run.monitor.pause_budget.expected_seconds(tokens, has_prefix_cache=run.backend.has_prefix_cache)
    reading_ms = min(run.first_token_ms or 0, 1000 * seconds)
    if run.info.saves_state and run.monitor.config.prompt_cache.enabled:
        return min(reading_ms, SNAPSHOT_MS + SNAPSHOT_MS_PER_TOKEN * tokens)
    return reading_ms
