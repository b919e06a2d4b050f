"""Answers that are JSON objects: noticing them, the schema that they show, and their accuracy by field."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from ftlaunch.data.store import Example, Examples
from ftlaunch.evaluation.labels import distinct_examples
from ftlaunch.evaluation.measures import Measure, plain
from ftlaunch.evaluation.turns import learned_answers, learns_answers_alone
from ftlaunch.inference.models import TrainedRun

Schema = dict[str, Any]
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
MOST_KEYS = 100
MOST_CHOICES = 200
LEAST_USES_OF_A_CHOICE = 3
"""A field is a choice only if each of its values keeps coming back. Otherwise a new row may well need another."""
MISSING = "(missing)"


def parsed(text: str, *, as_spelled: bool = False) -> Any:
    """Returns the JSON object that is all of `text`, or None. `as_spelled` gives its numbers as their text."""

    def refuse_constant(name: str) -> None:
        raise ValueError(name)

    try:
        number = str if as_spelled else None
        value = json.loads(text, parse_constant=refuse_constant, parse_float=number, parse_int=number)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def trained_schema(trained: TrainedRun) -> Schema | None:
    """Returns a schema that all of the run's answers fit, if each is a JSON object."""
    record = trained.record
    if prompting := trained.known_answers:
        return prompting.schema
    if not learns_answers_alone(trained) or trained.config.task_spec.examples != "responses" or record.data.has_tools:
        return None
    examples = Examples(trained.run.data, "train")
    prompts = []
    answers = []
    for example in map(examples.__getitem__, distinct_examples(examples)):
        without_images = Example(list(example.input_ids), example.labels)
        for before, ids in learned_answers(without_images, record.shape.encoder_decoder):
            if ids[-1] in record.vocabulary.end_ids:  # Otherwise it was cut.
                prompts.append(trained.to_text(before))
                answers.append(parsed(trained.to_text(ids)))
                if answers[-1] is None:
                    return None
    return schema_of(answers, quoted_texts(answers, prompts)) if answers else None


def quoted_texts(answers: Sequence[Any], prompts: Sequence[str]) -> set[str]:
    """Returns the texts in these answers that mostly stand in their own prompt, unless every prompt lists them."""
    lowered = [prompt.lower() for prompt in prompts]
    balance: Counter[str] = Counter()
    for answer, prompt in zip(answers, lowered, strict=True):
        for text in _texts(answer):
            balance[text] += 1 if text.lower() in prompt else -1
    return {text for text in +balance if not all(text.lower() in prompt for prompt in lowered)}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def schema_of(values: Sequence[Any], quoted: Collection[str] = ()) -> Schema:
    """Returns a schema that these values fit, and that leaves room for others of their kind.

    A field of mostly `quoted` texts is extracted from the prompt, so a new prompt may bring a new one.
    """
    kinds: list[Schema] = []
    if objects := [each for each in values if isinstance(each, dict)]:
        kinds.append(_object_schema(objects, quoted))
    if lists := [each for each in values if isinstance(each, list)]:
        items = [item for each in lists for item in each]
        kinds.append({"type": "array"} | ({"items": schema_of(items, quoted)} if items else {}))
    types = {TYPES[type(each)] for each in values if type(each) in TYPES}
    if "number" in types:
        types.discard("integer")
    uses = Counter(each for each in values if isinstance(each, str))
    is_extracted = 2 * sum(text in quoted for text in uses) > len(uses)
    if 2 <= len(uses) <= MOST_CHOICES and min(uses.values()) >= LEAST_USES_OF_A_CHOICE and not is_extracted:
        types.remove("string")
        kinds.append({"type": "string", "enum": sorted(uses)})
    kinds += [{"type": name} for name in sorted(types)]
    return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def _object_schema(objects: list[dict[str, Any]], quoted: Collection[str]) -> Schema:
    """A grammar holds the keys to the schema's order, so that must be the order in which the model has learned them."""
    earlier: dict[str, list[str]] = {key: [] for each in objects for key in each}
    for keys in dict.fromkeys(map(tuple, objects)):
        for first, second in pairwise(keys):
            earlier[second].append(first)
    try:
        order = list(TopologicalSorter(earlier).static_order())
    except CycleError:
        return {"type": "object"}
    if len(order) > MOST_KEYS:  # The keys are data themselves.
        return {"type": "object"}
    return {
        "type": "object",
        "properties": {key: schema_of([each[key] for each in objects if key in each], quoted) for key in order},
        "required": [key for key in order if all(key in each for each in objects)],
        "additionalProperties": False,
    }


def closed_fields(schema: Schema) -> list[str]:
    """Returns the top-level fields that a schema holds to a list of values."""
    fields = schema.get("properties", {})
    return [name for name, part in fields.items() if any("enum" in each for each in part.get("anyOf", [part]))]


def are_objects(references: Sequence[str]) -> bool:
    return bool(references) and all(parsed(each) is not None for each in references)


def json_measures(answers: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    """Scores validity, the whole object, and each field. The order of keys, case and white space do not count."""
    given = [parsed(each) for each in answers]
    of_text = text_fields(references)
    differing = [differing_fields(*pair, of_text) for pair in zip(answers, references, strict=True)]
    names = list(dict.fromkeys(name for each in references for name, _ in _fields(parsed(each))))[:MOST_KEYS]
    pairs = list(zip(given, differing, strict=True))
    measures = {
        "valid_json": Measure([float(each is not None) for each in given]),
        "exact_match": Measure([float(each is not None and not wrong) for each, wrong in pairs]),
    }
    for name in names:
        measures[f"fields/{name}"] = Measure([float(each is not None and name not in wrong) for each, wrong in pairs])
    return measures


def text_fields(references: Sequence[str]) -> set[str]:
    """Returns the fields that hold text in any row. A number there, such as version 1.10, counts by its spelling."""
    return {name for each in references for name, value in _fields(parsed(each)) if isinstance(value, str)}


def differing_fields(answer: str, reference: str, of_text: Collection[str] = ()) -> dict[str, dict[str, str]]:
    """Returns what was expected and what was answered, for each field in which the two differ."""

    def read(text: str) -> dict[str, Any]:
        spelled = dict(_fields(parsed(text, as_spelled=True) or {}))
        return {name: spelled[name] if name in of_text else value for name, value in _fields(parsed(text) or {})}

    given = read(answer)
    expected = read(reference)

    def shown(fields: dict[str, Any], name: str) -> str:
        return json.dumps(fields[name], ensure_ascii=False) if name in fields else MISSING

    return {
        name: {"expected": shown(expected, name), "answered": shown(given, name)}
        for name in expected | given
        if name not in given or name not in expected or _comparable(given[name]) != _comparable(expected[name])
    }


def _fields(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from _fields(value, f"{prefix}{name}.") if isinstance(value, dict) and value else [(prefix + name, value)]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return plain(value) if isinstance(value, str) else (isinstance(value, bool), value)
