import json
import shutil

import pytest

from ftlaunch.data.store import Examples
from ftlaunch.evaluation import suspects
from ftlaunch.evaluation.classes import class_table, confusions, macro_f1
from ftlaunch.evaluation.tool_calls import call_measures
from ftlaunch.generation.responses import _tagged
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from tests.driving import ftlaunch, ftlaunch_json, train
from tests.inference.tasks import INPUTS, SWAPPED, TEAMS, read_lines, write_lines


def test_labels_mistakes_and_suspects_reach_terminal_report_and_card(tickets):
    with (card := tickets / "model" / "README.md").open("a") as file:
        file.write("\n## Mine\n\nA remark.\n")
    printed = ftlaunch("eval", tickets).stdout
    scores = json.loads((tickets / "eval.json").read_text())
    original, tuned = scores["original"], scores["tuned"]
    assert scores["labels"] == sorted(TEAMS.values())
    assert (original["invalid_labels"], tuned["invalid_labels"]) == (1, 0)
    assert tuned["label_accuracy"] == tuned["exact_match"] == pytest.approx(29 / 30)
    assert tuned["macro_f1"] == pytest.approx((3 + 12 / 13 + 10 / 11) / 5)
    assert scores["confusions"] == [{"reference": "returns", "predicted": "billing", "rows": 1}]
    assert [each["correct"] for each in read_lines(tickets / "eval-answers.jsonl")] == [True] * 29 + [False]
    assert [each["row"] for each in scores["mistakes"]] == ["test.csv line 31"]
    first = {each["row"]: each["reference"] for each in scores["suspects"][:3]}
    assert first == {f"train.csv line {line}": label for line, label in SWAPPED.items()}
    assert all(each["label"] == TEAMS[each["prompt"].split()[-1]] for each in scores["suspects"][:3])
    for text in (printed, (tickets / "report.html").read_text(encoding="utf-8")):
        assert all(each in text for each in ("96.7%", "test.csv line 31", *first))
    assert "macro_f1" in card.read_text() and card.read_text().endswith("A remark.\n")


def test_a_cpu_searches_a_smaller_sample_for_wrong_labels(tickets, monkeypatch):
    run = RunFolder(tickets)
    trained = TrainedRun.open(run, run.config(["hardware.device=cpu"]))
    lengths = Examples(run.data, "train").lengths
    monkeypatch.setattr(suspects, "DEFAULT_TOKENS_ON_CPU", 500)
    assert 500 - lengths[:].max() < lengths[suspects.rows_to_search(trained, None)].sum() <= 500
    assert len(suspects.rows_to_search(trained, 50)) == 50


@pytest.mark.release
def test_a_run_that_makes_no_call_scores_nothing_for_calls(caller):
    scores = ftlaunch_json("eval", caller, f"data.eval_path={INPUTS / 'tools.jsonl'}", "data.limit=4", "--suspects=0")
    original, tuned = scores["original"], scores["tuned"]
    assert (scores["rows"], scores["turns"]) == (4, 8) and "suspects" not in scores
    assert original["valid_tool_calls"] == original["tool_name_accuracy"] == original["tool_arguments_accuracy"] == 0
    assert tuned["valid_tool_calls"] == tuned["tool_name_accuracy"] == 1 and tuned["unwanted_tool_calls"] == 0
    calls = read_lines(caller / "eval-answers.jsonl")[::2]
    assert all("get_weather" in each["reference"] and each["prompt"].startswith("Weather in") for each in calls)
    assert tuned["tool_arguments_accuracy"] == sum(each["tuned"] == each["reference"] for each in calls) / 4


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (call("g", "{}") + call("f", '{"b": [2.0], "a": 1}'), [1, 1, 1]),
        (call("f", '{"a": true, "b": [2]}') + call("g", "{}"), [1, 1, 0]),
        (call("f", '{"a": 1, "b": [2]}'), [1, 0, 0]),
        (call("f", '{"a": 1') + call("g", "{}"), [0, 0, 0]),
        (call("f", "3"), [0, 0, 0]),
        ("<tool_call>[]</tool_call>", [0, 0, 0]),
        ("I would call f.", [0, 0, 0]),
    ],
)
def test_calls_are_scored_by_form_function_and_arguments(answer, expected):
    reference = call("f", '{"a": 1, "b": [2]}') + call("g", "{}")
    measures = call_measures(_tagged("<think>", "</think>", ["<end>"]), [answer], [reference])
    assert [each.mean for each in measures.values()] == expected


@pytest.mark.release
def test_every_learned_turn_is_scored_with_its_reasoning_marks(learner, tiny, tmp_path):
    from transformers import AutoTokenizer

    model = shutil.copytree(tiny(initializer_range=0.05, vocab_size=576), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(model)
    turns = [("Hello", "Thank you", {"weight": 0}), ("What", "yes", {}), ("Think", "<think>three</think>no", {})]
    rows = [
        {
            "messages": [
                message
                for asked, answer, more in turns
                for message in (
                    {"role": "user", "content": f"{asked} {n}"},
                    {"role": "assistant", "content": answer, **more},
                )
            ]
        }
        for n in range(20)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    run = train(tmp_path / "run", *learner, f"model.name={model}", f"data.path={data}", "train.max_steps=40")
    assert ftlaunch_json("eval", run)["tuned"]["exact_match"] == 1
    found = [(each["prompt"].split()[0], each["reference"]) for each in read_lines(run / "eval-answers.jsonl")]
    assert found == [("What", "yes"), ("Think", "<think>three</think>no")] * 4


def test_scores_by_class():
    predicted, expected = ["a", "A", "b", "c", "a"], ["a", "a", "a", "b", "b"]
    table = {row.pop("label"): list(row.values()) for row in class_table(predicted, expected)}
    assert table == {"b": [2, 0, 0, 0], "c": [0, 0, None, 0], "a": [3, 2 / 3, 2 / 3, 2 / 3]}
    assert macro_f1(predicted, expected) == pytest.approx(2 / 9)
    assert len(confusions(predicted, expected)) == 3
