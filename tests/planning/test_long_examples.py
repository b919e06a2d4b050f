"""Plans that need the memory savings: long examples, and full training in bf16."""

from dataclasses import replace

import pytest

from ftlaunch.findings import Refusal
from ftlaunch.planning.fallbacks import plan_again, raise_precision
from ftlaunch.planning.planner import fits, make_plan
from tests.field import inputs, plan_for

SAVINGS = ("tiled_feed_forward", "gradient_checkpointing", "keeps_attention", "activation_offload")


@pytest.mark.parametrize(
    ("machine", "words", "savings", "most_gib"),
    [
        ("h100", ["data.max_length=8192"], (False, False, False, False), 75),
        ("h100", ["data.max_length=24576"], (True, False, False, False), 75),
        ("h100", ["data.max_length=65536"], (True, True, True, False), 75),
        ("h100", ["data.max_length=131072"], (True, True, True, True), 60),
        ("h100", ["data.max_length=131072", "hardware.host_memory_gib=32"], (True, True, False, False), 75),
        ("rtx4090", ["data.max_length=98304", "recipe=sft_qlora"], (True, True, False, True), 22),
    ],
)
def test_the_plan_takes_the_cheapest_savings_that_fit(machine, words, savings, most_gib):
    plan = plan_for(machine, "llama31-8b", *words)
    assert tuple(getattr(plan, name) for name in SAVINGS) == savings
    assert fits(plan) and plan.memory.estimate_gib < most_gib


def test_checkpoints_that_the_host_cannot_hold_either_are_refused():
    with pytest.raises(Refusal, match="the leanest plan needs"):
        plan_for("rtx4090", "llama31-8b", "data.max_length=98304", "recipe=sft_qlora", "hardware.host_memory_gib=16")


@pytest.mark.parametrize(("machine", "weights"), [("h100", "bf16"), ("8xh100", "fp32")])
def test_weights_are_in_bf16_only_where_fp32_does_not_fit(machine, weights):
    plan = plan_for(machine, "llama31-8b", "recipe=sft_full", "data.max_length=2048")
    assert plan.weights == weights and fits(plan)


def test_no_fallback_changes_the_type_of_the_weights():
    case = inputs("8xh100", "qwen-3b", "recipe=sft_full")
    before = replace(make_plan(case)[0], weights="bf16")
    assert plan_again(case, before).weights == "bf16"
    assert raise_precision(case, before) is None


@pytest.mark.parametrize(
    ("machine", "words", "said"),
    [
        ("h100", [], "an adapter"),
        ("t4", ["recipe=sft_full"], "does not compute in bf16"),
        ("h100", ["recipe=sft_full", "train.optimizer=adafactor"], "only plain AdamW"),
    ],
)
def test_bf16_weights_are_refused_where_they_would_lose_updates(machine, words, said):
    with pytest.raises(Refusal, match=said):
        plan_for(machine, "qwen-3b", "train.weights=bf16", *words)
