"""`data.tokenize`: tokenizing pieces of text as other tools do, with special-token text read as those tokens."""

from collections.abc import Callable
from itertools import accumulate, chain, pairwise
from os.path import commonprefix

from ftlaunch.data.chat.template import BREAK
from ftlaunch.data.chat.turns import Piece

Tokenize = Callable[[list[str]], list[list[int]]]
Tokens = list[list[int]]
"""The tokens of each piece of a sequence."""


def encode_apart(tokenize: Tokenize, sequences: list[list[Piece]]) -> list[Tokens]:
    """Tokenizes each piece as a text of its own, and so each side of a `BREAK`."""
    texts = list({part: None for pieces in sequences for piece in pieces for part in piece.text.split(BREAK)})
    known = dict(zip(texts, tokenize(texts), strict=True))
    return [
        [[token for part in piece.text.split(BREAK) for token in known[part]] for piece in pieces]
        for pieces in sequences
    ]


def encode_whole(tokenize: Tokenize, sequences: list[list[Piece]]) -> list[Tokens]:
    """Tokenizes each sequence as one text. A token that reaches over the end of a piece belongs to the next."""
    joined = [[Piece("".join(piece.text for piece in pieces), False)] for pieces in sequences]
    results = []
    for pieces, apart, (whole,) in zip(
        sequences, encode_apart(tokenize, sequences), encode_apart(tokenize, joined), strict=True
    ):
        if list(chain(*apart)) == whole:
            results.append(apart)
            continue
        beginnings = [Piece(text, False) for text in accumulate(piece.text for piece in pieces[:-1])]
        (encoded,) = encode_apart(tokenize, [beginnings])
        ends = accumulate((len(commonprefix([ids, whole])) for ids in encoded), max)  # noqa: RUF071 - not paths
        results.append([whole[start:end] for start, end in pairwise([0, *ends, len(whole)])])
    return results


def with_one_prompt(pair: list[Tokens]) -> list[Tokens]:
    """Returns the sequences of a prompt and an answer each, with only what all of them share as the prompt."""
    shared = min(len(prompt) for prompt, _ in pair)
    return [[prompt[:shared], prompt[shared:] + answer] for prompt, answer in pair]
