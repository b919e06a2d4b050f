"""These run on real GPUs under `make test-gpu`, and on simulated ones under `make test-sim`."""

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftlaunch.inference.models import TrainedRun
from ftlaunch.rewards.reward_model import load_reward_model
from ftlaunch.run.folder import RunFolder
from tests.driving import (
    OWN_CODE,
    PACED,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    ftlaunch_json,
    losses,
    started,
    train,
    wait_for_step,
)
from tests.own_code import AttentionCounter
from tests.tiny_vision import picture_rows

pytestmark = pytest.mark.gpu
WATCHED = f"trainer={OWN_CODE}:GpuWatchingRecipe"
GRPO = ["recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=6"]


@pytest.fixture(scope="module")
def words(gpu_job):
    return [*gpu_job, "hardware.processes=1"]


@pytest.fixture(scope="module")
def calm(words, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *words)


def attention_kernels(run):
    return {name.partition("/")[2] for step in events(run, "step") for name in step if name.startswith("attention/")}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.03), ("fp16", 0.03)])
@pytest.mark.each_gpu
def test_a_gpu_learns_what_the_cpu_does_through_a_fault(words, on_cpu, tmp_path, precision, tolerance):
    run = train(tmp_path / "run", *words, f"train.precision={precision}", "recovery.drill=cuda_fault@5")
    plan, native = RunFolder(run).plan(), "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    assert (plan.device, plan.precision) == ("cuda", native if precision == "auto" else precision)
    assert failures(run) == [("cuda_fault", "retry")]
    assert losses(run) == pytest.approx(losses(on_cpu), abs=tolerance)


def test_a_wrong_gradient_changes_no_bit_also_where_it_overflows_fp16(words, calm, tmp_path):
    run = train(tmp_path / "run", *words, "recovery.drill=silent_corruption@5")
    assert failures(run) == [("silent_corruption", "retry")]
    assert_same_weights(run, calm)


def test_a_real_device_side_assert_stops_the_run(words, tmp_path):
    ftlaunch(*words, f"trainer={OWN_CODE}:OutOfRangeRecipe", f"run.dir={tmp_path / 'run'}", expect=1)
    assert failures(tmp_path / "run") == [("index_out_of_range", "stop")]


def test_a_real_out_of_memory_is_retried_in_place(words, tmp_path):
    run = train(tmp_path / "run", *words, f"trainer={OWN_CODE}:GreedyRecipe")
    assert failures(run) == [("out_of_memory", "shrink")] * 2
    assert len(events(run, "attempt")) == 1


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("llama", ["train.precision=fp32", "lora.dropout=0.1"]),
        ("llama", ["recipe=sft_qlora"]),
        ("llama", ["recipe=sft_qlora", "model.quantization=8bit"]),
        ("llama", ["recipe=sft_full"]),
        ("llama", ["recipe=dpo"]),
        ("llama", ["recipe=kto"]),
        ("llama", [*GRPO, "grpo.rewards=[length]"]),
        ("mixtral", []),
        ("t5", []),
    ],
    ids=["dropout", "4bit", "8bit", "full", "dpo", "kto", "grpo", "experts", "t5"],
)
@pytest.mark.release(but_first=4)
def test_a_crash_changes_no_bit(words, tiny, tmp_path, architecture, recipe):
    words = [*words, f"model.name={tiny(architecture)}", *recipe, "train.max_steps=5", "data.eval_size=0"]
    run = train(tmp_path / "run", *words, "train.deterministic=true", "recovery.drill=crash@5")
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3]
    assert_same_weights(run, train(tmp_path / "calm", *words))


@pytest.mark.release
def test_a_paged_optimizer_resumes(words, tiny, tmp_path):
    model = tiny(intermediate_size=2048, num_hidden_layers=1)  # Only weights of 100,000 elements and more are paged.
    words = [*words, f"model.name={model}", "lora.r=64", "trainer_args.optim=paged_adamw_8bit", "train.max_steps=5"]
    run = train(tmp_path / "run", *words, WATCHED, "recovery.drill=crash@5")
    assert losses(run, "paged")[2]
    assert_same_weights(run, train(tmp_path / "calm", *words))


def test_activations_in_host_memory_change_no_bit(words, tmp_path):
    words = [*words, WATCHED, "train.micro_batch_size=1", "train.gradient_checkpointing=true", "train.max_steps=4"]
    run = train(tmp_path / "run", *words, "recovery.drill=out_of_memory@2")
    assert RunFolder(run).plan().activation_offload
    assert losses(run, "pinned_bytes")[-1] > losses(run, "pinned_bytes")[0]
    assert_same_weights(run, train(tmp_path / "calm", *words))


@pytest.mark.parametrize(
    "how",
    [[], ["train.fast=false", "train.micro_batch_size=1"], ["recipe=sft_full"], ["train.precision=fp32"]],
    ids=["packed", "unpadded", "full", "fp32"],
)
@pytest.mark.each_gpu
def test_attention_is_neither_cudnn_nor_plain(words, tmp_path, how):
    """Determinism would rule cuDNN out by itself. The model has grouped keys."""
    run = train(tmp_path / "run", *words, WATCHED, "train.deterministic=false", "train.max_steps=1", *how)
    assert attention_kernels(run) in ({"flash"}, {"efficient"})


