import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from datasets import ReadInstruction
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from ftlaunch.config.compose import load_config
from ftlaunch.config.schema import WeightedSource
from ftlaunch.data import cache, workers
from ftlaunch.data import prepare as preparation
from ftlaunch.data.prepare import prepare_eval_file
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.selection import grouping, hold_out, resample, shares
from ftlaunch.data.store import IGNORE_INDEX, Examples, Row
from ftlaunch.findings import Refusal
from tests.data.helpers import assistant, model, numbered, prepare, refusal, user, write_jsonl

quick = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonl"


def test_all_bad_rows_are_named_at_once_or_skipped_and_counted(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text('question,answer\n"a\nb",c\nd,\n,e\nf, \ng,h\n')
    said = refusal(path)
    assert '2 of 5 rows in train.csv have an empty "answer" (lines 4, 6)' in said
    assert '1 of 5 rows in train.csv has an empty "question" (line 5)' in said
    assert "data.on_bad_rows=skip" in said
    summary = prepare(path, on_bad_rows="skip").summary
    assert (summary.train, summary.skipped) == (2, 3)
    assert Examples(summary.folder, "train").origin(1) == "train.csv line 7"


def test_skipping_every_row_is_refused(path):
    assert "no usable rows" in refusal(write_jsonl(path, [{"prompt": "q", "completion": ""}]), on_bad_rows="skip")


def test_limit_and_split_draw_from_the_whole_file_by_seed(path):
    write_jsonl(path, numbered(200))
    first, other = (prepare(path, limit=40, eval_size=0.25, seed=seed) for seed in (0, 1))
    train, held = ([int(text[6:].partition("|")[0]) for text in first.texts(split)] for split in ("train", "eval"))
    assert (len(train), len(held), len({*train, *held})) == (30, 10, 40)
    assert train == sorted(train)
    assert min(train) < 50 and max(train) > 150 and min(held) < 100 < max(held)
    assert other.texts() != first.texts()
    assert "leaves none to train on" in refusal(path, eval_size=200)


@pytest.mark.parametrize("edges", [":20%", "25%:75%", "-10%:", ":-3", "5:12", "9:", ":33%"])
def test_a_slice_takes_the_rows_that_datasets_takes(tmp_path, edges):
    rows = numbered(25)
    for name, part in (("train-1", rows[:8]), ("train-2", rows[8:]), ("test", numbered(3, "other"))):
        write_jsonl(tmp_path / f"{name}.jsonl", part)
    (wanted,) = ReadInstruction.from_spec(f"train[{edges}]").to_absolute({"train": 25})
    expected = [f"user:q{number}|assistant:a{number}|" for number in range(25)[wanted.from_ : wanted.to]]
    assert prepare(tmp_path, split=f"train[{edges}]").texts() == expected


def test_a_slice_leaves_bad_rows_outside_it_alone_and_is_checked_itself(path):
    write_jsonl(path, [*numbered(4), {"prompt": "q", "completion": ""}])
    assert prepare(path, split=load_config(["data.split=train[:80%]"]).data.split).summary.train == 4
    assert "takes none of the 5 rows" in refusal(path, split="train[7:]")
    assert all("is not a split or a slice" in refusal(path, split=each) for each in ("a[20%]", "a[:120%]", "a+b"))


@pytest.fixture
def forks(monkeypatch):
    monkeypatch.setattr(workers, "ALONE_SECONDS", 0)
    monkeypatch.setattr(workers, "BATCH_BYTES", 500)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_several_processes_give_what_one_gives(path, request, monkeypatch, tmp_path):
    rows = [{"prompt": "x " * (n % 40) + str(n), "completion": "a" * (n % 9)} for n in range(200)]
    settings = {"on_bad_rows": "skip", "eval_size": 30, "max_length": 64}
    alone = prepare(write_jsonl(path, rows), **settings)
    request.getfixturevalue("forks")
    monkeypatch.setenv("FTLAUNCH_CACHE", str(tmp_path / "cache"))
    together = prepare(path, **settings)
    assert together.findings == alone.findings and len(alone.findings) == 2
    for file in Path(alone.summary.folder).iterdir():
        assert (Path(together.summary.folder) / file.name).read_bytes() == file.read_bytes()
    assert len(set(workers.in_batches(lambda _: os.getpid(), range(2000)))) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_process_that_dies_is_reported(forks):
    parent = os.getpid()
    with pytest.raises(Refusal, match="was killed"):
        list(workers.in_batches(lambda _: os.getpid() == parent or os._exit(9), range(2000)))


def test_duplicates_in_any_case_stay_on_one_side(path):
    prepared = prepare(write_jsonl(path, numbered(20) + numbered(20, " Q")), eval_size=10)
    train, held = ({text.partition("|")[2] for text in prepared.texts(split)} for split in ("train", "eval"))
    assert len(held) == 5 and not train & held


@quick
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3)), min_size=1), st.integers(0, 30))
def test_a_split_never_separates_identical_rows(rows, count):
    prompts = np.array([prompt for prompt, _ in rows], dtype=np.uint64)
    contents = np.array([4 * prompt + answer for prompt, answer in rows], dtype=np.uint64)
    everything = np.arange(len(rows))
    held = hold_out(everything, grouping(everything, [prompts, contents], count), count)
    assert len(held) <= count
    assert not set(contents[held]) & set(np.delete(contents, held))
    if len(set(prompts)) == len(rows):
        assert len(held) == min(count, len(rows))


