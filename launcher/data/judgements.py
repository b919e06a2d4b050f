"""Reads what a row says about its answers: a verdict on one, the better of two, or the margin between them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ftlaunch.data.chat.keys import truth
from ftlaunch.data.columns import Column
from ftlaunch.data.fields import cell, listed
from ftlaunch.data.rows import BadRow, as_text, plain_name, snake_name
from ftlaunch.findings import refuse

VERDICT_COLUMNS = ("kto_tag", "label")
KTO_VERDICT_COLUMNS = ("desirable", "is_desirable", "verdict", "is_good", "thumbs_up", "feedback", "vote", "labels")
"""Other recipes would take these for verdicts too readily."""
WINNER_COLUMNS = re.compile(r"(^|_)(winner|winning|better|best|preferred|preference|choice|chosen|vote|labels?)(_|$)")

_GOOD = "+1 yes y t good desirable thumbs_up up 👍 like liked correct accepted accept chosen helpful positive pass"
_BAD = "-1 no n f bad undesirable thumbs_down down 👎 dislike disliked incorrect wrong rejected reject unhelpful negative fail"  # noqa: E501
_VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|none)(?![a-z]).*")
_SIDES = (("a", "1", "first", "left"), ("b", "2", "second", "right"))
_NAME_AND_SIDE = re.compile(r"(.+?)(?:_(a|b|left|right)|_?([012]))")


def _spelling(value: Any) -> str:
    """A short cell without the differences that people do not mean. The number 1.0 is 1."""
    text = as_text(value).strip()
    return re.sub(r"\.0+$", "", text) if re.fullmatch(r"[-+]?[\d.]+", text) else plain_name(text)


def verdict_of(value: Any) -> bool | None:
    """Whether a cell calls an answer good; None if it says neither."""
    spelling = _spelling(value)
    return _VERDICTS.get(spelling, truth(spelling))


def holds_verdicts(column: Column) -> bool:
    """Whether most cells are verdicts. Beside -1 and 1, a 0 is a third grade, so such a column holds none."""
    spellings = set(map(_spelling, column.values))
    if {"-1", "0"} <= spellings or {"1", "2"} <= spellings:
        return False
    understood = sum(count for value, count in column.values.items() if verdict_of(value) is not None)
    return 2 * understood > column.kinds.total()


def shown_values(column: Column) -> str:
    return listed(column.values or map(as_text, column.samples[:3]))


def margin_of(row: dict[str, Any], column: str) -> float:
    """By how much the chosen answer should score above the rejected one."""
    text = as_text(cell(row, column)).strip()
    try:
        margin = float(text)
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(f'has a "{column}" that is not a number', "fill them in, with 0 for no margin", text[:40])
    return margin


def twin_columns(names: Iterable[str]) -> list[tuple[str, str]]:
    """Finds the pairs of columns that differ only in their side, as `response_a` and `response_b` do."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        if match := _NAME_AND_SIDE.fullmatch(snake_name(name)):
            by_stem.setdefault(match[1], []).append(name)
    twins = (sorted(group, key=snake_name) for group in by_stem.values() if len(group) == 2)
    return [(first, second) for first, second in twins]


def _side(text: str) -> str:
    """The end of a name or a value that says which answer is meant: the `a` of `model_a`."""
    match = _NAME_AND_SIDE.fullmatch(snake_name(text))
    return (match[2] or match[3]) if match else text


@dataclass(frozen=True)
class Winner:
    """A column that names the better of two answers."""

    column: str
    answers: tuple[str, str]
    """The answers' columns."""

    def place_in(self, row: dict[str, Any]) -> int | None:
        """Returns 0 or 1 for the better of `answers`, and None for a tie."""
        value = _spelling(cell(row, self.column))
        if _TIE.fullmatch(value):
            return None
        place = self._place(value)
        if place is None:
            fix = f"write one of {listed([*self.answers, 'tie'])}"
            raise BadRow(f'has a "{self.column}" that names neither answer', fix, value[:40])
        return place

    def reads(self, column: Column) -> bool:
        """Whether the column's values say clearly which answer won.

        A 0 counts only beside an answer that is numbered 0: otherwise, 1 is the first answer in some data sets and
        the second in others.
        """
        counts = {_spelling(value): count for value, count in column.values.items()}
        if "0" in counts and self._place("0") is None:
            return False
        named = sum(count for value, count in counts.items() if self._place(value) is not None)
        ties = sum(count for value, count in counts.items() if _TIE.fullmatch(value))
        return named > 0 and 2 * (named + ties) > column.kinds.total()

    def _place(self, value: str) -> int | None:
        own_sides = [_side(name) for name in self.answers]
        for place, name in enumerate(self.answers):
            if value == plain_name(name) or _side(value) == own_sides[place]:
                return place
        if "0" in own_sides and value.isdigit():
            return None
        # "first" is response_a, even where the user has named response_b first.
        in_order = (1, 0) if twin_columns(self.answers) == [self.answers[::-1]] else (0, 1)
        return next((place for place, words in zip(in_order, _SIDES, strict=True) if _side(value) in words), None)


def named_winner(column: Column, answers: tuple[str, str], file: str) -> Winner:
    """Returns the `Winner` that `data.preferred` names, or refuses a column that does not say who won."""
    winner = Winner(column.name, answers)
    if not winner.reads(column):
        message = (
            f'"{column.name}" in {file} does not say clearly which answer is better: it has {shown_values(column)}'
        )
        raise refuse("data_columns", message, f"write one of {listed([*answers, 'tie'])} in each row")
    return winner
