"""The function that RQ runs for every generation."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache, partial
from typing import cast

from msgspec import structs
from redis import Redis
from rq import get_current_job
from rq.job import Job
from rq.utils import import_attribute

from llm_server.backends import past_images
from llm_server.backends.refused_fields import refused_fields
from llm_server.errors import PREFERENCE_REFUSED, EngineError, GatewayError, unsupported
from llm_server.generation import Call, Done, Event, Finish, Usage
from llm_server.prompt.reply import read_reply
from llm_server.scheduler.leases import Claim, SlotCache
from llm_server.scheduler.payload import JobPayload, PayloadSerializer
from workers.pausing import Paused, leave_slot, pause_inside_choice
from workers.priming import prime_slot
from workers.ram_cache import probe_ram_cache
from workers.resuming import rest_of_choice
from workers.run import Run
from workers.saved_prompts import SavedPrompt, saved_prompt_of
from workers.single_calls import run_single_call

_function = cache(import_attribute)  # RQ would import it twice for every job


class SlotJob(Job):
    """An RQ job built from a claim, which saves fetching it from Redis."""

    run: Run

    def __init__(self, claim: Claim, connection: Redis) -> None:
        super().__init__(claim.lease.job, connection)
        # Job.__init__ would check the serializer against a Protocol, which is slow, for every job.
        self.serializer, self.data = PayloadSerializer, claim.data

    def forget_payload(self) -> None:
        """RQ's work loop keeps its last job until the slot gets another."""
        del self.run
        self.data = b""  # which also drops the decoded arguments

    @property
    def func(self) -> Callable[..., object]:
        return _function(self.func_name)


def generate(payload: JobPayload) -> None:
    run = cast(SlotJob, get_current_job()).run
    refusal = run.backend.refusal(payload.work, run.info)
    for lacking in run.backend.lacking(payload.work.calls[0])[:1]:
        refusal = unsupported(lacking.param, lacking.why)
    if refusal:
        # It joined the model, or changed, after the job was admitted.
        raise EngineError(refusal.status, refusal.code, refusal.message)
    try:
        _write_choices(run)
    except Paused as paused:
        leave_slot(run, paused.args[0])
    except GatewayError as error:
        untouched = run.first_token_ms is None and not run.resumed
        if error.code == "engine_refused" and untouched and not payload.strict_fields:
            _blame_preferences(run, error)
        raise
    else:
        run.complete()


def _blame_preferences(run: Run, error: GatewayError) -> None:
    """If the engine may take the call without some of its preferences, ask the web process to try that."""
    abilities, monitor = run.backend.abilities, run.monitor
    refused = refused_fields(error, abilities.preferences(run.payload.work.calls[0]), abilities.tentative)
    if refused.unknown and abilities.tentative:
        monitor.note_refused(refused.names)
    if refused.names:
        raise GatewayError(400, PREFERENCE_REFUSED, error.redacted, param=" ".join(refused.names))


def _write_choices(run: Run) -> None:
    """The choices that this slot has take turns in it, so that those of one prompt read it once."""
    work = run.payload.work
    if not run.choices_left:  # a part that had written them all when its worker was lost
        return
    saved = saved_prompt_of(run)  # first, since it may notice that the engine has restarted
    probe_ram_cache(run)
    if saved:
        saved.restore()
    restored = saved  # what it has restored bears on the first choice only
    first_choice = run.output.choice
    while True:
        number, repeat = divmod(run.output.choice, work.n)
        call = work.whole_call(number)
        if not repeat or run.output.choice == first_choice:
            prime_slot(run, call)
        if restored:
            restored.save_shared_prefix()
        usage = (
            _write_choice(run, call, repeat, restored)
            if work.task == "generate"
            else run_single_call(run, call)
        )
        if restored and run.lease.assignment.paused_prefix:
            restored.drop_paused()
        restored, is_last = None, run.choices_left == 1
        if is_last and saved and not run.lease.assignment.is_part:
            run.may_stall = False
            saved.after(usage)
        run.end_choice(Usage(0, usage.completion_tokens) if repeat else usage)
        if is_last:
            return
        if run.pause_wanted:
            raise Paused(None)


def _write_choice(run: Run, call: Call, repeat: int, saved: SavedPrompt | None) -> Usage:
    if repeat and call.sampling.seed is not None:
        call = structs.replace(
            call, sampling=structs.replace(call.sampling, seed=call.sampling.seed + repeat)
        )
    choice, usage = run.output.choice, Usage()
    count = partial(run.backend.count, info=run.info) if run.info.counts else None
    with closing(_engine_events(run, call, saved)) as events:
        for event in read_reply(events, call, run.payload.work, count=count):
            if type(event) is Done:
                usage = event.usage
            else:
                run.choice_finished = type(event) is Finish
                run.write(structs.replace(event, choice=choice) if choice else event)
    if saved and not run.continues:
        saved.learn(usage)
    return run.own_usage(usage)


def _engine_events(run: Run, call: Call, saved: SavedPrompt | None) -> Generator[Event, None, None]:
    """All that the engine writes for a choice: first what the journal has, if the choice has begun."""
    raw, held = run.output.raw, SlotCache.of(run.payload.scope, run.prefixes)
    run.continues = bool(raw)
    if run.continues:
        source = rest_of_choice(run, call, saved)
        yield from raw[:]
    else:
        source = past_images.generate(run.backend, call, run.info, run.place())
    with closing(source):
        for event in saved.timed(source) if saved else source:
            raw.append(event)
            run.slot_cache = held
            run.note_progress()
            yield event
            if run.pause_wanted and not run.choice_finished:
                pause_inside_choice(run)
