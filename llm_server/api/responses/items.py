"""Input and output items: their ids, and the form in which they are stored and listed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw

from llm_server.api.fields.content import ContentReader, arguments_text
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.errors import invalid, missing, not_found, unsupported
from llm_server.generation import Image
from llm_server.prompt.history import note

Item = dict[str, Any]

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "compaction": "cmp",
}
_ROLES = ("user", "assistant", "system", "developer")
_DETAILS = ("auto", "low", "high", "original")


class _CompactionTrigger(msgspec.Struct):
    type: Literal["compaction_trigger"]


_decode = msgspec.json.Decoder(Item).decode
_decode_trigger = msgspec.json.Decoder(_CompactionTrigger).decode


def item_id(kind: str, response: str, index: int, *, given: bool = False) -> str:
    """An item's id contains its response's id, so a reference is resolved without an index."""
    return f"{_PREFIXES.get(kind, 'item')}_{response.removeprefix('resp_')}{given:d}{index:02x}"


def origin_of(item: str) -> tuple[str, bool]:
    """The id of the response that holds an item, and whether the item is part of its input."""
    digits = item.partition("_")[2]
    return f"resp_{digits[:32]}", digits[32:33] == "1"


def string_of(item: Item, field: str) -> str:
    value = item.get(field)
    return value if isinstance(value, str) else ""


def is_compaction_trigger(item: Raw) -> bool:
    try:
        _decode_trigger(item)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def items_of(
    given: Sequence[Raw], response: str, look_up: Callable[[str, str], Item | None], reader: ContentReader
) -> Iterator[Item]:
    """Input items in their stored form. `look_up(id, param)` resolves a reference to a stored item."""
    ids, kind = set(), ""
    for index, raw in enumerate_yielding(given):
        param, is_last = f"input[{index}]", index == len(given) - 1
        try:
            each = _decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise invalid(f"'{param}' is not a valid item: {error}.", param) from None
        # Agents send a tool's images in a user message after its output, so that message is history too.
        is_question = is_last and each.get("role") == "user" and not kind.endswith("_output")
        id = string_of(each, "id")
        is_reference = id and not (each.get("role") or each.get("content"))
        kind = string_of(each, "type") or ("item_reference" if is_reference else "message")
        if kind == "item_reference":
            if not id:
                raise missing(f"{param}.id")
            found = look_up(id, param)
            if is_last and not found:  # it is what the model is to answer, and so is not history
                raise not_found(f"The stored item {id[:100]!r}", param)
            item = dict(found) if found else _lost_item(id, reader)
        else:
            fields = _fields(kind, each, param, reader, is_question)
            item = {"type": kind, "id": id, "status": "completed"} | fields
        # A list of items is paged by id, and some clients give all of theirs the same one.
        if not item["id"] or item["id"] in ids:
            item["id"] = item_id(item["type"], response, index, given=True)
        else:
            ids.add(item["id"])
        yield item


def _lost_item(id: str, reader: ContentReader) -> Item:
    """Stands in for an earlier item that has expired, was never stored, or is another server's."""
    kind = "reasoning" if id.startswith("rs_") else "message"  # lost reasoning needs no note
    given = {"role": "user" if origin_of(id)[1] else "assistant", "content": note("item", "it is not stored")}
    fields = _fields(kind, given if kind == "message" else {}, "", reader, is_question=False)
    return {"type": kind, "id": id, "status": "completed"} | fields


def _fields(kind: str, given: Item, param: str, reader: ContentReader, is_question: bool) -> Item:
    """An item of a type that is not named here is stored as it came."""
    if kind == "message":
        if not (role := given.get("role")):
            raise missing(f"{param}.role")
        if role not in _ROLES:
            raise invalid(f"'{param}.role' must be one of {', '.join(_ROLES)}.", f"{param}.role")
        text = "output_text" if role == "assistant" else "input_text"
        newest = f"{param}.content" if is_question else ""
        return {"role": role, "content": _parts(given.get("content"), text, reader, newest)}
    if kind == "reasoning":
        return {
            "summary": _parts(given.get("summary"), "summary_text", reader),
            "content": _parts(given.get("content"), "reasoning_text", reader),
        }
    fields: Item = {"call_id": string_of(given, "call_id")}
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = "" if given.get("output") is None else given["output"]
        return fields | {
            "output": output if isinstance(output, str) else _parts(output, "input_text", reader)
        }
    if kind in ("function_call", "custom_tool_call"):
        fields["name"] = string_of(given, "name")
        if namespace := string_of(given, "namespace"):
            fields["namespace"] = namespace
        if kind == "function_call":
            return fields | {"arguments": arguments_text(given.get("arguments"))}
        return fields | {"input": reader.text(given.get("input"))}
    if kind == "local_shell_call_output":  # the API has its call's id in `id`, which may be replaced here
        given = given | {"call_id": fields["call_id"] or string_of(given, "id")}
    return {name: value for name, value in given.items() if name not in ("type", "id") and value is not None}


def _parts(content: object, text: str, reader: ContentReader, newest: str = "") -> list[Item]:
    """Content parts in their stored form: images, and the rest as parts of the type `text`.

    `newest` is the content's path, if it is the user's newest message.
    """
    parts: list[Item] = []
    given = content if isinstance(content, list) else [] if content is None else [content]
    for index, part in enumerate_yielding(given):
        param = newest and f"{newest}[{index}]"
        fields = part if isinstance(part, dict) else {}
        if param and fields.get("type") == "input_file" and fields.get("file_id"):
            raise unsupported(param, "an 'input_file' needs 'file_data', since uploads are only for batches")
        piece = reader.part(part, param)
        if isinstance(piece, Image) and text == "input_text":
            detail = fields["detail"] if fields.get("detail") in _DETAILS else "auto"
            parts.append({"type": "input_image", "image_url": piece.url, "detail": detail})
        else:
            parts.append({"type": text, "text": piece if isinstance(piece, str) else note("image")})
            if text == "output_text":
                parts[-1] |= {"annotations": [], "logprobs": []}
    return parts
