"""The kernels that only a GPU can run: compiled for real GPUs, and their numbers checked in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.driving import ROOT

pytestmark = pytest.mark.simulator
SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
"""For one block. Code for sm_80 also runs on cards that have less than an A100."""
TWO_KERNELS = {"_rotated", "_weighted_gate_backward"}
ONE_OF_EACH_KIND = ["gated_backward", "_softmax"]
"""Element by element, and a reduction. No names stand for all functions."""
FP16 = [*ONE_OF_EACH_KIND, "gated", "_rotated", "normalized", "normalized_backward", "_added_and_normalized"]
FP16 += ["_added_backward", "_summed_rows", "_weighted_gate", "_weighted_gate_backward"]


@pytest.fixture
def trial(simulated):
    def run(machine, name, **arguments):
        command = [sys.executable, "-m", "tests.gpu.compiler_trials", name, json.dumps(arguments, default=str)]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | simulated(machine), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def assert_fit(kernels, targets):
    for forms in kernels:
        assert {form["target"] for form in forms} == set(targets)
        assert [form for form in forms if form["stack"] or form["shared"] > SHARED_BYTES[form["target"]]] == []


@pytest.mark.parametrize(
    ("machine", "dtype", "targets", "names"),
    [
        ("h100", "float16", [75, 80, 90], ONE_OF_EACH_KIND),
        ("t4", "float16", [75], FP16),
        ("2xa100", "bfloat16", [80], []),
        ("h100", "bfloat16", [90], []),
    ],
)
@pytest.mark.release(but_first=1)
def test_inductor_fuses_each_function_within_shared_memory_and_without_spills(trial, machine, dtype, targets, names):
    found = trial(machine, "compile", names=names, dtype=dtype, targets=targets)
    assert found and found.keys() >= set(names)
    for name, kernels in found.items():
        assert len(kernels) == 1 + (name in TWO_KERNELS), name
        assert_fit(kernels, targets)


@pytest.mark.parametrize("names", [ONE_OF_EACH_KIND, []])
@pytest.mark.release(but_first=1)
def test_inductors_kernels_give_the_eager_numbers(trial, names):
    verdicts = trial("h100", "interpret", names=names)
    assert verdicts and verdicts == {name: [True] for name in names or verdicts}


@pytest.mark.parametrize(("machine", "target"), [("2xa100", 80), ("h100", 90)])
@pytest.mark.release
def test_the_gate_kernels_fit_shared_memory_and_do_not_spill(trial, machine, target):
    found = trial(machine, "compile_gates", ranks=[5, 8, 16, 32])
    assert [len(kernels) for kernels in found.values()] == [2] * 4
    for kernels in found.values():
        assert_fit(kernels, [target])


@pytest.mark.release
def test_models_with_the_gate_kernels_equal_the_plain_path(trial, tiny):
    kinds = ("silu", "gelu_pytorch_tanh", "gelu")
    folders = [tiny(hidden_act=kind, intermediate_size=200, mlp_bias=kind == "gelu") for kind in kinds]
    assert trial("h100", "interpret_gates", folders=folders, ranks=[16, 5, 32]) == [True] * 6


@pytest.mark.parametrize(
    ("architecture", "settings", "one"),
    [("llama", [], "_added_backward"), ("mixtral", [], "_summed_rows"), ("qwen3", ["recipe=sft_full"], "_update")],
)
@pytest.mark.release
def test_what_was_compiled_on_the_sample_serves_other_rows(trial, tiny, architecture, settings, one):
    found = trial("h100", "guards", folder=tiny(architecture), settings=settings)
    assert found["missed"] == [] and one in found["called"]
