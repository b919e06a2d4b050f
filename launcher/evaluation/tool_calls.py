"""Scores tool calls as calls: by their form, their functions and their arguments."""

import json
from collections.abc import Sequence
from typing import Any

from ftlaunch.evaluation.measures import Measure
from ftlaunch.generation.responses import Call, ResponseTemplate, read_calls


def _exact(value: Any) -> Any:
    """`value` such that 2 equals 2.0, and `true` does not equal 1."""
    if isinstance(value, dict):
        return {key: _exact(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_exact(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _in_any_order(calls: list[Call]) -> list[str]:
    return sorted(json.dumps([name, _exact(arguments)], sort_keys=True) for name, arguments in calls)


def call_measures(template: ResponseTemplate, answers: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    """Each measure has the weight 0 in the turns that it does not apply to. Empty where no call is expected."""
    expected = [read_calls(template, text) or [] for text in references]
    if not any(expected):
        return {}
    given = [read_calls(template, text) for text in answers]
    pairs = [(made or [], wanted) for made, wanted in zip(given, expected, strict=True)]
    outcomes = {
        "valid_tool_calls": [bool(made) for made, _ in pairs],
        "tool_name_accuracy": [
            sorted(c.name for c in made) == sorted(c.name for c in wanted) for made, wanted in pairs
        ],
        "tool_arguments_accuracy": [_in_any_order(made) == _in_any_order(wanted) for made, wanted in pairs],
    }
    weights = [float(bool(wanted)) for wanted in expected]
    measures = {name: Measure(list(map(float, values)), weights) for name, values in outcomes.items()}
    if not all(expected):
        measures["unwanted_tool_calls"] = Measure([float(made != []) for made in given], [1 - each for each in weights])
    return measures
