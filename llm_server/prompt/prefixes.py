"""Names the starts of a prompt, so that a job can be matched with a slot or a saved state that holds one."""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from llm_server.generation import Call, Image, Prefix, Work
from llm_server.prompt.counting import IMAGE_TOKENS
from llm_server.prompt.instruct import MARKERS, OPENERS

_EARLY_TURNS = (1, 2, 4, 8, 16)  # counted from the end of the system text
_RECENT = 4
_BLOCK = 256
_TURN = re.compile("\n\n(?=(" + "|".join(MARKERS) + ") )")
_ROLES = {opener.rstrip(): role for role, opener in OPENERS.items()}
_encode_lines = msgspec.json.Encoder().encode_lines


def prefixes(work: Work, seed: str) -> tuple[Prefix, ...]:
    """At most 12, shortest first. `seed` names the scope and the model."""
    if work.task == "embed" or not work.calls:
        return ()
    call = work.calls[0]
    if call.messages:
        return _of_messages(call, seed)
    prompt = call.prompt
    cuts = _instruct_cuts(prompt) if work.instruct and isinstance(prompt, str) else _fixed_cuts(len(prompt))
    chain = _chain(seed, "text" if isinstance(prompt, str) else "ids")
    found, start, size = [], 0, 0
    for cut in cuts:
        data = prompt[start:cut].encode() if isinstance(prompt, str) else _encode_lines(prompt[start:cut])
        chain.update(data)
        start, size = cut, size + len(data)
        found.append(Prefix(chain.hexdigest(), size // 4 if isinstance(prompt, str) else cut, cut))
    return tuple(found)


def _of_messages(call: Call, seed: str) -> tuple[Prefix, ...]:
    # Templates write both of these before the first message.
    preamble = _encode_lines([call.toolset.tools if call.toolset else (), call.reasoning_effort])
    chain = _chain(seed, "messages")
    chain.update(preamble)
    found, start, size = [], 0, len(preamble)
    for cut in _turn_cuts([message.role for message in call.messages]):
        messages = call.messages[start:cut]
        data = _encode_lines(messages)
        chain.update(data)
        start, size = cut, size + len(data)
        if b'{"url":' in data:
            images = [part for message in messages for part in message.parts if isinstance(part, Image)]
            size += sum([4 * IMAGE_TOKENS - len(image.url) for image in images])
        found.append(Prefix(chain.hexdigest(), size // 4, cut))
    return tuple(found)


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
