"""Hashes a prompt's prefixes, so that a job can be matched with a slot or a snapshot that holds one."""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from llm_server.generation import Call, Image, Prefix, Work
from llm_server.prompt.counting import IMAGE_TOKENS
from llm_server.prompt.instruct import MARKERS, OPENERS
from llm_server.runtime.pacing import before_pass_over

_INSIDE = -1  # the length of a prefix that ends inside a message
_EARLY_TURNS = (1, 2, 4, 8, 16)  # counted from the end of the system text
_RECENT = 4
_BLOCK = 256
_LONG_MESSAGE_BYTES = 2048  # longer ones are also cut inside
_INNER_CUTS = 5
_HASH_BYTES = 4_000_000  # in one step, of about 10 ms
_TURN = re.compile("\n\n(?=(" + "|".join(MARKERS) + ") )")
_ROLES = {opener.rstrip(): role for role, opener in OPENERS.items()}
_encode_lines = msgspec.json.Encoder().encode_lines


def prefixes(work: Work, seed: str) -> tuple[Prefix, ...]:
    """At most 17, shortest first. `seed` names the scope and the model."""
    if work.task != "generate" or not work.calls:
        return ()
    call = work.calls[0]
    if call.infill:  # only the engine knows the order of its texts, and where it cuts them
        return ()
    if call.messages:
        return _of_messages(call, seed)
    prompt = call.prompt
    cuts = _instruct_cuts(prompt) if work.instruct and isinstance(prompt, str) else _fixed_cuts(len(prompt))
    chain = _chain(seed, "text" if isinstance(prompt, str) else "ids")
    found, start, size = [], 0, 0
    for cut in cuts:
        data = prompt[start:cut].encode() if isinstance(prompt, str) else _encode_lines(prompt[start:cut])
        _update(chain, data)
        start, size = cut, size + len(data)
        found.append(Prefix(chain.hexdigest(), size // 4 if isinstance(prompt, str) else cut, cut))
    return tuple(found)


def _of_messages(call: Call, seed: str) -> tuple[Prefix, ...]:
    # Templates write the tools and the reasoning effort before the first message.
    preamble = _encode_lines([call.toolset.tools if call.toolset else (), call.reasoning_effort])
    if call.template_kwargs:
        preamble += _encode_lines([call.template_kwargs])
    chain = _chain(seed, "messages")
    chain.update(preamble)
    found: list[Prefix] = []
    start, size = 0, len(preamble)
    for cut in _turn_cuts([message.role for message in call.messages]):
        messages = call.messages[start:cut]
        data = _encode_lines(messages)
        if b'{"url":' in data:
            _update(chain, data)
            images = [part for message in messages for part in message.parts if isinstance(part, Image)]
            size += sum([4 * IMAGE_TOKENS - len(image.url) for image in images])
        elif len(data) > _LONG_MESSAGE_BYTES * len(messages):
            found += _cut_inside(chain, data, size)
        else:
            chain.update(data)
        start, size = cut, size + len(data)
        found.append(Prefix(chain.hexdigest(), size // 4, cut))
    dropped = [each for each in found if each.length == _INSIDE][:-_INNER_CUTS]
    return tuple([each for each in found if each not in dropped] if dropped else found)


def _cut_inside(chain: hashlib.blake2b, data: bytes, before: int) -> list[Prefix]:
    """Add `data` to the chain, with a prefix wherever the prompt's size reaches a power of two.

    So messages with the same document and then different questions have a prefix in common.
    """
    found, view, done = [], memoryview(data), 0
    for exponent in range(
        max(before, _LONG_MESSAGE_BYTES // 2).bit_length(), (before + len(data) - 1).bit_length()
    ):
        _update(chain, view[done : 2**exponent - before])
        done = 2**exponent - before
        found.append(Prefix(chain.hexdigest(), 2**exponent // 4, _INSIDE))
    _update(chain, view[done:])
    return found


def _update(chain: hashlib.blake2b, data: bytes | memoryview) -> None:
    for start in range(0, len(data), _HASH_BYTES):
        before_pass_over(len(data))
        chain.update(memoryview(data)[start : start + _HASH_BYTES])
    before_pass_over(len(data))


def _chain(seed: str, kind: str) -> hashlib.blake2b:
    return hashlib.blake2b(f"{kind} {len(seed)} {seed}".encode(), digest_size=8)


def _turn_cuts(roles: Sequence[str]) -> Sequence[int]:
    count = len(roles)
    system = next((index for index, role in enumerate(roles) if role != "system"), count)
    if count - system <= 3:
        return range(max(system, 1), count + 1)
    # Each earlier prompt of this conversation ended just before one of the assistant's messages.
    recent: list[int] = []
    for index in range(count - 1, system, -1):
        if roles[index] == "assistant":
            recent.append(index)
            if len(recent) == _RECENT:
                break
    early = [system + turns for turns in _EARLY_TURNS if system + turns < count]
    return sorted({system, *early, *recent, count - 1, count} - {0})


def _instruct_cuts(prompt: str) -> list[int]:
    turns = list(_TURN.finditer(prompt))
    if not turns:
        return _fixed_cuts(len(prompt))
    roles = ["system", *[_ROLES.get(turn[1], "assistant") for turn in turns[:-1]]]
    return [turns[cut - 1].end() for cut in _turn_cuts(roles)]


def _fixed_cuts(length: int) -> list[int]:
    if length < _BLOCK:
        return sorted({*[2**exponent for exponent in range(2, length.bit_length())], length} - {0})
    powers = [2**exponent for exponent in range(5, length.bit_length())]
    last_block = length - length % _BLOCK
    blocks = range(last_block, max(last_block - _RECENT * _BLOCK, 0), -_BLOCK)
    return sorted({*powers[:3:2], *powers[-5:], *blocks, length} - {0})
