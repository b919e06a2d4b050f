"""Each run under `format_1` was stopped in step 5 of 6 by ftlaunch 0.1.0. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.driving import events, ftlaunch, ftlaunch_json, train, weights


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "moved"))


def test_a_stored_run_opens_and_resumes_where_it_was_moved_to(stored):
    run = stored / "run"
    assert ftlaunch_json("status", run)["status"] == "failed"
    ftlaunch("resume", run, f"model.name={stored / 'model'}", f"data.path={stored / 'rows.jsonl'}")
    assert events(run, "attempt")[-1]["from_step"] == 4
    torch.testing.assert_close(weights(run), load_file(stored / "undisturbed.safetensors"), rtol=0, atol=1e-4)
    migrated = [json.loads((run / name).read_text()) for name in ("run.json", "plan.json")]
    assert [each["format"] for each in migrated] == [3, 3]


@pytest.mark.parametrize("name", ["dpo", "grpo", "fsdp", "focal"])
def test_each_kind_of_stored_run_resumes_to_its_undisturbed_weights(stored, name):
    """`focal` is the recipe from the docs of 0.1.0, word for word."""
    run = stored / name / "run"
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/tmp/stored-run", str(stored)))
    ftlaunch("resume", run)
    assert events(run, "attempt")[-1]["from_step"] == 4
    torch.testing.assert_close(weights(run), load_file(stored / name / "undisturbed.safetensors"), rtol=0, atol=1e-4)


def test_a_run_whose_dropout_masks_change_says_so_once(stored):
    run = stored / "dropout" / "run"
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/tmp/stored-run", str(stored)))
    assert "other dropout masks" in " ".join(ftlaunch("resume", run).stderr.split())
    assert events(run, "attempt")[-1]["from_step"] == 4
    undisturbed = load_file(stored / "dropout" / "undisturbed.safetensors")
    torch.testing.assert_close(weights(run), undisturbed, rtol=0, atol=0.01)
    assert "dropout" not in ftlaunch("resume", run, "train.max_steps=9").stderr


@pytest.mark.parametrize("is_data_gone", [False, True])
def test_a_run_goes_on_with_its_own_tokens(stored, is_data_gone):
    """The other fingerprint stands for a later version that would tokenize the same file differently."""
    record = json.loads((stored / "run" / "run.json").read_text())
    record["data"]["fingerprint"] = "other tokens"
    (stored / "run" / "run.json").write_text(json.dumps(record))
    config = stored / "run" / "config.yaml"
    config.write_text(config.read_text().replace("/tmp/stored-run/rows.jsonl", str(stored / "rows.jsonl")))
    if is_data_gone:
        (stored / "rows.jsonl").unlink()
    done = ftlaunch("resume", stored / "run", f"model.name={stored / 'model'}")
    assert ("goes on with the tokens that it holds" in done.stderr) == is_data_gone
    torch.testing.assert_close(
        weights(stored / "run"), load_file(stored / "undisturbed.safetensors"), rtol=0, atol=1e-4
    )


def test_a_run_from_a_newer_version_is_refused(stored):
    record = stored / "run" / "run.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 99', 1))
    assert "newer ftlaunch" in ftlaunch("resume", stored / "run", expect=2).stderr


def test_a_stored_plan_does_not_get_past_the_planners_rules(stored):
    words = ["recipe=grpo", f"model.name={stored / 'model'}", f"data.path={stored / 'rows.jsonl'}", "data.eval_size=0"]
    words += ["hardware.device=cpu", "recovery.drill=disk_full@1"]
    run = train(stored / "new", *words, "grpo.max_completion_length=2", expect=1)
    assert "needs a CUDA GPU" in ftlaunch("resume", run, "train.precision=fp16", expect=2).stderr
