"""The command and the variables with which a vLLM server is started."""

import math
import os
import shlex
import sys
from pathlib import Path

from ftlaunch.config.schema import Config
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.planning.plan import Plan
from ftlaunch.run.job import RANK_VARIABLES

ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM can allow for."""
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def vllm_program(config: Config) -> list[str]:
    """Returns the words that stand for `vllm`. By default, the one beside this Python comes before the PATH's."""
    command = config.generation.vllm_command
    if command:
        return [command] if Path(command).is_file() else shlex.split(command)
    beside = Path(sys.executable).with_name("vllm")
    return [str(beside) if beside.exists() else "vllm"]


def vllm_command(config: Config, plan: Plan, vocabulary: Vocabulary, weights: str, port: int) -> list[str]:
    engine = plan.engine
    assert engine
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "dtype": DTYPES[plan.precision],
        "max-model-len": engine.max_length,
        "generation-config": "vllm",
    }
    switches = ["disable-uvicorn-access-log", *(["trust-remote-code"] * config.model.trust_remote_code)]
    if engine.gpus:
        options |= {"gpu-memory-utilization": engine.memory_share, "tensor-parallel-size": engine.gpus}
    else:
        switches.append("enforce-eager")
    if engine.gpus > 1:
        options["distributed-executor-backend"] = "mp"
    if config.lora.enabled:
        # The rows of trained tokens travel as an adapter whose rank is their number.
        rank = max(config.lora.r, len({*vocabulary.new_ids, *vocabulary.template_ids}) + 1)
        options["max-lora-rank"] = next((each for each in ADAPTER_RANKS if each >= rank), rank)
        switches.append("enable-lora")
    words = [f"--{name}={value}" for name, value in options.items()] + [f"--{name}" for name in switches]
    return [*vllm_program(config), "serve", weights, *words, *config.generation.vllm_args]


def vllm_environment(config: Config, plan: Plan, gpus: list[str], is_rocm: bool) -> dict[str, str]:
    assert plan.engine
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not gpus:
        defaults["VLLM_CPU_KVCACHE_SPACE"] = str(math.ceil(plan.engine.cache_gib))
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in RANK_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
    # The first lets it take new adapters, and the second new weights.
    own = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING" if config.lora.enabled else "VLLM_SERVER_DEV_MODE": "1"}
    if gpus:  # With an empty list, vLLM for the CPU would look for Triton's kernels.
        own["HIP_VISIBLE_DEVICES" if is_rocm else "CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return defaults | inherited | own
