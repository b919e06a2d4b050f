"""Finds data and reads it, from any format, as a stream of records."""
