"""Conversations as the chat APIs and other training tools write them."""

import csv
import json
import random

import pytest

from tests.data.helpers import assistant, calling, prepare, refusal, result, system, user, write_jsonl

SCHEMA = {"type": "object", "properties": {"box": {"type": "integer"}}}
FIND = {"name": "find", "description": "Finds a box.", "parameters": SCHEMA}
NAMED, BOX = {"name": "find", "description": "Finds a box."}, {"box": 1}
CALL = json.dumps({"name": "find", "arguments": BOX})
EXPECTED = (
    f"system:Be brief.\n\nYou can call these tools:\n{json.dumps({'type': 'function', 'function': FIND})}|user:Where?|"
    f"assistant:<think>\nHm.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>|"
    'user:<tool_response>\n{"shelf": 2}\n</tool_response>|assistant:Shelf 2.|'
).replace("\n\n\n", "\n\n")
SHELF = '{"shelf": 2}'
OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": json.dumps(BOX)}}


def text(value, key="text", kind="text"):
    return [{"type": kind, key: value}]


def langchain(kind, content, **more):
    return {"type": kind, "content": content, "additional_kwargs": {}, "response_metadata": {}, "id": None, **more}


LANGCHAIN = [
    langchain("system", "Be brief."),
    langchain("human", "Where?"),
    langchain(
        "ai",
        "",
        additional_kwargs={"reasoning_content": "Hm.", "tool_calls": [OPENAI_CALL]},
        tool_calls=[{"name": "find", "args": BOX, "id": "c", "type": "tool_call"}],
        invalid_tool_calls=[],
    ),
    langchain("tool", SHELF, tool_call_id="c", status="success"),
    langchain("ai", "Shelf 2."),
]
CLASSES = {"system": "System", "human": "Human", "ai": "AI", "tool": "Tool"}
FORMATS = {
    "openai": {
        "tools": [{"type": "function", "function": FIND}],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            user(text("Where?")),
            assistant(None, reasoning_content="Hm.", tool_calls=[OPENAI_CALL], refusal=None),
            result(SHELF, tool_call_id="c"),
            assistant("Shelf 2."),
        ],
    },
    "openai responses": {
        "tools": [{"type": "function", **FIND}],
        "input": [
            system("Be brief."),
            {"type": "message", **user(text("Where?", kind="input_text"))},
            {"type": "reasoning", "id": "r", "summary": text("Hm.", kind="summary_text")},
            {"type": "function_call", "call_id": "c", "name": "find", "arguments": json.dumps(BOX)},
            {"type": "function_call_output", "call_id": "c", "output": SHELF},
        ],
        "output": [{"type": "message", **assistant(text("Shelf 2.", kind="output_text"))}],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            user("Where?"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "find", "input": BOX},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "c", "content": text(SHELF)}]),
            assistant(text("Shelf 2.")),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FIND]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Where?"}]},
            {
                "role": "model",
                "parts": [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "find", "args": BOX}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"shelf": 2}}}]},
            {"role": "model", "parts": [{"text": "Shelf 2."}]},
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "Where?"}]),
            assistant(
                [
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    {"toolUse": {"toolUseId": "c", "name": "find", "input": BOX}},
                ]
            ),
            user([{"toolResult": {"toolUseId": "c", "content": [{"json": {"shelf": 2}}]}}]),
            assistant([{"text": "Shelf 2."}]),
        ],
    },
    "langchain": {"tools": [FIND], "messages": LANGCHAIN},
    "langchain to_dict": {"tools": [FIND], "messages": [{"type": each["type"], "data": each} for each in LANGCHAIN]},
    "langchain dumpd": {
        "tools": [FIND],
        "messages": [
            {"lc": 1, "type": "constructor", "id": ["langchain", f"{CLASSES[each['type']]}Message"], "kwargs": each}
            for each in LANGCHAIN
        ],
    },
    "ms-swift": {
        "tools": json.dumps([{"type": "function", "function": FIND}]),
        "messages": [
            system("Be brief."),
            user("Where?"),
            assistant("<think>\nHm.\n</think>"),
            {"role": "tool_call", "content": CALL},
            {"role": "tool_response", "content": SHELF},
            assistant("Shelf 2.", loss=True),
        ],
    },
    "llama-factory": {
        "system": "Be brief.",
        "tools": json.dumps([FIND]),
        "conversations": [
            {"from": "human", "value": "Where?"},
            {"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n{CALL}"},
            {"from": "observation", "value": SHELF},
            {"from": "gpt", "value": "Shelf 2."},
        ],
    },
    "llama-factory v1": {
        "tools": json.dumps([FIND]),
        "messages": [
            system(text("Be brief.", "value")) | {"loss_weight": 0.0},
            user(text("Where?", "value")) | {"loss_weight": 0.0},
            assistant(text("Hm.", "value", "reasoning") + text(CALL, "value", "tool_call"), loss_weight=1.0),
            result(text(SHELF, "value"), loss_weight=0.0),
            assistant(text("Shelf 2.", "value"), loss_weight=1.0),
        ],
    },
}


