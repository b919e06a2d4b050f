"""Plans for examples that one GPU cannot hold, and for several nodes."""

from dataclasses import replace

import pytest

from ftlaunch.findings import Refusal
from ftlaunch.hardware.network import network_gb_per_second
from ftlaunch.hardware.profile import read_profile
from ftlaunch.launch.inspection import plan_after
from ftlaunch.planning.fallbacks import plan_again, shrink
from ftlaunch.planning.planner import fits, make_plan
from ftlaunch.planning.speed import step_seconds
from tests.driving import ftlaunch, ftlaunch_json
from tests.field import inputs, plan_for, write_model

FULL = "recipe=sft_full"
LONGEST = "data.max_length=131072"


@pytest.mark.parametrize(
    ("machine", "model", "words", "layout"),
    [
        ("8xh100", "llama31-8b", [FULL, LONGEST], ("fsdp", 8, 8, 1)),
        ("8xh100", "llama31-8b", [FULL, "data.max_length=32768"], ("fsdp", 8, 1, 1)),
        ("8xh100", "llama31-8b", ["data.max_length=32768", "train.batch_size=1"], ("ddp", 8, 8, 1)),
        ("8xh100", "llama31-8b", ["data.max_length=256", "train.batch_size=1"], ("single", 1, 1, 1)),
        ("4x8xh100", "llama31-8b", [FULL, "train.batch_size=128"], ("fsdp", 32, 1, 4)),
        ("4x8xh100", "llama31-8b", [FULL, LONGEST], ("fsdp", 32, 8, 4)),
        ("4x8xh100", "llama-70b", [FULL, "train.batch_size=32"], ("fsdp", 32, 1, 1)),
        ("4x8xh100", "llama-70b", [FULL, "data.max_length=8192"], ("fsdp", 32, 4, 1)),
        ("8x8xh100", "llama-70b", [FULL, "train.batch_size=64"], ("fsdp", 64, 1, 2)),
    ],
)
def test_the_layout_that_is_chosen_keeps_everything_on_the_gpus(machine, model, words, layout):
    plan = plan_for(machine, model, *words)
    assert plan.layout == layout
    assert fits(plan) and plan.weights == "fp32" and not (plan.offload or plan.activation_offload)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ("2xrtx4090", ["recipe=sft_qlora", "data.max_length=98304"]),  # Its exchanges would go through the host.
        ("8xh100", [LONGEST, "trainer=mine.py:Mine"]),
        ("8xh100", [LONGEST, "parallel.context=1"]),
    ],
)
def test_activations_wait_on_the_host_where_sharing_is_slow_or_not_allowed(machine, words):
    plan = plan_for(machine, "llama31-8b", *words)
    assert plan.context_parallel == 1 and plan.activation_offload


@pytest.mark.parametrize(
    ("model", "words", "said"),
    [
        ("llama31-8b", ["parallel.context=3"], "32 attention heads"),
        ("llama31-8b", ["parallel.context=16"], "8 process"),
        ("llama31-8b", ["parallel.context=2", "strategy=device_map"], "1 process"),
        ("llama31-8b", ["parallel.context=2", "train.fast=false"], "packed examples"),
        ("llama31-8b", ["parallel.context=2", "recipe=grpo"], "examples of its own"),
        ("llama31-8b", ["parallel.context=2", "trainer_args.neftune_noise_alpha=5"], "NEFTune"),
        ("t5", ["parallel.context=2"], "packed examples"),
        ("llama31-8b", ["parallel.replicas=2", "strategy=ddp"], "has none"),
        ("llama31-8b", ["parallel.replicas=3"], "equal groups"),
        ("llama31-8b", ["parallel.replicas=8"], "two or more"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(model, words, said):
    with pytest.raises(Refusal, match=said):
        plan_for("8xh100", model, *words)


def test_ranks_without_an_example_are_counted_and_the_fix_uses_them():
    plan, findings = plan_after([], inputs("4x8xh100", "llama-70b", FULL))
    (idle,) = (each for each in findings if each.code == "idle_ranks")
    assert "24 of 32 ranks get no example" in idle.message and "train.batch_size=32" in idle.fix
    assert fits(plan) and not plan.offload
    assert plan_after([], inputs("4x8xh100", "llama-70b", FULL, "train.batch_size=32"))[1] == []


def test_a_slow_network_costs_shards_that_span_nodes_more_than_replicas():
    fast = inputs("4x8xh100", "llama31-8b", FULL, "train.batch_size=128")
    slow = replace(fast, machine=replace(fast.machine, network_gb_per_second=12.5))
    hybrid = make_plan(slow)[0]
    spanning = replace(hybrid, replicas=1)
    assert step_seconds(slow, spanning) > 2 * step_seconds(slow, hybrid) > 2 * step_seconds(fast, hybrid)


def test_running_out_of_memory_gives_up_replicas_and_then_shares_examples():
    case = inputs("2x8xh100", "llama31-8b", FULL, "data.max_length=2048", "train.batch_size=16")
    plan = make_plan(case)[0]
    seen = [plan.layout]
    while smaller := shrink(case, plan):
        plan = smaller[0]
        seen.append(plan.layout)
    assert [layout[2:] for layout in dict.fromkeys(seen)] == [(1, 2), (1, 1), (2, 1), (4, 1)]


def test_after_losing_a_gpu_the_rest_share_as_they_can():
    case = inputs("8xh100", "llama31-8b", FULL, LONGEST, "parallel.context=8")
    fewer = replace(case, machine=replace(case.machine, gpus=case.machine.gpus[:7]))
    assert fits(plan_again(fewer, make_plan(case)[0]))


@pytest.mark.parametrize(("name", "sizes"), [("4x8xh100", (4, 8)), ("32xh100", (4, 8)), ("3x2xl4", (3, 2))])
def test_a_profile_names_nodes(name, sizes):
    machine = read_profile(name)
    assert (machine.nodes, len(machine.gpus)) == sizes


@pytest.mark.parametrize(("name", "fix"), [("20xh100", "4x8xh100"), ("0x8xh100", "1 to 16"), ("4x8xh10", "4x8xh100")])
def test_a_profile_of_no_real_nodes_is_refused(name, fix):
    with pytest.raises(Refusal) as refusal:
        read_profile(name)
    assert fix in refusal.value.findings[0].fix


def test_the_network_is_the_sum_of_the_active_ports(tmp_path):
    for adapter, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "4: ACTIVE"), ("mlx5_2", "1: DOWN")):
        (port := tmp_path / adapter / "ports" / "1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    assert network_gb_per_second(tmp_path) == 100


def test_plan_takes_the_nodes_of_the_job(tmp_path):
    words = ["plan", f"model.name={write_model('llama31-8b', tmp_path)}", FULL, LONGEST]
    plan = ftlaunch_json(*words, "hardware.profile=8xh100", "slurm.nodes=4")
    assert (plan["processes"], plan["context_parallel"], plan["replicas"]) == (32, 8, 4)
    assert "has 2 nodes" in ftlaunch(*words, "hardware.profile=2x8xh100", "slurm.nodes=4", expect=2).stderr
