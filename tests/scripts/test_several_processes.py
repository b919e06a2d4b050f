"""Scripts under torchrun: sharded, and on two nodes."""

import sys
from contextlib import ExitStack

import pytest

from ftlaunch.cluster.command_nodes import node_command
from ftlaunch.cluster.placement import Placement
from ftlaunch.common.system import free_port
from tests.driving import by_hand, events, failures, finish, ftlaunch, started
from tests.scripts.test_matrix import FORKED, MATRIX, alone, results, supervised, updates


def torchrun(*options):
    """torchrun's own agent and rendezvous. It forks its ranks, where it would start interpreters."""
    return [sys.executable, "-m", "torch.distributed.run", *options, "--start-method=fork", "--run-path", MATRIX[1]]


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.release
def test_a_model_that_the_script_has_sharded_resumes_exactly(tiny, tmp_path, kind):
    command = [*torchrun("--standalone", "--nproc-per-node=2"), "sharded", tiny(), kind]
    truth = alone(tmp_path / "alone", command)
    supervised(tmp_path / "killed", command, kills="4")
    assert results(tmp_path / "killed") == results(truth)
    assert events(tmp_path / "killed" / "run", "attempt")[-1]["from_step"] == 2


def on_two_nodes(folder, command, expect=0, **variables):
    folder.mkdir()
    port = free_port()
    words = ["run", "run.dir=run", "checkpoint.every_steps=2", "hardware.device=cpu", "--", *command]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*words, cwd=folder, variables=by_hand(rank, port) | FORKED | variables))
            for rank in (0, 1)
        ]
        return "".join([finish(node, expect) for node in nodes])


@pytest.mark.release
def test_two_nodes_restart_together(tiny, tmp_path):
    script = ["sharded", tiny(), "ddp"]
    truth = alone(tmp_path / "alone", [*torchrun("--standalone", "--nproc-per-node=2"), *script])
    on_two_nodes(tmp_path / "nodes", [*torchrun(), *script], KILL_AT="4")
    assert results(tmp_path / "nodes") == results(truth)
    assert failures(tmp_path / "nodes" / "run") == [("crash", "retry")]
    assert updates(tmp_path / "nodes") == updates(truth) + 2


@pytest.mark.release
def test_nodes_that_would_each_train_alone_are_refused(tiny, tmp_path):
    output = on_two_nodes(tmp_path / "nodes", [*torchrun("--standalone", "--nnodes=1"), "sft", tiny()], expect=2)
    assert "the job has 2 nodes" in output


def test_accelerate_is_told_its_place():
    from accelerate.commands.launch import launch_command_parser

    place = Placement(index=1, size=2, address="10.0.0.1")
    words = node_command(["accelerate", "launch", "--num_processes=6", "train.py", "--lr=1"], place, 2345, gpus=4)
    options = launch_command_parser().parse_args(words[2:])
    assert (options.num_machines, options.machine_rank, options.num_processes) == (2, 1, 6)
    assert (options.main_process_ip, options.main_process_port) == ("10.0.0.1", 2345)
    assert (options.training_script, options.training_script_args) == ("train.py", ["--lr=1"])


def test_a_command_is_submitted_on_several_nodes(tmp_path):
    script = ftlaunch("submit", "--dry-run", "slurm.nodes=2", "--", sys.executable, "train.py", cwd=tmp_path).stdout
    assert "#SBATCH --nodes=2" in script and "--ntasks-per-node=1" in script
