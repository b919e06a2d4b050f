"""The real `datasets`, against a hub on loopback. It reads its settings at import, so each use is a process."""

import json
import shutil
import sys

import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import events, ftlaunch
from tests.loopback_hub import serving

CARD = b"""---
configs:
- config_name: en
  data_files: [{split: train, path: "en/train-*"}, {split: test, path: "en/test-*"}]
dataset_info:
- config_name: en
  features: [{name: text, dtype: string}, {name: label, dtype: {class_label: {names: [bad, good]}}}]
---
"""
PREPARE = """
import json, sys
from ftlaunch.config.compose import load_config
from ftlaunch.data.readers.sources import find_source, training_settings
from ftlaunch.findings import Refusal
for words in json.loads(sys.argv[1]):
    config = load_config(["data.path=us/reviews", "data.subset=en", *words])
    try:
        source = find_source(training_settings(config)[0], config)
    except Refusal as refusal:
        print(json.dumps({"refused": f"{refusal}; {refusal.findings[0].fix}"}))
        continue
    (reader,), notes = source.readers, [finding.message for finding in source.findings]
    rows = [list(record.columns.values()) for record in reader.records(None)]
    print(json.dumps({"rows": rows, "hash": reader.content_hash, "notes": notes}))
"""


def reviews(word, shards=2):
    def rows(name):
        return "".join(json.dumps({"text": f"{word} {name} {n}", "label": n % 2}) + "\n" for n in range(8)).encode()

    names = ["test-0", *(f"train-{shard}" for shard in range(shards))]
    return {"README.md": CARD, **{f"en/{name}.jsonl": rows(name) for name in names}}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as hub:
        hub.commit("us/reviews", reviews("first"))
        yield hub


def read(hub, *settings, **variables):
    launcher = [sys.executable, "-c", PREPARE]
    done = ftlaunch(json.dumps(settings), launcher=launcher, env=hub.environment, variables=variables)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.release
def test_only_the_wanted_split_is_fetched_and_it_is_there_offline(hub):
    hub.busy_for = 2
    found, no_split, no_set = read(hub, [], ["data.split=dev"], ["data.path=us/other"])
    assert found["rows"][:2] == [["first train-0 0", "bad"], ["first train-0 1", "good"]]
    assert len(found["rows"]) == 16
    assert "en/test-0.jsonl" not in hub.downloaded
    assert "set data.split to one of ['train', 'test']" in no_split["refused"]
    assert "did not load from the hub" in no_set["refused"]
    assert read(hub, [], HF_HUB_OFFLINE="1") == [found]


@pytest.mark.release
def test_a_set_that_another_program_fetched_is_found_offline_with_the_same_hash(hub, tmp_path):
    """0.1.0 fetched all splits, and its runs hold this hash."""
    (found,) = read(hub, [])
    for folder in ("hf", "cache"):
        shutil.rmtree(tmp_path / folder)
    script = f"import datasets; datasets.load_dataset('us/reviews', 'en', revision='{hub.heads['us/reviews']}')"
    ftlaunch(launcher=[sys.executable, "-c", script], env=hub.environment)
    assert read(hub, [], HF_HUB_OFFLINE="1") == [found]


@pytest.mark.release
def test_of_a_large_set_a_limit_fetches_only_some_files(hub):
    hub.commit("us/reviews", reviews("first", shards=8))
    hub.stated_size = 2**30
    few, again, more = read(hub, ["data.limit=5"], ["data.limit=5"], ["data.limit=12"])
    assert (len(few["rows"]), len(more["rows"]), few) == (8, 16, again)
    assert "drawn from 2 of its 8 files" in more["notes"][0]
    assert len({name for name in hub.downloaded if name.endswith(".jsonl")}) == 2


@pytest.mark.release
def test_a_run_keeps_its_commit_when_the_set_moves_on(hub, job, tmp_path):
    run, commit = tmp_path / "run", hub.heads["us/reviews"]
    words = [*job, "data.path=us/reviews", "data.subset=en", "data.prompt=text", "data.response=label"]
    words += ["checkpoint.every_steps=3", "recovery.drill=disk_full@5", f"run.dir={run}"]
    ftlaunch(*words, env=hub.environment, expect=1)
    assert RunFolder(run).record().data.commits == {"us/reviews": commit}
    hub.commit("us/reviews", reviews("second"))
    old, new = read(hub, [f"data.path=us/reviews@{commit}"], [])
    assert (old["rows"][0][0], new["rows"][0][0]) == ("first train-0 0", "second train-0 0")
    ftlaunch(*words, env=hub.environment)
    assert events(run, "attempt")[-1]["from_step"] == 3
    assert RunFolder(run).record().data.commits == {"us/reviews": commit}


@pytest.mark.release
def test_files_choose_the_rows_of_a_hub_set(hub):
    chosen, whole = read(hub, ["data.files=[en/train-1.jsonl]"], [])
    assert {row[0].split()[1] for row in chosen["rows"]} == {"train-1"}
    assert len(whole["rows"]) == 16


@pytest.mark.release
def test_an_import_reads_llama_factorys_description_from_the_hub(hub, tmp_path):
    hub.commit("us/info", {"dataset_info.json": json.dumps({"reviews": {"hf_hub_url": "us/reviews"}}).encode()})
    job = {"model_name_or_path": "org/model", "dataset": "reviews", "dataset_dir": "REMOTE:us/info"}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    done = ftlaunch("import", tmp_path / "job.yaml", "--json", env=hub.environment)
    assert json.loads(done.stdout)["config"]["data"]["path"] == "us/reviews"
