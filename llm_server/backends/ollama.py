"""Ollama's own routes, since its OpenAI ones cannot be told not to truncate a long prompt."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from llm_server.backends import failures, ollama_wire
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import ASSUMED_CONTEXT, RANDOM_SEED, Backend, Events, digest
from llm_server.backends.ollama_schema import safe_schema
from llm_server.backends.openai_reply import packed
from llm_server.backends.openai_request import tool_entry
from llm_server.backends.tasks import ollama_tasks
from llm_server.config import BackendConfig
from llm_server.constraints.limits import Recent
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, Constraint, EngineInfo, Event, Placement, Prompt, Usage
from llm_server.prompt import tools
from llm_server.prompt.tools_reader import read_envelope

_CONTROL_TOKEN_TYPE = 3  # GGUF's type of a control token
_THINK_LEVELS = {"minimal": "low", "low": "low", "medium": "medium"}


class _Version(Struct):
    version: str


class _Model(Struct):
    name: str
    digest: str = ""
    context_length: int = 0


class _Models(Struct):
    models: list[_Model] | None


class _ModelDetails(Struct):
    template: str = ""
    renderer: str = ""
    system: str = ""
    parameters: str = ""
    messages: list[Any] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)
    model_info: dict[str, Any] | None = None


class _Traits(Struct):
    bos: str  # the begin-of-text token, if the engine adds one
    thinks: bool
    stops: tuple[str, ...]


class _Vectors(Struct):
    embeddings: list[list[float]]
    prompt_eval_count: int = 0


class Ollama(Backend):
    kind = "ollama"
    abilities = Abilities(
        same_names("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "repeat_last_n")
        | same_names("presence_penalty", "frequency_penalty")
        | {"repetition_penalty": "repeat_penalty"},
        max_logprobs=20,
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._schemas: Recent[dict[str, Any]] = Recent(lambda schema: len(schema.get("$comment", "")))
        self._traits: dict[str, _Traits] = {}

    def recognises(self) -> bool:
        return bool(
            self._probe_optional(_Version, "/api/version") and self._probe_optional(_Models, "/api/ps")
        )

    def probe(self) -> EngineInfo:
        model = self._installed_model()
        details = self._show(model.name)
        metadata = details.model_info or {}
        pieces = zip(
            *(metadata.get(f"tokenizer.ggml.{key}") or () for key in ("tokens", "token_type")), strict=False
        )
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        reported = trained if self.config.context else self._running_context(model.name, details)
        info = EngineInfo(
            self.kind,
            slots=self._setting("slots", None, 1),
            context=self._setting("context", reported, ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, model.digest),
            model=model.name,
            has_template=bool(details.renderer) or details.template.strip() not in ("", "{{ .Prompt }}"),
            has_tools="tools" in details.capabilities,
            has_images="vision" in details.capabilities,
            embeds="embedding" in details.capabilities,
            tasks=ollama_tasks(details.capabilities),
            stops_at_context=True,
            # Ollama cannot count tokens, so this is an upper bound: one for each byte, and 64 for markup.
            template_tokens=64 + sum(len(str(text).encode()) for text in (details.system, *details.messages)),
            control_tokens=tuple(sorted(piece for piece, kind in pieces if kind == _CONTROL_TOKEN_TYPE)),
        )
        self._traits = {info.fingerprint: _traits(details)}
        return info

    def check(self, info: EngineInfo) -> bool:
        return digest(self.kind, self._installed_model().digest) == info.fingerprint

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        sent = _with_required_call_in_prompt(call)
        options = self.abilities.sampling(call.sampling)
        options |= {"num_ctx": info.context, "num_predict": call.max_tokens or info.context}
        if "seed" in options:
            options["seed"] %= RANDOM_SEED
        body = {"model": info.model, "options": options, "truncate": False, "shift": False}
        if sent.constraint:
            body["format"] = self._schema(sent.constraint)
        if call.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": call.logprobs}
        if not call.messages:
            options["stop"] = call.stop
            body |= {"raw": True, "think": False, "prompt": self._without_double_bos(str(call.prompt), info)}
            return self._stream("/api/generate", body, partial(ollama_wire.read_lines, call))
        if sent.stop:  # `stop` replaces the model's own stop strings, which some need to end a turn.
            options["stop"] = sent.stop + self._cached_traits(info).stops
        body["messages"] = ollama_wire.conversation(sent.messages)
        if sent.toolset and sent.toolset.choice == "auto":
            body["tools"] = [tool_entry(tool) for tool in sent.toolset.tools]
        if call.reasoning_effort == "none":
            body["think"] = False
        elif call.reasoning_effort and self._cached_traits(info).thinks:
            body["think"] = _THINK_LEVELS.get(call.reasoning_effort, "high")
        return self._stream("/api/chat", body, partial(_read_chat, call, sent))

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        body = {"model": info.model, "input": prompt, "truncate": False, "options": {"num_ctx": info.context}}
        answer = self._request(_Vectors, "/api/embed", body, self.config.first_token_seconds)
        return packed(answer.embeddings[0] if answer.embeddings else []), Usage(answer.prompt_eval_count)

    def load(self) -> None:
        name = self._installed_model().name
        options = {"options": {"num_ctx": self.config.context}} if self.config.context else {}
        self._ask_for_nothing(name, self._probe(_ModelDetails, "/api/show", {"model": name}), options)

    def unload(self) -> None:
        body = {"model": self._installed_model().name, "stream": False, "keep_alive": 0}
        self._probe(dict, "/api/generate", body)

    def _ask_for_nothing(self, name: str, details: _ModelDetails, fields: dict[str, Any]) -> None:
        """A request with no input only loads the model."""
        route = "/api/generate" if "completion" in details.capabilities else "/api/embed"
        self._probe(dict, route, {"model": name, "stream": False} | fields, self.config.first_token_seconds)

    def _refusal(self, call: Call) -> GatewayError | None:
        try:
            if constraint := _constraint(call):
                self._schema(constraint)
        except GatewayError as error:
            return error
        if call.toolset and call.toolset.choice != "none" and call.logprobs is not None:
            return unsupported("logprobs", "the model's engine cannot combine it with tools")
        return None

    def _schema(self, constraint: Constraint) -> dict[str, Any]:
        return self._schemas.get(constraint, 4 * len(constraint.source), lambda: safe_schema(constraint))

    def _without_double_bos(self, prompt: str, info: EngineInfo) -> str:
        return (
            prompt.removeprefix(self._cached_traits(info).bos)
            if prompt.startswith(info.control_tokens)
            else prompt
        )

    def _cached_traits(self, info: EngineInfo) -> _Traits:
        if info.fingerprint not in self._traits:
            self._traits = {info.fingerprint: _traits(self._show(info.model))}
        return self._traits[info.fingerprint]

    def _show(self, name: str) -> _ModelDetails:
        return self._probe(
            _ModelDetails, "/api/show", {"model": name, "verbose": True}, self.config.silence_seconds
        )

    def _installed_model(self) -> _Model:
        models, wanted = self._probe(_Models, "/api/tags").models or [], self.config.model.lower()
        found = [
            model for model in models if not wanted or model.name.lower() in (wanted, f"{wanted}:latest")
        ]
        if len(found) != 1:
            names = ", ".join(model.name for model in models[:20]) or "none"
            raise failures.misconfigured(f"{self.config.root}: set `model` to one of its models ({names})")
        return found[0]

    def _running_context(self, name: str, details: _ModelDetails) -> int | None:
        """Ollama picks a context when it loads the model, so the model is loaded to find out."""

        def running() -> int | None:
            models = self._probe(_Models, "/api/ps").models or ()
            return next((model.context_length for model in models if model.name == name), None)

        if not (context := running()):
            self._ask_for_nothing(name, details, {})
        return context or running()


def _traits(details: _ModelDetails) -> _Traits:
    metadata = {
        key.removeprefix("tokenizer.ggml."): value for key, value in (details.model_info or {}).items()
    }
    adds = metadata.get(
        "add_bos_token", metadata.get("model") == "llama" or metadata.get("pre") == "llama-bpe"
    )
    at = metadata.get("bos_token_id", 0)
    bos = "".join((metadata.get("tokens") or [])[at : at + 1]) if adds else ""
    stops = [
        stop.replace("\\n", "\n") for stop in re.findall(r'^stop +"(.+)"$', details.parameters, re.MULTILINE)
    ]
    return _Traits(bos, "thinking" in details.capabilities, tuple(stops))


def _constraint(call: Call) -> Constraint | None:
    required = call.toolset and call.toolset.choice == "required"
    return tools.call_constraint(call.toolset, None) if call.toolset and required else call.constraint


def _with_required_call_in_prompt(call: Call) -> Call:
    """Ollama has no tool_choice, so a required call is described in the prompt and held by a schema."""
    if not call.toolset or call.toolset.choice != "required":
        return call
    messages = tools.with_description(tools.flatten(call.messages), tools.describe_tools(call.toolset))
    return replace(call, messages=tuple(messages), toolset=None, stop=(), constraint=_constraint(call))


def _read_chat(call: Call, sent: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    events = ollama_wire.read_lines(call, stream)
    return read_envelope(events, sent.constraint) if sent.constraint and sent is not call else events
