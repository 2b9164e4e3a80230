"""The routes that a batch can be for, each as the same translation that its HTTP route makes."""

from collections.abc import Callable

from msgspec import Raw, structs

from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.api.openai.chat_reply import chat_reply
from llm_server.api.openai.completions import CompletionBody, completion_reply, completion_request
from llm_server.api.openai.embeddings import EmbeddingBody, embedding_reply, embedding_request
from llm_server.api.responses.request import ResponseBody
from llm_server.api.responses.turn import Turn
from llm_server.generation import Request
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply
from llm_server.store.callers import Caller

Translation = tuple[Request, Callable[[Reply], object]]


def _chat(raw: Raw, pipeline: Pipeline, caller: Caller) -> Translation:
    return chat_request(read(raw, ChatBody)), lambda reply: chat_reply(reply.collect(), reply.model)


def _completion(raw: Raw, pipeline: Pipeline, caller: Caller) -> Translation:
    body = read(raw, CompletionBody)
    return completion_request(body), lambda reply: completion_reply(reply.collect(), reply.model, body)


def _embedding(raw: Raw, pipeline: Pipeline, caller: Caller) -> Translation:
    body = read(raw, EmbeddingBody)
    return embedding_request(body), lambda reply: embedding_reply(reply.collect(), reply.model, body)


def _response(raw: Raw, pipeline: Pipeline, caller: Caller) -> Translation:
    body = read(raw, ResponseBody)
    # Stored by default, one large batch would push all of the account's other responses out.
    turn = Turn(pipeline, caller, structs.replace(body, store=bool(body.store), background=False))
    return turn.request, turn.answer


ENDPOINTS = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completion,
    "/v1/embeddings": _embedding,
    "/v1/responses": _response,
}
