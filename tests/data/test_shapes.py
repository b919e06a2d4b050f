import json

import pytest

from ftlaunch.data.store import Examples
from tests.data.helpers import SHARED, assistant, model, needs_shared, prepare, refusal, user, write_jsonl

SYSTEM = {"role": "system", "content": "s"}
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
PLAIN = "user:q|assistant:a|"


@pytest.mark.parametrize(
    ("row", "settings", "text"),
    [
        ({"prompt": "q", "completion": "a"}, {}, PLAIN),
        ({"text": "q", "category": "a"}, {}, PLAIN),
        ({"input": "q", "output": "a", "label": 3}, {}, PLAIN),
        ({"question": "q", "answer": 0}, {}, "user:q|assistant:0|"),
        ({"question": "q", "answer": {"k": "é"}}, {}, 'user:q|assistant:{"k": "é"}|'),
        ({"question": "q", "context": "c", "answer": "a"}, {}, "user:q\n\nc|assistant:a|"),
        ({"instruction": "q", "input": "", "output": "a", "text": "all of it"}, {}, PLAIN),
        (
            {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "k"]]},
            {"system": "unused"},
            "system:s|user:h|assistant:k|user:q\n\ni|assistant:a|",
        ),
        ({"messages": [user("q"), assistant("a"), user("bye")], "category": "x"}, {}, PLAIN),
        ({"messages": json.dumps([user("q"), assistant("a")])}, {}, PLAIN),
        ({"messages": repr([user("q"), assistant("a")])}, {}, PLAIN),
        ({"messages": [user([{"type": "text", "text": "q"}]), assistant("a")]}, {}, PLAIN),
        ({"conversations": SHAREGPT}, {"system": "s"}, "system:s|" + PLAIN),
        ({"prompt": [SYSTEM, user("q")], "completion": [assistant("a")]}, {}, "system:s|" + PLAIN),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, PLAIN),
        ({"text": "some text", "url": "u"}, {}, "some text|"),
        ({"body": "some text", "x": "u"}, {"response": "body"}, "some text|"),
        ({"X": "q", "y": "a"}, {"prompt": "x", "response": "Y"}, PLAIN),
        ({"x": "{y} ${z}", "y": "a"}, {"prompt": "Q: {x}\\nA:", "response": "y"}, "user:Q: {y} ${z}\nA:|assistant:a|"),
        ({"prompt": "q", "y": "a"}, {"response": '{"k": {"v": "{y}"}}'}, 'user:q|assistant:{"k": {"v": "a"}}|'),
        ({"prompt": "q", "y": "a"}, {"response": "{{y}} {y}"}, "user:q|assistant:{y} a|"),
        ({"question": "q", "answers": {"text": ["a"]}}, {"response": "answers.text[0]"}, PLAIN),
    ],
)
def test_shapes(tmp_path, row, settings, text):
    assert prepare(write_jsonl(tmp_path / "a.jsonl", [row]), **settings).texts() == [text]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        {"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "b"}},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
    ],
)
def test_preference_shapes(tmp_path, row):
    prepared = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), task="dpo")
    (example,) = prepared.examples()
    assert prepared.texts() == [PLAIN]
    assert example.rejected_ids[:-2] == example.input_ids[:-2]
    assert prepared.tokenizer.decode([label for label in example.rejected_labels if label >= 0]) == "b<|im_end|>"
    assert Examples(prepared.summary.folder, "train").lengths[:].tolist() == [2 * len(example.input_ids)]


@pytest.mark.parametrize(
    ("row", "settings", "said"),
    [
        ({"x": "q", "y": "a"}, {}, 'columns are "x", "y"\nfix: name it, as in data.prompt=x data.response=y'),
        ({"prompt": "q", "answer": "a", "response": "b"}, {}, "more than one column that could be the response"),
        ({"text": "q", "team": "a"}, {}, "data.prompt=text data.response=team; for raw text, data.response=text"),
        ({"question": "q", "answer": "a"}, {"prompt": "Q: {qestion}"}, 'did you mean "question"?'),
        ({"question": "q", "answer": "a"}, {"task": "dpo"}, "needs a better and a worse answer"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, {"task": "dpo"}, "the same chosen and rejected"),
        ({"messages": [user("q")]}, {}, "no assistant message to learn"),
        ({"messages": [{"role": "robot", "content": "q"}]}, {}, 'unknown role (line 1: "robot")'),
        ({"messages": [user([{"type": "image"}]), assistant("a")]}, {}, "1 for 0 images"),
        ({"text": "some text"}, {"parts": model(encoder_decoder=True)}, "needs an input and a target"),
    ],
)
def test_unclear_shapes_are_refused_with_what_to_type(tmp_path, row, settings, said):
    assert said in refusal(write_jsonl(tmp_path / "a.jsonl", [row]), **settings)


def test_an_answer_with_weight_zero_is_not_learned(tmp_path):
    row = {"messages": [user("q"), assistant("a", weight=0), user("r"), assistant("b")]}
    assert prepare(write_jsonl(tmp_path / "a.jsonl", [row])).learned() == [["b<|im_end|>"]]


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
def test_the_packaged_examples_are_clean(task):
    prepared = prepare(None, task=task, eval_size=None)
    assert (prepared.summary.train, prepared.summary.eval, prepared.findings) == (90, 10, [])
    assert "model-made" in prepared.summary.description


@needs_shared
@pytest.mark.parametrize(
    ("name", "detected", "skipped"),
    [
        ("banking77/test.csv", 'prompt "text", response "category"', 0),
        ("dialogsum/dev.jsonl", 'prompt "dialogue", response "summary"', 0),
        ("gsm8k/test.jsonl", 'prompt "question", response "answer"', 0),
        ("shapes/alpaca.json", 'prompt "instruction" then "input", response "output"', 0),
        ("shapes/preference_sharegpt.json", 'conversation "conversations", chosen "chosen", rejected "rejected"', 0),
        ("shapes/tool_calls_sharegpt.json", 'conversation "conversations", tools "tools"', 0),
        ("shapes/unpaired_messages.json", 'conversation "messages"', 46),
        ("shapes/web_text.jsonl", 'raw text "text"', 0),
    ],
)
def test_public_files_are_detected(name, detected, skipped):
    summary = prepare(SHARED / name, limit=20, max_length=2048).summary
    assert (summary.description.partition(": ")[2], summary.skipped) == (detected, skipped)


@needs_shared
def test_every_assistant_turn_of_public_tool_calls_is_learned_and_nothing_else():
    path = SHARED / "shapes/tool_calls_sharegpt.json"
    rows = json.loads(path.read_text(encoding="utf-8"))
    for row, learned in zip(rows, prepare(path, max_length=10**5, parts=model(positions=None)).learned(), strict=True):
        turns = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, text in zip(turns, learned, strict=True):
            if turn["from"] == "gpt":
                assert text == turn["value"] + "<|im_end|>"
            else:
                assert json.loads(text.splitlines()[1]) == json.loads(turn["value"])
