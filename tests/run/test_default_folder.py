"""Without `run.dir`, the same command continues what it left unfinished."""

import shutil
import sys

import pytest

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement, detect_placement
from ftlaunch.config.compose import load_config
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.run.command import CommandRecord
from tests.driving import assert_same_weights, by_hand, events, ftlaunch

CONTINUING = "which this command left unfinished"


def runs_in(folder):
    return sorted(folder.glob("runs/*"))


@pytest.mark.release
def test_a_recipe_continues_unless_its_data_has_changed(job, rows, on_cpu, tmp_path):
    file = shutil.copy(rows, tmp_path)
    words = [*job, f"data.path={file}", "checkpoint.every_steps=2", "recovery.drill=disk_full@3"]
    (tmp_path / rows.name).write_text(rows.read_text().replace("Think", "Hurry"))
    ftlaunch(*words, cwd=tmp_path, expect=1)
    shutil.copy(rows, tmp_path)
    assert "a new run begins, because" in ftlaunch(*words, cwd=tmp_path, expect=1).stdout
    assert CONTINUING in ftlaunch(*words, cwd=tmp_path).stdout
    other, run = runs_in(tmp_path)
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 2]
    assert_same_weights(run, on_cpu)

    copy = ftlaunch(other / "config.yaml", "run.dir=copy", "train.max_steps=1", cwd=tmp_path)
    assert f"the data is not what {other} was trained on" in copy.stderr
    assert (
        "the data is not" not in ftlaunch(run / "config.yaml", "run.dir=same", "train.max_steps=1", cwd=tmp_path).stderr
    )


def test_a_command_continues_until_it_has_finished(tmp_path):
    words = ["run", "hardware.device=cpu", "--", sys.executable, "-c", "import os; exit(not os.path.exists('mended'))"]
    ftlaunch(*words, cwd=tmp_path, expect=1)
    (run,) = runs_in(tmp_path)
    ftlaunch("status", run)
    ftlaunch("status", run, "--exit-status", expect=1)
    (tmp_path / "mended").touch()
    assert CONTINUING in ftlaunch(*words, cwd=tmp_path).stdout
    assert runs_in(tmp_path) == [run]
    ftlaunch("status", run, "--exit-status")
    assert CONTINUING not in ftlaunch(*words, cwd=tmp_path).stdout
    assert len(runs_in(tmp_path)) == 2


def folder_for(*command, ending="stopped", **place):
    def start(run):
        run.write_command_record(CommandRecord(command=[], working_directory="."))
        run.log_event("end", status=ending, step=0)
        return run

    return in_run_folder(load_config(), start, command=["train", *command], group=Group(Placement(**place)))


def test_only_the_same_command_takes_a_folder_and_only_one_that_is_free(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = folder_for("--seed", "1", "--token", "old-secret")
    assert folder_for("--seed", "2", "--token", "old-secret") != first
    assert folder_for("--seed", "1", "--token", "new-secret") == first
    with first.locked():
        assert folder_for("--seed", "1", "--token", "old-secret") != first


def test_a_requeued_job_and_a_restarted_rank_find_even_a_finished_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = folder_for(job="slurm-7")
    assert folder_for(job="slurm-8", ending="finished") == first
    assert folder_for(job="slurm-8", ending="finished") == first
    assert detect_placement(by_hand(0, 1) | {"TORCHELASTIC_RESTART_COUNT": "1"}).is_restart
    assert folder_for(is_restart=True, ending="finished") == first
    assert folder_for(job="slurm-9") != first
