"""Scores of answers, and confidence intervals for their means."""

import inspect
import re
import unicodedata
from collections.abc import Callable, Sequence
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
LEAST_DIFFERING = 6
"""With fewer rows that differ, chance alone puts them all on one side more than once in twenty times."""
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""Thai, Lao, Burmese, Khmer, kana and Han."""


@dataclass(frozen=True)
class Measure:
    """One value for each row, and how much each counts: a loss is a mean over tokens, not over rows."""

    values: Sequence[float]
    weights: Sequence[float] | None = None
    """0 for a row to which the measure does not apply."""
    lower_is_better: bool = False
    """Set by a benchmark. Other measures are known by their names."""

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def sums(self) -> list[float]:
        return list(np.multiply(self.values, self.weights or 1).tolist())

    def by_row(self, rows: Sequence[int], count: int) -> "Measure":
        """Joins the values of each row's turns, which are not independent. One value for all of them stays."""
        if len(self.values) != len(rows):
            return self
        weights = np.bincount(rows, self.weights, count)
        means = np.bincount(rows, self.sums, count) / np.maximum(weights, 1)
        return Measure(means.tolist(), None if (weights == 1).all() else weights.tolist())

    def interval(self) -> tuple[float, float]:
        """95%: Wilson's for a share of rows, which stays honest at 0 and 100%; otherwise a bootstrap over rows."""
        values, weights = self._counted()
        if self._is_share():
            count = len(values)
            centre = (values.sum() + Z_95**2 / 2) / (count + Z_95**2)
            radius = Z_95 * np.sqrt(values.var() * count + Z_95**2 / 4) / (count + Z_95**2)
            return max(0.0, float(centre - radius)), min(1.0, float(centre + radius))
        return _bootstrap(len(values), lambda picks: np.average(values[picks], weights=weights[picks]))

    def difference(self, other: "Measure") -> "Difference":
        """This less the other, on the same rows. Pairing them takes out how hard each row is."""
        applies = (np.asarray(self.weights or 1) > 0) & (np.asarray(other.weights or 1) > 0)
        (ours, our_weights) = self._counted(applies)
        (theirs, their_weights) = other._counted(applies)

        def gap(picks: Any) -> Any:
            mean = np.average(ours[picks], weights=our_weights[picks])
            return mean - np.average(theirs[picks], weights=their_weights[picks])

        if self._is_share() and other._is_share():  # Agresti and Min's interval for paired shares.
            count = len(ours) + 2
            won = (ours > theirs).sum() + 0.5
            lost = (ours < theirs).sum() + 0.5
            radius = Z_95 * np.sqrt(won + lost - (won - lost) ** 2 / count) / count
            low = max(-1, (won - lost) / count - radius)
            high = min(1, (won - lost) / count + radius)
        else:
            low, high = _bootstrap(len(ours), gap)
        is_real = (low > 0 or high < 0) and (ours != theirs).sum() >= LEAST_DIFFERING
        return Difference(float(gap(slice(None))), (float(low), float(high)), bool(is_real))

    def _counted(self, applies: Any = True) -> tuple[Any, Any]:
        weights = np.asarray(self.weights or np.ones(len(self.values)))
        kept = (weights > 0) & applies
        return np.asarray(self.values, dtype=float)[kept], weights[kept]

    def _is_share(self) -> bool:
        values, weights = self._counted()
        return bool(np.isin(values, (0, 1)).all() and (np.ptp(weights) == 0 or np.ptp(values) == 0))


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float]
    is_real: bool


def _bootstrap(count: int, statistic: Callable[[Any], Any]) -> tuple[float, float]:
    random = np.random.RandomState(0)
    low, high = np.percentile([statistic(random.randint(count, size=count)) for _ in range(RESAMPLES)], (2.5, 97.5))
    return float(low), float(high)


def plain(text: str) -> str:
    """Without the differences of case and white space."""
    return " ".join(text.casefold().split())


def text_measures(answers: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    """Scores exact match, which ignores case and white space, and ROUGE where the references are long."""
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


def own_measure(
    spec: str, answers: Sequence[str], rows: Sequence[Row], references: Sequence[str | None]
) -> dict[str, Measure]:
    """The user's `function(predictions, references)`. It gets `rows`, the columns, if it names that argument."""
    function = load_object(spec, "metric")
    name = spec.rpartition(":")[2]
    extra = {"rows": [row.columns for row in rows]} if "rows" in inspect.signature(function).parameters else {}
    try:
        result: Any = function(list(answers), list(references), **extra)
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