@pytest.mark.parametrize("how", [[], ["recipe=sft_qlora", "lora.dropout=0.1", "train.gradient_checkpointing=true"]])
@pytest.mark.each_gpu
def test_a_step_waits_for_the_gpu_twice_and_computes_no_padding(words, tmp_path, how):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no FlashAttention, and fp16's loss scaler reads its scale")
    words = [*words, "train.micro_batch_size=2", "train.max_steps=3", "data.eval_size=0", "checkpoint.every_steps=9"]
    run = train(tmp_path / "run", *words, f"trainer={OWN_CODE}:WaitCountingRecipe", *how)
    assert losses(run, "waits")[2] == 2  # for the loss, and for the gradient's norm
    assert all(
        0 < queries < tokens for queries, tokens in zip(losses(run, "queries"), losses(run, "tokens"), strict=True)
    )
    assert not [event for event in events(run, "note") if event.get("code") == "kernel"]


def test_answers_use_the_same_attention(calm):
    run = RunFolder(calm)
    model = TrainedRun.open(run, run.config()).load("tuned")
    with AttentionCounter() as counter:
        model.generate(input_ids=torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=3)
    assert counter.kernels and counter.kernels <= {"flash", "efficient"}


@pytest.mark.parametrize("name", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.release(but_first=1)
def test_the_allocator_follows_the_plan_unless_the_user_has_set_it(words, tmp_path, name):
    variables = {name: "garbage_collection_threshold:0.9"} if name else {}
    run = train(tmp_path / "run", *words, WATCHED, "train.max_steps=1", variables=variables)
    assert losses(run, "expandable") == [name is None]


def test_a_reward_may_use_the_gpu(words, tmp_path):
    run = train(tmp_path / "run", *words, *GRPO, f"grpo.rewards=[{OWN_CODE}:judged_on_a_gpu]", "train.max_steps=2")
    assert all(reward > 0 for reward in losses(run, "reward"))
    gpu = RunFolder(run).record().machine.gpus[0]
    assert gpu.free_gib <= gpu.memory_gib - 0.24  # The plan leaves the judge its 256 MiB.


def test_the_plan_leaves_a_reward_model_its_memory(words, calm, tmp_path):
    judge = train(tmp_path / "judge", *words, "recipe=reward", "train.max_steps=2")
    run = train(tmp_path / "run", *words, *GRPO, f"grpo.rewards=[{judge}]", "train.max_steps=1")
    assert losses(run, "reward_std")[0] > 0
    assert RunFolder(run).record().machine.gpus[0].free_gib < RunFolder(calm).record().machine.gpus[0].free_gib
    before = torch.cuda.memory_allocated()
    load_reward_model(str(judge), False, on_cpu=True)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.release
def test_images_are_learned_as_on_the_cpu_and_then_answered(job, words, vision, tmp_path):
    rows = picture_rows(tmp_path)
    images = [f"model.name={vision('qwen2_5_vl')}", f"data.path={rows}", "data.eval_size=0", "train.max_steps=3"]
    run = train(tmp_path / "run", *words, *images)
    assert losses(run) == pytest.approx(losses(train(tmp_path / "cpu", *job, *images)), abs=0.03)
    ftlaunch("predict", run, rows, "-o", tmp_path / "answers.jsonl", "--free", "eval.max_new_tokens=2")
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 12


def test_generate_eval_and_export(calm, tmp_path):
    answers = ftlaunch_json("generate", calm, "What is 3 plus 3?", "--compare", "--max-new-tokens=6")
    assert answers["original"] != answers["tuned"]
    assert ftlaunch_json("generate", calm, "Hi", "--step=9", "--temperature=0.8", "--top-p=0.9", "--max-new-tokens=4")
    scores, (before, after) = ftlaunch_json("eval", calm), events(calm, "eval")
    found = [scores["original"]["loss"], scores["tuned"]["loss"]]
    assert found == pytest.approx([before["loss"], after["loss"]], abs=0.02)
    ftlaunch("export", calm, tmp_path / "merged", "--dtype=fp32")
    merged, run = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), RunFolder(calm)
    tuned, ids = TrainedRun.open(run, run.config()).load("tuned"), torch.tensor([[5, 6, 7, 8]])
    assert tuned.device.type == "cuda"
    torch.testing.assert_close(tuned(ids.to(tuned.device)).logits.float().cpu(), merged(ids).logits, atol=0.03, rtol=0)


@pytest.mark.release
def test_a_new_interpreter_forks_its_workers_from_the_standby(words, calm, tmp_path):
    """The other tests skip the interpreter's start. An import that started CUDA would rule forks out."""
    with started(*words, PACED, f"run.dir={tmp_path / 'run'}") as process:
        (worker,) = wait_for_step(tmp_path / "run", 4, process)
        assert "ftlaunch.processes.standby" in psutil.Process(worker).cmdline()
        psutil.Process(worker).kill()
        finish(process)
    assert_same_weights(tmp_path / "run", calm)
