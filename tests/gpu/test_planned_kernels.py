"""A worker computes as its plan says: with every kernel that it lists, in its precision, and with its savings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ftlaunch.compute import attention_calls, host_copies
from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.whole_model import use_varlen
from ftlaunch.config.compose import load_config
from ftlaunch.model.loading import DTYPES
from ftlaunch.run.folder import RunFolder
from tests.compute.helpers import adapted, fast_loss, gradients, speed_up
from tests.driving import assert_same_weights, events, losses, train

pytestmark = pytest.mark.gpu
WATCHED = Path(__file__).parent / "watched.py"
GRPO = ["recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=6", "grpo.rewards=[length]"]


@pytest.fixture
def with_bf16():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has neither bf16 nor FlashAttention")


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ("mixtral", ["recipe=sft_full", "train.fast=false"]),
        ("llama", ["tokenizer.add_tokens=[plus]"]),
        ("mixtral", ["recipe=sft_full"]),
        ("mixtral", ["recipe=sft_qlora", "lora.experts=true"]),
        ("mixtral", ["lora.experts=true"]),
        ("llama", ["recipe=sft_full"]),
        ("llama", ["recipe=sft_qlora", "lora.target_modules=[q_proj,v_proj]"]),
        ("llama", ["lora.modules_to_save=[lm_head]"]),
        *(("llama", [f"recipe={name}"]) for name in ("dpo", "kto", "orpo", "reward")),
        ("mixtral", ["recipe=dpo", "lora.enabled=false"]),
        ("llama", GRPO),
        *((name, []) for name in ("qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2", "t5")),
    ],
)
@pytest.mark.release(but_first=1)
def test_every_listed_kernel_is_used_and_every_product_is_in_the_planned_precision(
    gpu_job, tiny, tmp_path, architecture, words
):
    words = [*gpu_job, f"model.name={tiny(architecture)}", "train.max_steps=1", "data.eval_size=0", *words]
    run = train(tmp_path / "run", *words, "hardware.processes=1", f"trainer={WATCHED}:{load_config(words).task}")
    (step,) = events(run, "step")
    planned = DTYPES[RunFolder(run).plan().precision]
    assert [name for name in step if name.startswith("products/")] == [f"products/{planned}"]
    assert [event["message"] for event in events(run, "note") if event.get("code") == "kernel"] == []


def test_long_examples_in_calls_of_their_own_and_in_host_memory_keep_their_gradients(tiny, monkeypatch, with_bf16):
    model, shape = adapted(tiny("mistral", sliding_window=50), torch.bfloat16)
    scorer = speed_up(model, shape)
    model.cuda()
    scorer.device = torch.device("cuda", 0)
    assert use_varlen(scorer) == [True]
    dice = np.random.RandomState(0)
    rows = [[5] * 12 + dice.randint(6, 500, length).tolist() for length in (9, 120, 4, 60, 7)]

    def gradient():
        return torch.cat([each.flatten() for each in gradients(model, fast_loss(model, rows, rows))])

    in_one_call = gradient()
    monkeypatch.setattr(attention_calls, "LEAST_PAIRS", 40**2)
    monkeypatch.setattr(attention_calls, "MOST_QUERIES", 70)
    in_several = gradient()
    assert 0 < (in_several - in_one_call).norm() < 0.02 * in_one_call.norm()

    monkeypatch.setattr(host_copies, "PIECE_BYTES", 5000)
    held = []
    for offload in (False, True):
        enable_checkpointing(model.train(), offload, keeps_attention=True)
        torch.testing.assert_close(gradient(), in_several, rtol=0, atol=0.01 * in_several.abs().max().item())
        loss = fast_loss(model, rows, rows)
        with_graph = torch.cuda.memory_allocated()
        del loss
        held.append(with_graph - torch.cuda.memory_allocated())
    first_layer = 2 * 2 * 64 * sum(len(row) - 13 for row in rows)  # its input, and attention's output
    assert held[0] - held[1] >= first_layer


@pytest.mark.parametrize("more", [[], ["strategy=fsdp", "hardware.processes=2"], ["hardware.processes=2"]])
@pytest.mark.gpu(count=2)
@pytest.mark.release
def test_bf16_weights_learn_as_fp32_does_and_a_crash_changes_no_bit(gpu_job, tmp_path, with_bf16, more):
    words = [*gpu_job, "recipe=sft_full", "train.lr=1e-4", "hardware.processes=1", *more]
    calm = train(tmp_path / "calm", *words, "train.weights=bf16")
    assert_same_weights(train(tmp_path / "run", *words, "train.weights=bf16", "recovery.drill=crash@5"), calm)
    assert losses(calm) == pytest.approx(losses(train(tmp_path / "fp32", *words)), abs=0.03)


@pytest.mark.release
def test_with_all_savings_a_crash_changes_no_bit(gpu_job, tmp_path):
    words = [*gpu_job, f"trainer={WATCHED}:sft", "lora.dropout=0.1", "data.eval_size=0", "hardware.processes=1"]
    names = ("tiled_feed_forward", "gradient_checkpointing", "keeps_attention", "activation_offload")
    for name, drill in (("calm", []), ("crashed", ["recovery.drill=crash@5"])):
        run = RunFolder(train(tmp_path / name, *words, "train.max_steps=1"))
        run.write_plan(replace(run.plan(), **dict.fromkeys(names, True)))
        train(run.path, *words, "train.max_steps=6", *drill)
    assert run.plan().keeps_attention and [event["from_step"] for event in events(run.path, "attempt")] == [0, 1, 3]
    assert_same_weights(run.path, tmp_path / "calm")
