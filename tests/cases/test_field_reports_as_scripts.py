"""The field reports as scripts under `ftlaunch run`, on simulated GPUs."""

import sys

import pytest

from tests.driving import ROOT, events, failures, ftlaunch
from tests.simulator.machines import Fault

pytestmark = pytest.mark.simulator


@pytest.fixture
def script(tiny, tmp_path):
    def run(mistake, machine, *words, expect):
        command = [sys.executable, ROOT / "tests" / "scripts" / "field_mistakes.py", mistake, tiny(), tmp_path / "out"]
        return ftlaunch("run", f"run.dir={tmp_path / 'run'}", *words, "--", *command, variables=machine, expect=expect)

    return run


def test_kernel_image_is_invalid_so_the_script_never_starts(script, simulated, tmp_path):
    done = script("first_checkpoint_at_step_500", simulated("8xa100-old-driver"), expect=2)
    assert "driver" in done.stderr and "fix: " in done.stderr
    assert not (tmp_path / "run").exists()


def test_src_index_assertion_from_a_pad_token(script, simulated):
    assert "resize_token_embeddings" in script("pad_token_beyond_the_embedding", simulated("t4"), expect=2).stderr


def test_held_out_rows_that_are_trained_on(script, simulated):
    assert "split the data once" in script("data_split_twice", simulated("t4"), expect=2).stderr


def test_emulated_bf16(script, simulated):
    done = script("bf16_because_torch_calls_it_supported", simulated("2xv100-windows", gpus=1), expect=2)
    assert "use fp16=True" in done.stderr


@pytest.mark.release
def test_a_launch_failure_long_before_the_scripts_first_checkpoint(script, simulated, tmp_path):
    machine = simulated("2xv100-windows", gpus=1, fault=Fault("launch_failure", launch=9))
    script("first_checkpoint_at_step_500", machine, "checkpoint.every_steps=2", expect=0)
    assert failures(tmp_path / "run") == [("cuda_fault", "retry")]
    assert events(tmp_path / "run", "attempt")[1]["from_step"] > 0
    assert (tmp_path / "out" / "model" / "model.safetensors").exists()


def test_tensors_on_two_devices_are_named(script, simulated, tmp_path):
    assert "move inputs to the model's device" in script("inputs_left_on_the_cpu", simulated("t4"), expect=1).stderr
    assert failures(tmp_path / "run") == [("device_mismatch", "stop")]