@quick
@given(st.integers(1, 50), st.integers(0, 200), st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_mixing_is_even(rows, total, weights):
    counts = shares(total, weights)
    assert sum(counts) == total
    assert all(
        abs(count - total * weight / sum(weights)) <= 1.001 for count, weight in zip(counts, weights, strict=True)
    )
    uses = np.bincount(resample(np.arange(rows), total, 0), minlength=rows)
    assert uses.sum() == total and np.ptp(uses) <= 1


def test_sources_of_different_shapes_mix_by_weight_without_repeating_held_out_rows(tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", numbered(10))
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"t{number}"} for number in range(50)])
    sources = [WeightedSource(path=str(chats), weight=3), WeightedSource(path=str(texts), weight=1)]
    prepared = prepare(None, sources=sources, eval_size=20)
    assert [text[0] for text in prepared.texts()] == ["u"] * 30 + ["t"] * 10
    assert not set(prepared.texts()) & set(prepared.texts("eval"))


def test_a_held_out_file_is_capped_and_its_overlap_reported(tmp_path, path):
    held = write_jsonl(tmp_path / "b.jsonl", numbered(3) + numbered(7, "other"))
    prepared = prepare(write_jsonl(path, numbered(20)), eval_path=str(held))
    assert (prepared.summary.train, prepared.summary.eval) == (20, 10)
    assert prepared.message("held_out_seen").startswith("3 of the 10 scored rows")
    assert prepare(path, eval_path=str(held), eval_size=4).summary.eval == 4


def test_another_file_can_be_evaluated(tmp_path, path):
    config = prepare(write_jsonl(path, numbered(9)), prompt="Q: {prompt}", limit=4).config
    summary, _ = prepare_eval_file(config, *model(), str(path))
    assert (summary.train, summary.eval) == (0, 4)
    row = Examples(summary.folder, "eval").row(0)
    assert row.messages == [user(f"Q: {row.columns['prompt']}")] and row.reference == row.columns["completion"]
    prose = write_jsonl(tmp_path / "b.jsonl", [{"text": "some text"}])
    assert prepare_eval_file(replace(config, task="dpo"), *model(), str(prose), detect=True)[0].eval == 1


def test_rows_over_the_limit_that_the_user_has_set_are_cut_and_counted(path):
    rows = [{"prompt": "x " * 200, "completion": "short"}, {"prompt": "q", "completion": "y " * 200}, *numbered(1)]
    prepared = prepare(write_jsonl(path, rows), max_length=64, parts=model(positions=64))
    assert (prepared.summary.cut, prepared.summary.longest) == (2, 64)
    assert prepared.texts()[0].startswith("user:x ") and prepared.texts()[0].endswith("x |assistant:short|")
    assert "(line 1)" in prepared.message("data_cut") and "(line 2)" in prepared.message("data_answer_cut")


