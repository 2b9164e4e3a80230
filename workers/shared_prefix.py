"""The shared prefix of a prompt: its documents or its system text, which other requests also begin with."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from os.path import commonprefix

from msgspec import structs

from llm_server.backends import Backend
from llm_server.generation import Call, Done, EngineInfo, Message, Prefix, Prompt, Sampling, Usage
from llm_server.prompt.instruct import OPENERS
from llm_server.scheduler.payload import JobPayload
from workers.run import Run

PLACEHOLDER = "⁂"  # stands for whatever another request has after the shared prefix
# llama-server always writes a token, and fails if it draws the second half of a character. Token 0 is none.
_FIRST_TOKEN = Sampling(logit_bias={0: 100.0})


def shared_prefix_of(payload: JobPayload) -> Prefix | None:
    if payload.documents:
        return payload.prefixes[payload.documents.prefixes - 1]
    if payload.work.instruct:
        return payload.prefixes[0]
    messages = payload.work.calls[0].messages
    system = sum(1 for _ in itertools.takewhile(lambda message: message.role == "system", messages))
    return next((prefix for prefix in payload.prefixes if prefix.length == system < len(messages)), None)


def snapshot_digests(payload: JobPayload, prefixes: Sequence[Prefix]) -> tuple[str, ...]:
    """The digests under which these prefixes are looked up, and under which a shared prefix is saved.

    Those of a document cache are the same in every scope. A slot, and the snapshot of a conversation, keep
    the prefixes' own digests: they hold a reader's words too, so no other scope may match them.
    """
    unscoped = payload.documents.digests if payload.documents else ()
    replaced = dict(zip(payload.prefixes, unscoped, strict=False))
    return tuple([replaced.get(prefix, prefix.digest) for prefix in prefixes])


def prefix_text(payload: JobPayload, prefix: Prefix, backend: Backend, info: EngineInfo) -> str:
    """The prefix in the engine's own template, found by rendering two prompts that differ only after it."""
    call = payload.work.calls[0]
    if not call.messages:
        return str(call.prompt[: prefix.length]).rstrip()
    if payload.documents and prefix in payload.prefixes[: payload.documents.prefixes]:
        start: tuple[Message, ...] = (
            Message.of("system", call.messages[0].text[: prefix.length] + PLACEHOLDER),
        )
    else:
        start = call.messages[: prefix.length]
    following = Message.of("assistant" if start[-1].role in ("user", "tool") else "user", PLACEHOLDER)
    other = structs.replace(call, messages=(*start, following))
    texts = [backend.render(each, info) or "" for each in (call, other)]
    # White space at the end would be one token here and another in a whole prompt.
    return commonprefix(texts).rstrip()  # noqa: RUF071


def read_prefix(run: Run, prefix: Prompt, *, reuse: bool = False) -> Usage:
    """Leave just `prefix` in the slot. With `reuse`, it may match what any scope has left there."""
    placement, usage = run.place(), Usage()
    if reuse:
        placement = structs.replace(placement, reuse=True)
    call = Call(prompt=prefix, max_tokens=1, sampling=_FIRST_TOKEN)
    with closing(run.backend.generate(call, run.info, placement)) as events:
        for event in events:
            usage = event.usage if type(event) is Done else usage
    run.cached_at_start = run.own_usage(usage).cached_tokens
    return usage


def is_conversation(call: Call) -> bool:
    """Whether it has earlier turns, and so is likely to have later ones."""
    if isinstance(call.prompt, str) and f"\n\n{OPENERS['assistant']}" in call.prompt:
        return True
    return any(message.role == "assistant" for message in call.messages[:-1])
