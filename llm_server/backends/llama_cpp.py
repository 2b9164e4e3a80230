"""llama.cpp's llama-server."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct, field

from llm_server import constraints
from llm_server.backends import failures, llama_samplers, llama_vocabulary, openai_reply, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import (
    ASSUMED_CONTEXT,
    RANDOM_SEED,
    Backend,
    Events,
    SavedState,
    StreamedError,
    digest,
    stopped,
)
from llm_server.backends.llama_tools import safe_parameters
from llm_server.backends.openai import Listed, Listing
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import (
    Call,
    Done,
    EngineInfo,
    Event,
    Finish,
    Message,
    Placement,
    Prompt,
    Sampling,
    Text,
    Usage,
)


class _Defaults(Struct):
    n_ctx: int = 0


class _Props(Struct):
    default_generation_settings: _Defaults
    total_slots: int = 0
    model_path: str = ""
    chat_template: str = ""
    chat_template_caps: dict[str, Any] = field(default_factory=dict)
    modalities: dict[str, bool] = field(default_factory=dict)
    build_info: str = ""
    media_marker: str = ""  # drawn at random on each start


class _Answer(Struct):
    """The one field of interest in the answer of each small route."""

    tokens: list[int] = field(default_factory=list)
    content: str = ""
    prompt: str = ""
    n_saved: int = 0
    n_written: int = 0
    n_restored: int = 0


class _Piece(Struct, gc=False):
    content: str = ""
    stop: bool = False
    completion_probabilities: list[openai_reply.TokenOdds] | None = None
    stop_type: str = ""
    stopping_word: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: openai_reply.Timings | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Piece).decode


class LlamaCpp(Backend):
    kind = "llama.cpp"
    abilities = Abilities(
        same_names(*(name for name in Sampling.__struct_fields__ if name != "min_tokens"))
        | {"repetition_penalty": "repeat_penalty"},
        max_logprobs=100,
        token_prompts=True,
    )
    keeps_streams = False  # It closes the connection after a stream, and does not say so.

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._named = {"model": config.model} if config.model else {}
        self._start: str | None = None  # which start of the engine was last probed
        self._stamps: dict[str, object] = {}
        self._control: dict[str, tuple[str, ...]] = {}
        self._doubled: dict[tuple[str, str], bool] = {}

    def recognises(self) -> bool:
        return self._glance(_Props, self._props_path) is not None

    def probe(self) -> EngineInfo:
        props, listed = self._describe()
        info = self._outline(props, listed)
        counts = bool(self._read_back("a", False))
        if counts and info.fingerprint not in self._control:
            size = (listed.meta or {}).get("n_vocab", 0)
            found = llama_vocabulary.control_tokens(size, self._read_back, self._spell)
            self._control = {info.fingerprint: found}
        info = msgspec.structs.replace(
            info,
            counts=counts,
            control_tokens=self._control.get(info.fingerprint, ()),
            template_tokens=self._template_tokens(info),
            # Both routes say whether they are switched on before they look at the request.
            embeds=self._objects("/v1/embeddings", b"input"),
            saves_state=not any(props.modalities.values())
            and self._objects("/slots/0?action=none", b"Invalid action"),
        )
        self._start = props.media_marker
        return info

    def check(self, info: EngineInfo) -> bool:
        try:
            props, listed = self._describe()
        except EngineError as error:
            if error.status == 504:  # These routes never wait for a slot, so the process is frozen.
                raise failures.unreachable(error.detail) from None
            raise
        now = self._outline(props, listed)
        same = (now.fingerprint, now.state_format) == (info.fingerprint, info.state_format)
        return same and self._start in (None, props.media_marker)

    def count(self, call: Call, info: EngineInfo) -> int:
        prompt = self.render(call, info) if call.messages else self._raw(call.prompt, info)
        return len(prompt) if isinstance(prompt, tuple) else len(self._tokenize(prompt or ""))

    def render(self, call: Call, info: EngineInfo) -> str | None:
        if not call.messages:
            return super().render(call, info)
        body = self._chat(call, info)
        return self._ask(_Answer, "/apply-template", body, self.config.silence_seconds).prompt

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        body = self.abilities.sampling(call.sampling)
        if llama_samplers.has_grammar(call):
            body = llama_samplers.nudged(body)
        body |= {"stream": True, "id_slot": placement.slot, "cache_prompt": placement.reuse}
        body["n_predict"] = call.max_tokens or info.context
        if "seed" in body:
            body["seed"] %= RANDOM_SEED
        if body.get("dry_sequence_breakers") == ():
            del body["dry_sequence_breakers"]
        if call.constraint:
            body["grammar"] = constraints.to_gbnf(call.constraint)
        if call.logprobs is not None:
            body["n_probs"] = call.logprobs or 1
        if not call.messages:
            body |= self._named | {"prompt": self._raw(call.prompt, info), "stop": call.stop}
            return self._stream("/completion", body, partial(_read_pieces, call))
        body |= self._chat(call, info) | openai_request.STREAMED
        if call.stop:
            body["timings_per_token"] = True
        return self._stream("/v1/chat/completions", body, partial(_read_chat, call))

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        body = self._named | {"input": prompt, "encoding_format": "base64"}  # It takes no id_slot here.
        return self._ask(
            openai_reply.Embeddings, "/v1/embeddings", body, self.config.first_token_seconds
        ).read()

    def save_state(self, slot: int, filename: str) -> SavedState:
        answer = self._act(slot, "save", filename)
        return SavedState(answer.n_saved, answer.n_written)

    def restore_state(self, slot: int, filename: str) -> int:
        return self._act(slot, "restore", filename).n_restored

    def erase_slot(self, slot: int) -> None:
        self._act(slot, "erase", "")

    def _refusal(self, call: Call) -> GatewayError | None:
        return llama_samplers.refusal(call)

    def _chat(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        body: dict[str, Any] = self._named | openai_request.conversation(self._ordered(call, info))
        for tool in body.get("tools", ()):
            tool["function"]["parameters"] = safe_parameters(tool["function"]["parameters"])
        if call.toolset and (name := call.toolset.named):
            # The engine takes a named choice for "auto", so that tool is made the only one.
            body["tools"] = [tool for tool in body["tools"] if tool["function"]["name"] == name]
            body |= {"tool_choice": "required", "parallel_tool_calls": False}
        if call.constraint or call.reasoning_effort == "none" or openai_request.is_prefill(call):
            # A grammar holds from the first token and a prefill has begun the answer: no room to think.
            body["chat_template_kwargs"] = {"enable_thinking": False}
        elif effort := call.reasoning_effort:
            body["chat_template_kwargs"] = {"enable_thinking": True, "reasoning_effort": effort}
        return body

    def _raw(self, prompt: Prompt, info: EngineInfo) -> Prompt:
        """The prompt without a begin-of-text token of its own, if the engine adds one."""
        if isinstance(prompt, tuple) or not prompt.startswith(info.control_tokens):
            return prompt
        first = next(filter(prompt.startswith, info.control_tokens))
        key = (info.fingerprint, first)
        if key not in self._doubled:
            ids = self._tokenize(first)
            self._doubled[key] = len(ids) > 1 and ids[0] == ids[1]
        return prompt.removeprefix(first) if self._doubled[key] else prompt

    def _tokenize(self, text: str) -> list[int]:
        body = self._named | {"content": text, "add_special": True}
        return self._ask(_Answer, "/tokenize", body, self.config.silence_seconds).tokens

    def _read_back(self, text: str, parse: bool) -> list[int]:
        answer = self._glance(_Answer, "/tokenize", self._named | {"content": text, "parse_special": parse})
        return answer.tokens if answer else []

    def _spell(self, ids: list[int]) -> str:
        answer = self._glance(_Answer, "/detokenize", self._named | {"tokens": ids})
        return answer.content if answer else ""

    def _act(self, slot: int, action: str, filename: str) -> _Answer:
        body = self._named | {"filename": filename}
        return self._look(_Answer, f"/slots/{slot}?action={action}", body, self.config.first_token_seconds)

    def _objects(self, path: str, words: bytes) -> bool:
        status, body = self._exchange(path, self._named)
        return status == 400 and words in body

    def _template_tokens(self, info: EngineInfo) -> int:
        """Many templates add a system prompt of their own when the conversation has none."""
        user = Message.of("user", "a")
        sizes = []
        for messages in ((user,), (Message.of("system", "a"), user)):
            try:
                sizes.append(self.count(Call(messages), info))
            except GatewayError as error:
                if error.status > 502:
                    raise
        return max(sizes, default=64)

    @property
    def _props_path(self) -> str:
        return f"/props?model={quote(self.config.model, safe='')}" if self.config.model else "/props"

    def _describe(self) -> tuple[_Props, Listed]:
        props = self._look(_Props, self._props_path)
        listing = self._glance(Listing, "/v1/models")
        models = listing.data if listing else [Listed(self.config.model)]
        if len(models) > 1:
            models = [entry for entry in models if entry.id == self.config.model]
        if not models or not props.total_slots:
            raise failures.misconfigured(f"{self.config.root} routes to several models: set its `model`")
        return props, models[0]

    def _outline(self, props: _Props, listed: Listed) -> EngineInfo:
        defaults = props.default_generation_settings
        shape = {key: value for key, value in (listed.meta or {}).items() if key != "n_ctx"}
        name = os.path.basename(props.model_path)
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", props.total_slots, 1),
            context=self._setting("context", defaults.n_ctx, ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, name, shape, props.chat_template, self._stamp(props)),
            model=listed.id,
            has_template=bool(props.chat_template),
            has_tools=bool(props.chat_template_caps.get("supports_tools")),
            has_images=props.modalities.get("vision", False),
            stops_at_context=True,
            state_format=digest(props.build_info, props.total_slots, defaults.n_ctx),
        )

    def _stamp(self, props: _Props) -> object:
        """The size and time of the weights' file, which tell a fine-tune from a model of the same shape.

        Only for a loopback URL: whoever reaches the engine by it sees the same file, and so the same
        fingerprint. It is read once for each start, since a running engine keeps the weights it loaded.
        """
        local = urlsplit(self.config.url).hostname in ("localhost", "127.0.0.1", "::1")
        start = props.media_marker + props.model_path
        if start not in self._stamps or not props.media_marker:
            self._stamps = {start: None}
            if local and os.path.isabs(props.model_path):
                with suppress(OSError):
                    status = os.stat(props.model_path)
                    self._stamps[start] = (status.st_size, status.st_mtime_ns)
        return self._stamps[start]


def _read_chat(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    """This route does not say which stop string matched, and would look for them in reasoning too."""
    tally = openai_reply.Tally(call)
    events = openai_reply.read_chunks(tally, stream)
    return stopped(events, call.stop, tally.usage) if call.stop else events


def _read_pieces(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    for payload in stream:
        piece = _decode(payload)
        if piece.error:
            raise StreamedError(payload)
        if piece.completion_probabilities and call.logprobs is not None:
            odds = tuple([entry.read(call.logprobs) for entry in piece.completion_probabilities])
            yield Text(piece.content, 0, odds)
        elif piece.content:
            yield Text(piece.content)
        if piece.stop:
            if not piece.tokens_evaluated:
                raise failures.empty_prompt()
            yield Finish("stop" if piece.stop_type in ("eos", "word") else "length", piece.stopping_word)
            cached = piece.timings.cache_n if piece.timings else 0
            yield Done(Usage(piece.tokens_evaluated, piece.tokens_predicted, cached))
