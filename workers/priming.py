"""Primes a llama.cpp slot: cuts it down to the start of a prompt that is safe for the job to reuse.

llama-server reuses all that a slot has in common with a prompt, or nothing. So it is first sent the safe
start alone, and the prompt that follows finds no other token to match. That start is
- the public prefix, in a slot that another scope used last: the template's opening and the operator's system
  prompt;
- what the job's own scope left in the slot, on an engine that would look for more (see ram_cache.py).
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from llm_server.backends.contract import Backend, Tokenizing
from llm_server.backends.llama_cpp import LlamaCpp
from llm_server.cache.snapshot_store import slot_is_undisturbed
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Call, EngineInfo, Message, Prefix
from llm_server.prompt import instruct
from llm_server.scheduler.leases import SlotCache
from llm_server.store.connection import StoreError
from workers.ram_cache import mixes_scopes
from workers.run import Run
from workers.shared_prefix import PLACEHOLDER, prefix_text, read_prefix

LEAST_TOKENS = 16  # on a CPU, fewer are read again in about the time that the extra requests take

_CLOSING_TOKENS = 6  # about so many of a template's tokens come after the user's text
_AS_A_PROMPT = Tokenizing(add_special=True, parse_special=True, with_pieces=False)
_IMAGE_MARKER = "<__media"  # begins what stands for an image in a rendered prompt


def prime_slot(run: Run, call: Call) -> None:
    """Usually takes no I/O: only if the engine mixes scopes, or a long public prefix changes hands."""
    if not isinstance(run.backend, LlamaCpp) or run.payload.work.task != "generate":
        return
    required, slot = mixes_scopes(run), run.slot_cache
    if not required and (slot.scope == run.payload.scope or not _public_prefix_may_be_long(run, call)):
        return
    held = [each for each in run.prefixes if each.digest in slot.digests]
    if held and held[-1] == run.prefixes[-1]:
        return  # the slot holds the whole prompt, so the engine finds no better match
    if required:
        run.slot_cache = SlotCache()  # if priming fails, nothing is reused
    try:
        if not call.infill:  # only the engine knows how such a prompt begins
            _prime(run, call, [each for each in held if each.length > 0], required)
    except GatewayError as error:
        if isinstance(error, EngineError):
            raise
        # The engine refuses the prompt. If that matters, the request itself will fail.


def _prime(run: Run, call: Call, held: Sequence[Prefix], required: bool) -> None:
    start = _held_tokens(run, call, held[-1]) if held else _public_tokens(run, call)
    if len(start) < LEAST_TOKENS and not required:
        return
    # Tokens and not text: a hybrid model cannot take back a last token that the prompt spells differently.
    # The request decides only how many they are, so none of its own can be among those of a public prefix.
    whole = _tokens(run.backend, run.info, call)
    tokens = _common_start(start, whole)
    if not whole or (len(tokens) < LEAST_TOKENS and not required):
        return
    cached = read_prefix(run, tokens or whole[:1], reuse=True).cached_tokens
    if not held and cached < len(tokens) - 1:  # the engine always reads the last one again
        run.cached_at_start = 0  # a part of the public prefix would tell how the last scope's text begins
    with suppress(StoreError):
        if slot_is_undisturbed(run.monitor.store, run.lease):
            kept = run.prefixes[: run.prefixes.index(held[-1]) + 1] if held else ()
            run.slot_cache = SlotCache.of(run.payload.scope, kept)


def _system_prompt(run: Run) -> str:
    model = run.monitor.config.models.get(run.payload.model)
    return model.system_prompt if model else ""


def _public_prefix_may_be_long(run: Run, call: Call) -> bool:
    if not (run.info.counts and (call.messages or run.payload.work.instruct)):
        return False
    template_tokens = run.info.template_tokens - _CLOSING_TOKENS if call.messages else 0
    return template_tokens + len(_system_prompt(run).encode()) // 3 >= LEAST_TOKENS


def _held_tokens(run: Run, call: Call, held: Prefix) -> tuple[int, ...]:
    if isinstance(call.prompt, tuple):
        return call.prompt[: held.length]
    text = prefix_text(run.payload, held, run.backend, run.info).partition(_IMAGE_MARKER)[0]
    return _tokens(run.backend, run.info, Call(prompt=text))


def _public_tokens(run: Run, call: Call) -> tuple[int, ...]:
    """How a prompt begins that is made of the settings alone."""
    if not (call.messages or run.payload.work.instruct):
        return ()
    system = _system_prompt(run)
    if call.messages and call.messages[0].role == "system" and call.messages[0].text != system:
        system += PLACEHOLDER  # for the caller's own, with which a template writes no default one
    messages = (*([Message.of("system", system)] if system else []), Message.of("user", PLACEHOLDER))
    return _opening(run.backend, run.info, messages, bool(call.messages), minute=int(time.time() // 60))


@lru_cache(maxsize=64)
def _opening(
    backend: Backend, info: EngineInfo, messages: tuple[Message, ...], is_chat: bool, minute: int
) -> tuple[int, ...]:
    """The tokens before the first placeholder. Kept for a `minute`, since a template may write the date."""
    text = backend.render(Call(messages=messages), info) if is_chat else instruct.write(messages)
    return _tokens(backend, info, Call(prompt=(text or "").partition(PLACEHOLDER)[0]))


def _tokens(backend: Backend, info: EngineInfo, call: Call) -> tuple[int, ...]:
    if isinstance(call.prompt, tuple):
        return call.prompt
    return tuple(backend.tokenize(call, info, _AS_A_PROMPT).ids)


def _common_start(one: Sequence[int], other: Sequence[int]) -> tuple[int, ...]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return tuple([token for token, _ in pairs])
