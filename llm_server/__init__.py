"""Share a few self-hosted language models among many people, through the OpenAI API."""
