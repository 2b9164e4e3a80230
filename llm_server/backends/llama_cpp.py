"""llama.cpp's llama-server."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from llm_server import constraints
from llm_server.backends import failures, llama_samplers, llama_vocabulary, openai_reply, openai_request
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import (
    ASSUMED_CONTEXT,
    RANDOM_SEED,
    Backend,
    Events,
    SavedState,
    TokenizerInfo,
    Tokenizing,
    Tokens,
    digest,
)
from llm_server.backends.llama_embedding import embed_in_pieces
from llm_server.backends.llama_router import NOT_LOADED, ListedModel, ListedModels
from llm_server.backends.llama_thinking import after_thinking, thinking_tags
from llm_server.backends.llama_tools import safe_parameters
from llm_server.backends.llama_wire import Pieces, Props, RouteResult, read_chat, read_completion
from llm_server.backends.tasks import llama_tasks
from llm_server.config import BackendConfig
from llm_server.errors import EngineError, GatewayError, invalid
from llm_server.generation import (
    Call,
    EngineInfo,
    Ignored,
    Message,
    Placement,
    Prompt,
    Sampling,
    Usage,
)
from llm_server.prompt.counting import contents

# These builds never fill a pinned slot from their RAM cache. One from a source archive says that it is b1.
_BYPASS_RAM_CACHE = range(1000, 9222 + 1)


class LlamaCpp(Backend):
    kind = "llama.cpp"
    abilities = Abilities(
        same_names(*(name for name in Sampling.__struct_fields__ if name != "min_tokens"))
        | {"repetition_penalty": "repeat_penalty"},
        max_logprobs=100,
        token_prompts=True,
        template_kwargs=True,
    )
    keep_alive_after_stream = False  # It closes the connection with no `Connection: close`.

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._model_field = {"model": config.model} if config.model else {}
        self._probing_router = False
        self._probed_marker: str | None = None  # `media_marker` at the last probe
        self._weights_stats: dict[str, object] = {}
        self._control_tokens: dict[str, tuple[str, ...]] = {}
        self._adds_bos: dict[tuple[str, str], bool] = {}
        self.loads_into_pinned_slots: bool | None = False  # None: only a job can find out, in its slot

    def recognises(self) -> bool:
        if self._probe_optional(Props, "/props"):
            return True
        # It lists its models without a key, so with a wrong one it would pass for a generic server.
        listed = self._probe_optional(ListedModels, "/v1/models")
        ours = listed and any(entry.owned_by == "llamacpp" for entry in listed.data)
        return bool(ours) and self._fetch("/props")[0] == 401

    def probe(self) -> EngineInfo:
        entry = self._listed_model()
        if entry.is_unloaded:
            return self._unloaded_info(entry)
        self._probing_router = entry.status is not None
        try:
            return self._probe_loaded(entry)
        except GatewayError as error:
            if self._may_be_evicted(entry, error):
                return self._unloaded_info(entry)
            raise
        finally:
            self._probing_router = False

    def _probe_loaded(self, entry: ListedModel) -> EngineInfo:
        props = self._props()
        info = self._basic_info(props, entry)
        counts = bool(self._probe_tokenize("a", False))
        if counts and info.fingerprint not in self._control_tokens:
            size = (entry.meta or {}).get("n_vocab", 0)
            found = llama_vocabulary.control_tokens(size, self._probe_tokenize, self._probe_detokenize)
            self._control_tokens = {info.fingerprint: found}
        tasks = llama_tasks(self._rejects_with, entry.meta or {}, props.eos_token or "", props.modalities)
        info = msgspec.structs.replace(
            info,
            counts=counts,
            control_tokens=self._control_tokens.get(info.fingerprint, ()),
            template_tokens=self._template_tokens(info),
            thinks_before_grammar=self._template_thinks(),
            # An invalid request tests each route: only one that is switched on complains of the request.
            infills=self._rejects_with("/infill", b"extra_context", input_extra=[{}]),
            tasks=tasks,
            embeds="embedding" in tasks,
            saves_state=not any(props.modalities.values())
            and self._rejects_with("/slots/0?action=none", b"Invalid action"),
        )
        self._probed_marker = props.media_marker
        build = re.match(r"b(\d+)", props.build_info)
        self.loads_into_pinned_slots = False if build and int(build[1]) in _BYPASS_RAM_CACHE else None
        return info

    def check(self, info: EngineInfo) -> bool:
        entry = None
        try:
            entry = self._listed_model()
            if entry.is_unloaded:  # What is known of it holds until it is loaded again.
                self._require_autoload(entry)
                return True
            props = self._props()
        except EngineError as error:
            if error.status == 504:  # These routes never wait for a slot, so the process is frozen.
                raise failures.unreachable(error.detail) from None
            if entry and self._may_be_evicted(entry, error):
                return True
            raise
        now = self._basic_info(props, entry)
        same = (now.fingerprint, now.state_format) == (info.fingerprint, info.state_format)
        return same and self._probed_marker in (None, props.media_marker)

    def count(self, call: Call, info: EngineInfo) -> int:
        if call.infill:  # No route counts it, so a line break stands for each token between its texts.
            return len(self._tokenize("\n".join(contents(call)[0])))
        prompt = self.render(call, info) if call.messages else self._without_double_bos(call.prompt, info)
        return len(prompt) if isinstance(prompt, tuple) else len(self._tokenize(prompt or ""))

    def tokenize(self, call: Call, info: EngineInfo, how: Tokenizing) -> Tokens:
        body = self._model_field | {
            "content": self.render(call, info),
            "add_special": how.add_special or bool(call.messages),
            "parse_special": how.parse_special,
            "with_pieces": how.with_pieces,
        }
        if not how.with_pieces:
            return Tokens(self._request(RouteResult, "/tokenize", body, self.config.silence_seconds).tokens)
        tokens = self._request(Pieces, "/tokenize", body, self.config.silence_seconds).tokens
        return Tokens([each.id for each in tokens], [each.piece for each in tokens])

    def detokenize(self, ids: Sequence[int], info: EngineInfo) -> str:
        body = self._model_field | {"tokens": ids}
        try:
            return self._request(RouteResult, "/detokenize", body, self.config.silence_seconds).content
        except EngineError as error:  # It answers 500 to an id that it does not have.
            size = (self._listed_model().meta or {}).get("n_vocab") if error.status == 502 else None
            if size and max(ids, default=0) >= size:
                raise invalid(f"The model's token ids end at {size - 1}.", "tokens") from None
            raise

    def tokenizer_info(self, info: EngineInfo) -> TokenizerInfo:
        props = self._props()
        return TokenizerInfo(props.bos_token, props.eos_token, None, props.chat_template)

    def render(self, call: Call, info: EngineInfo) -> str | None:
        if not call.messages:
            return super().render(call, info)
        body = self._chat_body(call, info)
        return self._request(RouteResult, "/apply-template", body, self.config.silence_seconds).prompt

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        body = llama_samplers.with_whole_windows(self.abilities.sampling(call.sampling), info.context)
        if llama_samplers.has_grammar(call):
            body = llama_samplers.clamped(body)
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
        if gap := call.infill:
            body |= self._model_field | {"input_prefix": gap.prefix, "input_suffix": gap.suffix}
            body["input_extra"] = [{"filename": name, "text": text} for name, text in gap.files]
            body |= {"prompt": call.prompt, "stop": call.stop}
            return self._stream("/infill", body, partial(read_completion, call))
        if not call.messages:
            body |= self._model_field | {
                "prompt": self._without_double_bos(call.prompt, info),
                "stop": call.stop,
            }
            return self._stream("/completion", body, partial(read_completion, call))
        body |= self._chat_body(call, info) | openai_request.STREAMED
        if call.constraint and info.thinks_before_grammar and not openai_request.is_prefill(call):
            body |= self._thinking_fields(body["grammar"], body.get("chat_template_kwargs", {}))
        if call.stop:
            body["timings_per_token"] = True
        return self._stream("/v1/chat/completions", body, partial(read_chat, call))

    def embed(self, prompt: Prompt, info: EngineInfo, placement: Placement) -> tuple[bytes, Usage]:
        def embed_whole(piece: Prompt) -> tuple[bytes, Usage]:
            body = self._model_field | {"input": piece, "encoding_format": "base64"}  # It takes no id_slot.
            return self._request(
                openai_reply.Embeddings, "/v1/embeddings", body, self.config.first_token_seconds
            ).read()

        return embed_in_pieces(prompt, embed_whole)

    def save_state(self, slot: int, filename: str) -> SavedState:
        answer = self._slot_action(slot, "save", filename)
        return SavedState(answer.n_saved, answer.n_written)

    def restore_state(self, slot: int, filename: str) -> int:
        return self._slot_action(slot, "restore", filename).n_restored

    def erase_slot(self, slot: int) -> None:
        self._slot_action(slot, "erase", "")

    def load(self) -> None:
        if self._listed_model().is_unloaded:
            self._fetch("/models/load", self._model_field)  # It refuses if the model is loading already.
            if self._await_router(("loading",)).is_unloaded:
                raise failures.loading(f"{self.config.root} did not load {self.config.model}")

    def unload(self) -> None:
        if self._listed_model().status:
            self._fetch("/models/unload", self._model_field)
            self._await_router(("loading", "loaded"))

    def _await_router(self, passing: tuple[str, ...]) -> ListedModel:
        deadline = time.monotonic() + self.config.first_token_seconds
        while (entry := self._listed_model()).status and entry.status.value in passing:
            if time.monotonic() > deadline:
                raise failures.timed_out(f"{self.config.root} still has {entry.id} {entry.status.value}")
            time.sleep(0.05)
        return entry

    def _lacking(self, call: Call) -> list[Ignored]:
        return llama_samplers.lacking(call)

    def _chat_body(self, call: Call, info: EngineInfo) -> dict[str, Any]:
        body: dict[str, Any] = self._model_field | openai_request.conversation(
            self._with_accepted_turns(call, info)
        )
        for tool in body.get("tools", ()):
            tool["function"]["parameters"] = safe_parameters(tool["function"]["parameters"])
        if call.toolset and (name := call.toolset.named):
            # The engine treats a named tool_choice as "auto", so offer only that tool and require a call.
            body["tools"] = [tool for tool in body["tools"] if tool["function"]["name"] == name]
            body |= {"tool_choice": "required", "parallel_tool_calls": False}
        begun = openai_request.is_prefill(call) and not call.resumes
        no_room_to_think = begun or (call.constraint and not info.thinks_before_grammar)
        if no_room_to_think or call.reasoning_effort == "none":
            body["chat_template_kwargs"] = {"enable_thinking": False}
        elif effort := call.reasoning_effort:
            body["chat_template_kwargs"] = {"enable_thinking": True, "reasoning_effort": effort}
        return openai_request.with_template_kwargs(body, call)

    def _thinking_fields(self, grammar: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The template is asked each time, since `kwargs` and the engine's flags decide whether it thinks."""
        tags = thinking_tags(partial(self._apply_template, kwargs))
        if not tags or (tags.opening and kwargs.get("enable_thinking") is False):
            return {}
        # This format has the engine take the thinking out of the text, whatever its own flag says.
        return {"grammar": after_thinking(grammar, tags), "reasoning_format": "deepseek"}

    def _template_thinks(self) -> bool:
        try:
            return thinking_tags(partial(self._apply_template, {"enable_thinking": True})) is not None
        except GatewayError as error:  # Older builds refuse to continue a reply that has thought.
            if error.status > 502:
                raise
            return False

    def _apply_template(self, kwargs: dict[str, Any], messages: list[dict[str, Any]]) -> str:
        body = self._model_field | {"messages": messages, "chat_template_kwargs": kwargs}
        return self._request(RouteResult, "/apply-template", body, self.config.silence_seconds).prompt

    def _without_double_bos(self, prompt: Prompt, info: EngineInfo) -> Prompt:
        """The prompt without a begin-of-text token of its own, if the engine adds one."""
        if isinstance(prompt, tuple) or not prompt.startswith(info.control_tokens):
            return prompt
        first = next(filter(prompt.startswith, info.control_tokens))
        key = (info.fingerprint, first)
        if key not in self._adds_bos:
            ids = self._tokenize(first)
            self._adds_bos[key] = len(ids) > 1 and ids[0] == ids[1]
        return prompt.removeprefix(first) if self._adds_bos[key] else prompt

    def _tokenize(self, text: str) -> list[int]:
        body = self._model_field | {"content": text, "add_special": True}
        return self._request(RouteResult, "/tokenize", body, self.config.silence_seconds).tokens

    def _probe_tokenize(self, text: str, parse: bool) -> list[int]:
        answer = self._probe_optional(
            RouteResult, "/tokenize", self._model_field | {"content": text, "parse_special": parse}
        )
        return answer.tokens if answer else []

    def _probe_detokenize(self, ids: list[int]) -> str:
        answer = self._probe_optional(RouteResult, "/detokenize", self._model_field | {"tokens": ids})
        return answer.content if answer else ""

    def _slot_action(self, slot: int, action: str, filename: str) -> RouteResult:
        body = self._model_field | {"filename": filename}
        return self._probe(
            RouteResult, f"/slots/{slot}?action={action}", body, self.config.first_token_seconds
        )

    def _rejects_with(self, path: str, message: bytes, **fields: object) -> bool:
        """Whether a request to `path` with only these fields gets a 400 that contains `message`."""
        status, body = self._fetch_verdict(path, self._model_field | fields)
        return status == 400 and message in body

    def _template_tokens(self, info: EngineInfo) -> int:
        """The template's overhead in tokens, with or without a system message: many add a default one."""
        user = Message.of("user", "a")
        sizes = []
        for messages in ((user,), (Message.of("system", "a"), user)):
            try:
                sizes.append(self.count(Call(messages), info))
            except GatewayError as error:
                if error.status > 502:
                    raise
        return max(sizes, default=64)

    def _fetch(self, path: str, body: object = None, seconds: float = 0) -> tuple[int, bytes]:
        if not self._probing_router:
            return super()._fetch(path, body, seconds)
        if "autoload=" not in path:
            path += f"{'&' if '?' in path else '?'}autoload=false"
        status, answer = super()._fetch(path, body, seconds)
        if status == 400 and NOT_LOADED in answer:
            raise EngineError(502, "engine_error", "The model's engine unloaded the model.")
        return status, answer

    def _props(self) -> Props:
        query = f"?model={quote(self.config.model, safe='')}&autoload=false" if self.config.model else ""
        props = self._probe(Props, f"/props{query}")
        if not props.total_slots:
            raise self._needs_model()
        return props

    def _listed_model(self) -> ListedModel:
        wanted, listed = self.config.model, self._probe_optional(ListedModels, "/v1/models")
        models = listed.data if listed else [ListedModel(wanted)]
        if len(models) > 1 or any(model.status for model in models):
            models = [model for model in models if wanted in (model.id, *(model.aliases or ()))]
        if not models:
            raise self._needs_model()
        return models[0]

    def _needs_model(self) -> EngineError:
        detail = f"{self.config.root} routes to several models: set its `model` to one that it lists"
        return failures.misconfigured(detail)

    def _may_be_evicted(self, entry: ListedModel, error: GatewayError) -> bool:
        """A router goes on listing a model as loaded while it stops it, and fails requests for it."""
        return entry.status is not None and error.code in ("engine_error", "engine_cut_off")

    def _require_autoload(self, entry: ListedModel) -> None:
        asleep = entry.status is not None and entry.status.value == "sleeping"  # Any request wakes it.
        if not self._probe(Props, "/props").models_autoload and not asleep:
            raise failures.loading(f"{self.config.root} has not loaded {entry.id}, and loads none on demand")

    def _unloaded_info(self, entry: ListedModel) -> EngineInfo:
        """What a router's list tells of a model. Once a request has loaded it, `check` asks for a probe."""
        self._require_autoload(entry)
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", entry.flagged_slots, 1),
            context=self._setting("context", entry.flagged_context, ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, entry.id, entry.flags),
            model=entry.id,
            has_template=True,
            has_images=entry.takes_images,
            embeds=bool(entry.flags.keys() & {"--embedding", "--embeddings"}),
            infills=True,  # not known yet, and a refusal would never load it
            tasks=("rerank",) if entry.flags.keys() & {"--rerank", "--reranking"} else (),
            stops_at_context=True,
            template_tokens=64,
        )

    def _basic_info(self, props: Props, entry: ListedModel) -> EngineInfo:
        defaults = props.default_generation_settings
        shape = {key: value for key, value in (entry.meta or {}).items() if key != "n_ctx"}
        name = os.path.basename(props.model_path)
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", props.total_slots, 1),
            context=self._setting("context", defaults.n_ctx, ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, name, shape, props.chat_template, self._weights_file_stat(props)),
            model=entry.id,
            has_template=bool(props.chat_template),
            has_tools=bool(props.chat_template_caps.get("supports_tools")),
            has_images=props.modalities.get("vision", False),
            stops_at_context=True,
            state_format=digest(props.build_info, props.total_slots, defaults.n_ctx),
        )

    def _weights_file_stat(self, props: Props) -> object:
        """The size and time of the weights' file, which tell a fine-tune from a model of the same shape.

        Only for a loopback URL, where every gateway process sees the same file and so gets the same
        fingerprint. Read once for each run of the engine, which keeps the weights that it loaded.
        """
        local = urlsplit(self.config.url).hostname in ("localhost", "127.0.0.1", "::1")
        run = props.media_marker + props.model_path
        if run not in self._weights_stats or not props.media_marker:
            self._weights_stats = {run: None}
            if local and os.path.isabs(props.model_path):
                with suppress(OSError):
                    status = os.stat(props.model_path)
                    self._weights_stats[run] = (status.st_size, status.st_mtime_ns)
        return self._weights_stats[run]
