"""The fields that chat and raw completions share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from llm_server.api.fields.forms import (
    ANY_OBJECT,
    Schema,
    choice_constraint,
    json_constraint,
    one_constraint,
    text_constraint,
)
from llm_server.api.fields.reading import Preference, Refused
from llm_server.api.fields.sampling import SamplerFields, sampling_of, stops_of, token_limit
from llm_server.errors import missing, unsupported
from llm_server.generation import Constraint, Ignored, Request

Alternatives = Annotated[int, Meta(ge=0, le=20)]

_ONE_PROMPT = "the server builds and trims the prompt itself"
_FORMS = "use a JSON schema, a regex, a list of choices or a grammar"


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", ""] | None = None
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's place for it


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    structural_tag: Any = None


class Options(SamplerFields, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    best_of: int = 1
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    n_predict: int | None = None
    num_predict: int | None = None
    stop: str | list[str | None] = ""
    stop_sequences: str | list[str | None] = ""
    stopping_strings: str | list[str | None] = ""
    user: str | int = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    document_cache: str = ""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None
    grammar_string: str | None = None
    regex: str | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        **SamplerFields.refused,
        "truncate_prompt_tokens": Preference(_ONE_PROMPT),
        "prompt_embeds": Refused("a prompt is text or token ids"),
        "prompt_logprobs": Refused("use 'echo' with 'logprobs' on /v1/completions", ()),
        "structural_tag": Refused(_FORMS),
        "ebnf": Refused("give GBNF in 'grammar'"),
        "grammar_lazy": Refused("a grammar holds from the first token"),
    }

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


def request_of(body: Options, ignored: Sequence[Ignored] = (), **route_fields: Any) -> Request:
    """`route_fields` has the fields of Request that only one of the routes sets."""
    if body.best_of not in (1, body.n):
        ignored = (*ignored, Ignored("best_of", "every choice that is written is returned, so use 'n'"))
    return Request(
        body.model,
        n=body.n,
        max_tokens=token_limit(
            max_completion_tokens=body.max_completion_tokens,
            max_tokens=body.max_tokens,
            max_new_tokens=body.max_new_tokens,
            n_predict=body.n_predict,
            num_predict=body.num_predict,
        ),
        stop=stops_of(body.stop, "stop")
        or stops_of(body.stop_sequences, "stop_sequences")
        or stops_of(body.stopping_strings, "stopping_strings"),
        sampling=sampling_of(body),
        constraint=_constraint_of(body),
        user=body.safety_identifier or str(body.user),
        prompt_cache_key=body.prompt_cache_key,
        document_cache=body.document_cache,
        ignored=(*body.ignored, *ignored),
        **route_fields,
    )


def _constraint_of(body: Options) -> Constraint | None:
    outputs = body.structured_outputs or StructuredOutputs()
    if outputs.structural_tag:
        raise unsupported("structured_outputs.structural_tag", _FORMS)
    space = outputs.whitespace_pattern or body.guided_whitespace_pattern
    if outputs.disable_any_whitespace:
        space = ""
    return one_constraint(
        {
            "response_format": json_constraint(_schema_of(body.response_format), space),
            "structured_outputs.json": json_constraint(outputs.json, space),
            "structured_outputs.json_object": json_constraint(
                ANY_OBJECT if outputs.json_object else None, space
            ),
            "structured_outputs.regex": text_constraint("regex", outputs.regex),
            "structured_outputs.choice": choice_constraint(outputs.choice),
            "structured_outputs.grammar": text_constraint("grammar", outputs.grammar),
            "guided_json": json_constraint(body.guided_json, space),
            "guided_regex": text_constraint("regex", body.guided_regex),
            "guided_choice": choice_constraint(body.guided_choice),
            "guided_grammar": text_constraint("grammar", body.guided_grammar),
            "json_schema": json_constraint(body.json_schema, space),
            "grammar": text_constraint("grammar", body.grammar),
            "grammar_string": text_constraint("grammar", body.grammar_string),
            "regex": text_constraint("regex", body.regex),
        }
    )


def _schema_of(form: ResponseFormat | None) -> Schema | None:
    if form is None or form.type == "text":
        return None
    schema = form.json_schema.schema if form.json_schema else None
    if schema is None:
        schema = form.schema
    if schema is None and form.type == "json_schema":
        raise missing("response_format.json_schema.schema")
    return schema or (ANY_OBJECT if form.type else None)
