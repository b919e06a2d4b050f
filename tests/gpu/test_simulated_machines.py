"""Faults that come from the driver, and machines with a quirk. Each launch gets a simulated machine of its own."""

import sys

import pytest
import torch

from ftlaunch.common.system import free_port
from ftlaunch.run.folder import RunFolder
from tests.driving import (
    OWN_CODE,
    assert_same_to_rounding,
    assert_same_weights,
    by_hand,
    events,
    failures,
    finish,
    ftlaunch,
    ftlaunch_json,
    losses,
    started,
    train,
    weights,
)
from tests.simulator.machines import Fault

pytestmark = pytest.mark.simulator
WATCHED = f"trainer={OWN_CODE}:GpuWatchingRecipe"


@pytest.fixture(scope="module")
def exact(gpu_job):
    return [*gpu_job, "train.precision=fp32"]


def test_a_launch_failure_poisons_its_process(simulated):
    script = (
        "import contextlib, torch; ones = torch.ones(2, device='cuda')\n"
        "with contextlib.suppress(torch.AcceleratorError): ones.sin()\n"
        "ones.cpu()"
    )
    launcher = [sys.executable, "-c", script]
    done = ftlaunch(launcher=launcher, variables=simulated("t4", fault=Fault("launch_failure", "sin")), expect=1)
    assert "line 3" in done.stderr
    assert "torch.AcceleratorError: CUDA error: unspecified launch failure" in done.stderr


@pytest.mark.release
def test_a_straggler_is_named_with_the_reason_that_nvml_gives(exact, simulated, tmp_path):
    words = [*exact, "train.max_steps=20", "recovery.drill=straggler@1"]
    (warning,) = events(train(tmp_path / "run", *words, variables=simulated("2xa100", hot_gpu=1)), "warning")
    assert (warning["code"], warning["rank"], warning["throttled"]) == ("straggler", 1, ["heat"])
    assert "A100" in warning["message"] and "GPU-01" in warning["message"]


def test_a_gpu_that_disappears_is_left_out(exact, on_cpu, simulated, tmp_path):
    machine = simulated("2xa100", fault=Fault("lost", launch=5, gpu=0))
    run = train(tmp_path / "run", *exact, WATCHED, variables=machine)
    assert failures(run) == [("gpu_lost", "retry")]
    assert "unspecified launch failure" in events(run, "failure")[0]["message"]
    assert (RunFolder(run).plan().strategy, losses(run, "gpu")[-1]) == ("single", 1)
    assert_same_to_rounding(run, on_cpu)
    refused = ftlaunch_json("doctor", variables=machine, expect=2)
    assert "gpu_lost" in [finding["code"] for finding in refused["findings"]]


def test_the_only_gpu_disappears(exact, simulated, tmp_path):
    run = train(tmp_path / "run", *exact, variables=simulated("t4", fault=Fault("lost", launch=5)), expect=1)
    assert failures(run) == [("gpu_lost", "stop")]


def test_when_another_process_fills_the_gpu_the_run_shrinks_into_what_it_holds(exact, simulated, tmp_path):
    words = [*exact, f"trainer={OWN_CODE}:GrowingRecipe"]
    calm = train(tmp_path / "calm", *words, variables=simulated("t4"))
    run = train(tmp_path / "run", *words, variables=simulated("t4", fault=Fault("full", launch=3)))
    assert (failures(calm), set(failures(run))) == ([], {("out_of_memory", "shrink")})
    assert "Tried to allocate 512.00 MiB" in events(run, "failure")[0]["message"]
    assert_same_to_rounding(run, calm)


def test_a_gpu_that_is_full_from_the_start_is_refused(exact, simulated):
    findings = ftlaunch_json("plan", *exact, variables=simulated("t4", taken_mib=(15000,)), expect=2)["findings"]
    assert [(each["code"], "nvidia-smi" in each["fix"]) for each in findings if each["level"] == "error"] == [
        ("out_of_memory", True)
    ]


def test_other_peoples_jobs_do_not_block_a_shared_machine(exact, simulated, tmp_path):
    machine = simulated("4xa100", taken_mib=(81100, 78000, 0, 0))
    done = ftlaunch(*exact, WATCHED, "train.max_steps=2", f"run.dir={tmp_path / 'run'}", variables=machine)
    assert "GPU 0 (Simulated A100-SXM4-80GB) is taken" in done.stderr
    assert (RunFolder(tmp_path / "run").plan().processes, losses(tmp_path / "run", "gpu")) == (2, [2, 2])
    assert "tuned" in ftlaunch_json("generate", tmp_path / "run", "Hi", "--max-new-tokens=2", variables=machine)


