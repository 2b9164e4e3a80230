"""vLLM's OpenAI-compatible server."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import BEGIN_OF_TEXT
from llm_server.backends.openai import Listed, Listing, OpenAI
from llm_server.errors import GatewayError
from llm_server.generation import Call, Constraint, EngineInfo, Image, Message, Placement, Tool, Toolset

_MARKER = re.compile(r"<\S{1,60}>|\[/?[A-Z_]{2,60}\]")
_BYTE = re.compile(r"<0x\w\w>")
_PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
_USER = Message.of("user", "a")
_TOOLS = Toolset((Tool("a"),))


class _Tokens(Struct):
    count: int
    token_strs: list[str] | None = None


class _Ids(Struct):
    tokens: list[int]


class _Prompt(Struct):
    prompt: str


class Vllm(OpenAI):
    kind = "vllm"
    abilities = Abilities(
        dict(OpenAI.abilities.samplers)
        | same_names("top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens"),
        max_logprobs=20,
        token_prompts=True,
    )
    assumed_slots = 16  # It batches hundreds, but what waits inside it is out of the fair order.
    mute_when_busy = False

    def recognises(self) -> bool:
        listing = self._glance(Listing, "/v1/models")
        return bool(listing and any(entry.owned_by == "vllm" for entry in listing.data))

    def probe(self) -> EngineInfo:
        info = super().probe()
        if not self._read(Call(prompt="a"), info):  # Behind a proxy that passes only /v1.
            return info
        short = self._read(Call((_USER,)), info)
        long = self._read(Call((Message.of("system", "a"), _USER, Message.of("assistant", "a"), _USER)), info)
        with_tools = self._read(Call((_USER,), toolset=_TOOLS), info)
        pieces = {piece for each in (short, long, with_tools) if each for piece in each.token_strs or ()}
        return msgspec.structs.replace(
            info,
            has_template=bool(short),
            has_tools=bool(
                short and with_tools and with_tools.count > short.count and self._parses_calls(info)
            ),
            has_images=bool(short) and self._takes_images(info),
            embeds=self._exchange("/v1/embeddings", {"model": info.model, "input": "a"})[0] == 200,
            counts=True,
            template_tokens=max((each.count for each in (short, long) if each), default=2),
            control_tokens=tuple(
                sorted(p for p in pieces if _MARKER.fullmatch(p) and not _BYTE.fullmatch(p))
            ),
        )

    def count(self, call: Call, info: EngineInfo) -> int:
        if isinstance(call.prompt, tuple):
            return len(call.prompt)
        return self._ask(_Tokens, "/tokenize", self._prompt(call, info), self.config.silence_seconds).count

    def render(self, call: Call, info: EngineInfo) -> str | None:
        if not call.messages or not info.counts:
            return super().render(call, info)
        seconds = self.config.silence_seconds
        ids = self._ask(_Ids, "/tokenize", self._prompt(call, info), seconds).tokens
        return self._ask(_Prompt, "/detokenize", {"model": info.model, "tokens": ids}, seconds).prompt

    def _refusal(self, call: Call) -> GatewayError | None:
        return None  # It takes every kind of constraint, on both routes.

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        body = super()._prompt(call, info)
        if call.messages and call.reasoning_effort:
            body["chat_template_kwargs"] = {"enable_thinking": call.reasoning_effort != "none"}
            if call.reasoning_effort == "none":  # Older releases refuse this value.
                del body["reasoning_effort"]
        if openai_request.is_prefill(call):
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if isinstance(prompt := call.prompt, str) and prompt.startswith(BEGIN_OF_TEXT):
            body["add_special_tokens"] = not prompt.startswith(info.control_tokens)
        return body

    def _listed(self) -> Listed:
        # The web process goes on listing its model for a while after the engine behind it has died.
        if self._exchange("/health")[0] == 503:
            raise failures.unreachable(f"{self.config.root} says that it is not healthy")
        return super()._listed()

    def _room(self, call: Call, info: EngineInfo) -> int | None:
        return None  # An explicit null means the rest of the context.

    def _placed(self, placement: Placement) -> dict[str, Any]:
        return {"cache_salt": placement.salt} if placement.salt else {}

    def _constrained(self, constraint: Constraint) -> dict[str, Any]:
        form: dict[str, object]
        if constraint.kind == "choice":
            form = {"choice": msgspec.json.decode(constraint.source)}
        elif constraint.kind == "json" and constraint.whitespace is None:
            form = {"json": constraints.to_schema(constraint)}
        else:
            # Its regex dialect and its handling of whitespace_pattern vary with the server's flags.
            form = {"grammar": constraints.to_gbnf(constraint)}
        return {"structured_outputs": form}

    def _read(self, call: Call, info: EngineInfo) -> _Tokens | None:
        return self._glance(_Tokens, "/tokenize", self._prompt(call, info) | {"return_token_strs": True})

    def _parses_calls(self, info: EngineInfo) -> bool:
        """It needs flags for that. The token limit makes sure that this request is refused either way."""
        body = self._prompt(Call((_USER,), toolset=_TOOLS), info) | {"max_tokens": 2**31 - 1}
        return b"tool choice requires" not in self._refused("/v1/chat/completions", body)

    def _takes_images(self, info: EngineInfo) -> bool:
        body = self._prompt(Call((Message("user", (Image(_PIXEL),)),)), info)
        return not re.search(rb"not a multimodal|At most 0 image", self._refused("/tokenize", body))

    def _refused(self, path: str, body: object) -> bytes:
        status, answer = self._exchange(path, body)
        return b"" if status == 200 else answer
