"""The real supervisor and real child processes, with workers that follow a script."""

import os
import shutil
from dataclasses import replace

import pytest

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement
from ftlaunch.findings import Exit
from ftlaunch.processes.children import Children
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor import attempt, loop, policy, workers
from tests.driving import ROOT, events, failures, losses


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "supervisor"), prepend=os.pathsep)
    monkeypatch.setattr(attempt.TRAIN, "function", "scripted_worker:train")
    monkeypatch.setattr(loop, "on_stop_signals", lambda _: None)
    monkeypatch.setattr(policy, "LONGEST_BACK_OFF_SECONDS", 0)
    run = RunFolder(shutil.copytree(ROOT / "tests" / "run" / "format_1" / "run", tmp_path / "run"))
    run.events_file.unlink()

    def supervise(script):
        config = run.config(["recovery.max_restarts=3"])
        inputs = run.record().planner_inputs(replace(config, recovery=replace(config.recovery, drill=script)))
        prepared, shown = workers.PreparedRun(inputs=inputs, plan=run.plan(), total_steps=9, weights="", gpu_ids=[]), []
        with Children(["scripted_worker"]) as children:
            status = workers.WorkerSupervisor(
                run, prepared, children, Group(Placement()), shown.append, lambda _: None
            ).supervise()
        assert shown == events(run.path)[: len(shown)] and len(shown) >= len(events(run.path)) - 1
        return status, run.path

    return supervise


def test_different_failures_in_a_row_each_get_their_own_answer(supervise):
    status, run = supervise("cuda_fault@2 out_of_memory@3 network@4 out_of_memory@5 refresh@6 finished@9")
    assert status == Exit.DONE
    assert [action for _, action in failures(run)] == ["retry", "shrink", "retry", "shrink"]
    assert losses(run, "micro_batch_size") == [4, 4, 2, 2, 1, 1]


def test_different_failures_share_one_budget_which_progress_renews(supervise):
    status, run = supervise("network@3 cuda_fault@3 unknown@2 network@4 communication@3 cuda_fault@2 network@4")
    assert status == Exit.FAILED
    assert [action for _, action in failures(run)] == ["retry"] * 6 + ["stop"]
    assert "no progress" in events(run, "failure")[-1]["remark"]


def test_a_stop_cause_ends_it_whatever_came_before(supervise):
    status, run = supervise("network@2 disk_full@5")
    assert (status, events(run, "end")[0]["step"]) == (Exit.FAILED, 4)


def test_a_plan_that_a_worker_shrank_is_stored_and_kept(supervise):
    status, run = supervise("shrinks@2 stopped@3")
    assert status == Exit.STOPPED
    assert losses(run, "micro_batch_size") == [4, 1]
    assert RunFolder(run).plan().micro_batch_size == 1
