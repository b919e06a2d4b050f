"""The machines and models of the field reports, as profiles and `config.json` files."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ftlaunch.config.compose import load_config
from ftlaunch.hardware.compatibility import check_machine
from ftlaunch.hardware.machine import Gpu, Machine, TorchBuild
from ftlaunch.hardware.profile import read_profile
from ftlaunch.launch.inspection import Inspection, plan_after, planner_inputs
from ftlaunch.model.describe import describe_model

CUDA_13 = TorchBuild(
    version="2.13.0",
    cuda="13.0",
    arch_list=["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    nccl=True,
)
CUDA_12 = replace(CUDA_13, cuda="12.6", arch_list=["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"])


def machine(count, name, capability, gib, **changes):
    gpus = [Gpu(name=name, capability=capability, memory_gib=gib, free_gib=gib - 0.5)] * count
    usual = Machine(os="linux", host_memory_gib=128, driver_cuda="13.0", torch=CUDA_13, peer_to_peer="ok", gpus=gpus)
    return replace(usual, **changes)


WINDOWS = {"os": "windows", "peer_to_peer": "absent"}
MACHINES = {
    "8xa100": machine(8, "A100", "8.0", 79.2, host_memory_gib=1024),
    "8xa100-old-driver": machine(8, "A100", "8.0", 79.2, driver_cuda="12.0"),
    "2xv100-new-wheel": machine(2, "V100", "7.0", 31.7),
    "2xv100-windows": machine(
        2, "V100", "7.0", 31.7, torch=replace(CUDA_12, nccl=False), driver_cuda="12.6", **WINDOWS
    ),
    "2x4090": machine(2, "RTX 4090", "8.9", 23.6, host_memory_gib=256),
    "2x4090-windows": machine(2, "RTX 4090", "8.9", 23.6, torch=replace(CUDA_13, nccl=False), **WINDOWS),
    "2x4090-broken-p2p": machine(2, "RTX 4090", "8.9", 23.6, peer_to_peer="broken"),
    "1xt4": machine(1, "T4", "7.5", 14.7, host_memory_gib=12.7),
    "mac": machine(1, "Apple GPU", "", 96, os="macos", os_version="15.3", torch=TorchBuild(version="2.13.0")),
}
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
MODELS = {
    "llama-7b": ("llama", 32000, 4096, 11008, 32, 32, 32, 4096),
    "llama-13b": ("llama", 32000, 5120, 13824, 40, 40, 40, 4096),
    "codellama-7b": ("llama", 32016, 4096, 11008, 32, 32, 32, 16384),
    "llama-70b": ("llama", 128256, 8192, 28672, 80, 64, 8, 8192),
    "llama31-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 131072),
    "qwen-3b": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 32768),
    "qwen3-30b-a3b": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960),  # Its experts are the type's defaults.
    "t5": ("t5",),
}


def write_model(name, folder):
    model_type, *sizes = MODELS[name]
    (Path(folder) / "config.json").write_text(
        json.dumps({"model_type": model_type, "dtype": "bfloat16", **dict(zip(SIZES, sizes, strict=False))})
    )
    return folder


@cache
def inputs(machine_name, model_name, *words):
    config, chosen = load_config(words), MACHINES.get(machine_name) or read_profile(machine_name)
    with TemporaryDirectory() as folder:
        shape = describe_model(config, write_model(model_name, folder))
    return planner_inputs(config, chosen, Inspection(findings=[], shape=shape), check_machine(chosen))


def plan_for(*arguments):
    return plan_after([], inputs(*arguments))[0]
