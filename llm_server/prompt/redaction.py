"""Taking a request's text out of an error message, so that the rest of the message can be kept."""

import re
from collections.abc import Iterator

import msgspec

from llm_server.runtime.pacing import yield_to_loop

REMOVED = "[…]"

# Engines escape and re-space what they quote, so texts are compared by their ASCII letters and digits alone.
_ESCAPE = r"\\+(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[nrt])"
_ESCAPES = re.compile(_ESCAPE)
_PIECE = re.compile(rf"{_ESCAPE}|(?P<word>[A-Za-z0-9]+)|[^\x00-\x7f]+")
_NOT_COMPARED = bytes(set(range(256)) - set(b"abcdefghijklmnopqrstuvwxyz0123456789"))
_QUOTE_CHARS = 12  # fewer can be in both by chance, as "out of" is
_OPENS, _CLOSES = set("\"'`:=([{<"), set("\"'`)]}>")
_MIXED = re.compile(rb"(?=.*[a-z])(?=.*\d).{6}")  # a word such as a password, which is no chance match
# After these words llama.cpp and Ollama quote the model's reply, which the request does not hold.
_REPLY_FOLLOWS = re.compile(r"(Failed to parse input at pos \d+:|Invalid diff:|last read:|\braw=).+", re.S)
_SETTINGS = ("model", "role", "type")  # fields whose values are not the user's text

# Our own messages put what they quote in quotation marks. One that was cut short has no closing mark.
_QUOTED = re.compile(r"""(?<!\w)(['"])((?:\\.|.)*?)(?:\1(?!\w)|$)""", re.S)
_PLAIN = re.compile(r"[\w .:$#\[\]-]+", re.ASCII)
_ID = re.compile(r"[a-z_]+[-_][0-9a-f]{24,40}")

_CHUNK = 500_000  # characters; other greenlets run between the passes over a longer text


def redact_engine_message(message: str, sent: object) -> str:
    """An engine's message on one line, without what it quotes of `sent`, the JSON body of the request."""
    message = " ".join(_REPLY_FOLLOWS.sub("\\1 \0", message).split())
    prompt, ascii_only = _comparable(sent)
    pieces = list(_PIECE.finditer(message))
    spans = [] if ascii_only else [each.span() for each in pieces if _is_other_script(each)]
    spans += _quotes(message, [each for each in pieces if each["word"]], prompt)
    kept = list(message)
    for start, end in spans:
        kept[start:end] = "\0" * (end - start)
    return re.sub(r"\0(?:(?:\W|\\[nrt])*\0)?", REMOVED, "".join(kept))


def redact_own_message(message: str, body: bytes, names: tuple[str, ...]) -> str:
    """The gateway's message without the values that it quotes from a client's body. Ids and `names` stay."""

    def redacted(quote: re.Match[str]) -> str:
        text = quote[2]
        if text in names or _ID.fullmatch(text):
            return quote[0]
        if len(body) > _CHUNK:
            yield_to_loop()
        # Text that is not plain may be escaped in the body, where it then cannot be looked up.
        if _PLAIN.fullmatch(text) and body.count(text.encode()) == body.count(b'"%b":' % text.encode()):
            return quote[0]  # our own word, or the name of a field
        return f"'{REMOVED}'"

    return _QUOTED.sub(redacted, message) if body else message


def _quotes(message: str, words: list[re.Match[str]], prompt: bytes) -> Iterator[tuple[int, int]]:
    """The spans of the runs of words that are in the prompt, and not by chance."""
    texts = [word[0].lower().encode() for word in words]
    for first in range(len(words)):
        if len(prompt) > _CHUNK:
            yield_to_loop()
        run, start = b"", words[first].start()
        for last in range(first, len(words)):
            run, end = run + texts[last], words[last].end()
            if run not in prompt:
                break
            if (
                len(run) >= _QUOTE_CHARS
                or _MIXED.match(texts[last])
                or _is_set_apart(message, start, end)
                or b"|%b|" % run in prompt
            ):
                yield start, end
            if len(run) >= _QUOTE_CHARS and last > first and _goes_on(texts, first, last):
                break


def _goes_on(texts: list[bytes], first: int, last: int) -> bool:
    """Whether the run from the next word is long enough by itself, and so finds the rest of a quote."""
    return sum(map(len, texts[first + 1 : last + 1])) >= _QUOTE_CHARS


def _is_set_apart(message: str, start: int, end: int) -> bool:
    """Whether a span stands alone in quotation marks or brackets, or between a colon and the end."""
    before = _ESCAPES.sub("", message[:start]).rstrip(" .")
    after = _ESCAPES.sub("", message[end:]).lstrip(" .?!")
    return before[-1:] in _OPENS and (not after or after[0] in _CLOSES)


def _is_other_script(piece: re.Match[str]) -> bool:
    return not piece["word"] and piece[0][-1] not in "nrt"


def _comparable(sent: object) -> tuple[bytes, bool]:
    """The letters and digits of each text in a body, between bars, and whether all of it was ASCII."""
    parts, ascii_only, unpaced = [b"|"], True, 0
    for text in _texts(msgspec.to_builtins(sent, builtin_types=(msgspec.Raw,))):
        ascii_only &= text.isascii()
        for start in range(0, len(text), _CHUNK):
            chunk = _ESCAPES.sub("", text[start : start + _CHUNK])
            parts.append(chunk.encode("ascii", "ignore").lower().translate(None, _NOT_COMPARED))
            unpaced += len(chunk) + 100
            if unpaced > _CHUNK:
                unpaced = 0
                yield_to_loop()
        parts.append(b"|")
    return b"".join(parts), ascii_only


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, msgspec.Raw):
        yield bytes(value).decode()
    elif isinstance(value, dict):
        for name, each in value.items():
            if not (name in _SETTINGS and isinstance(each, str)):
                yield from _texts(each)
    elif isinstance(value, list | tuple):
        if value and all(type(each) is int for each in value):  # token ids
            yield msgspec.json.encode(value).decode()
        else:
            for each in value:
                yield from _texts(each)
