from dataclasses import replace

import pytest

from ftlaunch.common.serialization import write_json
from ftlaunch.findings import Refusal
from ftlaunch.hardware.machine import freest_first
from ftlaunch.planning.fallbacks import raise_precision, shrink
from ftlaunch.planning.memory import estimate
from ftlaunch.planning.planner import make_plan
from tests.driving import ftlaunch_json
from tests.field import MACHINES, inputs, plan_for, write_model

SHORT = "data.max_length=512"
GRPO = ("recipe=grpo", "model.quantization=8bit", "grpo.num_generations=10")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("8xa100", "llama-7b", "recipe=sft_full"), {"strategy": "fsdp", "processes": 8, "precision": "bf16"}),
        (
            ("8xa100", "llama-7b"),
            {"strategy": "ddp", "processes": 8, "precision": "bf16", "gradient_checkpointing": False},
        ),
        (("8xa100", "llama-70b"), {"strategy": "fsdp", "processes": 8, "quantization": "none"}),
        (("2x4090-windows", "codellama-7b", SHORT), {"strategy": "ddp", "backend": "gloo"}),
        (("2x4090-windows", "llama-13b", SHORT), {"strategy": "device_map", "processes": 1}),
        (("2x4090-broken-p2p", "llama-7b", SHORT), {"strategy": "ddp", "backend": "nccl"}),
        (("2xv100-windows", "qwen-3b", *GRPO), {"precision": "fp16", "quantization": "8bit"}),
        (
            ("1xt4", "llama-7b", "recipe=sft_qlora", SHORT),
            {"strategy": "single", "precision": "fp16", "quantization": "4bit"},
        ),
        (("1xt4", "llama-7b", "recipe=sft_qlora"), {"tiled_feed_forward": True, "gradient_checkpointing": False}),
        (("1xt4", "llama-7b", "recipe=sft_qlora", "data.max_length=4096"), {"gradient_checkpointing": True}),
        (("2x4090", "llama-70b", "recipe=sft_qlora", SHORT), {"strategy": "fsdp", "offload": True}),
        (("2x4090", "qwen3-30b-a3b", "recipe=sft_qlora", SHORT, "hardware.processes=1"), {"strategy": "single"}),
        (("1xt4", "t5"), {"precision": "fp32", "packing": False}),
        (("2x4090", "llama-7b", "recipe=sft_full", SHORT), {"strategy": "fsdp", "offload": True}),
        (
            ("8xa100", "llama-7b", "recipe=sft_full", "trainer_args.optim=adamw_8bit", "hardware.processes=1"),
            {"strategy": "device_map"},
        ),
        (("8xa100", "qwen-3b", *GRPO), {"strategy": "ddp", "processes": 5}),
    ],
)
def test_the_plan_that_must_come_out(arguments, expected):
    plan = plan_for(*arguments)
    assert {name: getattr(plan, name) for name in expected} == expected
    assert plan.memory.estimate_gib < plan.memory.available_gib


@pytest.mark.parametrize(
    ("arguments", "code", "fix"),
    [
        (("8xa100-old-driver", "llama-7b"), "driver_mismatch", "install"),
        (("2xv100-new-wheel", "llama-7b"), "kernel_mismatch", "install"),
        (("2x4090-broken-p2p", "llama-7b", SHORT, "strategy=device_map"), "strategy", "strategy=auto"),
        (("2xv100-windows", "qwen-3b", *GRPO, "train.precision=bf16"), "precision", "train.precision=auto"),
        (("1xt4", "llama-7b", "recipe=sft_full"), "out_of_memory", "sft_qlora"),
        (("1xt4", "llama-70b", "strategy=device_map"), "out_of_memory", "2xa100-80gb"),
        (("1xt4", "t5", "train.precision=fp16"), "precision", "train.precision=auto"),
        (("1xt4", "t5", "hardware.processes=2"), "device_mismatch", "hardware.processes=1"),
        (("2x4090-windows", "llama-7b", "strategy=fsdp"), "strategy", "strategy=auto"),
        (("8xa100", "llama-7b", "strategy=fsdp", "model.quantization=8bit"), "strategy", "strategy=ddp"),
        (("8xa100", "llama-7b", "strategy=device_map", "hardware.processes=2"), "device_mismatch", "strategy=auto"),
        (("8xa100", "qwen-3b", *GRPO, "hardware.processes=8"), "config", "train.batch_size=40"),
        (("8xa100", "llama-7b", "lora.target_modules=[q_prj]"), "config", "q_proj"),
    ],
)
def test_what_must_be_refused(arguments, code, fix):
    with pytest.raises(Refusal) as refusal:
        plan_for(*arguments)
    assert any(finding.code == code and fix in finding.fix for finding in refusal.value.findings), (
        refusal.value.findings
    )