@pytest.fixture
def one(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "a.jsonl", list(rows))


def as_csv(path, row):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_example(one, tmp_path, name):
    for path in (one(FORMATS[name]), as_csv(tmp_path / "a.csv", FORMATS[name])):
        prepared = prepare(path)
        assert [
            each.replace("\n\n\n", "\n\n").replace(">\n<tool_call>", ">\n\n<tool_call>") for each in prepared.texts()
        ] == [EXPECTED]
        assert len(prepared.learned()[0]) == 2 and not prepared.codes()


WRAPPED = {
    "input": {"messages": [user("q")], "parallel_tool_calls": True},
    "preferred_output": [assistant("a")],
    "non_preferred_output": [assistant("b")],
}
PRINTED = "[{'role': 'user', 'content': 'q'}\n {'role': 'assistant', 'content': '%s'}]"


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (WRAPPED, {}),
        (WRAPPED, {"response": "preferred_output", "rejected": "non_preferred_output"}),
        (WRAPPED, {"prompt": "input"}),
        (WRAPPED, {"prompt": "input.messages"}),
        ({"messages": [user("q"), assistant("a")], "rejected_response": "b"}, {}),
        ({"messages": [user("q"), assistant("a")], "rejected_messages": [user("q"), assistant("b")]}, {}),
        ({"chosen_messages": [user("q"), assistant("a")], "rejected_messages": [user("q"), assistant("b")]}, {}),
        ({"query": "q", "response": "a", "rejected_response": "b"}, {}),
        ({"prompt": "q", "chosen": PRINTED % "a", "rejected": PRINTED % "b"}, {}),
        ({"prompt": "q", "chosen": json.dumps(assistant("a")), "rejected": repr(assistant("b"))}, {}),
    ],
)
def test_preference_formats(one, row, settings):
    pairs = prepare(one(row), task="dpo", **settings)
    assert pairs.texts() == prepare(one(row), **settings).texts() == ["user:q|assistant:a|"]
    assert (
        pairs.tokenizer.decode([label for label in pairs.examples()[0].rejected_labels if label >= 0]) == "b<|im_end|>"
    )


def test_the_tools_of_a_wrapped_request_are_shown(one):
    row = WRAPPED | {"input": {"messages": [user("q")], "tools": [FIND]}}
    assert "Finds a box." in prepare(one(row), task="dpo").texts()[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": text("q"), "completion": text("a")},
        {"prompt": "q", "completion": [{"text": "a"}]},
        {"prompt": "q", "completion": {"choices": [{"index": 0, "message": assistant("a")}]}},
        {"prompt": "q", "completion": {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}}]}},
        {"custom_id": "1", "body": {"model": "m", "messages": [user("q"), assistant("a")]}},
        {"conversation": [{"human": "q", "assistant": "a"}]},
        {"messages": [user({"text": "q"}), assistant({"text": "a"})]},
        {"thread": [user("q"), assistant("a")]},
        {"id": "r1", "question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}},
        {"question": "q", "answers": [{"text": "a", "answer_start": 1}]},
    ],
)
def test_wrappers_are_not_learned(one, row):
    assert prepare(one(row)).texts() == ["user:q|assistant:a|"]


@pytest.mark.parametrize("extra", [{"meta": {"messages": [user("x"), assistant("y")]}}, {"contents": [{"title": "t"}]}])
def test_a_column_that_only_looks_like_a_conversation_does_not_replace_the_prompt(one, extra):
    assert prepare(one({"prompt": "q", "completion": "a", **extra})).texts() == ["user:q|assistant:a|"]


def test_an_answer_column_that_the_conversation_overrules_is_named(one):
    rows = [{"messages": [user(each), assistant("a")], "response": each} for each in "ab"]
    assert 'in place of "response" (line 2)' in prepare(one(*rows)).message("data_two_answers")


def test_a_question_without_an_answer_is_a_bad_row_wherever_it_stands(one):
    rows = [{"question": "q", "answers": {"text": each, "answer_start": []}} for each in [[]] * 60 + [["a"]]]
    assert prepare(one(*rows), on_bad_rows="skip").texts() == ["user:q|assistant:a|"]


def test_a_list_whose_types_are_data_is_learned_as_json(one):
    answer = [{"name": "bio", "type": "text"}, {"name": "photo", "type": "image"}]
    assert prepare(one({"prompt": "q", "completion": answer})).learned() == [[f"{json.dumps(answer)}<|im_end|>"]]


