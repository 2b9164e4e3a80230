"""Copying all that users stored into one file, and back into an empty Redis."""
