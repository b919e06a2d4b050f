"""Generates tokens, for GRPO and for every command that answers prompts."""
