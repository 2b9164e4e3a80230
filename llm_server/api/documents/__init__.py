"""Document caches: documents that are loaded once, and then asked about."""

from llm_server.api.documents.routes import blueprint

__all__ = ["blueprint"]
