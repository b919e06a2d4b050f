"""The grammar that a request's `response_format` and `tool_choice` ask for."""

import re
from typing import Any

from ftlaunch.data.encoder import Encoder
from ftlaunch.data.final_answer import THOUGHTS, open_thought
from ftlaunch.findings import Refusal
from ftlaunch.generation.grammars import grammar_of, json_rule, literal_rule
from ftlaunch.generation.responses import Call, written_call
from ftlaunch.serving.requests import BadRequest, ConversationRequest

ARGUMENTS = {"key": "a value"}
WRITTEN_ARGUMENTS = re.compile(r'\{\s*"key":\s*"a value"\s*\}')
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
PROMPT_END_TOKENS = 16


def grammar_for(request: ConversationRequest, prompt: list[int], encoder: Encoder, end_ids: list[int]) -> str | None:
    """Returns None where the model may answer as it likes."""
    schema = request.answer_schema
    if schema is None and not request.must_call:
        return None
    tokenizer = encoder.tokens.tokenizer
    field = "tool_choice" if request.must_call else request.format_field
    # A thought that the chat template has opened must be closed, or the answer would count as reasoning.
    opening = literal_rule(THOUGHTS.get(open_thought(tokenizer.decode(prompt[-PROMPT_END_TOKENS:])), ""), tokenizer)
    try:
        rules = [_call_rule(function, encoder, end_ids, field) for function in request.callable_functions]
        if not request.must_call:
            rules.append(json_rule(schema))
        return grammar_of([f"{opening} {rule}" for rule in rules])
    except Refusal as refusal:
        raise BadRequest(field, str(refusal)) from None


def _call_rule(function: dict[str, Any], encoder: Encoder, end_ids: list[int], field: str) -> str:
    """Returns the rule for one call of a function, written as training would write it, with arguments that fit."""
    tokenizer = encoder.tokens.tokenizer
    tokens = written_call(encoder, Call(function["name"], ARGUMENTS))
    before, *after = WRITTEN_ARGUMENTS.split(tokenizer.decode([each for each in tokens if each not in end_ids]))
    if len(after) != 1:
        raise BadRequest(field, "this model does not write its calls' arguments as JSON, so they cannot be enforced")
    parameters = function.get("parameters") or NO_PARAMETERS
    if not isinstance(parameters, dict):
        raise BadRequest("tools", "a function's parameters must be a JSON Schema")
    arguments = json_rule({"type": "object", "additionalProperties": False} | parameters)
    return f"{literal_rule(before, tokenizer)} {arguments} {literal_rule(after[0], tokenizer)}"
