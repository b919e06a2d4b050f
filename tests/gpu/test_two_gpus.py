"""These run on real GPUs under `make test-gpu`, and on simulated ones under `make test-sim`."""

import os

import pytest
import torch

from ftlaunch.common.system import free_port
from ftlaunch.inference import placement
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from tests.driving import OWN_CODE, assert_same_weights, by_hand, events, failures, finish, losses, started, train

pytestmark = pytest.mark.gpu(count=2)
WATCHED = f"trainer={OWN_CODE}:GpuWatchingRecipe"
TWO = "hardware.processes=2"


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    torch.cuda.init()  # This process keeps the GPUs that it has.
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(ids))
    return ids


@pytest.mark.parametrize(
    "how", [["strategy=ddp", TWO], ["strategy=fsdp", TWO], ["strategy=device_map"], [TWO, "recovery.drill=gpu_lost@5"]]
)
def test_each_strategy_learns_the_same(gpu_job, on_cpu, tmp_path, how):
    run = train(tmp_path / "run", *gpu_job, *how, "train.precision=fp32")
    assert losses(run) == pytest.approx(losses(on_cpu), abs=1e-3)


@pytest.mark.parametrize(
    "how",
    [
        ["strategy=ddp"],
        ["strategy=fsdp", "recipe=sft_full"],
        ["strategy=fsdp", "recipe=grpo", "grpo.rewards=[length]", "grpo.num_generations=2"],
    ],
    ids=["ddp", "fsdp", "grpo"],
)
@pytest.mark.release(but_first=1)
def test_the_crash_of_one_rank_changes_no_bit(gpu_job, tmp_path, how):
    words = [*gpu_job, TWO, *how, "grpo.max_completion_length=4", "train.max_steps=5"]
    run = train(tmp_path / "run", *words, "recovery.drill=crash@5")
    assert failures(run) == [("crash", "retry")]
    assert_same_weights(run, train(tmp_path / "calm", *words))


def test_a_gpu_that_is_wrong_twice_is_left_out(gpu_job, on_cpu, tmp_path):
    words = [*gpu_job, TWO, "train.precision=fp32", "recovery.drill=silent_corruption@3,flipped_bit@5"]
    run = train(tmp_path / "run", *words)
    assert failures(run) == [("silent_corruption", "retry")] * 2
    assert [len(event["pids"]) for event in events(run, "attempt")] == [2, 2, 1]
    assert losses(run) == pytest.approx(losses(on_cpu), abs=1e-3)


def test_full_training_with_shards_in_host_memory(gpu_job, tmp_path):
    full = [*gpu_job, "recipe=sft_full", "train.lr=1e-4", "train.precision=fp32"]
    offloaded = train(tmp_path / "run", *full, TWO, "hardware.offload=true", "recovery.drill=crash@5")
    single = train(tmp_path / "single", *full, "hardware.processes=1")
    assert losses(offloaded) == pytest.approx(losses(single), abs=1e-3)


@pytest.mark.parametrize(
    ("sizes", "devices"),
    [({"num_hidden_layers": 8}, 2), ({"num_hidden_layers": 1, "vocab_size": 32000}, 1)],
    ids=["spread", "all on one"],
)
@pytest.mark.release
def test_device_map_learns_new_tokens_in_a_tied_embedding(gpu_job, tiny, tmp_path, monkeypatch, sizes, devices):
    words = [*gpu_job, f"model.name={tiny(tie_word_embeddings=True, **sizes)}", WATCHED, "train.precision=fp32"]
    words += ["tokenizer.add_tokens=[Think.]", "train.max_steps=3"]
    run = train(tmp_path / "run", *words, "strategy=device_map")
    assert losses(run, "devices") == [devices] * 3
    assert losses(run) == pytest.approx(losses(train(tmp_path / "single", *words, "strategy=single")), abs=1e-3)

    trained, ids = TrainedRun.open(RunFolder(run), RunFolder(run).config()), torch.tensor([[5, 6, 7]])
    whole = trained.load("tuned")
    assert len({weight.device for weight in whole.parameters()}) == 1
    monkeypatch.setattr(placement, "WORKING_ROOM", 1e9)  # as for a model that no one GPU can hold
    spread = trained.load("tuned")
    assert len({weight.device for weight in spread.parameters()}) == devices
    torch.testing.assert_close(spread(ids.to(spread.device)).logits.cpu(), whole(ids.to(whole.device)).logits.cpu())


@pytest.mark.release
def test_sharded_qlora_of_a_mixture_from_host_memory(gpu_job, tiny, tmp_path):
    words = [*gpu_job, f"model.name={tiny('mixtral')}", "recipe=sft_qlora", "lora.experts=true", "train.max_steps=2"]
    sharded = train(tmp_path / "run", *words, "train.precision=fp32", TWO, "hardware.offload=true")
    plain = train(tmp_path / "one", *words, "train.precision=fp32", "hardware.processes=1")
    assert losses(sharded) == pytest.approx(losses(plain), abs=1e-4)


def test_device_map_packs_examples_in_16_bits(gpu_job, tiny, tmp_path):
    words = [f"model.name={tiny(num_hidden_layers=8)}", WATCHED, "strategy=device_map", "train.max_steps=1"]
    assert losses(train(tmp_path / "run", *gpu_job, *words), "devices") == [2]


@pytest.mark.release
def test_two_nodes_with_a_gpu_each(gpu_job, on_cpu, two_gpus, tmp_path):
    words = [*gpu_job, "train.precision=fp32", "recovery.drill=cuda_fault@5", f"run.dir={tmp_path / 'run'}"]
    port = free_port()
    first, second = (by_hand(rank, port) | {"CUDA_VISIBLE_DEVICES": gpu} for rank, gpu in enumerate(two_gpus))
    with started(*words, env=first) as leader, started(*words, env=second) as other:
        finish(leader)
        finish(other)
    assert RunFolder(tmp_path / "run").plan().backend == "nccl"
    assert [event["from_step"] for event in events(tmp_path / "run", "attempt")] == [0, 3]
    assert losses(tmp_path / "run") == pytest.approx(losses(on_cpu), abs=1e-3)
