"""An imported job has the examples that its own tool makes. Those were recorded from the tools themselves."""

import json
import shutil

import pytest
import yaml

from ftlaunch.config.importing import import_config
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.store import Examples
from tests.config.peer_jobs import FOLDER, JOBS, imported_config, our_examples, prepared, teaching
from tests.data.helpers import write_jsonl

EVERY_JOB = [(tool, name) for tool, jobs in JOBS.items() for name in jobs]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(FOLDER, tmp_path_factory.mktemp("peers") / "cases")


@pytest.fixture(autouse=True)
def inside(copy, monkeypatch):
    monkeypatch.chdir(copy)


@pytest.mark.parametrize(("tool", "name"), EVERY_JOB)
def test_tokens_and_labels_are_the_peers(tool, name, tmp_path):
    recorded = json.loads((FOLDER / "recorded" / f"{tool}.json").read_text())
    assert our_examples(imported_config(JOBS[tool][name], tmp_path)) == teaching(recorded[name])


@pytest.mark.parametrize(
    ("tool", "name", "question"),
    [
        ("axolotl", "alpaca with a start token", "Name the pier."),
        ("axolotl", "columns of its own", "Is dock one open?"),
        ("llama-factory", "alpaca", "When is the ferry?"),
        ("trl", "completions with a start token", "The wind was"),
    ],
)
def test_the_result_is_prompted_as_it_was_trained(tool, name, question, tmp_path):
    config = imported_config(JOBS[tool][name], tmp_path)
    tokenizer, summary = prepared(config)
    first = Examples(summary.folder, "train")[0]
    prompt = [token for token, label in zip(first.input_ids, first.labels, strict=True) if label < 0]
    assert encode_prompt(tokenizer, summary.folder, config, question) == prompt


def test_axolotls_chat_template_reads_sharegpt_where_rows_have_no_messages(tmp_path):
    job = JOBS["axolotl"]["sharegpt beside messages"]
    rows = [json.loads(line) for line in (FOLDER / job["datasets"][0]["path"]).read_text().splitlines()]
    only = write_jsonl(tmp_path / "only.jsonl", [{"conversations": row["conversations"]} for row in rows])
    unnamed = job | {"datasets": [{"path": str(only), "type": "chat_template"}]}
    assert our_examples(imported_config(unnamed, tmp_path)) == our_examples(imported_config(job, tmp_path))


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings_in(each)


@pytest.mark.parametrize("tool", JOBS)
def test_a_key_added_to_any_mapping_is_translated_or_named(tool, tmp_path):
    file = tmp_path / "job.yaml"
    for job in list(JOBS[tool].values())[:: 1 if tool == "axolotl" else 9]:
        job = json.loads(json.dumps(job))
        for mapping in mappings_in(job):
            mapping["stray"] = "strayed"
            file.write_text(yaml.safe_dump(job))
            del mapping["stray"]
            imported = import_config(file)
            assert "stray" in f"{imported.settings}{[each.message for each in imported.findings]}", mapping
