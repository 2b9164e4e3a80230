"""All that touches Redis, one noun a module."""
