"""What `llm-server serve` runs for the user: Redis, llama-server, their downloads and their supervision."""
