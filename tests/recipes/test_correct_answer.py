import json
import random
import re
from pathlib import Path

import pytest

from ftlaunch.config.schema import Config, GrpoSettings
from ftlaunch.data.final_answer import final_answer
from ftlaunch.data.store import Row
from ftlaunch.rewards import answer_matching
from ftlaunch.rewards.built_in import correct_answer
from ftlaunch.rl.episodes import Episode, Problem
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.playing import Played
from ftlaunch.rl.scoring import Rewards
from tests.tiny import tiny_tokenizer

PUBLIC = Path(__file__).parents[3] / "shared/data"
STEPS = "#### Step 1\nCount the piers.\n#### Step 2\nAdd them: "


def score(completion, reference):
    return correct_answer(completion, reference, GrpoSettings())


def public_rows(name):
    if not (PUBLIC / name).exists():
        pytest.skip("needs the public data in ../shared/data")
    return [json.loads(line) for line in (PUBLIC / name).read_text().splitlines()]


RIGHT = [
    ("The answer is 12 (3 boxes of 4).", "12"),
    ("The answer is B) 42", "B"),
    ("The answer is negative 4", "-4"),
    ("The answer is 7. Wait, no, it is 8.", "8"),
    ("The answer is 02:30.", "2:30"),
    (r"Each gets $\boxed{\frac{3}{8}}$ of the catch.", r"\frac{3}{8}"),
    (r"So \boxed{\frac{3}{8}}", r"Split it in eight: $\boxed{\frac{3}{8}}$."),
    (r"\boxed{0.375}", r"\frac38"),
    (r"\boxed{\dfrac{6}{16}}", "3/8"),
    (r"$\boxed 7$", "7"),
    (r"First \boxed{5}, but I was wrong: \boxed{6}", "6"),
    (r"It is \boxed{-3}, not 5", "#### -3"),
    (r"<answer>$\boxed{\frac{1}{2}}$</answer>", "0.5"),
    (STEPS + r"\boxed{14}", "14"),
    (STEPS + "that makes 14.", "14"),
    ("#### 1. Count\nThere are 14.\n#### 2. Check\nThat holds.", "14"),
    ("\\boxed{14}\n\n#### Check", "14"),
    ("#### Final Answer: 14", "14"),
    ("2+2=4\n#### 4\n\nI hope that helps with all 3 parts.", "#### 4"),
    ("#### 1200.0", "#### 1,200"),
    ("#### Paris", "paris"),
    ("So it is $1,200.", "#### 1200"),
    ("Pens cost $5 and pads $6, so she pays $11.", "11"),
    ("It takes 3 + 4 = 7", "7"),
    ("The answer is **42**. I checked it 2 times.", "42"),
    ("The answer is 42, since 6 times 7 is that, unlike 41.", "42"),
    (r"Therefore $x = \frac{1}{6}$.", r"\frac16"),
    (r"The area is \(3\sqrt{13}\).", r"\sqrt{117}"),
    ("<answer>48 m^2</answer>", "48"),
    ("<answer>48 m²</answer>", "48"),
    ("<answer>48cm</answer>", "48"),
    ("<answer>48</answer>", "48 square meters"),
    (r"\boxed{48\text{ cm}^2}", "48"),
    (r"\boxed{60 \, \mathrm{km/h}}", "60"),
    ("<answer>5 hrs</answer>", "5 hours"),
    ("<answer>72 clips</answer>", "72"),
    ("<answer>Natalia sold 72 clips.</answer>", "72"),
    ("<answer>48 + 24 = 72 clips</answer>", "72"),
    ("<answer>35</answer>", "35%"),
    (r"\boxed{35\%}", "35"),
    ("<answer>0.35</answer>", "35%"),
    ("That is 12.5 percent of them: 12.5%.", r"\frac18"),
    (r"\boxed{\$32,\!348}", "32348"),
    (r"\boxed{1{,}000}", "1000"),
    (r"\boxed{1\,000}", "1000"),
    ("<answer>2.5 million</answer>", "2,500,000"),
    ("<answer>1e3</answer>", "1000"),
    ("<answer>2 1/2</answer>", "2.5"),
    ("<answer>½</answer>", "0.5"),
    ("<answer>\N{MINUS SIGN}3</answer>", "-3"),
    ("<answer>90°</answer>", r"90^\circ"),
    ("<answer>2π</answer>", r"2\pi"),
    ("<answer>sqrt(2)/2</answer>", r"\frac{\sqrt2}{2}"),
    (r"\boxed{5}", "x=5"),
    (r"\boxed{x = 5}", "5"),
    (r"\boxed{-2, 1}", "1,-2"),
    (r"\boxed{1 \text{ and } -2}", "1,-2"),
    (r"\boxed{2(k+1)}", "2k+2"),
    (r"\boxed{52}", "52_8"),
    (r"\boxed{C}", r"\text{(C)}"),
    (r"\boxed{\text{East}}", r"\text{east}"),
    ("<answer>paris</answer>", "Paris"),
    ("<reasoning>\n2 and 2\n</reasoning>\n<answer>\n4\n</answer>\n", "2+2=4\n#### 4"),
    ("The answer is Paris.", "Paris"),
    ("Apollo 11", "apollo 11"),
    ("<answer>72</answer>", "She sold 72 clips in all."),
    (r"<think>Perhaps \boxed{5}. No.</think> \boxed{6}", "6"),
    (r"Perhaps \boxed{5}. No.</think> It is 6.", "6"),
    ("<reasoning>\n2 and 2\n<answer>\n4\n</answer>", "4"),
]
WRONG = [
    ("The answer is 2024-03-04", "2024-04-03"),
    ("The answer is 2:30", "1:15"),
    ("The answer is 555-1234", "554-1233"),
    ("The answer is negative 4", "4"),
    ("The answer is not 7.", "7"),
    ("The answer is more than 3", "3"),
    ("The answer is €5", "$5"),
    ("The answer is 7. Wait, no, it is 8.", "7"),
    ("The answer is 12 (or maybe 13)", "12"),
    ("The answer is B) 42 or C) 43", "B"),
    (r"\boxed{5} or \boxed{6}", "6"),
    (r"It is \boxed{\frac{1}{6}}", "6"),
    (r"It is \boxed{\frac{1}{6}}", "1"),
    (r"It is \frac{1}{6}", "6"),
    ("<answer>5/9</answer>", "9"),
    ("It is 5/9", "9"),
    ("#### 1/2", "2"),
    (STEPS + r"\boxed{14}", "2"),
    ("#### Step 1\nCount the piers.\n#### Step 2", "2"),
    ("#### 1. Count\nThere are many.\n#### 2. Check", "2"),
    (r"First \boxed{5}, but I was wrong: \boxed{6}", "5"),
    (r"So 14 it is: \boxed{14", "14"),
    (r"<think>Perhaps \boxed{6}. Let me check", "6"),
    (r"<think>Perhaps \boxed{6}.</think> I give up.", "6"),
    ("<think>I could write <answer>6</answer>, or", "6"),
    ("<reasoning>That makes 6", "6"),
    ("<answer>5 or 6</answer>", "6"),
    ("<answer>It is either 5 or 6</answer>", "6"),
    ("The answer is 5 or 6.", "6"),
    (r"\boxed{5, 6}", "6"),
    ("3 + 4", "7"),
    ("What is 3 + 4?", "7"),
    ("<answer>3 + 4</answer>", "7"),
    ("10-3", "#### -3"),
    ("3", "#### -3"),
    ("14", "#### 4"),
    ("4.5", "#### 4"),
    ("<answer>48 m^2</answer>", "2"),
    ("<answer>48 cm</answer>", "48 m"),
    ("<answer>5 hours</answer>", "5 minutes"),
    ("<answer>2 million</answer>", "2"),
    ("<answer>0.35%</answer>", "35%"),
    (r"\boxed{2t}", "2"),
    (r"\boxed{2 x}", "2"),
    (r"\boxed{288}", r"288 \pi"),
    (r"\boxed{6}", "6 - 5i"),
    (r"\boxed{\sqrt{2}}", "2"),
    (r"\boxed{.0000673}", ".0000672"),
    (r"\boxed{0.33}", r"\frac13"),
    (r"\boxed{52_9}", "52_8"),
    (r"\boxed{(3,4)}", "(3,4]"),
    (r"\boxed{(1,-2)}", "(-2,1)"),
    (r"\boxed{\text{seat}}", r"\text{east}"),
    (r"\boxed{q - p}", "p - q"),
    ("Not Paris", "Paris"),
    ("Gemini 11", "Apollo 11"),
    ("<answer></answer>", ""),
    ("", "#### 0"),
]


