"""Holds answers to a JSON Schema or another grammar, through llguidance."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from ftlaunch.data.chat.template import any_of
from ftlaunch.findings import Refusal, refuse

LAYOUT = {"whitespace_pattern": r"[ ]|\n[ \t]{0,16}", "coerce_one_of": True}
"""The usual ways to lay JSON out. Allowed any white space, a weak model writes nothing else."""


def read_schema(file: Path) -> Any:
    try:
        return json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError) as problem:
        raise refuse("schema", f"{file} cannot be read as JSON: {problem}", "name a file with a JSON Schema") from None


def json_rule(schema: Any) -> str:
    """Returns the right side of a rule in llguidance's Lark, for the JSON that fits a schema."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise refuse("schema", "a JSON Schema must be an object", 'write it as {"type": "object", "properties": ...}')
    rule = f"%json {json.dumps({'x-guidance': LAYOUT} | schema)}"
    trial = LLMatcher(LLTokenizer("byte"), grammar_of([rule]), log_level=0)
    trial.compute_logit_bias()
    if trial.is_error():  # As with a reference that leads only to itself.
        raise refuse("schema", "no JSON fits this schema", "check its references and its limits")
    return rule


def literal_rule(text: str, tokenizer: Any) -> str:
    """Returns the right side of a rule for just this text. The tokenizer's added tokens stand for themselves."""
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    parts = re.split(f"({any_of(added).pattern})", text)
    return " ".join(f"<[{added[part]}]>" if part in added else json.dumps(part) for part in parts if part)


def json_grammar(schema: Any) -> str:
    """Returns the grammar of the JSON that fits a schema."""
    return grammar_of([json_rule(schema)])


def grammar_of(alternatives: list[str]) -> str:
    """Returns the grammar of any one of these rules, or refuses what llguidance could not hold an answer to."""
    grammar = "start: " + " | ".join(alternatives)
    if problem := LLMatcher.validate_grammar(grammar):
        message = f"answers cannot be held to this schema: {problem.splitlines()[0]}"
        raise refuse("schema", message, "leave out that part of the schema")
    return grammar


class Constraint:
    """Follows one answer through its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def forbidden(self) -> NDArray[np.bool_]:
        """Returns, for each token of the vocabulary, whether the grammar rules it out next."""
        return np.equal(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8), 0)

    def add(self, token: int) -> Refusal | None:
        """Takes the next token. Returns why the grammar cannot go on, if it cannot."""
        if self._matcher.consume_token(token):
            return None
        message = f"an answer could not be held to its schema: {self._matcher.get_error().splitlines()[0]}"
        return refuse("schema", message, "simplify the schema")


class Constraints:
    """Makes constraints for one model, whose logits have `width` entries."""

    def __init__(self, tokenizer: Any, end_ids: list[int], width: int) -> None:
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._width = width

    def begin(self, grammar: str) -> Constraint:
        return Constraint(LLMatcher(self._vocabulary, grammar, log_level=0))

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return from_tokenizer(self._tokenizer, max(self._width, len(self._tokenizer)), self._end_ids)
