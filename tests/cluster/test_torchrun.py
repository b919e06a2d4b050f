import os
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest

from ftlaunch.common.system import free_port
from tests.driving import (
    PACED,
    assert_same_to_rounding,
    assert_same_weights,
    by_hand,
    events,
    failures,
    finish,
    is_gone,
    started,
    train,
    wait_for,
    wait_for_step,
)


def one_node(*options):
    return ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", *options, "--"]


def two_nodes():
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    return ["torchrun", "--nnodes=2", "--nproc-per-node=1", *rendezvous, "--"]


@pytest.fixture(scope="module")
def words(job):
    return [*job, PACED, "checkpoint.every_steps=3"]


@pytest.fixture(scope="module")
def calm(words, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *words, "hardware.processes=2")


@pytest.mark.release
def test_it_adopts_its_ranks_and_survives_a_killed_worker_and_then_a_killed_rank(calm, words, tmp_path):
    with started(*one_node("--max-restarts=1"), *words, cwd=tmp_path) as process:
        (run,) = wait_for(lambda: list(tmp_path.glob("runs/*")), process)
        os.kill(wait_for_step(run, 4, process)[1], signal.SIGKILL)
        wait_for_step(run, 7, process)
        psutil.Process(process.pid).children()[0].kill()
        assert finish(process).count("finished") == 1
    assert {len(event["pids"]) for event in events(run, "attempt")} == {2}
    assert_same_to_rounding(run, train(tmp_path / "single", *words))
    assert list(tmp_path.glob("runs/*")) == [run]
    assert failures(run)[0] == ("crash", "retry")
    assert len(events(run, "attempt")) >= 3
    assert_same_weights(run, calm)


def test_a_failure_on_one_node_restarts_both(calm, words, tmp_path):
    run, launcher = tmp_path / "run", two_nodes()
    with ExitStack() as stack:
        agents = [stack.enter_context(started(*launcher, *words, f"run.dir={run}")) for _ in range(2)]
        os.kill(wait_for_step(run, 7, agents[0])[1], signal.SIGKILL)
        outputs = [finish(agent) for agent in agents]
    assert sum("held-out" in output for output in outputs) == 1
    assert failures(run) == [("crash", "retry")]
    assert_same_weights(run, calm)


@pytest.mark.release
def test_accelerate_launch(calm, words, tmp_path):
    # accelerate starts several processes only for GPUs; the plan then overrules its variables.
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", "--mixed_precision=bf16"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", "ftlaunch"]
    assert_same_weights(train(tmp_path / "run", *words, launcher=launcher), calm)


@pytest.mark.release
def test_a_node_that_never_comes_back_is_named(words, tmp_path):
    run, port = tmp_path / "run", free_port()
    command = [*words, f"run.dir={run}", "recovery.node_wait_seconds=8"]
    with (
        started(*command, variables=by_hand(0, port)) as first,
        started(*command, variables=by_hand(1, port)) as second,
    ):
        workers = wait_for_step(run, 4, first)
        second.kill()
        assert "node 1 (" in finish(first, expect=1)
    assert failures(run) == [("communication", "stop")]
    assert all(map(is_gone, workers))


def test_a_node_that_differs_is_named(words, tmp_path):
    port, nodes = free_port(), [tmp_path / "first", tmp_path / "second"]
    with ExitStack() as stack:
        processes = []
        for rank, folder in enumerate(nodes):
            folder.mkdir()
            command = [*words, f"train.seed={rank}", "run.dir=run"]
            processes.append(stack.enter_context(started(*command, variables=by_hand(rank, port), cwd=folder)))
        output, _ = (finish(process, expect=2) for process in processes)
    assert "does not share the run folder" in output
    assert "train.seed was 0, is now 1" in output


@pytest.mark.release
def test_the_runs_of_a_sweep_each_find_both_nodes(job, tmp_path):
    port, words = free_port(), ["--multirun", *job, "train.max_steps=1", "train.seed=1,2", f"run.dir={tmp_path}"]
    with started(*words, variables=by_hand(0, port)) as first, started(*words, variables=by_hand(1, port)) as second:
        assert finish(first).count("ddp on cpu x 2") == 2
        finish(second)


@pytest.mark.release
def test_kubeflows_pods_train_together_and_their_replacements_continue(calm, words, tmp_path):
    def pods(expect):
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [*words, "recovery.drill=disk_full@5"]
        with (
            started(*command, variables=job | {"RANK": "0"}, cwd=tmp_path) as first,
            started(*command, variables=job | {"RANK": "1"}, cwd=tmp_path) as second,
        ):
            finish(second, expect)
            return finish(first, expect)

    pods(expect=1)
    assert "which this command left unfinished" in pods(expect=0)
    (run,) = tmp_path.glob("runs/*")
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3]
    assert_same_weights(run, calm)