@pytest.mark.parametrize(("completion", "reference"), RIGHT)
def test_a_right_answer_scores_1(completion, reference):
    assert score(completion, reference) == 1


@pytest.mark.parametrize(("completion", "reference"), WRONG)
def test_a_wrong_answer_scores_0(completion, reference):
    assert score(completion, reference) == 0


def wrong_variants(answer, rng):
    """Changes that alter any answer's value: one digit, the sign, and the answer as a part of something else."""
    digits = [match.start() for match in re.finditer(r"\d", answer)]
    for place in rng.sample(digits, min(2, len(digits))):
        yield answer[:place] + str((int(answer[place]) + 1) % 10) + answer[place + 1 :]
    if re.fullmatch(r"-?\d+", answer) and abs(int(answer)) > 1:
        yield from (str(-int(answer)), rf"\frac{{1}}{{{answer}}}", rf"\sqrt{{{answer}}}", rf"{answer}\pi")
    yield f"{answer}, 987"


def test_every_right_answer_of_math_500_scores_1_and_no_wrong_variant_does():
    rng = random.Random(0)
    for row in public_rows("math/test.jsonl"):
        answer = row["answer"]
        assert final_answer(row["solution"]).text == answer.strip()
        assert score(row["solution"], answer) == 1, answer
        assert score(rf"{STEPS}$\boxed{{{answer}}}$", row["solution"]) == 1, answer
        for variant in wrong_variants(answer, rng):
            assert score(rf"It is not {answer}, but $\boxed{{{variant}}}$.", answer) == 0, (answer, variant)


