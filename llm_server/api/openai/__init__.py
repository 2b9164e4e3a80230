"""OpenAI's chat completions, completions, embeddings and models."""

from llm_server.api.openai.routes import blueprint

__all__ = ["blueprint"]
