"""Anthropic's Messages API."""

from llm_server.api.anthropic.routes import blueprint

__all__ = ["blueprint"]
