"""Turns pieces of text into tokens, without letting a token span two pieces."""

import re
from collections.abc import Iterable
from typing import Any

from ftlaunch.data.chat.template import any_of
from ftlaunch.data.chat.turns import Piece

BREAK = "\ufdd0"
"""A noncharacter put inside special-token text. Text is split there, so that the special token cannot form."""
_MEANT_AS_TOKENS = re.compile(r"</?(think|tool_call|tool_response)>|<extra_id_\d+>")


class PieceTokenizer:
    def __init__(self, tokenizer: Any, own_tokens: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} - set(own_tokens)
        self.special = any_of(
            token for token in special if len(token.strip()) > 1 and not _MEANT_AS_TOKENS.match(token)
        )
        self._added = {token.content for token in added}
        self._added_lengths = sorted({len(token) for token in self._added}, reverse=True)
        self._contexts: dict[str, list[int]] = {}
        # What the tokenizer puts around any text: a start token, or T5's end token.
        bare, wrapped = self._batch(["a"])[0], list(tokenizer.encode("a"))
        at = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)
        self.before: list[int] = wrapped[:at]
        self.after: list[int] = wrapped[at + len(bare) :]

    def escape_special_tokens(self, value: Any) -> Any:
        """`value` with the special-token text in its strings marked to stay text."""
        if isinstance(value, str):
            return self.special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {key: self.escape_special_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_special_tokens(item) for item in value]
        return value

    def encode(self, sequences: list[list[Piece]]) -> list[list[list[int]]]:
        """The tokens of each piece of each sequence.

        A prompt's tokens are then the ones that inference sends, whatever the answer starts with. Each later piece
        is encoded behind the end of the one before, or SentencePiece would start it with a space.
        """
        results: list[list[list[int]]] = [[[] for _ in pieces] for pieces in sequences]
        jobs: list[tuple[list[int], str, str]] = []
        for pieces, result in zip(sequences, results, strict=True):
            previous = ""
            for piece, ids in zip(pieces, result, strict=True):
                for text in filter(None, piece.text.split(BREAK)):
                    jobs.append((ids, self._ending(previous), text))
                    previous = text
        encoded = self._batch([context + text for _, context, text in jobs])
        for (ids, context, text), found in zip(jobs, encoded, strict=True):
            rest = self._behind(context, found)
            ids += rest if rest is not None else self._apart(text)
        return results

    def _ending(self, text: str) -> str:
        return next((text[-size:] for size in self._added_lengths if text[-size:] in self._added), text[-1:])

    def _behind(self, context: str, ids: list[int]) -> list[int] | None:
        """`ids` without their context's; None where a token spans both."""
        if context not in self._contexts:
            self._contexts[context] = self._batch([context])[0]
        known = self._contexts[context]
        return ids[len(known) :] if ids[: len(known)] == known else None

    def _apart(self, text: str) -> list[int]:
        for context in ("\n", "0"):
            if (ids := self._behind(context, self._batch([context + text])[0])) is not None:
                return ids
        return self._batch([text])[0]

    def _batch(self, texts: list[str]) -> list[list[int]]:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        backend.no_truncation()
        backend.no_padding()
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
