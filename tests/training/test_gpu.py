"""`make test-gpu`."""

import pytest
import torch

from ftlaunch.run.folder import RunFolder
from tests.driving import ROOT, events, failures, ftlaunch, ftlaunch_json, losses, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
several = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
OWN = f"trainer={ROOT}/tests/own_code.py"


@pytest.fixture(scope="module")
def words(job):
    return [*job, "hardware.device=auto", "hardware.processes=1", "train.precision=auto"]


@pytest.fixture(scope="module")
def on_cpu(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu") / "run", *job)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.1), ("fp16", 0.3)])
def test_a_gpu_learns_what_the_cpu_does_through_a_fault(words, on_cpu, tmp_path, precision, tolerance):
    run = train(
        tmp_path / "run",
        *words,
        f"train.precision={precision}",
        "checkpoint.every_steps=3",
        "recovery.drill=cuda_fault@5",
    )
    assert RunFolder(run).plan().device == "cuda"
    assert failures(run) == [("cuda_fault", "retry")]
    assert losses(run) == pytest.approx(losses(on_cpu), abs=tolerance)
    assert set(ftlaunch_json("generate", run, "Hi", "--compare")) >= {"original", "tuned"}


def test_a_real_device_side_assert_stops_the_run(words, tmp_path):
    ftlaunch(*words, f"{OWN}:OutOfRangeRecipe", f"run.dir={tmp_path / 'run'}", expect=1)
    assert failures(tmp_path / "run") == [("index_out_of_range", "stop")]


def test_a_real_out_of_memory_is_retried_in_place(words, tmp_path):
    run = train(tmp_path / "run", *words, f"{OWN}:GreedyRecipe")
    assert failures(run) == [("out_of_memory", "shrink")] * 2
    assert len(events(run, "attempt")) == 1


@pytest.mark.parametrize(
    "recipe",
    [
        ["recipe=sft_qlora", "trainer_args.optim=paged_adamw_8bit"],
        ["recipe=sft_qlora", "model.quantization=8bit"],
        ["recipe=sft_full"],
        ["recipe=dpo"],
        ["recipe=grpo", "grpo.rewards=[length]", "grpo.num_generations=2", "grpo.max_completion_length=8"],
    ],
)
def test_each_recipe_resumes(words, tmp_path, recipe):
    run = train(tmp_path / "run", *words, *recipe, "checkpoint.every_steps=3", "recovery.drill=crash@5")
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3]


@several
@pytest.mark.parametrize(
    "how",
    [
        ["strategy=ddp", "hardware.processes=2"],
        ["strategy=fsdp", "hardware.processes=2"],
        ["strategy=device_map"],
        ["hardware.processes=2", "checkpoint.every_steps=3", "recovery.drill=gpu_lost@5"],
    ],
)
def test_each_strategy_learns_the_same(words, on_cpu, tmp_path, how):
    assert losses(train(tmp_path / "run", *words, *how, "train.precision=fp32")) == pytest.approx(
        losses(on_cpu), abs=1e-3
    )


@several
def test_full_training_with_shards_in_host_memory(words, tmp_path):
    full = [*words, "recipe=sft_full", "train.lr=1e-4", "train.precision=fp32"]
    offloaded = train(
        tmp_path / "run",
        *full,
        "hardware.processes=2",
        "hardware.offload=true",
        "checkpoint.every_steps=3",
        "recovery.drill=crash@5",
    )
    assert losses(offloaded) == pytest.approx(losses(train(tmp_path / "single", *full)), abs=1e-3)