def test_broken_peer_copies_are_switched_off_with_a_warning():
    plan, findings = make_plan(inputs("2x4090-broken-p2p", "llama-7b", SHORT, "hardware.profile=machine.json"))
    assert plan.environment["NCCL_P2P_DISABLE"] == "1"
    assert [finding.level for finding in findings] == ["warning"]


def test_the_ladder_ends():
    case = inputs("8xa100", "llama-7b", SHORT, "train.batch_size=32")
    plan, changes = make_plan(case)[0], []
    while fallback := shrink(case, plan):
        assert fallback[0].memory.estimate_gib <= plan.memory.estimate_gib
        plan = fallback[0]
        changes.append(fallback[1].split()[0])
    assert changes == ["micro-batch", "micro-batch", "gradient", "activations", "weights", "shards"]


def test_higher_precision_only_where_it_fits():
    small, large = inputs("2xv100-windows", "qwen-3b", SHORT), inputs("2xv100-windows", "llama-13b", SHORT)
    assert raise_precision(small, make_plan(small)[0])[0].precision == "fp32"
    assert raise_precision(large, replace(make_plan(large)[0], strategy="ddp", processes=2)) is None


def test_plan_needs_only_a_profile_and_a_config_json(tmp_path):
    write_json(tmp_path / "machine.json", MACHINES["8xa100"])
    words = [
        "plan",
        f"hardware.profile={tmp_path / 'machine.json'}",
        f"model.name={write_model('llama-70b', tmp_path)}",
    ]
    plan = ftlaunch_json(*words, cwd=tmp_path)
    assert (plan["ok"], plan["strategy"], plan["processes"]) == (True, "fsdp", 8)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "machine.json"]
    refused = ftlaunch_json(
        *words, "trainer_args.weight_decy=1", "trainer_args.learning_rate=1", "trainer_args.max_grad_norm=x", expect=2
    )
    fixes = " ".join(finding["fix"] for finding in refused["findings"])
    assert all(word in fixes for word in ("trainer_args.weight_decay?", "use train.lr", "max_grad_norm"))


@pytest.mark.parametrize(
    ("words", "said"),
    [([], ""), (["train.lr=2"], "ruins the model"), (["recipe=sft_full", "lora.r=64"], "settings do nothing")],
)
def test_likely_mistakes_get_a_warning(words, said):
    messages = [finding.message for finding in make_plan(inputs("8xa100", "llama-7b", *words))[1]]
    assert [said in message for message in messages] == [True] * bool(said)


def with_free_memory(case, *gibs):
    gpus = [replace(gpu, free_gib=gib) for gpu, gib in zip(case.machine.gpus, gibs, strict=False)]
    return replace(case, machine=freest_first(replace(case.machine, gpus=gpus)))


