"""Reads a request's fields so that null, empty and absent mean the same."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Raw, Struct

from llm_server.api.body import validation_error
from llm_server.config import MIB
from llm_server.errors import invalid, unsupported
from llm_server.generation import Ignored
from llm_server.runtime.pacing import before_pass_over, yield_to_loop

T = TypeVar("T")
F = TypeVar("F", bound="Fields")

# Of a field that is not `bulk`. It leaves room for the largest schema or tools, indented or escaped.
MAX_FIELD_BYTES = 4 * MIB

_is_empty = re.compile(rb'null|""|\[\s*\]|\{\s*\}').fullmatch
_ITEMS_PER_YIELD = 1000  # items of a list


class Refused(Struct, frozen=True):
    """A field that would change the answer and cannot be honoured, unless it has a neutral value."""

    why: str
    neutral: tuple[object, ...] = (False,)


class Preference(Refused, frozen=True):
    """A field that cannot be honoured, but promises nothing about the reply, so it is left out and named."""


class Fields(Struct, kw_only=True):
    """A JSON object that `read` decodes. A field that is neither declared nor refused is ignored."""

    ignored: tuple[Ignored, ...] = ()  # set by `read`, never by the client: pass it on to the Request

    refused: ClassVar[Mapping[str, Refused]] = {}  # a Preference among them is listed in `ignored` instead
    bulk: ClassVar[tuple[str, ...]] = ()  # the fields that hold the prompt, which may fill the body


def read(data: Raw | bytes, shape: type[F], under: str = "") -> F:
    """Decode `data`, which is within the body's limits. `under` names its parent field in errors."""
    loose, typed = _decoders(shape)
    try:
        given = msgspec.structs.asdict(_decode(loose, data))
        fields = {name: raw for name, raw in given.items() if raw is not None and not _is_empty(raw)}
        ignored = []
        for name in sorted(fields.keys() & shape.refused.keys()):
            refused = shape.refused[name]
            if len(fields[name]) > 1000 or msgspec.json.decode(fields[name]) not in refused.neutral:
                param = f"{under}.{name}".lstrip(".")
                if not isinstance(refused, Preference):
                    raise unsupported(param, refused.why)
                ignored.append(Ignored(param, refused.why))
        if len(data) > MAX_FIELD_BYTES:
            _check_sizes(fields, shape, under)
        result: F = _decode(typed, msgspec.json.encode(fields))
    except msgspec.ValidationError as error:
        raise validation_error(error, under) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    result.ignored = tuple(ignored)
    return result


def enumerate_yielding(items: Sequence[T]) -> Iterator[tuple[int, T]]:
    """Like `enumerate`, but lets other greenlets run during a long list."""
    return enumerate(items if len(items) <= _ITEMS_PER_YIELD else _yielding_batches(items))


def _yielding_batches(items: Sequence[T]) -> Iterator[T]:
    for start in range(0, len(items), _ITEMS_PER_YIELD):
        yield_to_loop()
        yield from items[start : start + _ITEMS_PER_YIELD]


def _check_sizes(fields: Mapping[str, Raw], shape: type[Fields], under: str) -> None:
    for name, raw in fields.items():
        if len(raw) > MAX_FIELD_BYTES and name not in shape.bulk:
            param = f"{under}.{name}".lstrip(".")
            raise invalid(f"'{param}' takes {len(raw)} bytes, and the limit is {MAX_FIELD_BYTES}.", param)


def _decode(decoder: msgspec.json.Decoder[Any], data: Raw | bytes) -> Any:
    before_pass_over(len(data))
    decoded = decoder.decode(data)
    before_pass_over(len(data))  # the caller's, over the result
    return decoded


@functools.cache
def _decoders(shape: type[Fields]) -> tuple[msgspec.json.Decoder[Any], msgspec.json.Decoder[Any]]:
    names = [name for name in (*shape.__struct_fields__, *shape.refused) if name != "ignored"]
    loose = msgspec.defstruct(shape.__name__, [(name, Raw, None) for name in names])
    # Not strict, since sliders and forms send 40.0 or "40" for 40.
    return msgspec.json.Decoder(loose), msgspec.json.Decoder(shape, strict=False)
