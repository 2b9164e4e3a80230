"""SGLang's OpenAI-compatible server."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import ASSUMED_CONTEXT, Tokenizing, Tokens, digest
from llm_server.backends.openai import ModelEntry, OpenAI
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, Constraint, EngineInfo, Ignored, Message, Placement

_MAX_SLOTS = 1024
_MAX_REPETITION_PENALTY = 2
_USER = Message.of("user", "a")
_LONGER_CHAT = (Message.of("system", "a"), _USER, Message.of("assistant", "a"), _USER)


class _ModelInfo(Struct):
    model_path: str = ""
    weight_version: str | None = None
    is_generation: bool = True
    has_image_understanding: bool = True
    tool_call_parser: str | None = None


class _ServerInfo(Struct):
    max_running_requests: int | None = None  # only if the operator set it
    max_req_len: int | None = None  # less than the model's context if the KV cache is small
    tool_call_parser: str | None = None  # where releases before 1.0 have it


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    text: str


class _Texts(Struct):
    text: list[str]


class Sglang(OpenAI):
    kind = "sglang"
    has_prefix_cache = True
    abilities = Abilities(
        dict(OpenAI.abilities.samplers) | same_names("ignore_eos", "min_tokens"),
        max_logprobs=20,
        token_prompts=True,
        template_kwargs=True,
    )
    assumed_slots = 16  # It accepts thousands, but requests queued inside it escape the fair order.
    unresponsive_when_busy = False

    def recognises(self) -> bool:
        return "sglang" in self.owners()

    def probe(self) -> EngineInfo:
        entry, model = self._model_entry(), self._model_info()
        server = self._probe_optional(_ServerInfo, "/server_info") or _ServerInfo()
        told_slots = server.max_running_requests and min(server.max_running_requests, _MAX_SLOTS)
        told_context = min(filter(None, (entry.context, server.max_req_len)), default=None)
        chats = [self._probe_tokens(entry, messages) for messages in ((_USER,), _LONGER_CHAT)]
        has_template = model.is_generation and (bool(chats[0]) or not self._lacks_template(entry))
        counts_text = self._probe_optional(_Tokens, "/tokenize", {"model": entry.id, "prompt": "a"})
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", told_slots, self.assumed_slots),
            context=self._setting("context", told_context, ASSUMED_CONTEXT),
            fingerprint=self._weights(entry, model),
            model=entry.id,
            has_template=has_template,
            has_tools=has_template and bool(model.tool_call_parser or server.tool_call_parser),
            has_images=has_template and model.has_image_understanding,
            embeds=not model.is_generation,
            tasks=("chat",) if model.is_generation else ("embedding",),
            # Older releases count only text, which is not enough for a chat model.
            counts=bool(chats[0] if has_template else counts_text),
            template_tokens=max(map(len, chats)) or (64 if has_template else 2),
            control_tokens=self._special_among(entry, sorted({id for chat in chats for id in chat})),
        )

    def check(self, info: EngineInfo) -> bool:
        # Its /health generates a token, and /server_info waits for the scheduler.
        return self._weights(self._model_entry(), self._model_info()) == info.fingerprint

    def count(self, call: Call, info: EngineInfo) -> int:
        return len(call.prompt if isinstance(call.prompt, tuple) else self._tokenize(call, info))

    def render(self, call: Call, info: EngineInfo) -> str | None:
        if not call.messages or not info.counts:
            return super().render(call, info)
        return self.detokenize(self._tokenize(call, info), info)

    def tokenize(self, call: Call, info: EngineInfo, how: Tokenizing) -> Tokens:
        if how.with_pieces or not how.parse_special:
            raise unsupported("model", "its engine gives no pieces, and always reads control tokens as such")
        body = self._prompt(call, info) | ({} if call.messages else {"add_special_tokens": how.add_special})
        return Tokens(self._request(_Tokens, "/tokenize", body, self.config.silence_seconds).tokens)

    def detokenize(self, ids: Sequence[int], info: EngineInfo) -> str:
        body = {"model": info.model, "tokens": ids, "skip_special_tokens": False}
        return self._request(_Text, "/detokenize", body, self.config.silence_seconds).text

    def _refusal(self, call: Call) -> GatewayError | None:
        return None  # It takes every kind of constraint, on both routes.

    def _lacking(self, call: Call) -> list[Ignored]:
        if (call.sampling.repetition_penalty or 1) <= _MAX_REPETITION_PENALTY:
            return []
        return [Ignored("repetition_penalty", f"the model's engine takes at most {_MAX_REPETITION_PENALTY}")]

    def _body(self, call: Call, info: EngineInfo, placement: Placement) -> dict[str, Any]:
        body = super()._body(call, info, placement)
        if body.get("top_p") == 0:
            body |= {"top_p": 1, "top_k": 1}
        if body.get("top_k") == 0:
            body["top_k"] = -1
        if "min_tokens" in body and "max_tokens" in body:
            body["min_tokens"] = min(body["min_tokens"], body["max_tokens"])
        return body

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        body = super()._prompt(call, info)
        # Its /tokenize refuses this field beside continue_final_message, and its chat route ignores it.
        body.pop("add_generation_prompt", None)
        if openai_request.is_prefill(call):
            # Without the flag the prefill becomes a user's turn. Only a string is continued, not parts.
            body["continue_final_message"] = True
            if len(call.messages[-1].parts) > 1:
                body["messages"][-1]["content"] = call.messages[-1].text
        return body

    def _constraint_fields(self, constraint: Constraint) -> dict[str, Any]:
        if constraint.kind == "json" and constraint.whitespace is None:
            return super()._constraint_fields(constraint)
        return {"ebnf": constraints.to_gbnf(constraint)}  # Its regex dialect varies with the server's flags.

    def _model_entry(self) -> ModelEntry:
        if self._fetch("/ready")[0] == 503:
            raise failures.loading(f"{self.config.root} says that it is not ready")
        return super()._model_entry()

    def _model_info(self) -> _ModelInfo:
        return self._probe_optional(_ModelInfo, "/model_info") or _ModelInfo()  # A proxy may pass only /v1.

    def _weights(self, entry: ModelEntry, model: _ModelInfo) -> str:
        return digest(self.kind, entry.id, entry.context, model.model_path, model.weight_version)

    def _tokenize(self, call: Call, info: EngineInfo) -> list[int]:
        body = self._prompt(call, info)
        return self._request(_Tokens, "/tokenize", body, self.config.silence_seconds).tokens

    def _probe_tokens(self, entry: ModelEntry, messages: tuple[Message, ...]) -> list[int]:
        body = {"model": entry.id} | openai_request.conversation(Call(messages))
        answer = self._probe_optional(_Tokens, "/tokenize", body)
        return answer.tokens if answer else []

    def _lacks_template(self, entry: ModelEntry) -> bool:
        body = {"model": entry.id} | openai_request.conversation(Call((_USER,)))
        return b"chat_template is not set" in self._fetch("/tokenize", body)[1]

    def _special_among(self, entry: ModelEntry, ids: list[int]) -> tuple[str, ...]:
        """The text of those tokens that `skip_special_tokens` leaves out."""
        if not ids:
            return ()
        body = {"model": entry.id, "tokens": [[id] for id in ids]}
        whole, plain = (
            self._probe(_Texts, "/detokenize", body | {"skip_special_tokens": skip}).text
            for skip in (False, True)
        )
        return tuple(sorted(text for text, kept in zip(whole, plain, strict=False) if text and not kept))
