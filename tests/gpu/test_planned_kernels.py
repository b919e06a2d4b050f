"""A worker computes as its plan says: with every kernel that it lists, in its precision, and with its savings."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftlaunch.compute import attention_calls, host_copies
from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.whole_model import use_varlen
from ftlaunch.hardware.catalog import machine_named
from ftlaunch.launch import setup
from ftlaunch.model.loading import DTYPES
from ftlaunch.run.folder import RunFolder
from ftlaunch.training.step_runner import StepRunner
from tests.compute.helpers import adapted, fast_loss, gradients, speed_up
from tests.driving import assert_same_weights, events, losses, train
from tests.in_process import train_here

pytestmark = pytest.mark.gpu
PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm_", "aten::_grouped_mm"}
GRPO = ["recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=6", "grpo.rewards=[length]"]


@pytest.fixture
def with_bf16():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has neither bf16 nor FlashAttention")


class ProductTypes(TorchDispatchMode):
    """Collects the types of all products but outer ones, such as the rotary angles'."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if operator._schema.name in PRODUCTS:
            left = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()][-2]
            self.found |= {left.dtype} if left.shape[-1] > 1 else set()
        return operator(*arguments, **options or {})


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ("mixtral", ["recipe=sft_full", "train.fast=false"]),
        ("llama", ["tokenizer.add_tokens=[plus]"]),
        ("mixtral", ["recipe=sft_full"]),
        ("mixtral", ["recipe=sft_qlora", "lora.experts=true"]),
        ("mixtral", ["lora.experts=true"]),
        ("llama", ["recipe=sft_full"]),
        ("llama", ["recipe=sft_full", "train.weights=bf16"]),
        ("llama", ["recipe=sft_qlora", "lora.target_modules=[q_proj,v_proj]"]),
        ("llama", ["lora.target_modules=[q_proj,lm_head]"]),
        ("llama", ["lora.modules_to_save=[lm_head]"]),
        *(("llama", [f"recipe={name}"]) for name in ("dpo", "kto", "orpo", "reward")),
        ("mixtral", ["recipe=dpo", "lora.enabled=false"]),
        ("llama", GRPO),
        *((name, []) for name in ("qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2", "lfm2", "t5")),
    ],
)
@pytest.mark.release(but_first=2)
def test_every_listed_kernel_is_used_and_every_product_is_in_the_planned_precision(
    gpu_job, tiny, tmp_path, monkeypatch, with_bf16, architecture, words
):
    types, passes = ProductTypes(), StepRunner._forward_backward

    def watched(*arguments, **options):
        with types:
            return passes(*arguments, **options)

    monkeypatch.setattr(StepRunner, "_forward_backward", watched)
    words = [*gpu_job, f"model.name={tiny(architecture)}", "train.max_steps=1", "data.eval_size=0", *words]
    run = train_here(tmp_path / "run", *words, machine=machine_named("a100-40gb"))
    assert types.found == {DTYPES[RunFolder(run).plan().precision]} == {torch.bfloat16}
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
        before = torch.cuda.memory_allocated()
        loss = fast_loss(model, rows, rows)
        held.append(torch.cuda.memory_allocated() - before)
        del loss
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
def test_a_run_with_all_savings_resumes_to_the_bit(gpu_job, tmp_path, monkeypatch, with_bf16):
    plan_after = setup.plan_after
    savings = dict.fromkeys(
        ("tiled_feed_forward", "gradient_checkpointing", "keeps_attention", "activation_offload"), True
    )

    def leanest(findings, inputs):
        plan, findings = plan_after(findings, inputs)
        return replace(plan, **savings, memory=replace(plan.memory, measured_gib=1)), findings

    monkeypatch.setattr(setup, "plan_after", leanest)
    monkeypatch.setattr("ftlaunch.training.memory_savings.TILE_TOKENS", 16)
    words = [*gpu_job, "train.schedule=constant", "train.warmup=0", "lora.dropout=0.1", "data.eval_size=0"]
    for folder, steps in (("calm", 4), ("run", 2), ("run", 4)):
        train_here(tmp_path / folder, *words, f"train.max_steps={steps}", machine=machine_named("a100-40gb"))
    assert RunFolder(tmp_path / "run").plan().keeps_attention and len(losses(tmp_path / "run")) == 4
    assert_same_weights(tmp_path / "run", tmp_path / "calm")
