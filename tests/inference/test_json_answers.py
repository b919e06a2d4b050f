import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate
from transformers import AutoTokenizer

from ftlaunch.data.json_templates import json_texts
from ftlaunch.evaluation.json_answers import closed_fields, json_measures, quoted_texts, schema_of
from ftlaunch.prediction.fields import FieldColumns
from tests.driving import ftlaunch, ftlaunch_json, train

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from("abc")
KEYS = st.sampled_from("xyz")
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5)


@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1))
def test_the_answers_fit_the_schema_that_they_show(answers):
    for answer in answers:
        validate(answer, schema_of(answers))


def test_only_values_that_keep_coming_back_are_a_choice():
    answers = [{"team": "ab"[n % 2], "name": "ab"[n % 2] * (1 + n // 11)} for n in range(12)]
    assert schema_of(answers)["properties"] == {
        "team": {"type": "string", "enum": ["a", "b"]},
        "name": {"type": "string"},
    }


def test_fields_are_compared_by_value():
    reference = '{"who": {"name": "Al"}, "sum": 1, "paid": true}'
    answers = [
        '{"paid":true,"sum":1.0,"who":{"name":" al"}}',
        '{"who": {"name": "Al"}, "sum": "1", "paid": 1}',
        reference[:-1],
    ]
    assert {name: each.values for name, each in json_measures(answers, [reference] * 3).items()} == {
        "valid_json": [1, 1, 0],
        "exact_match": [1, 0, 0],
        "fields/who.name": [1, 1, 0],
        "fields/sum": [1, 0, 0],
        "fields/paid": [1, 0, 0],
    }


def test_columns_are_learned_as_an_object_scored_by_field_and_predicted_into_columns(learner, tmp_path):
    rows = [(f"Send {n} to {('Al', 'Bo')[n % 2]}", ("Al", "Bo")[n % 2], n, n > 20) for n in range(40)]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "who", "sum", "is large"), *rows])
    words = [f"data.path={tmp_path / 'rows.csv'}", "data.prompt=text", "data.response=[who,sum,is large]"]
    run = train(tmp_path / "run", *learner, *words, "train.max_steps=60", "data.eval_size=6")
    scores = ftlaunch_json("eval", run, "--suspects=0")
    assert scores["original"]["valid_json"] == 0 and "rougeL" not in scores["tuned"]
    assert scores["tuned"]["valid_json"] >= scores["tuned"]["fields/who"] > scores["tuned"]["fields/sum"]
    assert "sum" in next(each for each in scores["mistakes"] if "differing_fields" in each)["differing_fields"]

    (tmp_path / "new.jsonl").write_text('{"text": "Send 7 to Bo", "who": "mine"}\n{"text": "???", "who": ""}\n')
    ftlaunch("predict", run, tmp_path / "new.jsonl", "-o", tmp_path / "out.jsonl")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["who"] == "mine" and first["predicted_who"] == "Bo"
    for row in (first, second):
        assert json.loads(row["prediction"]) == {
            "who": row["predicted_who"],
            "sum": row["sum"],
            "is large": row["is large"],
        }
        assert (type(row["sum"]), type(row["is large"])) == (int, bool)


def test_a_number_among_text_keeps_its_spelling():
    references = ['{"version": 1.10, "price": 1.10}', '{"version": "2.0.1", "price": 3}']
    measures = json_measures(['{"version": 1.1, "price": 1.1}', references[1]], references)
    assert (measures["fields/version"].values, measures["fields/price"].values) == ([0, 1], [1, 1])
    columns = FieldColumns(schema_of(list(map(json.loads, references))), [])
    assert columns.cells(references[0]) == {"version": "1.10", "price": 1.1}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"count": 7.0, "price": 12, "paid": false}', "[7, 12, false]"),
        ('{"count": "seven", "price": [1], "paid": "false"}', "[null, null, null]"),
        ('{"count": 7.5, "price": true, "paid": 1}', "[null, null, null]"),
        ('{"count": 1e999, "price": 9007199254740993}', "[null, null, null]"),
    ],
)
def test_a_column_holds_the_answers_value_or_none(answer, expected):
    columns = FieldColumns(schema_of([{"count": 1, "price": 0.5, "paid": True}]), [])
    assert json.dumps(list(columns.cells(answer).values())) == expected


def test_spaces_around_a_cell_are_no_part_of_its_field():
    assert json_texts([" Sunday ", " 4 "], ["value", "value"]) == ['"Sunday"', "4"]


def test_a_field_that_is_copied_from_the_prompt_stays_open():
    answers = [{"item": item, "mood": mood} for item in ("chair", "desk") for mood in ("glad", "sad")] * 3
    prompts = [f"Are they glad or sad? I got my {each['item'].upper()}." for each in answers]
    assert closed_fields(schema_of(answers, quoted_texts(answers, prompts))) == ["mood"]


def test_a_column_has_one_type(job, tiny, tmp_path):
    rows = "".join(f"Row {n},{94100 + n if n else '02134'},{n if n != 1 else 'n/a'}\n" for n in range(20))
    (tmp_path / "rows.csv").write_text(f"text,zip,count\n{rows}")
    words = [f"data.path={tmp_path / 'rows.csv'}", "data.prompt=text", "data.response=[zip,count]", "data.eval_size=0"]
    ftlaunch("data", *job, *words, "--dump", tmp_path / "dump.jsonl")
    seventh = json.loads((tmp_path / "dump.jsonl").read_text().splitlines()[7])
    assert '{"zip": "94107", "count": 7}' in AutoTokenizer.from_pretrained(tiny()).decode(seventh["input_ids"])