@pytest.mark.parametrize(("task", "encoder_decoder"), [("sft", False), ("dpo", False), ("grpo", False), ("sft", True)])
def test_nothing_is_cut_unless_the_user_says_so(path, task, encoder_decoder):
    row = {"prompt": "x " * 1500 + "end", "chosen": "y " * 1500 + "good", "rejected": "y " * 1500 + "bad"}
    prepared = prepare(write_jsonl(path, [row]), task=task, parts=model(encoder_decoder, positions=None))
    (example,) = prepared.examples()
    text = prepared.tokenizer.decode(example.input_ids + (example.labels if encoder_decoder else []))
    assert row["prompt"] in text and (task == "grpo" or row["chosen"] in text)
    assert prepared.summary.cut == 0 and prepared.summary.longest > 2048


@pytest.mark.parametrize("max_length", [None, 500])
def test_a_row_that_the_model_cannot_hold_is_refused_with_the_choices(path, max_length):
    write_jsonl(path, [*numbered(1), {"prompt": "x " * 200, "completion": "short"}])
    said = refusal(path, max_length=max_length, parts=model(positions=64))
    assert "1 of 2 rows" in said and "line 2: 417 tokens" in said
    assert "data.max_length=64" in said and "data.on_bad_rows=skip" in said
    assert prepare(path, max_length=max_length, on_bad_rows="skip", parts=model(positions=64)).summary.train == 1


def test_raw_text_stays_whole_up_to_the_models_positions(path):
    write_jsonl(path, [{"text": "x " * 1500}])
    assert prepare(path).summary.train == 1
    assert prepare(path, parts=model(positions=2048)).summary.train == 2


def test_long_raw_text_is_split_so_that_each_token_is_learned_once(path):
    text = "the quick brown fox " * 30
    prepared = prepare(write_jsonl(path, [{"text": text}]), max_length=16)
    learned = [label for example in prepared.examples() for label in example.labels if label != IGNORE_INDEX]
    assert learned == prepared.tokenizer.encode(text + "<|im_end|>")[1:]
    assert prepared.summary.longest == 16


def test_grpo_keeps_prompts_references_and_columns_within_the_positions(path):
    rows = [{"question": "q", "answer": "#### 4", "level": 2}, {"question": "x " * 300}]
    prepared = prepare(write_jsonl(path, rows), task="grpo", max_length=44, parts=model(positions=300))
    stored, (first, second) = Examples(prepared.summary.folder, "train"), prepared.examples()
    assert stored.row(0) == Row([user("q")], "#### 4", first.input_ids, rows[0])
    assert prepared.texts()[0] == "user:q|assistant:" and set(first.labels) == {IGNORE_INDEX}
    assert stored.row(1).reference is None and len(second.input_ids) == 300 - 256
    assert "lower grpo.max_completion_length" in refusal(path, task="grpo", parts=model(positions=300))
    assert "max_completion_length=100" in refusal(path, task="grpo", parts=model(positions=200))


def test_an_encoder_decoder_gets_a_source_and_a_target(path):
    prepared = prepare(write_jsonl(path, numbered(1)), prompt="summarize: {prompt}", parts=model(encoder_decoder=True))
    (example,), encode = prepared.examples(), prepared.tokenizer.encode
    assert (example.input_ids, example.labels) == (encode("summarize: q0"), encode("a0"))
    assert prepared.summary.longest == len(example.input_ids) + len(example.labels)
    assert encode_prompt(prepared.tokenizer, prepared.summary.folder, prepared.config, "q0") == example.input_ids


def test_a_token_beyond_the_embedding_is_refused(path):
    tokenizer, vocabulary, shape = model()
    assert "has 300 rows" in refusal(
        write_jsonl(path, numbered(1)), parts=(tokenizer, replace(vocabulary, rows=300), shape)
    )


@pytest.mark.parametrize(
    ("template", "typed"),
    [
        ("x", "one"),
        ("Q: {x}?", "one"),
        ("Q: {x}?", "Q: one?"),
        ("Q: {x}?", [user("one")]),
        ("{x} and {y}", '{"x": "one", "y": "two"}'),
        ("{x} and {y}", "one and two"),
    ],
)
def test_a_typed_prompt_is_formatted_as_training_did(path, template, typed):
    prepared = prepare(
        write_jsonl(path, [{"x": "one", "y": "two", "answer": "a"}]), prompt=template, system="Be brief."
    )
    ids = encode_prompt(prepared.tokenizer, prepared.summary.folder, prepared.config, typed)
    assert ids == prepared.examples()[0].input_ids[:-2]


