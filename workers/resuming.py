"""Going on with a choice that an earlier attempt began."""

from collections.abc import Generator
from contextlib import closing
from time import monotonic

from msgspec import structs

from llm_server.backends import past_images
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Call, Done, Event, Finish, Usage
from llm_server.prompt.continuation import continuation, events_kept, without_repeated_space
from llm_server.prompt.counting import Tokenizer
from workers.run import CannotContinue, Run
from workers.saved_prompts import SavedPrompt


def rest_of_choice(run: Run, call: Call, saved: SavedPrompt | None) -> Generator[Event, None, None]:
    """The engine's events after those in the journal. Their usage is that of one unbroken call."""
    raw = run.output.raw[:]
    if type(raw[-1]) is Done:
        return _only()
    if finished := type(raw[-1]) is Finish:
        raw.pop()
    rest = continuation(call, raw)
    if not (rest or finished):
        raise CannotContinue(anywhere=True)
    try:
        if rest and not run.backend.continues(rest, run.info):
            rest = None
        prompt = run.backend.count(call, run.info) if run.info.counts else Tokenizer().estimate_call(call)
        counted = run.backend.count(rest, run.info) - prompt if rest and run.info.counts else 0
    except GatewayError as error:
        raise error if isinstance(error, EngineError) else CannotContinue() from None
    # An event is one token or more, and text that is read again may make fewer tokens than before.
    written = max(events_kept(call, raw), counted)
    if finished:
        return _only(Done(Usage(prompt, written)))
    if rest is None:
        raise CannotContinue
    if written >= min(call.max_tokens or run.info.context, run.info.context - prompt):
        return _only(Finish("length"), Done(Usage(prompt, written)))
    least = call.sampling.min_tokens
    rest = structs.replace(
        rest,
        max_tokens=call.max_tokens and call.max_tokens - written,
        sampling=structs.replace(call.sampling, min_tokens=least and max(least - written, 0)),
    )
    return _generate(run, call, rest, Usage(prompt, written), saved)


def _only(*events: Event) -> Generator[Event, None, None]:
    yield from events


def _generate(
    run: Run, call: Call, rest: Call, before: Usage, saved: SavedPrompt | None
) -> Generator[Event, None, None]:
    first_at, heard = 0.0, 0
    with closing(past_images.generate(run.backend, rest, run.info, run.place())) as events:
        for event in without_repeated_space(events, call, run.output.raw):
            now, heard = monotonic(), heard + 1
            first_at = first_at or now
            # The time to the first token, less what any token takes.
            token_seconds = (now - first_at) / max(heard - 1, 1)
            run.resume_ms = round(1000 * max(first_at - run.started - token_seconds, 0))
            if heard == 2 and run.lease.assignment.paused_prefix:
                ended, tokens = (
                    run.started + run.resume_ms / 1000,
                    before.prompt_tokens + before.completion_tokens,
                )
                run.monitor.pause_budget.record_resume(run.started, ended, tokens)
            if type(event) is Done:
                usage = event.usage
                if saved:
                    saved.learn(usage)
                written = before.completion_tokens
                prompt = before.prompt_tokens if run.info.counts else max(usage.prompt_tokens - written, 1)
                # No cached tokens: the call that began the reply was stopped before it reported any.
                event = Done(Usage(prompt, written + usage.completion_tokens))
            yield event
