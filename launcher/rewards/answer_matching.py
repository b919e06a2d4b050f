"""Decides whether a final answer equals a reference. math-verify judges the mathematics."""

import os
import re
import threading
import unicodedata
from dataclasses import dataclass, replace

from ftlaunch.data.final_answer import FinalAnswer

SECONDS_TO_COMPARE = 5
LONGEST_FORMULA = 500
DECIMAL_PLACES = 6
"""A decimal equals a fraction that it matches to so many places, or to as many as are written if those are more."""

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"[-+]?(?:{_DIGITS})"
_VALUE_IN_PROSE = re.compile(
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?!\s)[^$\n]+(?<![\s\\])\$(?!\d)"
    r"|-?\\[dt]?frac\{[^{}]*\}\{[^{}]*\}"
    rf"|(?<![\w.^])[-+]?(?:\\?[$€£])?(?:{_DIGITS})(?:/\d+|:\d\d|e[-+]?\d+)?%?(?: (?:thousand|[mb]illion))?",
    re.DOTALL,
)
_ARITHMETIC = re.compile(rf"[ (]*{_NUMBER}(?:[ )]*(?:[-+*x]|\\times|\\cdot|\\div)[ (]*{_NUMBER})+[ )]*")
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf))\s*\{([^{}]*)\}")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|~|\\q?quad")
_DECORATION = re.compile(r"\\!\s*|\\?\$|[€£¥₹`]|\\[()\[\]]|^\*+|\*+\.?$|\\left|\\right|\\displaystyle")
_WORD = re.compile(r"(?<![\\\w{])(?!sqrt|sin|cos|tan|cot|log|exp|inf)[^\W\d_]{3,}")
_WORDS_ONLY = re.compile(r"(?:[^\W\d]|[\s'.,()!?]|(?<=\w\w)-(?=\w))+")
_UNIT = re.compile(
    r"(?<=[\d})])(?:"
    r"_\{?(?P<base>\d+)\}?"
    r"|\s*(?:\^\{?\\circ\}?|°)\s*[CF]?"
    r"|(?:\s+|(?=[ckm][mgl]\b))(?P<name>(?:[^\W\d_]{2,}|[mgshlLNJWVKCF])(?:\.|[ /]+[^\W\d_]+|\^\{?[23]\}?)*)"
    r")$"
)
_CODE = re.compile(r"(?<![\d.])(?:\d+(?:-\d+)+|\d+(?::[0-5]\d)+|\d+/\d+/\d+)(?!\.?\d)")
"""A date, a time or a telephone number. As arithmetic, many would be equal."""
_LETTERED_CHOICE = re.compile(r"\(?(?P<letter>[A-J])[).:] (?!.*\b[A-J][).:]( |$))(?!or\b|and\b).+")
"""One choice with its text, as in `B) 42`."""
_CURRENCY = re.compile(r"[€£¥₹]|(?<!\S)\\?\$(?=\d[^$]*$)")
_HEDGE = re.compile(r"\b(?:not|than|least|most|over|under|above|below)\s+\W?\d", re.IGNORECASE)
_NEGATIVE = re.compile(r"(?<!\d )\b(?:negative|minus) (?=\d)", re.IGNORECASE)
_EXPLANATION = re.compile(r"(?<=\d) \((?![^()]*\b(?:or|maybe)\b)[^()\\]*[^\W\d]{3}[^()\\]*\)\.?$")
"""Words in brackets behind a number, as in `12 (3 boxes of 4)`."""
_NO_UNITS = {"pi", "or", "and", "not", "hundred", "thousand", "million", "billion", "trillion", "squared", "factorial"}
"""Words behind a number that change its value, or offer a second answer."""
_SPELLINGS = {
    "\N{MINUS SIGN}": "-",
    "\N{MULTIPLICATION SIGN}": " \\times ",
    "\N{FRACTION SLASH}": "/",
    "π": "\\pi ",
    "∞": "\\infty ",
    "{,}": ",",
    "\\%": "%",
    " percent": "%",
    " thousand": " \\times 10^3",
    " million": " \\times 10^6",
    " billion": " \\times 10^9",
}


@dataclass(frozen=True)
class _Quantity:
    value: str
    unit: str
    """A unit's name, or the base in which the number is written; empty if there is none."""


def matches(given: FinalAnswer, expected: FinalAnswer) -> bool:
    """Whether `given` says what `expected` does. An empty answer never does."""
    answer = plain_answer(given.text)
    reference = plain_answer(expected.text)
    if not answer or not reference:
        return False
    currencies = [{sign[-1] for sign in _CURRENCY.findall(each.text)} for each in (given, expected)]
    if all(currencies) and currencies[0] != currencies[1]:
        return False
    if _as_words(answer) == _as_words(reference) and _WORDS_ONLY.fullmatch(reference):
        return True
    if answer.casefold().split() == reference.casefold().split():
        return True
    if _WORDS_ONLY.fullmatch(reference):
        choice = _LETTERED_CHOICE.fullmatch(answer)
        return bool(choice and given.is_marked and _as_words(choice["letter"]) == _as_words(reference))
    if _CODE.fullmatch(reference) and (codes := _CODE.findall(answer)):
        return len(codes) == 1 and _groups(codes[0]) == _groups(reference)

    wanted = _quantity(reference)
    if _WORD.search(wanted.value):
        # A sentence is the reference only if it names a single value, and a label such as "Apollo 11" is none.
        values = _values_in(expected.text)
        if len(values) != 1 or len(reference.split()) < 4:
            return _same_mathematics(answer, reference) if _is_list(reference) else False
        wanted = _quantity(values[0])
    found = _stated_value(given, wanted)
    return found is not None and _same_unit(found.unit, wanted.unit) and _same_value(found.value, wanted.value)