@pytest.mark.parametrize(
    ("words", "free", "expected"),
    [
        ([], (3, 79, 79, 79), {"strategy": "ddp", "processes": 3}),
        ([], (3, 5, 79, 3), {"strategy": "single"}),
        ([], (60, 79, 79, 50), {"strategy": "ddp", "processes": 4}),
        (["strategy=device_map"], (3, 79, 79, 79), {"gpus": 3}),
        (["hardware.processes=2"], (30, 79, 3, 3), {"strategy": "ddp", "processes": 2}),
    ],
)
def test_busy_gpus_are_left_out_unless_they_are_needed(words, free, expected):
    plan = make_plan(with_free_memory(inputs("8xa100", "llama-7b", *words), *free))[0]
    assert {name: getattr(plan, name) for name in expected} == expected


def test_shards_that_the_host_cannot_hold_are_refused_by_that_name():
    words = ("recipe=sft_qlora", SHORT, "hardware.offload=true", "hardware.host_memory_gib=8")
    with pytest.raises(Refusal, match=r"of each host's memory, and 8\.0 GiB are free"):
        make_plan(inputs("2x4090", "llama-70b", *words))


def test_a_refusal_speaks_of_the_freest_gpus():
    with pytest.raises(Refusal, match=r"and 20\.0 GiB are free"):
        make_plan(with_free_memory(inputs("8xa100", "llama-70b", "hardware.offload=false"), 3, 20, 20))


@pytest.mark.parametrize(
    ("version", "precision"), [("15.3", "bf16"), ("14.0", "bf16"), ("13.6.1", "fp32"), (None, "fp32")]
)
def test_a_mac_trains_in_bf16_from_macos_14(version, precision):
    case = inputs("mac", "qwen-3b", SHORT)
    assert make_plan(replace(case, machine=replace(case.machine, os_version=version)))[0].precision == precision


def test_the_estimate_for_a_mac_counts_attention_scores():
    case = inputs("mac", "qwen-3b", "train.batch_size=1", "train.gradient_checkpointing=false")
    plan = make_plan(case)[0]
    scores = 36 * 16 * 2048**2 * 4  # layers, heads, and a square of fp32
    assert estimate(case, plan).working - estimate(case, replace(plan, device="cuda")).working > scores


@pytest.mark.parametrize("words", [["hardware.processes=1"], ["hardware.processes=2"]])
@pytest.mark.parametrize(("driver", "is_needed"), [("535.183.01", True), ("550.54.14", False)])
def test_rtx_40_cards_on_an_old_driver_get_what_accelerate_demands(words, driver, is_needed):
    case = inputs("2x4090", "llama-7b", SHORT, *words)
    plan = make_plan(replace(case, machine=replace(case.machine, driver=driver)))[0]
    assert ({"NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"} <= plan.environment.keys()) == is_needed


def test_the_tokens_per_pass_are_never_said_to_be_fewer_than_one_example_has():
    reasons = " ".join(plan_for("8xa100", "qwen-3b", "data.max_length=32768").reasons)
    assert "32768 tokens per pass" in reasons and "16384" not in reasons


VLLM = ("recipe=grpo", "generation.engine=vllm", SHORT)


def test_vllm_gets_a_share_of_each_gpu_or_gpus_of_its_own():
    shared = plan_for("8xa100", "qwen-3b", *VLLM)
    assert shared.engine.is_shared and shared.processes == 8 and shared.engine.max_length >= 512
    assert shared.memory.estimate_gib < (1 - shared.engine.memory_share) * 80
    apart = plan_for("8xa100", "qwen-3b", *VLLM, "generation.gpus=4")
    assert (apart.engine.is_shared, apart.engine.gpus, apart.processes) == (False, 4, 4)
    with pytest.raises(Refusal, match="vLLM needs a copy of the weights"):
        plan_for("1xt4", "llama-7b", *VLLM, "model.quantization=4bit")


def test_sharded_weights_are_gathered_once_for_a_roll_out_where_they_fit():
    words = ("recipe=grpo", "strategy=fsdp", SHORT)
    assert plan_for("8xa100", "llama-7b", *words).gathers_to_generate
    assert not plan_for("8xa100", "llama-70b", *words).gathers_to_generate
