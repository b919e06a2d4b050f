"""Scores of answers, and confidence intervals for their means."""

import inspect
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ftlaunch.common.user_code import load_object
from ftlaunch.data.store import Row
from ftlaunch.findings import refuse

RESAMPLES = 1000
LONG_ANSWER_WORDS = 5
Z_95 = 1.96
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""Thai, Lao, Burmese, Khmer, kana and Han."""


@dataclass(frozen=True)
class Measure:
    """One value for each row, and how much each counts: a loss is a mean over tokens, not over rows."""

    values: Sequence[float]
    weights: Sequence[float] | None = None

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    def interval(self) -> tuple[float, float]:
        """95%: Wilson's for a share of rows, which stays honest at 0 and 100%; otherwise a bootstrap over rows."""
        values, count = np.asarray(self.values, dtype=float), len(self.values)
        if self.weights is None and np.isin(values, (0, 1)).all():
            centre = (values.sum() + Z_95**2 / 2) / (count + Z_95**2)
            radius = Z_95 * np.sqrt(values.var() * count + Z_95**2 / 4) / (count + Z_95**2)
            return max(0.0, float(centre - radius)), min(1.0, float(centre + radius))
        weights, random = np.asarray(self.weights or np.ones(count)), np.random.RandomState(0)
        picks = (random.randint(count, size=count) for _ in range(RESAMPLES))
        low, high = np.percentile([np.average(values[each], weights=weights[each]) for each in picks], (2.5, 97.5))
        return float(low), float(high)


def text_measures(answers: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    """Scores exact match, which ignores case and white space, and ROUGE where the references are long."""

    def plain(text: str) -> list[str]:
        return text.casefold().split()

    pairs = list(zip(answers, references, strict=True))
    measures = {"exact_match": Measure([float(plain(given) == plain(expected)) for given, expected in pairs])}
    if np.median([max(len(each.split()), len(_words(each))) for each in references]) > LONG_ANSWER_WORDS:
        from rouge_score.rouge_scorer import RougeScorer  # It takes a second to import.
        from rouge_score.tokenizers import DefaultTokenizer

        stem = DefaultTokenizer(use_stemmer=True).tokenize  # It drops all but ASCII.

        def tokenize(text: str) -> list[str]:
            return [token for word in _words(text) for token in (stem(word) if word.isascii() else [word])]

        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))
        scores = [scorer.score(expected, given) for given, expected in pairs]
        measures |= {name: Measure([score[name].fmeasure for score in scores]) for name in scores[0]}
    return measures


def _words(text: str) -> list[str]:
    """Splits text of any script. In those that are written without spaces, each character counts as a word."""
    text = unicodedata.normalize("NFC", text).casefold()
    letters = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text)
    return UNSPACED.sub(r" \g<0> ", letters).split()


def own_measure(spec: str, answers: Sequence[str], rows: Sequence[Row]) -> dict[str, Measure]:
    """The user's `function(predictions, references)`. It gets `rows`, the columns, if it names that argument."""
    function, name = load_object(spec, "metric"), spec.rpartition(":")[2]
    extra = {"rows": [row.columns for row in rows]} if "rows" in inspect.signature(function).parameters else {}
    try:
        result: Any = function(list(answers), [row.reference for row in rows], **extra)
        named = result if isinstance(result, dict) else {name: result}
        measures = {key: Measure(np.asarray(value, dtype=float).ravel().tolist()) for key, value in named.items()}
        if any(
            len(each.values) not in (1, len(rows)) or not np.isfinite(each.values).all() for each in measures.values()
        ):
            raise ValueError("it returned NaN, or a list of the wrong length")
    except Exception as problem:
        fix = "take (predictions, references); return a number, a number for each row, or a dictionary of those"
        raise refuse("metric", f"the metric {spec} failed: {type(problem).__name__}: {problem}", fix) from problem
    return measures