def test_typed_histories_raw_text_and_bad_prompts(tmp_path, path):
    history = [user("q"), assistant("a"), user("r")]
    chat = prepare(write_jsonl(path, [{"messages": [*history, assistant("b")]}]))
    assert encode_prompt(chat.tokenizer, chat.summary.folder, chat.config, history) == chat.examples()[0].input_ids[:-2]
    raw = prepare(write_jsonl(tmp_path / "b.jsonl", [{"text": "some text"}]))
    assert encode_prompt(raw.tokenizer, raw.summary.folder, raw.config, "some") == raw.tokenizer.encode("some")
    for prompt, said in ((" ", "empty"), ("x " * 5000, "4,096 positions")):
        with pytest.raises(Refusal, match=said):
            encode_prompt(chat.tokenizer, chat.summary.folder, chat.config, prompt)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("FTLAUNCH_CACHE", str(tmp_path / "cache"))
    calls, write = [], preparation.write_examples
    monkeypatch.setattr(preparation, "write_examples", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


def test_tokens_are_reused_until_the_content_changes(path, builds):
    first = prepare(write_jsonl(path, [{"prompt": "q", "completion": "a", "id": 1}]))
    again = prepare(path)
    assert (again.summary, again.findings, len(builds)) == (first.summary, first.findings, 1) and again.findings
    assert prepare(path, max_length=999).summary.fingerprint == first.summary.fingerprint
    changed = prepare(write_jsonl(path, [{"prompt": "q", "completion": "b", "id": 1}]))
    assert changed.learned() == [["b<|im_end|>"]] and changed.summary.fingerprint != first.summary.fingerprint


def test_tokens_that_were_not_used_for_a_month_make_room(path):
    write_jsonl(path, [{"prompt": "q", "completion": "a"}])
    stale, used = (Path(prepare(path, seed=seed).summary.folder) for seed in (91, 92))
    for folder in (stale, used):
        os.utime(folder, (0, 0))
    prepare(path, seed=92)
    prepare(path, seed=93)
    assert (stale.exists(), used.exists()) == (False, True)


def test_launches_at_the_same_time_prepare_once(path, builds):
    write_jsonl(path, numbered(300))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: prepare(path).summary, range(3)))
    assert results == results[:1] * 3 and len(builds) == 1


def test_a_launch_that_waits_for_another_says_so(path, builds, monkeypatch, capsys):
    folder = Path(prepare(write_jsonl(path, numbered(1))).summary.folder)
    shutil.rmtree(folder)
    monkeypatch.setattr(cache, "WAIT_NOTICE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        with FileLock(folder.with_suffix(".lock")):
            waiting = pool.submit(prepare, path)
            while "Waiting for another launch" not in capsys.readouterr().err:
                assert not wait([waiting], 0.02).done
        assert waiting.result().summary.train == 1


def test_a_damaged_entry_is_refused_by_readers_and_rebuilt_by_a_launch(path, builds):
    folder = Path(prepare(write_jsonl(path, numbered(3))).summary.folder)
    (folder / "train.tokens").write_bytes(b"")
    with pytest.raises(Refusal, match="changed size"):
        Examples(folder, "train")
    assert len(prepare(path).texts()) == 3 and len(builds) == 2


def test_an_unwritable_cache_names_the_variable(path, monkeypatch):
    monkeypatch.setenv("FTLAUNCH_CACHE", str(write_jsonl(path, numbered(1))))
    assert "set FTLAUNCH_CACHE" in refusal(path)


def test_the_store_can_be_moved_and_opened_without_torch(tmp_path, path):
    prepared = prepare(write_jsonl(path, numbered(2)))
    copy = shutil.copytree(prepared.summary.folder, tmp_path / "copy")
    assert pickle.loads(pickle.dumps(Examples(copy, "train")))[1] == prepared.examples()[1]
    code = "import sys; from ftlaunch.data.store import *; Examples(sys.argv[1], 'train')[1]"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, copy], text=True).strip() == "False"


def test_a_limit_that_cuts_every_answer_is_refused(tmp_path):
    rows = [{"prompt": f"Question {number}", "completion": "a long answer " * 20} for number in range(3)]
    with pytest.raises(Refusal, match="no answer is left whole"):
        prepare(write_jsonl(tmp_path / "rows.jsonl", rows), max_length=16)
