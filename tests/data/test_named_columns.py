"""The settings with which a source is read exactly as it is described. Their tokens are held in test_peer_tokens.py."""

import pytest

from ftlaunch.config.schema import SourceConfig, WeightedSource
from tests.data.helpers import numbered, prepare, refusal, write_jsonl

COLUMNS = {"prompt": "prompt", "response": "completion"}


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="rows.jsonl": write_jsonl(tmp_path / name, rows)


def test_a_column_that_is_named_must_be_there_unless_it_is_optional(file):
    rows = file([{"prompt": "q", "completion": "a", "persona": "Be brief."}])
    assert "did you mean data.columns.system=persona?" in refusal(rows, columns=COLUMNS | {"system": "persna"})
    assert prepare(rows, columns=COLUMNS | {"system": "rules?"}).texts() == ["user:q|assistant:a|"]
    assert prepare(rows, columns=COLUMNS, response="persona").texts() == ["user:q|assistant:Be brief.|"]


@pytest.mark.parametrize(("sample", "examples", "distinct"), [(0.3, 3, 3), (4, 4, 4), (25, 25, 10)])
def test_a_sample_is_drawn_from_its_own_source(file, sample, examples, distinct):
    paths = [str(file(numbered(10, name), f"{name}.jsonl")) for name in "xy"]
    texts = prepare(None, sources=[WeightedSource(path=paths[0], sample=sample), WeightedSource(path=paths[1])]).texts()
    assert (len(texts) - 10, len(set(texts)) - 10) == (examples, distinct)


def test_rows_that_are_left_out_for_their_length_are_counted(file):
    rows = file([*numbered(3), {"prompt": "q " * 99, "completion": "a"}])
    prepared = prepare(rows, max_length=40, long_rows="drop")
    assert (prepared.summary.train, prepared.summary.skipped) == (3, 1)
    assert "1 of 4 rows" in prepared.message("data_too_long")
    assert "is over 40 tokens (line 4" in refusal(rows, max_length=40, long_rows="refuse")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "give the labels unshifted"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "another number of labels"),
        ({"input_ids": [5, -6], "labels": [5, -6]}, "whole numbers"),
        ({"input_ids": [5, 99999], "labels": [5, 99999]}, "the first: 99,999"),
    ],
)
def test_tokenized_rows_are_checked(file, row, problem):
    assert problem in refusal(file([row, row]), columns={"input_ids": "input_ids", "labels": "labels"})


def test_a_transform_makes_the_columns_and_its_failure_names_the_row(file, tmp_path):
    (tmp_path / "shaping.py").write_text(
        "def ask(row):\n"
        "    return {'prompt': 'Pier ' + row['pier'], 'completion': 'Open'}\n"
        "def for_axolotl(cfg, *args, **kwargs):\n"
        "    return lambda row, tokenizer=None: ask(row), {'remove_columns': ['pier']}\n"
    )
    for transform in (f"{tmp_path}/shaping.py:ask", f"axolotl:{tmp_path}/shaping.py:for_axolotl"):
        assert prepare(file([{"pier": "1"}]), transform=transform).texts() == ["user:Pier 1|assistant:Open|"]
    assert "(line 2: TypeError" in refusal(file([{"pier": "1"}, {"pier": 2}]), transform=transform)


def test_each_held_out_source_has_its_own_columns(file):
    held_out = [
        SourceConfig(path=str(file([{"ask": "x", "reply": "y"}], "a.jsonl")), prompt="ask", response="reply"),
        SourceConfig(path=str(file(numbered(5, "b"), "b.jsonl")), split="train[:1]"),
    ]
    prepared = prepare(file(numbered(3)), eval_sources=held_out, eval_size=None)
    assert prepared.texts("eval") == ["user:x|assistant:y|", "user:b0|assistant:a0|"]
