"""What `eval` has found, in words and in the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ftlaunch.common.terminal import one_line, print_table, say
from ftlaunch.run.events import is_number

SHARES = ("exact_match", "accuracy", "invalid_labels", "tool_calls", "valid_json")
"""The endings of the measures that are shares."""
SHOWN = 5


def percent(value: Any) -> str:
    return f"{value:.0%}" if is_number(value) else "-"


def figure(name: str, value: Any, sign: str = "") -> str:
    if not is_number(value):
        return "-"
    if abs(value) >= 1e6:  # A perplexity can be.
        return f"{value:{sign}.3g}"
    is_share = name.endswith(SHARES) or name.startswith("fields/")
    return f"{value:{sign}.1%}" if is_share else f"{value:{sign}.3f}"


def span(name: str, ends: Any, sign: str = "") -> str:
    return " to ".join(figure(name, end, sign) for end in ends) if isinstance(ends, list | tuple) else ""


def _part(tree: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def score_rows(evaluation: dict[str, Any]) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each measure of `eval.json`, with its value and interval for the original and the tuned model."""

    def cell(side: str, name: str) -> tuple[str, str]:
        value = _part(evaluation, side).get(name)
        ends = _part(evaluation, "intervals", side).get(name)
        return figure(name, value), span(name, ends)

    for name, value in _part(evaluation, "tuned").items():
        if is_number(value):
            yield name, [cell("original", name), cell("tuned", name)]


def entries(evaluation: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """One of the lists in `eval.json`, which may be old or damaged."""
    found = evaluation.get(key)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _section(title: str, header: list[str], rows: list[list[str]]) -> None:
    if rows:
        say(Text(f"\n{title}", style="bold cyan"))
        print_table(header, rows[:SHOWN])


def print_evaluation(result: dict[str, Any]) -> None:
    rows = [
        [name, *(f"{mean} ({ends})" if ends else mean for mean, ends in cells)] for name, cells in score_rows(result)
    ]
    if model := result.get("model"):
        print_table(["", model], [row[:2] for row in rows])
    else:
        print_table(["", "original", "tuned"], rows)
    if not result["rows"]:
        return
    answers = f" with {result['turns']:,} answers" if result["turns"] not in (0, result["rows"]) else ""
    say(f"\n{result['rows']:,} rows{answers} of {result['data']}, with 95% intervals.")
    if result["seen"]:
        say(Text(f"{result['seen']:,} of them were trained on, so these scores flatter the model.", style="yellow"))
    if "labels" in result:
        say(f"label_accuracy and macro_f1 hold the model to the data's {len(result['labels']):,} labels.")
    _section(
        "The weakest classes",
        ["label", "rows", "precision", "recall", "F1"],
        [
            [
                one_line(each["label"], 50),
                str(each["rows"]),
                *(percent(each[key]) for key in ("precision", "recall", "f1")),
            ]
            for each in entries(result, "classes")
            if each["rows"] and each["f1"] < 1
        ],
    )
    _section(
        "The commonest confusions",
        ["expected", "predicted", "rows"],
        [
            [one_line(c["reference"], 50), one_line(c["predicted"], 50), str(c["rows"])]
            for c in entries(result, "confusions")
        ],
    )
    _print_mistakes(result)
    _print_suspects(result)
    if result["turns"]:
        say(f"\nEvery answer is in {result['answers']}")


def _print_mistakes(result: dict[str, Any]) -> None:
    mistakes = entries(result, "mistakes")
    is_graded = bool(mistakes) and "score" in mistakes[0]
    wrong = f"Wrong {'free ' * bool(entries(result, 'classes'))}answers: {result.get('wrong')} of {result['turns']}"
    columns = {
        "row": [each["row"] for each in mistakes],
        "score": [f"{each['score']:.3g}" if "score" in each else "" for each in mistakes],
        "prompt": [one_line(each["prompt"] or "", 36) for each in mistakes],
        "called": [one_line(_tools_called(each), 24) for each in mistakes],
        "expected": [one_line(_contrast(each)[0] or "", 36) for each in mistakes],
        "answered": [one_line(_contrast(each)[1] or "", 36) for each in mistakes],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells) or name == "answered"}
    title = "The answers with the lowest scores" if is_graded else wrong
    _section(title, list(shown), [list(row) for row in zip(*shown.values(), strict=True)])


def _tools_called(mistake: dict[str, Any]) -> str:
    messages = mistake.get("episode", {}).get("messages", [])
    return ", ".join(message["name"] for message in messages if message["role"] == "tool")


def _contrast(mistake: dict[str, Any]) -> list[str]:
    """Returns what was expected and what was answered. Of JSON, only the fields that differ."""
    fields = mistake.get("differing_fields")
    if not fields:
        return [mistake["reference"], mistake["tuned"]]
    return [", ".join(f"{name}: {each[side]}" for name, each in fields.items()) for side in ("expected", "answered")]


def _print_suspects(result: dict[str, Any]) -> None:
    suspects = entries(result, "suspects")
    if not suspects:
        return
    keys = ("prompt", "reference", "label") if "label" in suspects[0] else ("prompt", "reference")
    _section(
        f"The least likely of {result['rows_searched']:,} training rows, where wrong labels hide",
        ["row", "loss", "prompt", "the data says", "the model says"][: 2 + len(keys)],
        [[each["row"], f"{each['loss']:.2f}", *(one_line(each[key] or "", 34) for key in keys)] for each in suspects],
    )
