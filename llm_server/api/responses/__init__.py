"""OpenAI's Responses API."""

from llm_server.api.responses.routes import blueprint

__all__ = ["blueprint"]
