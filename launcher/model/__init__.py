"""A model's files, shape and weights."""
