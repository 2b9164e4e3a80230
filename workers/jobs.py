"""The function that RQ runs for every generation."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from typing import cast

from msgspec import structs
from redis import Redis
from rq import get_current_job
from rq.job import Job
from rq.utils import import_attribute

from llm_server.errors import EngineError
from llm_server.generation import Call, Done, Embedding, Event, Finish, Usage
from llm_server.prompt.reply import read_reply
from llm_server.store.leases import Claim, Hold
from llm_server.store.orders import Order, OrderSerializer
from workers.run import Run
from workers.saved_prompts import SavedPrompt, saved_prompt_of

_function = cache(import_attribute)  # RQ would import it twice for every job


class SlotJob(Job):
    """An RQ job that holds a slot."""

    run: Run

    def __init__(self, claim: Claim, connection: Redis) -> None:
        super().__init__(claim.lease.job, connection)
        # Set afterwards, since RQ would check it against a protocol, slowly, for every job.
        self.serializer, self.data = OrderSerializer, claim.data

    @property
    def func(self) -> Callable[..., object]:
        return _function(self.func_name)


def generate(order: Order) -> None:
    run = cast(SlotJob, get_current_job()).run
    if refusal := run.backend.refusal(order.work, run.info):
        # It joined the model, or changed, after the job was admitted.
        raise EngineError(refusal.status, refusal.code, refusal.message)
    if saved := saved_prompt_of(run):
        saved.before()
    for number, call in enumerate(order.work.calls):
        if order.work.task == "embed":
            _embed(run, call, number)
        else:
            for repeat in range(order.work.n):
                _write_choice(run, call, number, repeat, None if number or repeat else saved)
    if saved:
        saved.after()
    run.complete()


def _embed(run: Run, call: Call, number: int) -> None:
    vector, usage = run.backend.embed(call.prompt, run.info, run.place())
    run.write(Embedding(vector, number))
    _count(run, usage, prompt=True)


def _write_choice(run: Run, call: Call, number: int, repeat: int, saved: SavedPrompt | None) -> None:
    """A request's choices take turns in its one slot, which reads their prompt once."""
    order, choice = run.order, number * run.order.work.n + repeat
    if repeat and call.sampling.seed is not None:
        call = structs.replace(
            call, sampling=structs.replace(call.sampling, seed=call.sampling.seed + repeat)
        )
    count = partial(run.backend.count, info=run.info) if run.info.counts else None
    held = Hold.of(order.scope, order.prefixes if number == 0 else ())
    with closing(run.backend.generate(call, run.info, run.place())) as events:
        for event in read_reply(
            _watched(run, saved.timed(events) if saved else events, held), call, order.work, count=count
        ):
            if type(event) is Done:
                _count(run, saved.account(event.usage) if saved else event.usage, prompt=repeat == 0)
            else:
                run.write(structs.replace(event, choice=choice) if choice else event)


def _watched(run: Run, events: Iterator[Event], held: Hold) -> Iterator[Event]:
    pieces = 0
    for event in events:
        pieces += type(event) is not Finish and type(event) is not Done
        run.hold, run.pieces = held, pieces
        yield event


def _count(run: Run, usage: Usage, *, prompt: bool) -> None:
    total = run.usage
    run.pieces = None
    run.usage = Usage(
        total.prompt_tokens + prompt * usage.prompt_tokens,
        total.completion_tokens + usage.completion_tokens,
        total.cached_tokens + prompt * usage.cached_tokens,
    )
