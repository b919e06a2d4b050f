"""Comments in a chat template that mean something to ftlaunch. Other programs pass over them."""

START = "{# start #}"
"""Becomes the start token, if the tokenizer puts one before plain text."""
TOKEN_BREAK = "{# break #}"
"""Under `data.tokenize=apart`, the text on each side is tokenized on its own."""
