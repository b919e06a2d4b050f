"""Context parallelism and hybrid sharding over NCCL. Those on four GPUs get a simulated machine of their own."""

import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, events, failures, ftlaunch, losses, train

FULL = ["recipe=sft_full", "train.lr=1e-4"]
SHARED_BY_TWO = ["hardware.processes=2", "parallel.context=2"]


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("how", [["strategy=ddp"], ["strategy=fsdp", *FULL], ["strategy=fsdp", "recipe=dpo"]], ids=str)
@pytest.mark.release
def test_two_gpus_that_share_examples_learn_as_one_and_survive_a_crash(gpu_job, tmp_path, how):
    words = [*gpu_job, *how, "train.max_steps=5", "train.gradient_checkpointing=true"]
    run = train(tmp_path / "run", *words, *SHARED_BY_TWO, "recovery.drill=crash@5")
    plan = RunFolder(run).plan()
    assert (plan.backend, plan.precision, plan.context_parallel) == ("nccl", "bf16", 2)
    assert failures(run) == [("crash", "retry")] and events(run, "note") == []
    assert_same_weights(run, train(tmp_path / "calm", *words, *SHARED_BY_TWO))
    single = train(tmp_path / "single", *words, "strategy=single", "hardware.processes=1")
    assert losses(run) == pytest.approx(losses(single), abs=0.02)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "how",
    [
        ["strategy=ddp", "parallel.context=4"],
        ["strategy=fsdp", "parallel.context=2", "recipe=sft_qlora", "parallel.replicas=2"],
        ["parallel.replicas=2", *FULL],
        ["parallel.replicas=2", "parallel.context=2", "hardware.offload=true", *FULL],
    ],
    ids=str,
)
@pytest.mark.release
def test_four_gpus_learn_as_one_survive_a_crash_and_resume_on_two(gpu_job, simulated, tmp_path, how):
    machine = {"variables": simulated("4xa100")}
    words = [*gpu_job, *how, "train.precision=fp32", "train.max_steps=5", "train.micro_batch_size=1"]
    words += ["train.schedule=constant", "train.warmup=0"]
    run = train(tmp_path / "run", *words, "recovery.drill=crash@5", **machine)
    assert RunFolder(run).plan().processes == 4 and failures(run) == [("crash", "retry")]
    assert_same_weights(run, train(tmp_path / "calm", *words, **machine))

    other = ["parallel.replicas=1", "hardware.offload=false", "train.max_steps=7"]
    ftlaunch("resume", run, *other, "strategy=fsdp", *SHARED_BY_TWO, **machine)
    alone = ["strategy=single", "hardware.processes=1", "parallel.context=1"]
    assert losses(run) == pytest.approx(losses(train(tmp_path / "single", *words, *other, *alone)), abs=1e-4)
