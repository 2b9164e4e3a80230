"""Any server that speaks the OpenAI API."""

from functools import partial
from typing import Any, ClassVar

from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures, openai_reply, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import ASSUMED_CONTEXT, Backend, Events, digest
from llm_server.errors import EngineError, GatewayError, unsupported
from llm_server.generation import Call, Constraint, EngineInfo, Placement, Prompt, Usage
from llm_server.prompt.counting import bounds


class Listed(Struct):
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

    @property
    def context(self) -> int | None:
        told = self.max_model_len or self.context_length or self.context_window or self.max_context_length
        return told or (self.meta or {}).get("n_ctx")


class Listing(Struct):
    data: list[Listed]


class OpenAI(Backend):
    kind = "openai"
    # A server ignores fields that it does not know, so only those of the OpenAI API can be promised.
    abilities = Abilities(
        same_names("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
        max_logprobs=20,
        token_prompts=True,
    )
    assumed_slots: ClassVar[int] = 1
    mute_when_busy: ClassVar[bool] = True  # Some servers answer nothing else while they generate.

    def recognises(self) -> bool:
        return True  # The last resort: its probe says what is wrong with any other server.

    def probe(self) -> EngineInfo:
        listed = self._listed()
        return EngineInfo(
            self.kind,
            slots=self._slots(),
            context=self._context(listed),
            fingerprint=self._fingerprint(listed),
            model=listed.id,
            has_template=True,
            has_tools=True,
            has_images=True,
            embeds=True,
            template_tokens=64,
        )

    def check(self, info: EngineInfo) -> bool:
        try:
            listed = self._listed()
        except EngineError as error:
            if error.code == "engine_busy" or (error.code == "engine_timeout" and self.mute_when_busy):
                return True
            raise
        return self._fingerprint(listed) == info.fingerprint and self._context(listed) == info.context

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        path = "/v1/chat/completions" if call.messages else "/v1/completions"
        read = partial(openai_reply.read_chunks, openai_reply.Tally(call))
        return self._stream(path, self._body(call, info, placement), read)

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        body = {"model": info.model, "input": prompt, "encoding_format": "float"} | self._placed(placement)
        return self._ask(
            openai_reply.Embeddings, "/v1/embeddings", body, self.config.first_token_seconds
        ).read()

    def _refusal(self, call: Call) -> GatewayError | None:
        if call.constraint and not call.messages:
            return unsupported("response_format", "the model's engine constrains only chat replies")
        if call.constraint and call.constraint.kind != "json":
            return unsupported("structured_outputs", "the model's engine takes only a JSON schema")
        return None

    def _body(self, call: Call, info: EngineInfo, placement: Placement) -> dict[str, Any]:
        body = self.abilities.sampling(call.sampling) | self._prompt(call, info) | openai_request.STREAMED
        body |= self._placed(placement)
        if call.max_tokens is not None:
            body["max_tokens"] = call.max_tokens
        elif not call.messages:
            body["max_tokens"] = self._room(call, info)
        if call.stop:
            body["stop"] = call.stop
        if call.logprobs is not None:
            # Some servers take 0 alternatives to mean no logprobs at all.
            most = call.logprobs or 1
            body |= {"logprobs": True, "top_logprobs": most} if call.messages else {"logprobs": most}
        if call.constraint:
            body |= self._constrained(call.constraint)
        return body

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        if not call.messages:
            return {"model": info.model, "prompt": call.prompt}
        body = {"model": info.model} | openai_request.conversation(self._ordered(call, info))
        if call.reasoning_effort:
            body["reasoning_effort"] = call.reasoning_effort
        return body

    def _room(self, call: Call, info: EngineInfo) -> int | None:
        """The completions route writes 16 tokens unless told more, and refuses more than fits."""
        _, size = bounds(call)
        return max(info.context - size, (info.context - size // 3) // 2, 16)

    def _placed(self, placement: Placement) -> dict[str, Any]:
        return {}

    def _constrained(self, constraint: Constraint) -> dict[str, Any]:
        schema = {"name": "reply", "schema": constraints.to_schema(constraint)}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    def _listed(self) -> Listed:
        root, wanted = self.config.root, self.config.model
        if wanted:
            # Proxies often serve models that they do not list, and some have no list.
            listing = self._glance(Listing, "/v1/models") or self._unlisted()
            return next((entry for entry in listing.data if entry.id == wanted), Listed(wanted))
        models = [entry for entry in self._look(Listing, "/v1/models").data if not entry.parent]
        if len(models) != 1:
            names = ", ".join(entry.id for entry in models[:20]) or "none"
            raise failures.misconfigured(
                f"{root} does not serve exactly one model ({names}): set its `model`"
            )
        return models[0]

    def _unlisted(self) -> Listing:
        status, body = self._exchange("/v1/models")
        if status in (401, 403) or status >= 500:
            raise self._failure(status, body)
        return Listing([])

    def _fingerprint(self, listed: Listed) -> str:
        return digest(self.kind, listed.id, listed.root, listed.meta)

    def _slots(self) -> int:
        return self._setting("slots", None, self.assumed_slots)

    def _context(self, listed: Listed) -> int:
        return self._setting("context", listed.context, ASSUMED_CONTEXT)