def plain_answer(text: str) -> str:
    """Removes what only decorates an answer: fonts, spacing, math delimiters, currency signs and a full stop."""
    text = re.sub("[²³]", lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    text = re.sub("(?<=\\d)(?=[¼-¾])", " ", text)
    text = unicodedata.normalize("NFKC", text).strip()
    text = _STYLE.sub(r" \1", text)
    text = _DECORATION.sub("", _SPACING.sub(" ", text))
    text = re.sub(r"√\s*(\d+|\w)", r"\\sqrt{\1}", text)
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = re.sub(r"(?<=\d) (?=\d{3}\b(?!/))", "", " ".join(text.split()))
    return text.rstrip(". ")


def _as_words(text: str) -> list[str]:
    """Splits into words without case and punctuation, so that the choices `(C)` and `c` are equal."""
    return re.findall(r"[^\s.,()!?]+", text.casefold())


def _groups(code: str) -> list[int]:
    return [int(group) for group in re.findall(r"\d+", code)]


def _is_list(text: str) -> bool:
    return set(_WORD.findall(text)) <= {"and"}


def _quantity(text: str) -> _Quantity:
    unit = _UNIT.search(text)
    if not unit or _NO_UNITS.intersection(_as_words(unit[0])):
        return _Quantity(text, "")
    return _Quantity(text[: unit.start()], unit["base"] or unit["name"] or "")


def _values_in(prose: str) -> list[str]:
    """The numbers and formulas of running text, in order."""
    return [plain_answer(value) for value in _VALUE_IN_PROSE.findall(prose.replace("\N{MINUS SIGN}", "-"))]


def _stated_value(given: FinalAnswer, wanted: _Quantity) -> _Quantity | None:
    """The value that an answer commits to. Running text ends with it, and a marked answer may name no second one."""
    given = replace(given, text=_NEGATIVE.sub("-", _EXPLANATION.sub("", given.text)))
    if given.is_marked and _HEDGE.search(given.text):
        return None
    whole = _quantity(plain_answer(given.text))
    if (not _WORD.search(whole.value) or _is_list(whole.value)) and (given.is_marked or "\n" not in given.text):
        is_sentence = re.match(r"[A-Z][a-z]\b", whole.value) is not None
        if not is_sentence:
            return whole
    values = _values_in(given.text if "=" in wanted.value else given.text.rpartition("=")[2])
    if not values or (given.is_marked and len(set(values)) > 1):
        return None
    return _quantity(values[-1])


def _same_unit(one: str, other: str) -> bool:
    """Whether two units agree. Either may be left out or abbreviated, as `hrs` is for `hours`."""
    short, long = sorted((re.sub(r"[{}.]", "", unit).casefold() for unit in (one, other)), key=len)
    if not short or short == long:
        return True
    letters = re.sub(r"[^a-z]", "", short)
    is_spelled_out = len(re.sub(r"[^a-z]", "", long)) > 2
    return bool(letters) and is_spelled_out and re.search(r"\b" + ".*".join(letters), long) is not None


def _same_value(answer: str, reference: str) -> bool:
    if answer.endswith("%") or reference.endswith("%"):  # 35% is asked for as 35, or as 0.35.
        if _same_value(answer.rstrip("% "), reference.rstrip("% ")):
            return True
        return _same_mathematics(_as_share(answer), _as_share(reference))
    if re.fullmatch(_NUMBER, reference):
        answer = answer.rpartition("=")[2].strip()
        if _ARITHMETIC.fullmatch(answer):
            return False  # "3 + 4" equals 7, but a model that is paid for it learns to repeat the question.
    return answer == reference or _same_mathematics(answer, reference)


def _as_share(text: str) -> str:
    return f"\\frac{{{text.removesuffix('%')}}}{{100}}" if text.endswith("%") else text


def _same_mathematics(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify  # It imports sympy.

    if len(answer) > LONGEST_FORMULA:
        return False
    # math-verify's time limit is an alarm signal, which only the main thread of a POSIX process can have.
    has_alarm = os.name == "posix" and threading.current_thread() is threading.main_thread()
    seconds = SECONDS_TO_COMPARE if has_alarm else None
    # Its own list of units has letters that are as often variables.
    normalization = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="last")
    extraction = [LatexExtractionConfig(normalization_config=normalization)]
    gold, target = (
        parse(f"${_as_latex(text)}$", extraction, "no_fallback", "first_match", seconds) for text in (reference, answer)
    )
    written = [len(places) for places in re.findall(r"\.(\d+)", f"{answer} {reference}")]
    return bool(verify(gold, target, float_rounding=max([DECIMAL_PLACES, *written]), timeout_seconds=seconds))


def _as_latex(text: str) -> str:
    text = re.sub(r"^(\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"^([-+]?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}", text)
    text = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\a-z])pi\b", r"\\pi ", text)
    return re.sub(r",? (?:and|or) ", ", ", text).replace("%", "\\%")