@pytest.mark.release
def test_a_collective_that_never_returns_outside_a_step(exact, on_cpu, simulated, tmp_path):
    machine = simulated("2xa100", fault=Fault("hang", "ncclAllGather", gpu=1))
    run = train(tmp_path / "run", *exact, "recovery.hang_seconds=10", variables=machine)
    assert failures(run) == [("hang", "retry")]
    assert "while loading" in events(run, "failure")[0]["message"]
    assert_same_to_rounding(run, on_cpu)


@pytest.mark.release
def test_nodes_that_nccl_cannot_connect_are_named_before_the_model_loads(exact, simulated, tmp_path):
    machine, port = simulated("2xa100", fault=Fault("hang", "ncclCommInitRank", times=9)), free_port()
    words = [*exact, "recovery.hang_seconds=10", f"run.dir={tmp_path / 'run'}"]
    first, second = (by_hand(rank, port) | machine | {"CUDA_VISIBLE_DEVICES": str(rank)} for rank in (0, 1))
    with started(*words, env=first) as leader, started(*words, env=second) as other:
        assert "NCCL_SOCKET_IFNAME" in finish(leader, expect=1)
        finish(other, expect=1)
    assert failures(tmp_path / "run") == [("communication", "retry"), ("communication", "stop")]
    assert "Loading weights" not in (tmp_path / "run" / "logs" / "attempt-1-rank-0.log").read_text()


@pytest.mark.release
def test_a_restart_of_four_ranks_changes_no_bit(exact, simulated, tmp_path):
    words = [*exact, "train.max_steps=6", "data.eval_size=0"]
    run = train(tmp_path / "run", *words, variables=simulated("4xa100", fault=Fault("launch_failure", launch=5, gpu=2)))
    assert [(event["cause"], event["rank"]) for event in events(run, "failure")] == [("cuda_fault", 2)]
    assert_same_weights(run, train(tmp_path / "calm", *words, variables=simulated("4xa100")))


def test_without_determinism_two_runs_differ(exact, simulated, tmp_path):
    """The simulator adds in a random order where a GPU would, so that the tests of identical weights can fail."""
    words = [*exact, "train.deterministic=false", "train.max_steps=3"]
    first, second = (weights(train(tmp_path / name, *words, variables=simulated("t4"))) for name in "ab")
    assert not all(torch.equal(first[name], second[name]) for name in first)


def test_a_virtual_gpu_without_expandable_segments(exact, simulated, tmp_path):
    machine = simulated("t4", has_virtual_memory=False)
    run = train(tmp_path / "run", *exact, WATCHED, "train.max_steps=1", variables=machine)
    assert (failures(run), losses(run, "expandable")) == ([], [False])


def test_one_process_beside_a_second_rtx_4090_on_an_old_driver(exact, simulated, tmp_path):
    machine = simulated("2x4090", driver="535.183.01")
    assert failures(train(tmp_path / "run", *exact, "strategy=single", "train.max_steps=1", variables=machine)) == []


def test_under_windows_a_plan_that_is_too_large_shrinks_instead_of_spilling(exact, simulated, tmp_path):
    machine = simulated("2x4090-windows", taken_mib=(8000, 8000)) | {"WSL_DISTRO_NAME": "Ubuntu"}
    words = [*exact, f"trainer={OWN_CODE}:SpillingRecipe", "strategy=single", "train.max_steps=1"]
    assert failures(train(tmp_path / "run", *words, variables=machine)) == [("out_of_memory", "shrink")] * 2


def test_a_build_without_flash_attention_still_keeps_no_scores(gpu_job, simulated, tmp_path):
    words = [*gpu_job, WATCHED, "strategy=single", "train.max_steps=1"]
    (step,) = events(train(tmp_path / "run", *words, variables=simulated("2x4090-windows")), "step")
    assert [name for name in step if name.startswith("attention/")] == ["attention/efficient"]


def test_answers_are_not_computed_over_corrupt_copies(simulated):
    script = "from ftlaunch.inference.placement import device_map_on_cuda as place; print(place(1e9)); place(3e10)"
    done = ftlaunch(launcher=[sys.executable, "-c", script], variables=simulated("2x4090-broken-p2p"), expect=1)
    assert done.stdout == "{'': 0}\n"
    assert "the model needs several GPUs, and a copy from cuda:0 to cuda:1 gave wrong numbers" in done.stderr
