"""OpenAI's transcription of audio."""

from llm_server.api.transcription.routes import blueprint

__all__ = ["blueprint"]