def test_gsm8k_s_solutions_score_against_their_own_number_only():
    for row in public_rows("gsm8k/test.jsonl"):
        number = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
        assert score(f"So she has {number} of them.", row["answer"]) == 1
        assert score(row["answer"], str(number + 1)) == 0


@pytest.mark.parametrize(("prompt", "expected"), [("assistant\n<think>\n", [0, 1]), ("assistant\n", [1, 1])])
def test_a_thought_that_the_prompt_has_opened_must_be_closed(prompt, expected):
    tokenizer = tiny_tokenizer()
    config = Config(task="grpo", grpo=GrpoSettings(rewards=["correct_answer"]))
    row = Row([{"role": "user", "content": "q"}], "6", tokenizer.encode(prompt), {})
    episodes = [
        Episode("", [], row.prompt_ids, text=text) for text in (r"Perhaps \boxed{6}, or", r"Hm.</think>\boxed{6}")
    ]
    rewards = Rewards(config, tokenizer.decode, {}, None, Onlooker())
    rewards.score([Played(Problem(row, ""), each) for each in episodes], None, 0)
    assert [each.rewards["correct_answer"] for each in episodes] == expected


def test_an_answer_that_takes_for_ever_to_compute_scores_0(monkeypatch):
    monkeypatch.setattr(answer_matching, "SECONDS_TO_COMPARE", 1)
    assert score(r"\boxed{9^{9^{9^{9}}}}", "6") == 0
