"""Loads a trained run for the commands that use it."""
