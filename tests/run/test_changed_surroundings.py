"""What lies beside a run's data and checkpoints, or changes while the run is stopped."""

import shutil

import fsspec
import pandas as pd
import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.config.schema import Config, SourceConfig
from ftlaunch.data.readers.sources import find_source
from ftlaunch.findings import Refusal
from ftlaunch.integrations.mirror.location import with_checked_mirror
from ftlaunch.python_objects import write_table
from tests.driving import assert_same_weights, ftlaunch, train


@pytest.mark.release
def test_resume_goes_on_as_it_was_when_the_data_has_grown(job, rows, on_cpu, tmp_path):
    data = shutil.copy(rows, tmp_path / "rows.jsonl")
    words = [*job, f"data.path={data}", "checkpoint.every_steps=2"]
    run = train(tmp_path / "run", *words, "recovery.drill=disk_full@5", expect=1)
    data.write_text(data.read_text() + '{"prompt": "New?", "chosen": "Yes", "rejected": "No"}\n')
    assert "ftlaunch resume" in ftlaunch(*words, f"run.dir={run}", expect=2).stderr
    assert "files have changed" in ftlaunch("resume", run, "recovery.drill=null").stderr
    assert_same_weights(run, on_cpu)


def test_clean_leaves_a_copy_of_a_checkpoint(on_cpu, tmp_path):
    run = shutil.copytree(on_cpu, tmp_path / "run")
    copy = shutil.copytree(run / "checkpoints/step-000010", run / "checkpoints/step-000010-backup")
    files = sorted(copy.iterdir())
    ftlaunch("clean", run)
    assert list((run / "checkpoints").iterdir()) == [copy]
    assert sorted(copy.iterdir()) == files


def test_an_output_that_is_a_url_is_refused(on_cpu, rows, tmp_path):
    assert "is a URL" in ftlaunch("predict", on_cpu, rows, "-o", "s3://bucket/out.jsonl", expect=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(("pattern", "hidden"), [("", "_temporary/0"), ("/**/*.jsonl", ".ipynb_checkpoints")])
def test_a_store_s_leftovers_are_no_data(pattern, hidden, tmp_path):
    url = f"memory://{tmp_path.name}"
    for name in ("part.jsonl", f"{hidden}/copy.jsonl"):
        with fsspec.open(f"{url}/{name}", "w") as file:
            file.write('{"text": "a"}\n')
    assert [each.name for each in find_source(SourceConfig(path=url + pattern), Config()).readers] == ["part.jsonl"]


def test_a_mirror_among_the_data_is_refused():
    with pytest.raises(Refusal, match="read as data"):
        with_checked_mirror(load_config(["data.path=s3://bucket/rows", "checkpoint.mirror=s3://bucket/rows/run"]))


def test_a_frame_s_narrow_floats_gain_no_digits(tmp_path):
    frame = pd.DataFrame({"x": [0.7, None]}, dtype="float32")
    assert write_table(frame, tmp_path).read_text() == '{"x": 0.7}\n{"x": null}\n'
