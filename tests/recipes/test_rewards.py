import pytest

from ftlaunch.config.schema import GrpoSettings
from ftlaunch.rewards.built_in import BUILT_IN

STRICT = "<reasoning>\n2 and 2\n</reasoning>\n<answer>\n4\n</answer>\n"


@pytest.mark.parametrize(
    ("name", "completion", "reference", "expected"),
    [
        ("integer_answer", "<answer>-1,000</answer>", "", 1),
        ("integer_answer", "<answer>1.5</answer>", "", 0),
        ("integer_answer", "about 4", "", 0),
        ("strict_format", STRICT, "", 1),
        ("strict_format", STRICT + "more", "", 0),
        ("soft_format", "So: <reasoning>a\nb</reasoning> <answer>4</answer>.", "", 1),
        ("soft_format", "<answer>4</answer><reasoning>a</reasoning>", "", 0),
        ("xml_count", STRICT, "", 1),
        ("xml_count", "<answer><answer></answer>" + "x" * 100, "", 0.15),
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "yes.", "yes", 0),
        ("exact_match", "", "", 0),
        ("length", "x" * 50, "", 1),
        ("length", "x" * 100, "", 0.5),
        ("length", "", "", 0),
    ],
)
def test_built_in_rewards(name, completion, reference, expected):
    assert BUILT_IN[name](completion, reference, GrpoSettings()) == pytest.approx(expected)
