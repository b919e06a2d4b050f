"""Plumbing that knows nothing about training: files, JSON, the terminal and the operating system."""
