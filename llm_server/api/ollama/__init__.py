"""Ollama's API."""

from llm_server.api.ollama.routes import blueprint

__all__ = ["blueprint"]
