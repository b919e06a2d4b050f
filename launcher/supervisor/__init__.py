"""Starts workers, watches them, and decides what follows their death."""
