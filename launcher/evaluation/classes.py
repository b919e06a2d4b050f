"""Scores of predicted labels, class by class."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ftlaunch.evaluation.measures import plain

MOST_CONFUSIONS = 10


def class_table(predictions: Sequence[str], references: Sequence[str]) -> list[dict[str, Any]]:
    """Each class that is expected or predicted, the lowest F1 first."""
    names = {plain(name): name for name in (*predictions, *references)}
    given, expected = (Counter(map(plain, each)) for each in (predictions, references))
    right = Counter(
        plain(one) for one, other in zip(predictions, references, strict=True) if plain(one) == plain(other)
    )
    table: list[dict[str, Any]] = [
        {
            "label": name,
            "rows": expected[key],
            "precision": right[key] / given[key] if given[key] else None,
            "recall": right[key] / expected[key] if expected[key] else None,
            "f1": 2 * right[key] / (given[key] + expected[key]),
        }
        for key, name in names.items()
    ]
    return sorted(table, key=lambda row: (row["f1"], -row["rows"], row["label"]))


def macro_f1(predictions: Sequence[str], references: Sequence[str]) -> float:
    return fmean(row["f1"] for row in class_table(predictions, references))


def confusions(predictions: Sequence[str], references: Sequence[str]) -> list[dict[str, Any]]:
    wrong = Counter(pair for pair in zip(references, predictions, strict=True) if plain(pair[0]) != plain(pair[1]))
    return [
        {"reference": reference, "predicted": predicted, "rows": count}
        for (reference, predicted), count in wrong.most_common(MOST_CONFUSIONS)
    ]
