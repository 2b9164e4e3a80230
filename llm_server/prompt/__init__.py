"""Formats, token counts, trimming and tools. Nothing here does I/O of its own."""
