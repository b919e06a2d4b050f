"""`generate` and `serve`: a run's model in a terminal, and behind OpenAI's API."""
