"""ftlaunch 0.2.0 wrote `format_2` and 0.3.0 wrote `format_3`, with `store_runs.py`. Neither is ever regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ftlaunch.hardware.profile import read_profile
from tests.driving import events, ftlaunch, ftlaunch_json, weights
from tests.run.store_runs import HOME, KINDS

FIRST_FORMAT = {"episodes": 3, "searched": 3, "distilled": 3}
"""Of the kinds of run that format 2 lacks."""


@pytest.fixture(params=[2, 3])
def stored(request, tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parent / f"format_{request.param}", tmp_path / "moved"))
    for name in ("*/config.yaml", "*/run/config.yaml", "command/command.json"):
        for file in folder.glob(name):
            file.write_text(file.read_text().replace(str(HOME), str(folder)))
    return folder


def assert_ends_undisturbed(run, kind):
    assert events(run, "attempt")[-1]["from_step"] == 4
    torch.testing.assert_close(weights(run), load_file(kind / "undisturbed.safetensors"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "name"),
    [(version, name) for version in (2, 3) for name in KINDS if version >= FIRST_FORMAT.get(name, 2)],
    indirect=["stored"],
)
def test_each_kind_of_run_resumes_to_its_undisturbed_weights(stored, name):
    ftlaunch("resume", stored / name / "run")
    assert_ends_undisturbed(stored / name / "run", stored / name)


def test_lost_tokens_are_made_again_with_the_same_rows_held_out(stored):
    run = stored / "kto/run"
    assert json.loads((run / "run.json").read_text())["data"]["eval"]
    shutil.rmtree(run / "data")
    ftlaunch("resume", run)
    assert_ends_undisturbed(run, stored / "kto")


def test_a_mirror_brings_back_a_lost_run(stored):
    words = [f"model.name={stored / 'model'}", f"data.path={stored / 'pairs.jsonl'}", "recovery.drill=null"]
    ftlaunch("resume", stored / "kto/mirror", *words, f"run.dir={stored / 'fetched'}")
    assert_ends_undisturbed(stored / "fetched", stored / "kto")


def test_a_lowered_rate_stays_lowered(stored):
    before = events(stored / "lowered", "step")[-1]
    ftlaunch("resume", stored / "lowered", "train.max_steps=17")
    after = events(stored / "lowered", "step")[-1]
    assert after["step"] == 17 and after["lr"] == before["lr"] < 1


def test_a_result_a_command_and_a_profile_open(stored):
    assert ftlaunch_json("status", stored / "finished")["status"] == "finished"
    ftlaunch("report", stored / "finished")
    tuned = json.loads((stored / "finished/eval.json").read_text())["tuned"]["loss"]
    assert f"{tuned:.3f}" in (stored / "finished/report.html").read_text()
    ftlaunch("resume", stored / "command")
    assert [event["status"] for event in events(stored / "command", "end")] == ["failed", "finished"]
    assert read_profile(str(stored / "machine.json")).torch.version.startswith("2.13")
