"""The built-in rewards. Each scores one completion, given the row's reference answer.

The three format rewards ask for

    <reasoning>
    ...
    </reasoning>
    <answer>
    ...
    </answer>
"""

import re
from collections.abc import Callable
from decimal import Decimal

from ftlaunch.config.schema import GrpoSettings

TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
NUMBER = re.compile(r"(?<![\w.])([-+]?)[$€£]?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")


def final_answer(text: str) -> str:
    """What stands in the last `<answer>` tag, in `\\boxed{}` or after GSM8K's `####`; otherwise all of the text."""
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if "####" in text:
        return text.rpartition("####")[2].strip().partition("\n")[0]
    boxed = re.findall(r"\\boxed\{([^{}]*)\}", text)
    return str(boxed[-1] if boxed else text).strip()


def _as_number(match: re.Match[str]) -> Decimal:
    return Decimal(match[1] + match[2].replace(",", ""))


def _plain(text: str) -> str:
    return final_answer(text).replace("\N{MINUS SIGN}", "-").rstrip(".")


def xml_count(completion: str, _reference: str, _settings: GrpoSettings) -> float:
    """A quarter for each tag that appears exactly once, less a little for text after the answer."""
    trailing = completion.rpartition("</answer>")[2].strip() if "</answer>" in completion else ""
    return sum(completion.count(tag) == 1 for tag in TAGS) / 4 - min(0.25, len(trailing) / 1000)


def soft_format(completion: str, _reference: str, _settings: GrpoSettings) -> float:
    """The reasoning and then the answer, each in its tags, anywhere."""
    return float(bool(re.search(r"<reasoning>.*</reasoning>\s*<answer>.*</answer>", completion, re.DOTALL)))


def strict_format(completion: str, _reference: str, _settings: GrpoSettings) -> float:
    """Exactly the format, with each tag on its own line."""
    shape = re.fullmatch(r"<reasoning>\n.+\n</reasoning>\n<answer>\n.+\n</answer>", completion.strip(), re.DOTALL)
    return float(bool(shape) and all(completion.count(tag) == 1 for tag in TAGS))


def integer_answer(completion: str, _reference: str, _settings: GrpoSettings) -> float:
    """The final answer is a whole number and nothing else."""
    match = NUMBER.fullmatch(_plain(completion))
    return float(bool(match and "." not in match[2]))


def correct_answer(completion: str, reference: str, _settings: GrpoSettings) -> float:
    """The last number of the final answer equals the reference's; for a reference that is no number, the text does."""
    given, expected = _plain(completion), _plain(reference)
    if not (number := NUMBER.fullmatch(expected)):
        return float(given.casefold() == expected.casefold())
    numbers = list(NUMBER.finditer(given))
    return float(bool(numbers) and _as_number(numbers[-1]) == _as_number(number))


def exact_match(completion: str, reference: str, _settings: GrpoSettings) -> float:
    """The whole completion equals the reference, white space at the ends aside."""
    return float(completion.strip() == reference.strip())


def length(completion: str, _reference: str, settings: GrpoSettings) -> float:
    """1 at `grpo.target_length` characters, falling towards 0 on both sides."""
    return min(len(completion), settings.target_length) / max(len(completion), settings.target_length)


BUILT_IN: dict[str, Callable[[str, str, GrpoSettings], float]] = {
    reward.__name__: reward
    for reward in (xml_count, soft_format, strict_format, integer_answer, correct_answer, exact_match, length)
}
NEED_REFERENCE = ("correct_answer", "exact_match")
