"""Reshapes a conversation for chat templates that insist on an order of roles."""

import itertools
import operator
from collections.abc import Iterable, Sequence

from llm_server.generation import Image, Message, Role


def is_irregular(messages: Sequence[Message]) -> bool:
    """Whether a system message comes after the first, or two user messages are adjacent."""
    return any(
        second.role == "system" or first.role == second.role == "user"
        for first, second in itertools.pairwise(messages)
    )


def regular(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Later system messages become the user's. Moving them to the front would change the whole prefix."""
    later = [Message("user", each.parts) if each.role == "system" else each for each in messages[1:]]
    return tuple(runs_merged([*messages[:1], *later], "user"))


def runs_merged(messages: Sequence[Message], role: Role) -> list[Message]:
    """Many templates reject two messages of one role in a row."""
    if [message.role for message in messages].count(role) < 2:
        return list(messages)
    result: list[Message] = []
    for each, group in itertools.groupby(messages, operator.attrgetter("role")):
        run = list(group)
        result += [merged(run)] if each == role and len(run) > 1 else run
    return result


def merged(run: list[Message]) -> Message:
    pieces = [piece for message in run if message.parts for piece in ("\n\n", *message.parts)][1:]
    return Message(run[0].role, joined(pieces))


def joined(pieces: Iterable[str | Image]) -> tuple[str | Image, ...]:
    """The pieces as a message holds them: adjacent texts are one, and none is empty."""
    kept = tuple(filter(None, pieces))
    if len(kept) < 2:
        return kept
    parts: list[str | Image] = []
    for kind, group in itertools.groupby(kept, type):
        run = list(group)
        parts += ["".join(map(str, run))] if kind is str else run
    return tuple(parts)
