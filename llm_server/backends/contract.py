"""What the gateway asks of every engine, and the part of the work that is the same for all."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from llm_server.backends import failures, reranking, transcribing
from llm_server.backends.abilities import Abilities
from llm_server.backends.connection import ConnectionPool
from llm_server.backends.endpoint import Endpoint
from llm_server.backends.framing import payloads
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError, unsupported
from llm_server.generation import (
    MODEL_TASKS,
    Audio,
    Call,
    Done,
    EngineInfo,
    Event,
    Finish,
    Ignored,
    Message,
    Placement,
    Prompt,
    Usage,
    Work,
)
from llm_server.prompt.stopping import until_stop
from llm_server.prompt.turns import is_irregular, regular
from llm_server.runtime.pacing import before_pass_over

if TYPE_CHECKING:
    from llm_server.backends.session import EngineSession

T = TypeVar("T")
Events = Generator[Event, None, None]
Reader = Callable[[Iterator[bytes]], Iterator[Event]]

ASSUMED_CONTEXT = 4096
RANDOM_SEED = 0xFFFFFFFF  # To llama.cpp and Ollama this means "no seed", so seeds are kept below it.
BOS_TOKENS = (
    "<s>",
    "<bos>",
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<｜begin▁of▁sentence｜>",
    "<BOS_TOKEN>",
)

_PROBE_SECONDS = 10
_DRAIN_SECONDS = 0.05  # how long to wait, after the last event, for the end of the HTTP body
# Rendered once for each model, to learn whether its template takes turns in any order.
_IRREGULAR_CHAT = Call(
    (
        Message.of("user", "Alfa"),
        Message.of("user", "Bravo"),
        Message.of("assistant", "Charlie"),
        Message.of("system", "Delta"),
        Message.of("user", "Echo"),
    )
)


class SavedState(Struct, frozen=True):
    tokens: int
    bytes: int


class Tokenizing(Struct, frozen=True):
    add_special: bool  # to a raw prompt, such as a begin-of-text token; a chat's template decides for itself
    parse_special: bool  # False: control tokens in the text stay text
    with_pieces: bool


class Tokens(Struct, frozen=True):
    ids: list[int]
    pieces: Sequence[str | list[int]] = ()  # a piece that is not whole UTF-8 comes as its bytes


class TokenizerInfo(Struct, frozen=True):
    """The part of a tokenizer's settings that clients use. The rest may name the operator's files."""

    bos_token: Any = None
    eos_token: Any = None
    pad_token: Any = None
    chat_template: Any = None


class Backend(ABC):
    """One engine. Its methods raise EngineError if the engine is at fault, else GatewayError.

    An EngineInfo may come from another process, so no method relies on an earlier `probe`.
    """

    kind: ClassVar[str]
    abilities: ClassVar[Abilities]
    keep_alive_after_stream: ClassVar[bool] = True
    has_prefix_cache: ClassVar[bool] = False  # by default it keeps prompts after their slots are reused

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.assumptions: dict[str, str] = {}  # by setting: a warning that a probe had to guess its value
        self._endpoint = Endpoint(config)
        self._streams = ConnectionPool(self._endpoint)
        self._session: EngineSession | None = None
        self._needs_regular_turns: dict[str, bool] = {}  # by the model's fingerprint

    @abstractmethod
    def recognises(self) -> bool:
        """Whether the server at the URL is this kind of engine."""

    @abstractmethod
    def probe(self) -> EngineInfo:
        """Find the engine's model, limits and features, without changing what any slot has cached."""

    @abstractmethod
    def check(self, info: EngineInfo) -> bool:
        """The health check. Raises if the engine is down or loading; False if it must be probed again."""

    @abstractmethod
    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        """One choice, ending in Finish and Done. Closing the generator stops the engine."""

    def refusal(self, work: Work, info: EngineInfo) -> GatewayError | None:
        """A 400 that names a promise about the reply which this engine cannot keep. No I/O."""
        if work.task == "embed" and not info.embeds:
            return unsupported("model", "its engine makes no embeddings")
        if work.task in ("rerank", "transcribe") and info.tasks and MODEL_TASKS[work.task] not in info.tasks:
            return unsupported("model", f"its engine does not {work.task}")
        for call in work.calls:
            if error := self.abilities.refusal(call, info) or self._refusal(call):
                return error
        return None

    def lacking(self, call: Call, *, refused: Collection[str] = (), strict: bool = False) -> list[Ignored]:
        """The preferences that must be left out before this engine gets the call. No I/O.

        `refused` are fields that it is known to refuse. `strict` adds those that it may silently ignore.
        """
        return self.abilities.lacking(call, refused, strict) + self._lacking(call)

    def count(self, call: Call, info: EngineInfo) -> int:
        """The whole prompt as the engine will count it. Only if `info.counts`."""
        raise self._unsupported("count tokens")

    def tokenize(self, call: Call, info: EngineInfo, how: Tokenizing) -> Tokens:
        raise unsupported("model", "its engine has no route for tokenizing")

    def detokenize(self, ids: Sequence[int], info: EngineInfo) -> str:
        raise unsupported("model", "its engine has no route for detokenizing")

    def tokenizer_info(self, info: EngineInfo) -> TokenizerInfo:
        raise unsupported("model", "its engine does not describe its tokenizer")

    def render(self, call: Call, info: EngineInfo) -> str | None:
        """The prompt's text as the engine will see it, where it can tell."""
        return call.prompt if isinstance(call.prompt, str) and not call.messages else None

    def continues(self, call: Call, info: EngineInfo) -> bool:
        """Whether the engine would write on from the end of the call's prompt, or of its last message.

        For a chat that depends on the engine's flags and template, so the rendered prompt has to show it.
        """
        if not call.messages:
            return True
        last = call.messages[-1]
        return (self.render(call, info) or "").endswith((last.text or last.reasoning).lstrip())

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        """One input's vector, as little-endian float32. Only if `info.embeds`."""
        raise self._unsupported("make embeddings")

    def rerank(
        self, query: str, documents: Sequence[str], info: EngineInfo, placement: Placement
    ) -> tuple[tuple[float, ...], Usage]:
        """Each document's score, in their order. Engines that rerank all take Jina's shape."""
        body = reranking.body(info.model, query, documents) | self._placement_fields(placement)
        path, seconds = f"{info.api_prefix}/rerank", self.config.first_token_seconds
        return self._request(reranking.Ranking, path, body, seconds).read(query, documents)

    def transcribe(self, audio: Audio, data: bytes, info: EngineInfo) -> tuple[str, Usage]:
        """The transcript as JSON. Engines that transcribe all take OpenAI's shape."""
        path, form = f"{info.api_prefix}/audio/transcriptions", transcribing.form(info.model, audio, data)
        status, answer = self._fetch(path, form, self.config.first_token_seconds)
        if status != 200:
            raise self._failure(status, answer, dict(audio.fields))
        return transcribing.read(answer, audio)

    def save_state(self, slot: int, filename: str) -> SavedState:
        """Only if `info.saves_state`, as are the next two."""
        raise self._unsupported("save state")

    def restore_state(self, slot: int, filename: str) -> int:
        """Returns how many tokens the slot now holds. A failure may empty the slot."""
        raise self._unsupported("restore state")

    def erase_slot(self, slot: int) -> None:
        raise self._unsupported("erase a slot")

    def load(self) -> None:
        """Have an engine that swaps by itself load the model, and wait. Others load at the first request."""
        return

    def says_it_is_loading(self) -> bool:
        """Some engines list their model before it has loaded, and tell that only by a 503 from /health."""
        try:
            return self._fetch("/health")[0] == 503
        except EngineError:
            return False

    def unload(self) -> None:
        """Have an engine that swaps by itself free the model's memory. Others make room when they must."""
        return

    def close(self) -> None:
        """Close the idle connections."""
        self._streams.close()
        if self._session:
            self._session.close()
            self._session = None

    def _refusal(self, call: Call) -> GatewayError | None:
        """An engine's further reasons to refuse a call, which `abilities` cannot express."""
        return None

    def _placement_fields(self, placement: Placement) -> dict[str, Any]:
        return {}

    def _lacking(self, call: Call) -> list[Ignored]:
        """The samplers that the engine has, but not with this value or in this call."""
        return []

    def _with_accepted_turns(self, call: Call, info: EngineInfo) -> Call:
        """The call, with its turns made regular if the model's template needs that.

        Some templates reject a late system message or two user messages in a row, and some drop one.
        """
        if call is _IRREGULAR_CHAT or not is_irregular(call.messages):
            return call
        if info.fingerprint not in self._needs_regular_turns:
            try:
                prompt = self.render(_IRREGULAR_CHAT, info)
            except GatewayError as error:
                if error.code not in ("engine_refused", "engine_error"):
                    raise
                prompt = ""
            lost = prompt is not None and any(each.text not in prompt for each in _IRREGULAR_CHAT.messages)
            self._needs_regular_turns[info.fingerprint] = lost
        strict = self._needs_regular_turns[info.fingerprint]
        return msgspec.structs.replace(call, messages=regular(call.messages)) if strict else call

    def _setting(self, name: str, reported: int | None, assumed: int) -> int:
        """The operator's `slots` or `context`, but never more than the engine says that it has."""
        given: int | None = getattr(self.config, name)
        if given or reported:
            return min(filter(None, (given, reported)))
        if name not in self.assumptions:
            note = (
                f"{self.config.root} does not tell its {name}, so {assumed} is assumed: set `{name}` for it"
            )
            self.assumptions[name] = note
            logging.getLogger(__name__).warning(note)
        return assumed

    def _unsupported(self, what: str) -> EngineError:
        return EngineError(501, "engine_unsupported", f"The model's engine cannot {what}.")

    def _fetch(self, path: str, body: object = None, seconds: float = 0) -> tuple[int, bytes]:
        """POST `body`, or GET. The default time limit suits a route that does not wait for the model."""
        data: bytes | None
        if isinstance(body, transcribing.Form):
            data, content_type = body
        else:
            data, content_type = None if body is None else msgspec.json.encode(body), "application/json"
        seconds = seconds or min(_PROBE_SECONDS, self.config.silence_seconds)
        if not self._session:
            # Imported here, so that a web process that never has a prompt counted never loads requests.
            from llm_server.backends.session import EngineSession

            self._session = EngineSession(self._endpoint)
        return self._session.fetch(path, data, seconds, content_type)

    def _request(self, shape: type[T], path: str, body: object = None, seconds: float = 0) -> T:
        """A call on a client's behalf, decoded as `shape`. If the engine refuses, the client gets a 400."""
        status, data = self._fetch(path, body, seconds)
        if status != 200:
            raise self._failure(status, data, body)
        try:
            return msgspec.json.decode(data, type=shape)
        except ValueError as error:
            raise failures.malformed(
                f"{self.config.root}{path} is not as {self.kind} has it: {error}"
            ) from None

    def _probe(self, shape: type[T], path: str, body: object = None, seconds: float = 0) -> T:
        """A call on the gateway's own behalf. If the engine refuses it, that is the engine's fault."""
        try:
            return self._request(shape, path, body, seconds)
        except EngineError:
            raise
        except GatewayError as error:
            detail = f"{self.config.root}{path}: {error.redacted or error.message}"
            raise EngineError(502, "engine_error", "The model's engine failed.", detail=detail) from None

    def _probe_optional(self, shape: type[T], path: str, body: object = None) -> T | None:
        """Probe a route that the server may lack. None if it refuses, or answers in another shape."""
        status, data = self._fetch_verdict(path, body)
        try:
            return msgspec.json.decode(data, type=shape) if status == 200 else None
        except ValueError:
            return None

    def _fetch_verdict(self, path: str, body: object = None) -> tuple[int, bytes]:
        """As `_fetch`, but raises if the server failed, which says nothing of what it has or lacks."""
        status, data = self._fetch(path, body)
        # Some engines answer 500 whenever their chat template rejects a conversation.
        by_template = status == 500 and isinstance(body, dict) and "messages" in body
        if (status in (408, 429) or status >= 500) and status != 501 and not by_template:
            error = self._failure(status, data, body)
            if isinstance(error, EngineError):
                error.detail += f" (asked for {path})"
                raise error
        return status, data

    def _failure(self, status: int, body: bytes, sent: object = None) -> GatewayError:
        error = failures.from_status(status, body, self.config.root, sent)
        error.backend = self.config.id
        return error

    def _stream(self, path: str, body: object, read: Reader) -> Events:
        """The events that `read` finds in the response. Only an event renews the time limit."""
        config = self.config
        data = msgspec.json.encode(body)
        before_pass_over(len(data))
        response = self._streams.post(
            path, data, config.first_token_seconds, keep_alive=self.keep_alive_after_stream
        )
        try:
            if response.status != 200:
                refusal = self._failure(response.status, response.read(), body)
                if refusal.code == "engine_busy":
                    refusal.retry_after = failures.seconds_to_wait(response.retry_after)
                raise refusal
            silence = config.silence_seconds
            pieces = response.pieces()
            for event in read(payloads(pieces)):
                if type(event) is Done:
                    break
                response.read_timeout = silence
                yield event
            else:
                raise failures.cut_off(f"{config.root} ended its stream with no last event")
            if response.reusable:
                response.read_timeout = _DRAIN_SECONDS
                with suppress(EngineError):
                    next(pieces, None)
        except StreamedError as error:
            raise self._failure(0, error.body, body) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise failures.malformed(f"{config.root} sent a broken event: {error}") from None
        finally:
            response.close()
        yield event


class StreamedError(Exception):
    """The engine sent an error event inside a stream."""

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self.body = body


def with_stop_strings(
    events: Iterator[Event], stops: tuple[str, ...], usage: Callable[[], Usage]
) -> Iterator[Event]:
    """Match stop strings in the gateway, for an engine that cannot say which one matched.

    A match ends the stream before the engine's final count, so `usage` must give the count so far.
    """
    for event in until_stop(events, stops):
        yield event
        if type(event) is Finish and event.stop:
            yield Done(usage())


def digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()[:32]
