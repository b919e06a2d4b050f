"""Trackers and the hub."""
