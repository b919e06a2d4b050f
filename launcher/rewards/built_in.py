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

from ftlaunch.config.schema import GrpoSettings
from ftlaunch.data.final_answer import final_answer
from ftlaunch.rewards.answer_matching import matches, plain_answer

TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
WHOLE_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)")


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
    return float(bool(WHOLE_NUMBER.fullmatch(plain_answer(final_answer(completion).text))))


def correct_answer(completion: str, reference: str, _settings: GrpoSettings) -> float:
    """The final answer equals the reference's, as a value or as words."""
    return float(matches(final_answer(completion), final_answer(reference)))


def exact_match(completion: str, reference: str, _settings: GrpoSettings) -> float:
    """The whole completion equals the reference, white space at the ends aside."""
    return float(bool(reference.strip()) and completion.strip() == reference.strip())


def length(completion: str, _reference: str, settings: GrpoSettings) -> float:
    """1 at `grpo.target_length` characters, falling towards 0 on both sides."""
    return min(len(completion), settings.target_length) / max(len(completion), settings.target_length)


BUILT_IN: dict[str, Callable[[str, str, GrpoSettings], float]] = {
    reward.__name__: reward
    for reward in (xml_count, soft_format, strict_format, integer_answer, correct_answer, exact_match, length)
}
READ_FINAL_ANSWER = ("correct_answer", "integer_answer")
