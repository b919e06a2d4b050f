"""Columns and marks that change what a row teaches are followed, or refused by name."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftlaunch.data.fields import Field
from tests.data.helpers import numbered, prepare, refusal, write_jsonl


@pytest.fixture
def file(tmp_path):
    return lambda rows: write_jsonl(tmp_path / "a.jsonl", rows)


def duel(columns, judge, verdicts):
    """Two rows, in which first the one and then the other column has the good answer."""
    first, second = columns
    answers = [{first: "good", second: "bad"}, {first: "bad", second: "good"}]
    return [{"prompt": f"q{n}", **answers[n], judge: verdicts[n]} for n in range(2)]


def pairs(prepared):
    def answer(ids):
        return prepared.tokenizer.decode(ids).rpartition("assistant\n")[2].partition("<")[0]

    return [(answer(each.input_ids), answer(each.rejected_ids)) for each in prepared.examples()]


A_AND_B = ("response_a", "response_b")


@pytest.mark.parametrize(
    ("columns", "judge", "verdicts"),
    [
        (A_AND_B, "winner", ["a", "b"]),
        (A_AND_B, "winner", ["model_a", "model_b"]),
        (A_AND_B, "preference", ["Response A", "response_b"]),
        (A_AND_B, "choice", [1, 2]),
        (("answer1", "answer2"), "better", ["1", "2"]),
        (("answer1", "answer2"), "preferred", ["first", "second"]),
        (("response_0", "response_1"), "better_response_id", [0, 1]),
        (("outputA", "outputB"), "label", ["A", "B"]),
    ],
)
@pytest.mark.parametrize("named", [None, 1, -1])
def test_the_winner_column_decides_which_answer_is_chosen(file, columns, judge, verdicts, named):
    settings = dict(zip(("response", "rejected"), columns[::named], strict=True)) if named else {}
    assert pairs(prepare(file(duel(columns, judge, verdicts)), task="dpo", **settings)) == [("good", "bad")] * 2


def test_sft_learns_the_winner_and_kto_both_and_a_tie_is_left_out(file):
    rows = duel(A_AND_B, "winner", "ab")
    path = file([*rows, rows[0] | {"prompt": "even", "winner": "tie (bothbad)"}])
    prepared = prepare(path)
    assert prepared.learned() == [["good<|im_end|>"]] * 2
    assert prepared.summary.skipped == 1 and "(line 3)" in prepared.message("data_tie")
    assert [each.desirable for each in prepare(path, task="kto").examples()] == [True, False] * 2
    assert prepare(path, response="response_a").learned()[1] == ["bad<|im_end|>"]


def test_any_columns_can_be_named(file):
    path = file(duel(("mine", "yours"), "judge", ["mine", "yours"]))
    named = {"task": "dpo", "response": "mine", "rejected": "yours"}
    assert pairs(prepare(path, **named, preferred="judge")) == [("good", "bad")] * 2


@pytest.mark.parametrize(("judge", "verdicts"), [("labels", [1, 0]), ("winner", ["gpt", "llama"]), ("score_a", [9, 2])])
def test_a_judgement_that_cannot_be_read_is_refused_with_its_values(file, judge, verdicts):
    path = file(duel(A_AND_B, judge, verdicts))
    named = {"task": "reward", "response": "response_a", "rejected": "response_b"}
    assert f'has "{verdicts[0]}", "{verdicts[1]}"' in refusal(path, **named)
    assert "does not say clearly" in refusal(path, **named, preferred=judge)
    assert pairs(prepare(path, **named, preferred="none")) == [("good", "bad"), ("bad", "good")]


def test_a_winner_beside_chosen_and_rejected_changes_nothing(file):
    rows = [{"prompt": f"q{n}", "chosen": "good", "rejected": "bad", "winner": "ab"[n]} for n in range(2)]
    assert pairs(prepare(file(rows), task="dpo")) == [("good", "bad")] * 2


def test_a_reward_model_gets_each_pair_s_margin(file):
    rows = [{"prompt": f"q{n}", "chosen": "good", "rejected": "bad", "margin": m} for n, m in enumerate((3, "0.5", ""))]
    assert 'a "margin" that is not a number (line 3)' in refusal(file(rows), task="reward")
    assert [each.margin for each in prepare(file(rows[:2]), task="reward").examples()] == [3, 0.5]
    assert [each.margin for each in prepare(file(rows), task="dpo").examples()] == [None] * 3


def judged(values, column="label", answer="completion"):
    return [{"prompt": f"q{n}", answer: f"a{n}", column: value} for n, value in enumerate(values)]


@pytest.mark.parametrize("values", [(1, -1), ("+1", "-1.0"), ("Yes", "no"), ("good", "BAD"), ("👍", "👎")])
def test_verdicts_are_read_however_they_are_spelled(file, values):
    assert [each.desirable for each in prepare(file(judged(values)), task="kto").examples()] == [True, False]
    assert prepare(file(judged(values))).learned() == [["a0<|im_end|>"]]
    assert prepare(file(judged(values, "ok", "answer")), verdict="ok").learned() == [["a0<|im_end|>"]]
    assert prepare(file(judged(values)), verdict="none").summary.train == 2


@pytest.mark.parametrize("values", [(1, 0, -1), (1, 2, 1), ("meh", "wow", "meh")])
def test_grades_are_no_verdicts_and_the_refusal_names_them(file, values):
    said = refusal(file(judged(values)), task="kto")
    assert f'it has "{values[0]}", "{values[1]}"' in said and "data.verdict=COLUMN" in said


def test_a_row_without_the_answer_that_a_reward_needs_is_a_bad_row(file):
    essay = "First add 3 and 4, and then think about it for a while. " * 3
    path = file([{"question": f"q{n}", "answer": each} for n, each in enumerate(("2", None, " ", essay, r"\boxed{}"))])
    said = refusal(path, task="grpo", rewards=["length", "correct_answer"])
    assert "no answer for the reward correct_answer to compare with (lines 2, 3)" in said
    assert "no final answer that the reward correct_answer could find (lines 4, 5)" in said
    assert prepare(path, task="grpo", rewards=["exact_match"], on_bad_rows="skip").summary.train == 3
    assert prepare(path, task="grpo", rewards=["length"]).summary.train == 5
    assert "data.response" in refusal(file([{"question": "q"}]), task="grpo", rewards=["exact_match"])


def test_an_image_tag_is_an_image_and_html_stays_text(file):
    path = file([{"prompt": "Photo: <img>pics/2.png</img>\nWhat is it?", "completion": "A buoy."}])
    assert "the data has 1 image(s)" in refusal(path)
    assert "<img>pics/2.png</img>" in prepare(path, images="none").texts()[0]
    assert prepare(file([{"prompt": 'Is <img>text</img> or <img src="a.png"> valid?', "completion": "No."}])).texts()


TEMPLATE = '{"who": "{who}", "amount": {amount}, "urgent": {urgent}}'


@pytest.mark.parametrize(("cell", "amounts"), [("7", [5.0, 7]), ("007", ["5.0", "007"])], ids=["numbers", "codes"])
def test_a_json_template_teaches_valid_json(tmp_path, cell, amounts):
    rows = [['Bob "the builder"', "5.0", "True"], ["Al\\\nB", "", "false"], ["Zoë", cell, "['a', 1]"]]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([["text", "who", "amount", "urgent"], *([f"q{n}", *r] for n, r in enumerate(rows))])
    learned = prepare(tmp_path / "a.csv", prompt="text", response=TEMPLATE).learned()
    assert [json.loads(answer.removesuffix("<|im_end|>")) for (answer,) in learned] == [
        {"who": 'Bob "the builder"', "amount": amounts[0], "urgent": True},
        {"who": "Al\\\nB", "amount": None, "urgent": False},
        {"who": "Zoë", "amount": amounts[1], "urgent": ["a", 1]},
    ]


@given(st.text(min_size=1).filter(str.strip), st.text() | st.integers() | st.lists(st.text()))
def test_any_cells_give_valid_json_also_within_a_fence(who, amount):
    spec = '```json\\n[{"who": "Dear\\n{who}", "more": {"amount": {amount}}}]\\n```'
    filled = Field.parse("response", spec, ["who", "amount"], "a.csv").value(
        {"who": who, "amount": amount}, as_json=True
    )
    assert json.loads(filled.removeprefix("```json\n").removesuffix("\n```"))[0]["who"] == f"Dear\n{who}"


def test_every_unknown_column_of_a_template_is_named(file):
    said = refusal(file(numbered(1)), prompt="{promt} {context} {promt}", response="completion")
    assert (said.count('names "promt"'), said.count('names "context"')) == (1, 1)


def test_a_template_that_is_no_json_takes_cells_as_they_are(file):
    path = file([numbered(1)[0] | {"completion": 'a "b"'}])
    assert prepare(path, prompt="prompt", response='[{completion}] says "{prompt}"').learned() == [
        ['[a "b"] says "q0"<|im_end|>']
    ]
