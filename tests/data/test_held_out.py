"""Rows are held out by what they say, so no way of saving a file again moves them to the other side."""

import random

import pytest

from ftlaunch.data.store import Examples
from tests.data.helpers import assistant, numbered, prepare, user, write_jsonl


def answers(prepared, split):
    return {text.rpartition("assistant:")[2] for text in prepared.texts(split)}


@pytest.fixture
def prepared(tmp_path):
    return lambda rows, **settings: prepare(write_jsonl(tmp_path / "a.jsonl", rows), **{"eval_size": None} | settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"seed": 1}, {"prompt": "Question: {prompt}", "system": "Be brief."}, {"limit": 100, "eval_size": 20}],
)
def test_the_same_rows_are_held_out_whatever_the_order_the_seed_and_the_template(prepared, settings):
    rows = numbered(200)
    first = answers(prepared(rows), "eval")
    random.Random(0).shuffle(rows)
    assert len(first) == 20 and answers(prepared(rows, **settings), "eval") == first


def test_a_grown_file_holds_out_no_row_that_the_smaller_one_trained_on(prepared):
    small, grown = prepared(numbered(1000)), prepared(numbered(1100)[::-1], seed=1)
    assert grown.summary.eval == 100 and not answers(grown, "eval") & answers(small, "train")


def test_through_three_stages_what_was_trained_on_is_never_held_out_and_the_reverse(prepared):
    first = prepared(numbered(100))
    other = prepared([{"prompt": f"other {n}", "completion": f"b{n}"} for n in range(50)], after=first)
    pairs = [{"prompt": f"q{n}", "chosen": f"a{n}", "rejected": "no"} for n in range(300)]
    third = prepared(pairs, task="dpo", after=other, seed=2, system="Be kind.")
    assert not answers(third, "eval") & answers(first, "train")
    assert answers(first, "eval") < answers(third, "eval") and third.summary.eval_seen == 0


def test_rows_that_are_added_after_a_stage_without_held_out_rows_are_mostly_learned(prepared):
    second = prepared(numbered(600), after=prepared(numbered(500), eval_size=0))
    new = {f"a{number}|" for number in range(500, 600)}
    assert answers(second, "eval") < new and 0 < second.summary.eval < 20
    assert "an earlier stage trained on the others" in second.message("data_split")


def test_where_every_row_was_trained_on_the_scores_are_said_to_flatter(prepared):
    second = prepared(numbered(50), after=prepared(numbered(50), eval_size=0))
    assert second.message("held_out_seen").startswith("5 of the 5 scored rows")


def test_the_turns_of_one_conversation_stay_together_when_each_is_a_row(prepared):
    rows = []
    for number in range(60):
        opening = [user(f"q{number}"), assistant(f"a{number}")]
        rows += [{"messages": opening}, {"messages": [*opening, user("more"), assistant("no")]}]
    found = prepared(rows)
    held_out, trained = ({text.partition("|")[0] for text in found.texts(split)} for split in ("eval", "train"))
    assert len(held_out) == 6 and not held_out & trained


def test_a_held_out_file_is_capped_to_the_same_rows_in_any_order(prepared, tmp_path):
    drawn = []
    for seed, rows in enumerate((numbered(30, "other"), numbered(30, "other")[::-1])):
        found = prepared(numbered(5), eval_path=str(write_jsonl(tmp_path / "b.jsonl", rows)), eval_size=4, seed=seed)
        drawn.append({Examples(found.summary.folder, "eval").row(number).reference for number in range(4)})
    assert drawn[0] == drawn[1]
