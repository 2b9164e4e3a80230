"""Reads a request's fields so that null, empty and absent mean the same."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Raw, Struct

from llm_server.api.body import misfit
from llm_server.errors import invalid, unsupported
from llm_server.pacing import give_way

T = TypeVar("T")
F = TypeVar("F", bound="Fields")

_is_empty = re.compile(rb'null|""|\[\s*\]|\{\s*\}').fullmatch
_STRETCH = 1000  # items of a list
_LARGE = 500_000  # bytes; one pass over so many takes about a millisecond


class Refused(Struct, frozen=True):
    """A field that would change the answer and cannot be honoured, unless it has a neutral value."""

    why: str
    neutral: tuple[object, ...] = (False,)


class Fields(Struct, kw_only=True):
    """A JSON object that `read` decodes. A field that is neither declared nor refused is ignored."""

    refused: ClassVar[Mapping[str, Refused]] = {}


def read(data: Raw | bytes, shape: type[F], under: str = "") -> F:
    """`data` is JSON within the limits of size and depth, and `under` the field that held it."""
    loose, typed = _decoders(shape)
    try:
        given = msgspec.structs.asdict(_decode(loose, data))
        fields = {name: raw for name, raw in given.items() if raw is not None and not _is_empty(raw)}
        for name in sorted(fields.keys() & shape.refused.keys()):
            refused = shape.refused[name]
            if len(fields[name]) > 1000 or msgspec.json.decode(fields[name]) not in refused.neutral:
                raise unsupported(f"{under}.{name}".lstrip("."), refused.why)
        result: F = _decode(typed, msgspec.json.encode(fields))
    except msgspec.ValidationError as error:
        raise misfit(error, under) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    return result


def paced(items: Sequence[T]) -> Iterator[tuple[int, T]]:
    """Like `enumerate`, but other users' streams run during a long list."""
    return enumerate(items if len(items) <= _STRETCH else _in_stretches(items))


def _in_stretches(items: Sequence[T]) -> Iterator[T]:
    for start in range(0, len(items), _STRETCH):
        give_way()
        yield from items[start : start + _STRETCH]


def _decode(decoder: msgspec.json.Decoder[Any], data: Raw | bytes) -> Any:
    if len(data) > _LARGE:
        give_way()
    return decoder.decode(data)


@functools.cache
def _decoders(shape: type[Fields]) -> tuple[msgspec.json.Decoder[Any], msgspec.json.Decoder[Any]]:
    names = (*shape.__struct_fields__, *shape.refused)
    loose = msgspec.defstruct(shape.__name__, [(name, Raw, None) for name in names])
    # Not strict, since sliders and forms send 40.0 or "40" for 40.
    return msgspec.json.Decoder(loose), msgspec.json.Decoder(shape, strict=False)
