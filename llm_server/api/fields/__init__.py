"""Translation of the request fields that several dialects have."""
