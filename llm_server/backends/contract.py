"""What the gateway asks of every engine, and the part of the work that is the same for all."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import ClassVar, TypeVar

import msgspec
from msgspec import Struct

from llm_server.backends import failures
from llm_server.backends.abilities import Abilities
from llm_server.backends.connection import Link
from llm_server.backends.framing import payloads
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError, unsupported
from llm_server.generation import (
    Call,
    Done,
    EngineInfo,
    Event,
    Finish,
    Message,
    Placement,
    Prompt,
    Usage,
    Work,
)
from llm_server.prompt.stopping import until_stop
from llm_server.prompt.turns import is_irregular, regular

T = TypeVar("T")
Events = Generator[Event, None, None]
Reader = Callable[[Iterator[bytes]], Iterator[Event]]

ASSUMED_CONTEXT = 4096
RANDOM_SEED = 0xFFFFFFFF  # llama.cpp and Ollama take this seed for none, so ours are kept below it
BEGIN_OF_TEXT = (
    "<s>",
    "<bos>",
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<｜begin▁of▁sentence｜>",
    "<BOS_TOKEN>",
)

_LOOK_SECONDS = 10
_DRAIN_SECONDS = 0.05
_IRREGULAR = Call(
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


class Backend(ABC):
    """One engine. Its methods raise EngineError if the engine is at fault, else GatewayError.

    An EngineInfo may come from another process, so no method relies on an earlier `probe`.
    """

    kind: ClassVar[str]
    abilities: ClassVar[Abilities]
    keeps_streams: ClassVar[bool] = True  # a connection can be used again after a stream

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.assumptions: dict[str, str] = {}  # for the operator, by setting: what a probe had to guess
        self._link = Link(config)
        self._strict: dict[str, bool] = {}  # by fingerprint: whether the template needs regular turns

    @abstractmethod
    def recognises(self) -> bool:
        """Whether the server at the URL is this kind of engine."""

    @abstractmethod
    def probe(self) -> EngineInfo:
        """Ask the engine all about itself. It disturbs no slot."""

    @abstractmethod
    def check(self, info: EngineInfo) -> bool:
        """A cheap look. Raises if the engine is down or loading; False if it must be probed again."""

    @abstractmethod
    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        """One choice, ending in Finish and Done. Closing the generator stops the engine."""

    def refusal(self, work: Work, info: EngineInfo) -> GatewayError | None:
        """A 400 that names what this engine cannot honour. No I/O."""
        if work.task == "embed" and not info.embeds:
            return unsupported("model", "its engine makes no embeddings")
        for call in work.calls:
            if error := self.abilities.refusal(call, info) or self._refusal(call):
                return error
        return None

    def count(self, call: Call, info: EngineInfo) -> int:
        """The whole prompt as the engine will count it. Only if `info.counts`."""
        raise self._cannot("count tokens")

    def render(self, call: Call, info: EngineInfo) -> str | None:
        """The prompt's text as the engine will see it, where it can tell."""
        return call.prompt if isinstance(call.prompt, str) and not call.messages else None

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        """One input's vector, as little-endian float32. Only if `info.embeds`."""
        raise self._cannot("make embeddings")

    def save_state(self, slot: int, filename: str) -> SavedState:
        """Only if `info.saves_state`, as are the next two."""
        raise self._cannot("save state")

    def restore_state(self, slot: int, filename: str) -> int:
        """Returns how many tokens the slot now holds. A failure may empty the slot."""
        raise self._cannot("restore state")

    def erase_slot(self, slot: int) -> None:
        raise self._cannot("erase a slot")

    def close(self) -> None:
        """Close the idle connections."""
        self._link.close()

    def _refusal(self, call: Call) -> GatewayError | None:
        """What `abilities` cannot express."""
        return None

    def _ordered(self, call: Call, info: EngineInfo) -> Call:
        """Some templates reject a late system message or two user messages in a row, and some drop one."""
        if call is _IRREGULAR or not is_irregular(call.messages):
            return call
        if info.fingerprint not in self._strict:
            try:
                prompt = self.render(_IRREGULAR, info)
            except GatewayError as error:
                if error.code not in ("engine_refused", "engine_error"):
                    raise
                prompt = ""
            lost = prompt is not None and any(each.text not in prompt for each in _IRREGULAR.messages)
            self._strict[info.fingerprint] = lost
        strict = self._strict[info.fingerprint]
        return msgspec.structs.replace(call, messages=regular(call.messages)) if strict else call

    def _setting(self, name: str, told: int | None, assumed: int) -> int:
        """The operator's `slots` or `context`, but never more than the engine says that it has."""
        given: int | None = getattr(self.config, name)
        if given or told:
            return min(filter(None, (given, told)))
        if name not in self.assumptions:
            note = (
                f"{self.config.root} does not tell its {name}, so {assumed} is assumed: set `{name}` for it"
            )
            self.assumptions[name] = note
            logging.getLogger(__name__).warning(note)
        return assumed

    def _cannot(self, what: str) -> EngineError:
        return EngineError(501, "engine_unsupported", f"The model's engine cannot {what}.")

    def _exchange(self, path: str, body: object = None, seconds: float = 0) -> tuple[int, bytes]:
        """POST `body`, or GET. The default time limit suits a route that does not wait for the model."""
        data = None if body is None else msgspec.json.encode(body)
        seconds = seconds or min(_LOOK_SECONDS, self.config.silence_seconds)
        with closing(self._link.send(path, data, seconds)) as reply:
            return reply.status, reply.read()

    def _ask(self, shape: type[T], path: str, body: object = None, seconds: float = 0) -> T:
        status, data = self._exchange(path, body, seconds)
        if status != 200:
            raise self._failure(status, data)
        try:
            return msgspec.json.decode(data, type=shape)
        except ValueError as error:
            raise failures.malformed(
                f"{self.config.root}{path} is not as {self.kind} has it: {error}"
            ) from None

    def _look(self, shape: type[T], path: str, body: object = None, seconds: float = 0) -> T:
        """Ask something of the gateway's own, so that a refusal is never blamed on a client."""
        try:
            return self._ask(shape, path, body, seconds)
        except EngineError:
            raise
        except GatewayError as error:
            detail = f"{self.config.root}{path}: {error.message}"
            raise EngineError(502, "engine_error", "The model's engine failed.", detail=detail) from None

    def _glance(self, shape: type[T], path: str, body: object = None) -> T | None:
        """Ask a route that the server may not have."""
        try:
            return self._look(shape, path, body)
        except EngineError as error:
            if error.down or error.status == 504:
                raise
            return None

    def _failure(self, status: int, body: bytes) -> GatewayError:
        return failures.from_status(status, body, self.config.root)

    def _stream(self, path: str, body: object, read: Reader) -> Events:
        """The events that `read` finds in the answer. Only an event counts as a sign of life."""
        config = self.config
        data = msgspec.json.encode(body)
        reply = self._link.send(path, data, config.first_token_seconds, keep=self.keeps_streams)
        try:
            if reply.status != 200:
                raise self._failure(reply.status, reply.read())
            silence = config.silence_seconds
            pieces = reply.pieces()
            for event in read(payloads(pieces)):
                if type(event) is Done:
                    break
                reply.patience = silence
                yield event
            else:
                raise failures.cut_off(f"{config.root} ended its stream with no last event")
            if reply.reusable:
                reply.patience = _DRAIN_SECONDS
                with suppress(EngineError):
                    next(pieces, None)
        except StreamedError as error:
            raise self._failure(0, error.body) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise failures.malformed(f"{config.root} sent a broken event: {error}") from None
        finally:
            reply.close()
        yield event


class StreamedError(Exception):
    """A reader met an error event."""

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self.body = body


def stopped(events: Iterator[Event], stops: tuple[str, ...], usage: Callable[[], Usage]) -> Iterator[Event]:
    """Apply stop strings here, for an engine that cannot name them but reports its usage as it goes."""
    for event in until_stop(events, stops):
        yield event
        if type(event) is Finish and event.stop:
            yield Done(usage())


def digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()[:32]
