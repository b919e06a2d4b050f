"""GRPO's rewards, built-in and users' own."""
