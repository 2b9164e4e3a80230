"""Turns a constraint that is unsupported or too complex into a 400."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm_server.constraints.limits import TooComplex, Unsupported
from llm_server.errors import unsupported

_TOO_COMPLEX = "it is too complex; use smaller repeat counts, fewer alternatives or less nesting"


@contextmanager
def refusing(param: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, TooComplex, RecursionError) as error:
        raise unsupported(param, reason(error)) from None


def reason(error: Exception) -> str:
    return str(error).encode(errors="replace").decode() if isinstance(error, Unsupported) else _TOO_COMPLEX
