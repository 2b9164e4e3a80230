"""Turns a part, block or item of any type, from any dialect, into what a model can read."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from llm_server.api.fields.files import FileReader
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.errors import invalid, unsupported
from llm_server.generation import Image
from llm_server.prompt.history import note
from llm_server.runtime.pacing import yield_to_loop

_DATA_URL = re.compile(r"data:image/[\w.+-]{1,40};base64,(?=.)")
_NO_FETCH = "this server fetches nothing, so send the {} itself, as base64 or a data: URL"
_VALUES_PER_YIELD = 1000

_TEXTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("file", "input_file", "document")
_RECORDINGS = {
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}

# In an object of an unknown type: the keys that mean nothing to a model, and those that need no label.
_is_bookkeeping = re.compile(r"type|role|status|signature|cache_control|(.*_)?id|encrypted_.*").fullmatch
_PROSE_KEYS = ("", "text", "content", "output", "summary", "thinking", "refusal")
_is_encoded = re.compile(r"data:[^,\s]{0,200};base64,|[A-Za-z0-9+/=_-]{256}").match


def image_of(url: str, param: str) -> Image:
    if not url.startswith("data:"):
        # An engine would fetch any other URL from inside the operator's network.
        raise unsupported(param, _NO_FETCH.format("image"))
    if not _DATA_URL.match(url):
        raise invalid(f"'{param}' must look like data:image/png;base64,DATA.", param)
    return Image(url)


def arguments_text(arguments: object) -> str:
    """An earlier call's arguments, which clients send as JSON text or as the value itself."""
    if not arguments:
        return "{}"
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


class ContentReader:
    """Reads the content of one request, given as decoded JSON. The limits on files are for all of it."""

    def __init__(self, account: str) -> None:
        self.files = FileReader(account)
        self._values = 0

    def parts(self, given: object, newest: str = "") -> list[str | Image]:
        """Like `part`, but keeps the images of an Anthropic document that is made of blocks."""
        source = given.get("source") if isinstance(given, dict) else None
        if not isinstance(source, dict) or not isinstance(blocks := source.get("content"), list):
            return [self.part(given, newest)]
        heading = [f"{line}\n" for key in ("title", "context") if (line := _string(given, key))]
        return [*heading, *[self.part(block) for _, block in enumerate_yielding(blocks)], "\n\n"]

    def part(self, given: object, newest: str = "") -> str | Image:
        """An image, or text: the part's own, its file's, or a note of what was left out.

        History raises no error. For a part of the user's newest message, pass its path as `newest`: media
        that cannot be read are then refused, since the answer would be about something never seen.
        """
        if not isinstance(given, dict):
            return self.text(given)
        kind = given.get("type")
        if kind in _TEXTS and isinstance(text := given.get("text"), str):
            return text
        if kind in _IMAGES:
            return _image(given, newest)
        if kind in _FILES:
            return self._file(given, newest)
        if isinstance(kind, str) and kind in _RECORDINGS:
            if transcript := _string(given, "transcript"):
                return transcript
            if newest:
                raise unsupported(newest, f"the models here take no {_RECORDINGS[kind]}")
            return note(_RECORDINGS[kind])
        return self.text(given)

    def text(self, given: object) -> str:
        """All the text that a value holds, under the name of its type. One that has none becomes a note."""
        if isinstance(given, str):
            return given
        kind = _string(given, "type")[:60]
        if kind in _TEXTS and (text := _string(given, "text") or _string(given, "refusal")):
            return text
        if not kind and isinstance(given, dict) and "text" not in given:
            return msgspec.json.encode(given).decode() if given else ""  # plain data, as a tool may return
        body = "\n".join(self._lines(given, ""))
        if not kind or kind in _TEXTS or _is_media(kind):
            return body
        return f"[{kind}]\n{body}\n" if body else note(kind)

    def _lines(self, value: object, key: str) -> Iterator[str]:
        self._values += 1
        if not self._values % _VALUES_PER_YIELD:
            yield_to_loop()
        if isinstance(value, dict) and _is_media(_string(value, "type")):
            part = self.part(value)
            yield part if isinstance(part, str) else note("image")
        elif isinstance(value, dict):
            for name, inner in value.items():
                if not _is_bookkeeping(name):
                    yield from self._lines(inner, name)
        elif isinstance(value, list | tuple):
            if value and key not in _PROSE_KEYS and not any(isinstance(v, dict | list) for v in value):
                yield from self._lines(msgspec.json.encode(value).decode(), key)  # with its label only once
                return
            for inner in value:
                yield from self._lines(inner, key)
        elif value is None or value == "":
            return
        elif key in _PROSE_KEYS:
            yield str(value)
        elif not (isinstance(value, str) and _is_encoded(value)):
            yield f"{key[:60]}: {value}"

    def _file(self, given: dict[str, Any], newest: str) -> str:
        """OpenAI's `file` and `input_file`, and Anthropic's `document`."""
        source = given.get("file") or given.get("source") or given
        name = _string(source, "filename") or _string(given, "title")
        data = _string(source, "file_data") or _string(source, "data")
        url = _string(source, "file_url") or _string(source, "url")
        if _string(source, "type") == "text":
            text = data
        elif isinstance(source, dict) and source.get("content"):
            text = "\n".join(self._lines(source["content"], ""))
        elif data or url.startswith("data:"):
            text = self.files.text(data or url)
        elif newest:
            raise unsupported(newest + ".source" * ("source" in given), _NO_FETCH.format("file"))
        else:
            text = note("file", f"{url[:200]} was not fetched" if url else "its data was not sent")
        return "\n".join(filter(None, (name, _string(given, "context"), text))) + "\n\n"


def _image(given: dict[str, Any], newest: str) -> str | Image:
    field = "source" if "source" in given else "image_url"
    source = given.get(field)
    url = source if isinstance(source, str) else _string(source, "url")
    if data := _string(source, "data"):
        url = f"data:{_string(source, 'media_type')};base64,{data}"
    if newest:
        return image_of(url, f"{newest}.{field}")
    if _DATA_URL.match(url):
        return Image(url)
    return note("image", f"{url[:200]} was not fetched" if url and not url.startswith("data:") else "")


def _is_media(kind: str) -> bool:
    return kind in _IMAGES or kind in _FILES or kind in _RECORDINGS


def _string(holder: object, key: str) -> str:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, str) else ""
