"""Fixes are safe to follow, and data that cannot teach gets a warning."""

import re
import shlex

import pytest
import transformers
from tokenizers import Tokenizer, normalizers

from tests.data.helpers import assistant, model, prepare, refusal, user, write_jsonl


@pytest.fixture
def rows(tmp_path):
    return lambda make, count=4: write_jsonl(tmp_path / "a.jsonl", [make(number) for number in range(count)])


def settings_in(fix):
    words = shlex.split(re.sub(r"[;,] (a table|or join|for raw).*", "", fix[fix.index("data.") :]))
    return dict(word.removeprefix("data.").split("=", 1) for word in words)


@pytest.mark.parametrize(
    "others",
    [
        lambda n: {"id": f"r{n}", "gold": "right"},
        lambda n: {"ticket": f"T-{n}", "row": n + 7, "createdAt": "today", "gold": "right"},
        lambda n: {"bad_answer": "wrong", "good_answer": "right"},
        lambda n: {"wrongReply": "wrong", "gold": "right"},
        lambda n: {"answers": ["right", "other"]},
        lambda n: {"gold": {"score": 3, "text": ["right"]}},
    ],
)
def test_following_the_fix_learns_the_answer(rows, others):
    path = rows(lambda n: {"question": f"q{n}", **others(n)})
    assert prepare(path, **settings_in(refusal(path).partition("fix:")[2])).learned() == [["right<|im_end|>"]] * 4


@pytest.mark.parametrize(
    "others",
    [lambda n: {"uuid": f"{n}f"}, lambda n: {"response_a": "x", "response_b": "y", "winner": n % 2}],
)
def test_no_column_is_suggested_where_none_is_safe(rows, others):
    assert refusal(rows(lambda n: {"question": f"q{n}", **others(n)})).endswith("data.response=COLUMN")


@pytest.mark.parametrize("instructions", [1, 3])
def test_a_column_that_alone_tells_rows_apart_is_named_with_a_fix_that_works(rows, instructions):
    path = rows(
        lambda n: {"id": n, "instruction": f"Task {n % instructions}.", "text": f"t {n}", "output": f"o{n % 2}"}, 12
    )
    (found,) = (each for each in prepare(path).findings if each.level == "warning")
    assert 'differ in "text",' in found.message and ("same prompt" in found.message) == (instructions == 1)
    fixed = prepare(path, **settings_in(found.fix))
    assert fixed.texts()[0] == "user:Task 0.\n\nt 0|assistant:o0|" and not fixed.codes()


def test_one_prompt_for_all_is_a_warning_but_a_few_answers_to_each_are_not(rows):
    assert prepare(rows(lambda n: {"prompt": "q", "completion": f"a{n}"})).codes() == ["data_same_prompt"]
    assert not prepare(rows(lambda n: {"prompt": f"q{n % 2}", "completion": f"a{n}", "id": n, "score": n / 7})).codes()


@pytest.mark.parametrize(
    ("answer", "verdict", "values", "settings"),
    [
        ("completion", "label", (1, 0), {}),
        ("completion", "label", (True, False), {"response": "completion"}),
        ("output", "kto_tag", ("1", "0"), {}),
        ("output", "label", ("True", "False"), {"prompt": "prompt", "response": "output"}),
    ],
)
def test_answers_that_are_marked_bad_are_left_out(rows, answer, verdict, values, settings):
    path = rows(lambda n: {"prompt": f"q{n}", answer: ("good", "bad")[n % 2], verdict: values[n % 2]})
    prepared = prepare(path, **settings)
    assert prepared.learned() == [["good<|im_end|>"]] * 2 and prepared.codes() == ["data_undesirable"]


def test_a_label_that_may_be_a_class_is_a_warning_and_one_that_is_unclear_a_bad_row(rows):
    prepared = prepare(rows(lambda n: {"messages": [user(f"q{n}"), assistant("a")], "label": n % 2}))
    assert prepared.summary.train == 4 and prepared.codes() == ["data_verdict"]
    assert not prepare(rows(lambda n: {"text": f"q{n}", "label_text": "ab"[n % 2], "label": n % 2})).codes()
    unclear = rows(lambda n: {"prompt": f"q{n}", "completion": "a", "label": "maybe" if n == 3 else True})
    assert "neither true nor false (line 4: maybe)" in refusal(unclear)


def test_text_that_the_tokenizer_cannot_write_is_named(rows):
    tokenizer, *rest = model(encoder_decoder=True)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace("\n", " ")])
    lossy = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    path = rows(lambda n: {"prompt": f"q\n{n}", "completion": ["é 語", "steps:\n  - open", "x²", "a"][n]})
    message = prepare(path, parts=(lossy, *rest)).message("data_lost_text")
    assert message.endswith("cannot write it: '²', indentation, line breaks (lines 2, 3)")
    assert not prepare(path, parts=model(encoder_decoder=True)).codes()


def test_an_end_token_after_the_answer_is_dropped_and_one_in_it_stays_text(rows):
    answers = ["Shelf 2.<|endoftext|>", "Shelf 2. <|im_end|>\n", "Shelf 2.<|im_end|><|endoftext|>", "It is <|im_end|>"]
    prepared = prepare(rows(lambda n: {"prompt": f"q{n}", "completion": answers[n]}))
    assert prepared.learned() == [["Shelf 2.<|im_end|>"]] * 3 + [["It is <|im_end|><|im_end|>"]]
    assert all(each.labels.count(prepared.tokenizer.eos_token_id) == 1 for each in prepared.examples())
    (kept,) = (each for each in prepared.findings if each.level == "warning")
    assert "(line 4)" in kept.message and "remove it" in kept.fix
