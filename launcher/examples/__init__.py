"""The code of the packaged RL examples, written as a user would write it."""
