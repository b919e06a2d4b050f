"""The pass before the first step, on small simulated GPUs. A wide vocabulary makes a tiny model's passes large."""

import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import OWN_CODE, assert_same_weights, events, failures, losses, train

pytestmark = pytest.mark.simulator


@pytest.fixture(scope="module")
def wide(gpu_job, tiny):
    model = tiny(vocab_size=200_000, hidden_size=32)
    settings = ["train.fast=false", "data.train_on=all", "train.precision=fp32", "data.eval_size=0"]
    return [*gpu_job, f"model.name={model}", *settings, "train.max_steps=2"]


@pytest.mark.release
def test_a_plan_that_only_the_allowances_ruled_out_is_taken_up_and_kept_through_a_crash(wide, simulated, tmp_path):
    run = train(
        tmp_path / "run", *wide, "recovery.drill=crash@2", variables=simulated("t4", mib=4000, taken_mib=(2800,))
    )
    plan, (note,) = RunFolder(run).plan(), [each for each in events(run, "note") if each.get("code") == "rehearsal"]
    assert plan.memory.measured_gib < plan.memory.available_gib < plan.memory.estimate_gib
    assert plan.micro_batch_size == 4 and "replaces passes of up to" in note["message"]
    assert len(events(run, "rehearsal")) == 1 and failures(run) == [("crash", "retry")]


def test_a_plan_that_does_not_fit_shrinks_before_the_first_step(wide, simulated, tmp_path):
    run = train(tmp_path / "run", *wide, f"trainer={OWN_CODE}:CrowdingRecipe", variables=simulated("t4", mib=4000))
    assert failures(run) == [] and RunFolder(run).plan().micro_batch_size < 4


def test_the_measured_peak_covers_every_step_with_its_optimizer(wide, simulated, tmp_path):
    run = train(tmp_path / "run", *wide, "recipe=sft_full", "train.max_steps=4", variables=simulated("t4"))
    context_gib = 0.29  # of the simulated driver
    tensors = RunFolder(run).plan().memory.measured_gib - context_gib
    assert 0.75 * tensors < max(losses(run, "memory_gib")) < tensors + 0.01


def test_where_nothing_can_be_compiled_the_run_goes_on_with_a_note(gpu_job, simulated, tmp_path):
    words = [*gpu_job, "train.max_steps=2", "data.eval_size=0"]
    run = train(tmp_path / "run", *words, "train.compile=true", variables=simulated("h100"))
    assert any("torch.compile" in event["message"] for event in events(run, "note"))
    assert_same_weights(run, train(tmp_path / "plain", *words, variables=simulated("h100")))
