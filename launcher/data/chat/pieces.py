"""Turns pieces of text into tokens, without letting a token span two pieces."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ftlaunch.data.chat.plain_tokens import encode_apart, encode_whole
from ftlaunch.data.chat.template import BREAK, any_of, shared_length
from ftlaunch.data.chat.turns import Piece

_MEANT_AS_TOKENS = re.compile(r"</?(think|tool_call|tool_response)>|<extra_id_\d+>")
_THOUGHT_NAME = re.compile("think|thought", re.IGNORECASE)
_END_NAME = re.compile(r"</s>|\W*(eos|eot(_id)?|(im_)?end(.?of.?(text|turn|sentence))?)\W*", re.IGNORECASE)
_LAYOUT = {"\n": "line breaks", "\t": "tabs"}


class _Frame(NamedTuple):
    head: str
    head_ids: list[int]
    tail: str
    tail_ids: list[int]


class PieceTokenizer:
    def __init__(self, tokenizer: Any, own_tokens: Iterable[str], stops: Collection[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} - set(own_tokens)
        special = {token for token in special if not _MEANT_AS_TOKENS.match(token)} | set(stops)
        self.special = any_of(token for token in special if len(token.strip()) > 1)
        self.special_in_answers = any_of(
            each for each in special if len(each.strip()) > 1 and not _THOUGHT_NAME.search(each)
        )
        """The same without the marks for reasoning, which an answer means as tokens."""
        self._ends = tuple({*stops, *(each for each in special if _END_NAME.fullmatch(each))} - {""})
        self._writable: set[str] = {" ", BREAK}
        self._unwritable: set[str] = set()
        self._added = {token.content for token in added}
        self._added_lengths = sorted({len(token) for token in self._added}, reverse=True)
        self._prefixes = {token for token, following in pairwise(sorted(self._added)) if following.startswith(token)}
        self._last_characters = {token[-1:] for token in self._added}
        self._contexts: dict[str, list[int]] = {}
        # What the tokenizer puts around any text: a start token, or T5's end token.
        bare = self._batch(["a"])[0]
        wrapped = list(tokenizer.encode("a"))
        at = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)
        self.before: list[int] = wrapped[:at]
        self.after: list[int] = wrapped[at + len(bare) :]

    def escape_special_tokens(self, value: Any, in_answer: bool = False) -> Any:
        """`value` with the special-token text in its strings marked to stay text."""
        if isinstance(value, str):
            special = self.special_in_answers if in_answer else self.special
            return special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return dict(self.escape_special_tokens([[*pair] for pair in value.items()], in_answer))
        if isinstance(value, list):
            return [self.escape_special_tokens(item, in_answer) for item in value]
        return value

    def without_end_token(self, answer: str) -> str:
        """An answer without the end tokens that were appended to it. One that stands as a word is its text."""
        text = answer.rstrip()
        while token := next(filter(text.endswith, self._ends), None) if text.endswith(self._ends) else None:
            text = text.removesuffix(token)
            if not text.strip() or (text[-1] == " " and text.rstrip()[-1] not in ".!?"):
                break
            answer = text = text.rstrip()
        return answer

    def unwritable(self, text: str) -> list[str]:
        """Names what the tokenizer drops from `text` or changes in it, except by its unknown token."""
        if self._writable.issuperset(text) and "\n  " not in text:
            return []
        wanted = {*text, *(["\n  "] if "\n  " in text else [])} - self._writable
        for each in wanted - self._unwritable:
            ids = self._batch([f"a{each}b"])[0]
            written = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            is_kept = each in written or unicodedata.normalize("NFC", f"a{each}b") in written
            is_other_space = len(each) == 1 and each.isspace() and each not in _LAYOUT
            is_unknown = not each.isspace() and self.tokenizer.unk_token_id in ids
            (self._writable if is_kept or is_other_space or is_unknown else self._unwritable).add(each)
        return [_LAYOUT.get(each, repr(each) if len(each) == 1 else "indentation") for each in wanted - self._writable]

    def encode(self, sequences: list[list[Piece]], way: str | None = None) -> list[list[list[int]]]:
        """Returns the tokens of each piece of each sequence. `way` is a value of `data.tokenize`.

        Without one, a prompt's tokens are those that inference sends, whatever the answer starts with. Each later
        piece is encoded behind the end of the one before, or SentencePiece would start it with a space.
        """
        if way:
            return (encode_apart if way == "apart" else encode_whole)(self._batch, sequences)
        frame = self._frame([pieces[0].text for pieces in sequences])
        results: list[list[list[int]]] = []
        jobs: list[tuple[list[int], str, str]] = []

        def add(whole: str, ids: list[int], context: str) -> str:
            for text in whole.split(BREAK):
                if text:
                    jobs.append((ids, context, text))
                    context = self._ending(text)
            return context

        head_ending = self._ending(frame.head)
        tail_ending = self._ending(frame.tail)
        for (first, _), *others in sequences:
            results.append(result := [frame.head_ids.copy()])
            context = add(first[len(frame.head) : len(first) - len(frame.tail)], result[0], head_ending)
            context = tail_ending or context
            for text, _ in others:
                result.append([])
                context = add(text, result[-1], context)
        distinct = list({context + text: None for _, context, text in jobs})
        encoded = dict(zip(distinct, self._batch(distinct), strict=True))
        for ids, context, text in jobs:
            rest = self._behind(context, encoded[context + text])
            ids += rest if rest is not None else self._apart(text)
        for result in results:
            result[0] += frame.tail_ids
        return results

    def _frame(self, texts: list[str]) -> _Frame:
        """What all texts have before one special token and after another. In short rows that is most of the tokens."""
        nothing = _Frame("", [], "", [])
        if len(texts) < 2 or not (plain := next((text for text in texts if BREAK not in text), "")):
            return nothing
        tokens = [each for each in self.special.finditer(plain) if each[0] not in self._prefixes]
        same_until = shared_length(*texts)
        same_from = len(plain) - shared_length(*(text[::-1] for text in texts))
        first = next((each for each in reversed(tokens) if each.end() <= same_until), None)
        start, context = (first.end(), first[0]) if first else (0, "")
        # The two must not overlap in the shortest text.
        same_from = max(same_from, len(plain) - min(map(len, texts)) + start)
        last = next((each for each in tokens if each.start() >= same_from), None)
        end, closing = (last.end(), last[0]) if last else (len(plain), "")
        head, middle, tail, whole = self._batch(
            [plain[:start], context + plain[start:end], closing + plain[end:], plain]
        )
        between = self._behind(context, middle)
        behind = self._behind(closing, tail)
        # No token should reach across a special one, which one text has to confirm.
        if between is None or behind is None or head + between + behind != whole:
            return nothing
        return _Frame(plain[:start], head, plain[end:], behind)

    def _ending(self, text: str) -> str:
        """The added token that `text` ends with, or else its last character."""
        if text[-1:] in self._last_characters:
            for size in self._added_lengths:
                if text[-size:] in self._added:
                    return text[-size:]
        return text[-1:]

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