def test_squads_own_file_gives_a_row_for_each_question(tmp_path):
    questions = [{"id": each, "question": each, "answers": [{"text": "a", "answer_start": 0}]} for each in "qr"]
    articles = [{"title": "t", "paragraphs": [{"context": "c", "qas": questions}]}]
    (tmp_path / "a.json").write_text(json.dumps({"version": "1.1", "data": articles}))
    prepared = prepare(tmp_path / "a.json")
    assert prepared.texts() == ["user:q\n\nc|assistant:a|", "user:r\n\nc|assistant:a|"]
    assert 'response "answers[0].text"' in prepared.summary.description


@pytest.mark.parametrize(
    "answer",
    [
        {"city": "Oslo", "text": "cold"},
        [{"text": "Oslo", "label": "LOC"}],
        [{"from": "Oslo", "to": "Rome", "value": 3}],
        {"author": "human", "text": "x"},
        ["a", "b"],
    ],
)
def test_an_answer_that_is_meant_as_json_is_learned_as_json(one, answer):
    written = json.dumps(answer)
    rows = [{"prompt": "q", "completion": each} for each in (answer, written)]
    assert prepare(one(*rows)).learned() == [[f"{written}<|im_end|>"]] * 2
    assert prepare(one({"messages": [user("q"), assistant(answer)]})).learned() == [[f"{written}<|im_end|>"]]


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"weight": 0.0},
        {"weight": "0"},
        {"train": False},
        {"loss_weight": 0},
        {"masked": True},
        {"label": False},
    ],
    ids=str,
)
def test_a_turn_that_is_flagged_is_not_learned(one, flag):
    bad, good = assistant("Go away.", **flag), assistant("Shelf 2.")
    rows = [
        [user("q"), bad, user("r"), good],
        [user("q"), good, bad],
        [user("q"), bad, good],
        [user("q"), good, bad, user("r"), good],
    ]
    prepared = prepare(one(*({"messages": each} for each in rows)))
    assert prepared.learned() == [["Shelf 2.<|im_end|>"] * count for count in (1, 1, 1, 2)]
    assert "(line 2)" in prepared.message("data_after_answer")


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (assistant("a", weight=0.5), '"weight" that is neither 0 nor 1'),
        (assistant("a", train_detail=[{"begin_offset": 0}]), 'the key "train_detail"'),
        (assistant("a", invalid_tool_calls=[{"name": "f"}]), 'the key "invalid_tool_calls"'),
        (assistant([{"type": "text", "text": "a", "train": False}]), 'the key "train"'),
        (assistant([*text("a"), {"type": "server_tool_use"}]), 'unknown kind (line 1: "server_tool_use")'),
        (assistant([{"text": "a"}, {"guardContent": {}}]), '"guardContent"'),
        (assistant([{"image": {"source": {"bytes": "AAAA"}}}]), "an image in a message that is not the user's"),
        (assistant([{"type": "input_audio"}]), "neither text nor an image"),
        (assistant("", tool_calls=[{"name": "find", "kwargs": BOX}]), 'unknown key (line 1: "kwargs")'),
        (assistant("", tool_calls=[{"name": "find", "arguments": "box 1"}]), "not a JSON object"),
    ],
)
def test_what_is_not_understood_is_named(one, message, said):
    assert said in refusal(one({"messages": [user("q"), message]}))


def test_other_keys_of_messages_are_named_in_one_warning(one):
    prepared = prepare(one({"messages": [user("q") | {"country": "NO"}, assistant("a", keep=False, tags=[])]}))
    assert "are not read: country, keep (line 1)" in prepared.message("data_unknown_key")


def test_a_conversation_that_cannot_be_parsed_is_not_learned_as_text(one):
    cut = (PRINTED % "a")[:-9]
    assert "neither JSON nor a Python list" in refusal(one({"prompt": "q", "completion": cut}))


def test_numpys_inner_arrays_are_read(one):
    calls = "array([{'name': 'find', 'arguments': {'box': 1}}],\n      dtype=object)"
    printed = f"[{{'role': 'user', 'content': 'array(}} {{'}}\n {{'role': 'assistant', 'tool_calls': {calls}}}]"
    assert (
        prepare(one({"messages": printed})).texts()
        == prepare(one({"messages": [user("array(} {"), calling(1)]})).texts()
    )


def test_detection_does_not_depend_on_the_order_of_rows(one):
    rows = [{"instruction": f"q{number}", "output": "a"} for number in range(250)]
    rows += [
        {"instruction": f"r{number}", "input": "i", "system": "s", "output": "a", "label": False} for number in range(5)
    ]
    rows += [{"instruction": "last", "input": "i", "system": "s", "output": "a"}]
    first = prepare(one(*rows)).texts()
    assert len(first) == 251 and first[-1] == "system:s|user:last\n\ni|assistant:a|"
    random.Random(0).shuffle(rows)
    assert sorted(prepare(one(*rows)).texts()) == sorted(first)
