"""vLLM's OpenAI-compatible server."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import BOS_TOKENS, TokenizerInfo, Tokenizing, Tokens
from llm_server.backends.openai import ModelEntry, ModelList, OpenAI
from llm_server.backends.tasks import vllm_tasks
from llm_server.backends.vllm_schema import is_plain
from llm_server.errors import EngineError, GatewayError, unsupported
from llm_server.generation import (
    Call,
    Constraint,
    EngineInfo,
    Ignored,
    Image,
    Message,
    Placement,
    Tool,
    Toolset,
)
from llm_server.prompt.infill import FIM_TOKENS

_MARKER = re.compile(r"<\S{1,60}>|\[/?[A-Z_]{2,60}\]")
_BYTE = re.compile(r"<0x\w\w>")
_PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
_USER = Message.of("user", "a")
_TOOLS = Toolset((Tool("a"),))
_MAX_TEMPERATURE = 2


class _Tokens(Struct):
    count: int
    token_strs: list[str] | None = None


class _Ids(Struct):
    tokens: list[int]
    token_strs: list[str] | None = None


class _Prompt(Struct):
    prompt: str


class Vllm(OpenAI):
    kind = "vllm"
    abilities = Abilities(
        dict(OpenAI.abilities.samplers) | same_names("ignore_eos", "min_tokens"),
        max_logprobs=20,
        token_prompts=True,
        echoes=True,
        template_kwargs=True,
        max_stops=4,
    )
    assumed_slots = 16  # vLLM accepts hundreds, but requests queued inside it escape the fair order.
    unresponsive_when_busy = False
    has_prefix_cache = True
    _may_sleep = True  # until it turns out to lack the route, which only its development mode has

    def recognises(self) -> bool:
        model_list = self._probe_optional(ModelList, "/v1/models")
        return bool(model_list and any(entry.owned_by == "vllm" for entry in model_list.data))

    def probe(self) -> EngineInfo:
        info = msgspec.structs.replace(super().probe(), tasks=vllm_tasks(self._fetch_verdict))
        if info.tasks == ("transcription",):  # It has no prompts to count.
            return msgspec.structs.replace(
                info, has_template=False, has_tools=False, has_images=False, embeds=False
            )
        if not self._probe_tokenize(Call(prompt="a"), info):  # A proxy may pass only /v1.
            return info
        short = self._probe_tokenize(Call((_USER,)), info)
        long = self._probe_tokenize(
            Call((Message.of("system", "a"), _USER, Message.of("assistant", "a"), _USER)), info
        )
        with_tools = self._probe_tokenize(Call((_USER,), toolset=_TOOLS), info)
        pieces = {piece for each in (short, long, with_tools) if each for piece in each.token_strs or ()}
        if fim := self._probe_tokenize(Call(prompt="".join(sorted(FIM_TOKENS))), info):
            pieces |= FIM_TOKENS.intersection(fim.token_strs or ())
        return msgspec.structs.replace(
            info,
            has_template=bool(short),
            has_tools=bool(
                short and with_tools and with_tools.count > short.count and self._parses_tool_calls(info)
            ),
            has_images=bool(short) and self._takes_images(info),
            embeds=self._fetch("/v1/embeddings", {"model": info.model, "input": "a"})[0] == 200,
            counts=True,
            template_tokens=max((each.count for each in (short, long) if each), default=2),
            control_tokens=tuple(
                sorted(p for p in pieces if _MARKER.fullmatch(p) and not _BYTE.fullmatch(p))
            ),
        )

    def count(self, call: Call, info: EngineInfo) -> int:
        if isinstance(call.prompt, tuple):
            return len(call.prompt)
        return self._request(
            _Tokens, "/tokenize", self._prompt(call, info), self.config.silence_seconds
        ).count

    def tokenize(self, call: Call, info: EngineInfo, how: Tokenizing) -> Tokens:
        if not how.parse_special:
            raise unsupported("parse_special", "the model's engine always reads control tokens as such")
        body = self._prompt(call, info) | {"return_token_strs": how.with_pieces}
        body["add_special_tokens"] = how.add_special and not call.messages
        answer = self._request(_Ids, "/tokenize", body, self.config.silence_seconds)
        return Tokens(answer.tokens, answer.token_strs or ())

    def detokenize(self, ids: Sequence[int], info: EngineInfo) -> str:
        body = {"model": info.model, "tokens": ids}
        return self._request(_Prompt, "/detokenize", body, self.config.silence_seconds).prompt

    def tokenizer_info(self, info: EngineInfo) -> TokenizerInfo:
        if found := self._probe_optional(TokenizerInfo, "/tokenizer_info"):
            return found
        raise unsupported("model", "its engine must be started with --enable-tokenizer-info-endpoint")

    def render(self, call: Call, info: EngineInfo) -> str | None:
        if not call.messages or not info.counts:
            return super().render(call, info)
        seconds = self.config.silence_seconds
        ids = self._request(_Ids, "/tokenize", self._prompt(call, info), seconds).tokens
        return self._request(_Prompt, "/detokenize", {"model": info.model, "tokens": ids}, seconds).prompt

    def _refusal(self, call: Call) -> GatewayError | None:
        return None  # It takes every kind of constraint, on both routes.

    def _lacking(self, call: Call) -> list[Ignored]:
        if (call.sampling.temperature or 0) > _MAX_TEMPERATURE:
            return [Ignored("temperature", f"the model's engine takes no value above {_MAX_TEMPERATURE}")]
        return []

    def _body(self, call: Call, info: EngineInfo, placement: Placement) -> dict[str, Any]:
        body = super()._body(call, info, placement)
        if call.sampling.top_p == 0:  # vLLM refuses it. It means that only the likeliest token is kept.
            body |= {"top_p": 1, "top_k": 1}
        if call.sampling.min_tokens and call.max_tokens:
            body["min_tokens"] = min(call.sampling.min_tokens, call.max_tokens)
        return body

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        body = super()._prompt(call, info)
        for message in body.get("messages", ()):
            if "reasoning_content" in message:  # The chat route takes either name, but /tokenize only this.
                message["reasoning"] = message.pop("reasoning_content")
        if call.messages and call.reasoning_effort:
            body["chat_template_kwargs"] = {"enable_thinking": call.reasoning_effort != "none"}
            if call.reasoning_effort == "none":  # Older releases refuse this value.
                del body["reasoning_effort"]
        if openai_request.is_prefill(call):
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if isinstance(prompt := call.prompt, str) and prompt.startswith(BOS_TOKENS):
            body["add_special_tokens"] = not prompt.startswith(info.control_tokens)
        return openai_request.with_template_kwargs(body, call)

    def _model_entry(self) -> ModelEntry:
        # vLLM's API server goes on listing its model for a while after its engine process has died.
        if self._fetch("/health")[0] == 503:
            raise failures.unreachable(f"{self.config.root} says that it is not healthy")
        if self._is_asleep():
            detail = f"{self.config.root} is asleep: POST to its /wake_up"
            raise EngineError(503, "engine_unavailable", "The model is asleep.", down=True, detail=detail)
        return super()._model_entry()

    def _is_asleep(self) -> bool:
        """Asleep, vLLM passes its health check and takes requests, but answers none."""
        if not self._may_sleep:
            return False
        status, body = self._fetch("/is_sleeping")
        self._may_sleep = not 400 <= status < 500
        return status == 200 and bool(re.search(rb'"is_sleeping":\s*true', body))

    def _constraint_fields(self, constraint: Constraint) -> dict[str, Any]:
        form: dict[str, object]
        schema = constraints.to_schema(constraint)
        if constraint.kind == "choice":
            form = {"choice": msgspec.json.decode(constraint.source)}
        elif constraint.whitespace is None and schema is not None and is_plain(schema):
            form = {"json": schema}
        else:
            # vLLM's regex dialect and its handling of whitespace_pattern vary with the server's flags.
            form = {"grammar": constraints.to_gbnf(constraint, xgrammar=True)}
        return {"structured_outputs": form}

    def _probe_tokenize(self, call: Call, info: EngineInfo) -> _Tokens | None:
        return self._probe_optional(
            _Tokens, "/tokenize", self._prompt(call, info) | {"return_token_strs": True}
        )

    def _parses_tool_calls(self, info: EngineInfo) -> bool:
        """Whether vLLM runs with a tool parser. The huge max_tokens keeps this probe from generating."""
        body = self._prompt(Call((_USER,), toolset=_TOOLS), info) | {"max_tokens": 2**31 - 1}
        return b"tool choice requires" not in self._error_body("/v1/chat/completions", body)

    def _takes_images(self, info: EngineInfo) -> bool:
        body = self._prompt(Call((Message("user", (Image(_PIXEL),)),)), info)
        return not re.search(rb"not a multimodal|At most 0 image", self._error_body("/tokenize", body))

    def _error_body(self, path: str, body: object) -> bytes:
        status, answer = self._fetch(path, body)
        return b"" if status == 200 else answer
