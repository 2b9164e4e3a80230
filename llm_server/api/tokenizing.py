"""A model's tokenizer, in llama-server's shapes and vLLM's. The engine answers at once, without a slot."""

from typing import Annotated

from flask import Blueprint, Response, request
from msgspec import Meta, Raw

from llm_server.accounts.callers import Caller
from llm_server.api.body import json_response
from llm_server.api.context import RequestContext, current
from llm_server.api.counting import MAX_COUNTED_TOKENS
from llm_server.api.fields.reading import Fields, read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.backends.contract import Tokenizing
from llm_server.errors import invalid, unsupported
from llm_server.generation import Call, Work
from llm_server.pipeline.catalog import Model
from llm_server.pipeline.documents import infos_for
from llm_server.pipeline.resolving import check_messages
from llm_server.prompt.prepare import whole_call
from llm_server.prompt.target import target_of
from llm_server.sampling import NonNegativeInt
from llm_server.scheduler.failures import NO_BACKEND

blueprint = Blueprint("tokenizing", __name__)


class TokenizeBody(Fields, kw_only=True):
    model: str = ""
    # llama-server's
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM's
    prompt: str = ""
    messages: Raw = Raw()  # read as a chat's body is, with its tools and settings
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    bulk = ("content", "prompt", "messages")


class DetokenizeBody(Fields, kw_only=True):
    model: str = ""
    tokens: Annotated[tuple[NonNegativeInt, ...], Meta(max_length=MAX_COUNTED_TOKENS)] = ()


@blueprint.post("/tokenize")
def tokenize() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    data = ctx.body(Raw)
    body = read(data, TokenizeBody)
    given = [name for name in TokenizeBody.bulk if getattr(body, name)]
    if len(given) > 1:
        raise invalid(f"'{given[0]}' and '{given[1]}' both have a text. Give only one.", given[1])
    if body.messages:
        model, call = _conversation(ctx, caller, read(data, ChatBody))
    else:
        model, call = _model(ctx, caller, body.model), Call(prompt=body.content or body.prompt)
    if (size := ctx.pipeline.tokenizer.estimate_call(call)) > MAX_COUNTED_TOKENS:
        raise invalid(f"The text has about {size} tokens, and the limit is {MAX_COUNTED_TOKENS}.", given[0])
    add_special = body.add_special_tokens
    if add_special is None:  # each engine has its own default
        add_special = body.add_special or bool(body.prompt or body.messages)
    how = Tokenizing(add_special, body.parse_special, body.with_pieces or body.return_token_strs)
    tokens = model.ask(call, lambda engine: engine.backend.tokenize(call, engine.info, how))
    pairs = zip(tokens.ids, tokens.pieces, strict=False)
    return json_response(
        {
            "tokens": [{"id": id, "piece": piece} for id, piece in pairs] if body.with_pieces else tokens.ids,
            "count": len(tokens.ids),
            "max_model_len": target_of(model.config, model.infos).context,
            "token_strs": list(map(_as_text, tokens.pieces)) if body.return_token_strs else None,
        }
    )


@blueprint.post("/detokenize")
def detokenize() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    body = read(ctx.body(Raw), DetokenizeBody)
    model = _model(ctx, caller, body.model)
    text = model.ask(Call(), lambda engine: engine.backend.detokenize(body.tokens, engine.info))
    return json_response({"content": text, "prompt": text})  # llama-server's name for it, and vLLM's


@blueprint.get("/tokenizer_info")
def tokenizer_info() -> Response:
    ctx = current()
    model = _model(ctx, ctx.authenticate(), request.args.get("model", ""))
    return json_response(model.ask(Call(), lambda engine: engine.backend.tokenizer_info(engine.info)))


def _model(ctx: RequestContext, caller: Caller, asked: str) -> Model:
    """Never one of its fallbacks, whose token ids mean other words."""
    catalog = ctx.pipeline.catalog
    return _with_tokenizer(
        ctx.pipeline.loaded_model(catalog.resolve(catalog.split(asked)[0], caller.account), caller)
    )


def _conversation(ctx: RequestContext, caller: Caller, body: ChatBody) -> tuple[Model, Call]:
    """The prompt that this chat would get, before any trimming."""
    config = ctx.pipeline.config
    check_messages(len(body.messages), config.limits)
    resolved = ctx.pipeline.resolve(chat_request(body, caller.account.name), caller)
    if resolved.is_fallback:
        raise NO_BACKEND.error()
    model = _with_tokenizer(ctx.pipeline.loaded_model(resolved.model.name, caller))
    if model.config.system_prompt:
        why = "the tokens would spell out the operator's system prompt; /v1/messages/count_tokens counts them"
        raise unsupported("messages", why)
    call = whole_call(resolved.request, model.config, config.cache, infos_for(resolved.request, model))
    model.unfit_for(Work((call,)))  # raises the refusal that running the request would give
    return model, call


def _with_tokenizer(model: Model) -> Model:
    if not model.counters:
        raise unsupported("model", "its engine has no route for tokenizing")
    return model


def _as_text(piece: str | list[int]) -> str:
    return piece if isinstance(piece, str) else bytes(piece).decode(errors="replace")
