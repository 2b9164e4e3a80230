"""The endpoints that a batch can call. Each uses the same translation as its HTTP route."""

from collections.abc import Callable

from msgspec import Raw, structs

from llm_server.accounts.callers import Caller
from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.api.openai.chat_reply import chat_reply
from llm_server.api.openai.completions import CompletionBody, completion_reply, completion_request
from llm_server.api.openai.embeddings import EmbeddingBody, embedding_reply, embedding_request
from llm_server.api.responses.request import ResponseBody
from llm_server.api.responses.turn import ResponseTurn
from llm_server.generation import Request
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.reply import Reply
from llm_server.pipeline.resolving import check_messages

Translation = tuple[Request, Callable[[Reply], object]]


def _chat(raw: Raw, pipeline: Pipeline, caller: Caller, request_id: str) -> Translation:
    body = read(raw, ChatBody)
    check_messages(len(body.messages), pipeline.config.limits)
    request = chat_request(body, caller.account.name)
    return request, lambda reply: chat_reply(reply.collect(), reply.model, request_id, body.legacy)


def _completion(raw: Raw, pipeline: Pipeline, caller: Caller, request_id: str) -> Translation:
    body = read(raw, CompletionBody)
    return completion_request(body), lambda reply: completion_reply(
        reply.collect(), reply.model, request_id, body
    )


def _embedding(raw: Raw, pipeline: Pipeline, caller: Caller, request_id: str) -> Translation:
    body = read(raw, EmbeddingBody)
    return embedding_request(body), lambda reply: embedding_reply(reply.collect(), reply.model, body)


def _response(raw: Raw, pipeline: Pipeline, caller: Caller, request_id: str) -> Translation:
    body = read(raw, ResponseBody)
    # `store` defaults to false here: one large batch would evict all of the account's other responses.
    turn = ResponseTurn(
        pipeline, caller, structs.replace(body, store=bool(body.store), background=False), request_id
    )
    return turn.request, turn.answer


ENDPOINTS = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completion,
    "/v1/embeddings": _embedding,
    "/v1/responses": _response,
}
