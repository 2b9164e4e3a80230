"""The bodies of Ollama's chat, generate and embed routes, as requests."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw

from llm_server.api.fields.content import ContentReader
from llm_server.api.fields.forms import ANY_OBJECT, Schema, json_constraint, one_constraint
from llm_server.api.fields.reading import Fields, Preference, Refused, read
from llm_server.api.fields.sampling import SamplerFields, sampling_of, stops_of, token_limit
from llm_server.api.ollama.messages import OllamaMessage, conversation_of, images_of
from llm_server.api.openai.chat_tools import ChatTool, chat_toolset, tools_left_out
from llm_server.api.openai.options import Alternatives
from llm_server.api.openai.prompts import prompts_of
from llm_server.errors import invalid, unsupported
from llm_server.generation import Ignored, Infill, Message, Request
from llm_server.prompt.turns import joined

_LOADING = Preference("how a model is loaded is for the operator to set")
_LOAD_OPTIONS = (
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock"),
)
_NO_LIMIT = (0, -2)  # values of num_predict that Ollama reads as it does -1


class ModelOptions(SamplerFields, kw_only=True):
    num_predict: int | None = None
    stop: str | list[str | None] = ""

    refused: ClassVar[Mapping[str, Refused]] = {
        **SamplerFields.refused,
        **dict.fromkeys(_LOAD_OPTIONS, _LOADING),
        "num_keep": Preference("the server trims the prompt itself"),
        "penalize_newline": Preference("this server has no such sampler", (True,)),
    }


class ModelFields(Fields, kw_only=True):
    model: str = ""
    options: Raw = Raw(b"{}")
    keep_alive: float | str | None = None

    def read_options(self) -> ModelOptions:
        options = read(self.options, ModelOptions, "options")
        keep_alive = () if self.keep_alive is None else (Ignored("keep_alive", _LOADING.why),)
        options.ignored = (*self.ignored, *keep_alive, *options.ignored)
        return options


class ReplyFields(ModelFields, kw_only=True):
    stream: bool = True
    format: Schema | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    truncate: bool = True

    refused: ClassVar[Mapping[str, Refused]] = {
        "shift": Preference("a reply ends when the context is full"),
    }


class ChatBody(ReplyFields, kw_only=True):
    messages: tuple[OllamaMessage, ...] = ()
    tools: tuple[ChatTool, ...] = ()

    bulk = ("messages",)


class GenerateBody(ReplyFields, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: tuple[str, ...] = ()
    raw: bool = False

    bulk = ("prompt", "suffix", "system", "images")

    refused: ClassVar[Mapping[str, Refused]] = {
        **ReplyFields.refused,
        "template": Preference(
            "the chat template is the operator's; to write the prompt yourself, use 'raw'"
        ),
        "context": Preference("send the earlier turns to /api/chat"),
        **dict.fromkeys(("width", "height", "steps"), Refused("the models here write only text")),
    }


class EmbedBody(ModelFields, kw_only=True):
    input: str | tuple[str, ...] = ()
    prompt: str = ""  # the input of the older route, /api/embeddings
    dimensions: Annotated[int, Meta(ge=0)] = 0

    bulk = ("input", "prompt")

    refused: ClassVar[Mapping[str, Refused]] = {
        "truncate": Preference("an input that is too long is refused, never cut")
    }


def chat_request(body: ChatBody, account: str) -> Request:
    messages = conversation_of(body.messages, ContentReader(account))
    return _request_of(
        body,
        tools_left_out(body.tools),
        messages=messages,
        toolset=chat_toolset(body.tools, (), "auto", parallel=True),
    )


def generate_request(body: GenerateBody) -> Request:
    if not (body.raw or body.suffix):
        system = (Message.of("system", body.system),) if body.system else ()
        user = Message("user", joined([*images_of(body.images), body.prompt]))
        return _request_of(body, messages=(*system, user))
    for param in ("system", "images"):
        if getattr(body, param):
            raise unsupported(param, "a raw prompt, or one with a suffix, has no place for it")
    if body.suffix:
        return _request_of(body, prompts=("",), infill=Infill(body.prompt, body.suffix))
    return _request_of(body, prompts=(body.prompt,))


def embed_request(body: EmbedBody) -> Request:
    prompts = prompts_of(body.input or body.prompt, "input")
    return Request(body.model, prompts=prompts, task="embed", ignored=body.read_options().ignored)


def _request_of(body: ReplyFields, ignored: Sequence[Ignored] = (), **route_fields: Any) -> Request:
    options = body.read_options()
    if isinstance(body.format, str) and body.format != "json" and not body.format.lstrip().startswith("{"):
        raise invalid("'format' must be \"json\" or a JSON schema.", "format")
    schema = ANY_OBJECT if body.format == "json" else body.format
    limit = None if options.num_predict in _NO_LIMIT else options.num_predict
    return Request(
        body.model,
        max_tokens=token_limit(**{"options.num_predict": limit}),
        stop=stops_of(options.stop, "options.stop"),
        sampling=sampling_of(options),
        logprobs=body.top_logprobs if body.logprobs else None,
        constraint=one_constraint({"format": json_constraint(schema)}),
        reasoning_effort=_effort(body.think),
        keep_all=not body.truncate,
        ignored=(*options.ignored, *ignored),
        **route_fields,
    )


def _effort(think: bool | str | None) -> str:
    if isinstance(think, bool):
        return "medium" if think else "none"
    return think or ""
