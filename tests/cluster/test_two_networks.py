"""Two nodes that can reach each other only through a virtual cable, each in a network namespace of its own."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import (
    FTLAUNCH,
    PACED,
    assert_same_to_rounding,
    assert_same_weights,
    failures,
    finish,
    started,
    train,
    wait_for_step,
)

pytestmark = pytest.mark.release
ADDRESSES = ("192.0.2.1", "192.0.2.2")


@pytest.fixture
def nodes():
    """For each node, the words that run a command in its namespace."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs root, util-linux and iproute2")
    with ExitStack() as stack:
        holding = ["unshare", "--net", "sh", "-c", "echo; read _"]  # It ends when its input is closed.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(holding, **pipes)) for _ in ADDRESSES]
        for holder in holders:
            holder.stdout.readline()
        inside = [["nsenter", f"--target={holder.pid}", "--net"] for holder in holders]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        if subprocess.run([*inside[0], *cable.split()]).returncode:
            pytest.skip("this kernel has no veth")
        for words, address in zip(inside, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run([*words, "ip", *command.split()], check=True)
        yield inside


def train_on_both(nodes, run, *words, kills=False):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    with ExitStack() as stack:
        supervisors = []
        for rank, inside in enumerate(nodes):
            options = {"launcher": [*inside, *FTLAUNCH], "env": os.environ | job | {"RANK": str(rank)}}
            supervisors.append(stack.enter_context(started(*words, f"run.dir={run}", **options)))
        if kills:
            os.kill(wait_for_step(run, 5, supervisors[0])[-1], signal.SIGKILL)
        for supervisor in supervisors:
            finish(supervisor)
    return run


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        (["strategy=fsdp", "hardware.processes=2", "parallel.context=2"], ("fsdp", 4, 2, 2)),
        (["hardware.processes=1", "parallel.context=2"], ("ddp", 2, 2, 1)),
    ],
    ids=["a replica on each node", "an example over both nodes"],
)
def test_two_nodes_equal_one_process_and_survive_a_kill(nodes, job, tmp_path, how, layout):
    words = [*job, "recipe=sft_full", "train.lr=1e-4", PACED, "checkpoint.every_steps=2"]
    calm = train_on_both(nodes, tmp_path / "calm", *words, *how)
    assert RunFolder(calm).plan().layout == layout
    assert_same_to_rounding(calm, train(tmp_path / "single", *words))
    killed = train_on_both(nodes, tmp_path / "killed", *words, *how, kills=True)
    assert failures(killed) == [("crash", "retry")]
    assert_same_weights(killed, calm)
