"""Any server that speaks the OpenAI API."""

import re
from functools import partial
from typing import Any, ClassVar

from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures, openai_reply, openai_request
from llm_server.backends.abilities import CONTINUE, TEMPLATE_KWARGS, Abilities, same_names
from llm_server.backends.contract import ASSUMED_CONTEXT, Backend, Events, Reader, digest
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError, unsupported
from llm_server.generation import Call, Constraint, EngineInfo, Placement, Prompt, Usage
from llm_server.prompt.counting import bounds

_COMMON_SAMPLERS = ("top_k", "min_p", "repetition_penalty")  # not OpenAI's, but most servers take them
_WANTS_NEW_LIMIT = re.compile(
    r"max_tokens\W.*(not supported|unsupported).*max_completion_tokens", re.IGNORECASE
)


class ModelEntry(Struct):
    """An entry of /v1/models, with the names under which various servers give the context."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    context_window: int | None = None
    max_context_length: int | None = None
    meta: dict[str, Any] | None = None
    max_batch_size: int | None = None

    @property
    def context(self) -> int | None:
        reported = self.max_model_len or self.context_length or self.context_window or self.max_context_length
        return reported or (self.meta or {}).get("n_ctx")


class ModelList(Struct):
    data: list[ModelEntry]


class _TabbySettings(Struct):
    n_ctx: int | None = None


class _TabbyProps(Struct):
    total_slots: int | None = None
    default_generation_settings: _TabbySettings | None = None


class OpenAI(Backend):
    kind = "openai"
    # A server may ignore fields that it does not know, so only those of the OpenAI API are certain.
    abilities = Abilities(
        same_names("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
        | same_names(*_COMMON_SAMPLERS),
        template_kwargs=True,
        tentative=frozenset({*_COMMON_SAMPLERS, TEMPLATE_KWARGS, CONTINUE}),
        max_logprobs=20,
        token_prompts=True,
        max_stops=4,
    )
    assumed_slots: ClassVar[int] = 1
    unresponsive_when_busy: ClassVar[bool] = True  # Some servers answer nothing else while they generate.

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._models_path = "/v1/models"  # `probe` and `check` set it for `_model_entry`
        self._limit_name = "max_tokens"  # on the chat route, until the server asks for the newer name

    def owners(self) -> set[str | None]:
        """The `owned_by` of the models that it lists, which is how most servers name themselves."""
        model_list = self._probe_optional(ModelList, "/v1/models")
        return {entry.owned_by for entry in model_list.data} if model_list else set()

    def recognises(self) -> bool:
        return True  # The fallback. If the server is not OpenAI-compatible either, `probe` says why.

    def probe(self) -> EngineInfo:
        prefix = self._api_prefix()
        self._models_path = f"{prefix}/models"
        entry = self._model_entry()
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", entry.max_batch_size, self.assumed_slots),
            context=self._context(entry),
            fingerprint=self._fingerprint(entry),
            model=entry.id,
            has_template=True,
            has_tools=True,
            has_images=True,
            embeds=True,
            template_tokens=64,
            api_prefix=prefix,
        )

    def check(self, info: EngineInfo) -> bool:
        self._models_path = f"{info.api_prefix}/models"
        try:
            entry = self._model_entry()
        except EngineError as error:
            if error.code == "engine_busy" or (
                error.code == "engine_timeout" and self.unresponsive_when_busy
            ):
                return True
            raise
        return self._fingerprint(entry) == info.fingerprint and self._context(entry) == info.context

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        path = info.api_prefix + ("/chat/completions" if call.messages else "/completions")
        read = partial(openai_reply.read_chunks, openai_reply.UsageCounter(call))
        body = self._body(call, info, placement)
        if self.kind == OpenAI.kind and call.messages and "max_tokens" in body:
            return self._stream_with_limit(path, body, read)
        return self._stream(path, body, read)

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        body = {"model": info.model, "input": prompt, "encoding_format": "float"} | self._placement_fields(
            placement
        )
        return self._request(
            openai_reply.Embeddings, f"{info.api_prefix}/embeddings", body, self.config.first_token_seconds
        ).read()

    def _stream_with_limit(self, path: str, body: dict[str, Any], read: Reader) -> Events:
        """Hosted reasoning models refuse `max_tokens`, and many other servers ignore its newer name."""
        limit, name = body.pop("max_tokens"), self._limit_name
        try:
            yield from self._stream(path, body | {name: limit}, read)
        except GatewayError as error:
            # Only the redacted message counts: a prompt that the server quotes must not affect other users.
            if name != "max_tokens" or not _WANTS_NEW_LIMIT.search(error.redacted):
                raise
            self._limit_name = "max_completion_tokens"
            yield from self._stream(path, body | {self._limit_name: limit}, read)

    def _refusal(self, call: Call) -> GatewayError | None:
        if call.constraint and not call.messages:
            return unsupported("response_format", "the model's engine constrains only chat replies")
        if call.constraint and call.constraint.kind != "json":
            return unsupported("structured_outputs", "the model's engine takes only a JSON schema")
        return None

    def _body(self, call: Call, info: EngineInfo, placement: Placement) -> dict[str, Any]:
        body = self.abilities.sampling(call.sampling) | self._prompt(call, info) | openai_request.STREAMED
        body |= self._placement_fields(placement)
        if call.max_tokens is not None:
            body["max_tokens"] = call.max_tokens
        elif not call.messages:
            body["max_tokens"] = self._default_max_tokens(call, info)
        if call.echo:
            body |= {"echo": True} | ({"max_tokens": 0} if call.echo == "only" else {})
        if call.stop:
            body["stop"] = call.stop[: self.abilities.max_stops]
        if call.logprobs is not None:
            # Some servers take 0 alternatives to mean no logprobs at all.
            most = call.logprobs or 1
            body |= {"logprobs": True, "top_logprobs": most} if call.messages else {"logprobs": most}
        if call.constraint:
            body |= self._constraint_fields(call.constraint)
        return body

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        if not call.messages:
            return {"model": info.model, "prompt": call.prompt}
        body = {"model": info.model} | openai_request.conversation(self._with_accepted_turns(call, info))
        if call.reasoning_effort:
            body["reasoning_effort"] = call.reasoning_effort
        if call.continues:
            body |= {CONTINUE: True, "add_generation_prompt": False}
        return openai_request.with_template_kwargs(body, call)

    def _default_max_tokens(self, call: Call, info: EngineInfo) -> int | None:
        """The completions route writes 16 tokens unless told more, and refuses more than fits."""
        if info.counts:
            return max(info.context - self.count(call, info), 1)
        _, size = bounds(call)
        return max(info.context - size, (info.context - size // 3) // 2, 16)

    def _placement_fields(self, placement: Placement) -> dict[str, Any]:
        return {"cache_salt": placement.salt} if self.has_prefix_cache and placement.salt else {}

    def _constraint_fields(self, constraint: Constraint) -> dict[str, Any]:
        schema = {"name": "reply", "schema": constraints.to_schema(constraint)}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    def _api_prefix(self) -> str:
        """Nothing if the URL is the whole base of the API, as /v1beta/openai is, else /v1."""

        def lacks(path: str, body: object = None) -> bool:
            return self._fetch_verdict(path, body)[0] in (404, 405)

        if self.config.url.rstrip("/").endswith("/v1") or not lacks("/v1/models"):
            return "/v1"
        if self._probe_optional(ModelList, "/models"):
            return ""
        # It has no list of models. An empty request is refused either way, but not as an unknown route.
        statuses = (self._fetch(path, {})[0] for path in ("/v1/chat/completions", "/chat/completions"))
        return "" if next(statuses) == 404 and next(statuses) in (400, 422) else "/v1"

    def _model_entry(self) -> ModelEntry:
        entry = self._listed_entry()
        if entry.owned_by == "tabbyAPI" and (props := self._probe_optional(_TabbyProps, "/props")):
            entry.max_batch_size = props.total_slots
            entry.max_model_len = (props.default_generation_settings or _TabbySettings()).n_ctx
        return entry

    def _listed_entry(self) -> ModelEntry:
        root, wanted = self.config.root, self.config.model
        if wanted:
            # Proxies often serve models that they do not list, and some have no list.
            model_list = self._probe_optional(ModelList, self._models_path) or self._empty_model_list()
            return next((entry for entry in model_list.data if entry.id == wanted), ModelEntry(wanted))
        models = [entry for entry in self._probe(ModelList, self._models_path).data if not entry.parent]
        if len(models) != 1:
            names = ", ".join(entry.id for entry in models[:20]) or "none"
            raise failures.misconfigured(
                f"{root} does not serve exactly one model ({names}): set its `model`"
            )
        return models[0]

    def _empty_model_list(self) -> ModelList:
        """For a server that lists no models. Raises if the route failed for a bad key."""
        status, body = self._fetch_verdict(self._models_path)
        if status in (401, 403):
            raise self._failure(status, body)
        return ModelList([])

    def _fingerprint(self, entry: ModelEntry) -> str:
        return digest(self.kind, entry.id, entry.root, entry.meta)

    def _context(self, entry: ModelEntry) -> int:
        return self._setting("context", entry.context, ASSUMED_CONTEXT)
