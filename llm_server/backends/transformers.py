"""`transformers serve`. It speaks OpenAI's API, but takes many of its fields only to ignore them."""

from contextlib import closing
from typing import Any

from msgspec import Struct, structs

from llm_server.backends.abilities import CONTINUE, Abilities, same_names
from llm_server.backends.contract import Events, with_stop_strings
from llm_server.backends.openai import OpenAI
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, Done, EngineInfo, Ignored, Placement, Usage

_IGNORED = "the model's engine would ignore it"


class _Routes(Struct):
    paths: dict[str, Any]


class Transformers(OpenAI):
    kind = "transformers"
    # Not frequency_penalty, which it applies as a repetition penalty, nor logit_bias, which only chats get.
    abilities = Abilities(same_names("temperature", "top_p", "seed"), template_kwargs=True)

    def recognises(self) -> bool:
        routes = self._probe_optional(_Routes, "/openapi.json")
        return bool(routes and routes.paths.keys() >= {"/load_model", "/reset", "/v1/chat/completions"})

    def probe(self) -> EngineInfo:
        return structs.replace(super().probe(), embeds=False)

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        events = super().generate(call, info, placement)
        return _without_stop_string(events, call) if call.stop else events

    def _refusal(self, call: Call) -> GatewayError | None:
        if call.constraint:
            kind = call.constraint.kind
            return unsupported("response_format" if kind == "json" else "structured_outputs", _IGNORED)
        if call.toolset and call.toolset.choice == "required":
            return unsupported("tool_choice", _IGNORED)
        return (
            unsupported(CONTINUE, "the model's engine always begins a new reply") if call.continues else None
        )

    def _lacking(self, call: Call) -> list[Ignored]:
        return [Ignored("reasoning_effort", _IGNORED)] if call.reasoning_effort else []

    def _prompt(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        if call.toolset and call.toolset.choice == "none":
            call = structs.replace(call, toolset=None)
        return super()._prompt(call, info)


def _without_stop_string(events: Events, call: Call) -> Events:
    """The engine leaves the stop string in the reply, as its last text. Its usage follows at once."""

    def usage() -> Usage:
        return next(event.usage for event in events if type(event) is Done)

    with closing(events):
        yield from with_stop_strings(events, call.stop, usage)
