"""The fields of trl's `GRPOConfig`, which axolotl keeps in a section."""

from collections.abc import Callable
from typing import Any

from ftlaunch.config.peers.arguments import OF_RECIPE, set_argument
from ftlaunch.config.peers.common import KERNELS, NO_EFFECT
from ftlaunch.config.peers.job import Job, listed
from ftlaunch.config.peers.rules import Differs, Stops, Table

SETTINGS = ("num_generations", "max_completion_length", "reward_weights")
REWARD_KEYS = ("reward_funcs", "reward_model_name_or_path")
TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
VLLM = Differs("completions are sampled without vLLM, unless you set trainer_args.use_vllm")
UNREAD: Table = {
    "use_vllm vllm_*": VLLM,
    "log_completions* log_unique_prompts num_completions_to_print wandb_log_unique_prompts": NO_EFFECT,
    "ds3_gather_for_generation use_liger_loss cache_implementation *transformers_continuous_batching*": KERNELS,
    "use_transformers_paged cast_lm_head_to_fp32": KERNELS,
    "generation_batch_size steps_per_generation": Differs("each step samples its own completions"),
    "num_generations_eval": Differs("held-out prompts are scored by their likeliest answer"),
    "max_tool_calling_iterations": Stops("tools that a script hands to trl"),
}
"""The rules for those that `read_grpo` does not take."""


def read_grpo(job: Job, take: Callable[[str], Any], prefix: str = "") -> None:
    """`take` returns a field's value, and `prefix` comes before its name in the peer's file."""
    functions = [_reward(job, f"{prefix}reward_funcs", name) for name in listed(take("reward_funcs"))]
    rewards = [*functions, *listed(take("reward_model_name_or_path"))]
    job.set("grpo.rewards", rewards, *(prefix + key for key in REWARD_KEYS))
    for name in (*SETTINGS, *OF_RECIPE["grpo"]):
        if (value := take(name)) is None:
            continue
        if name in SETTINGS:
            job.set(f"grpo.{name}", value, prefix + name)
        else:
            set_argument(job, name, value, prefix + name)


def _reward(job: Job, key: str, name: str) -> str:
    module, _, function = name.rpartition(".")
    if "/" in name:
        return name  # A reward model
    if not module and function not in TRL_REWARDS:
        job.stop(key, f"{name} is a name that only its own script knows", "write it as module.function")
    return f"{module or 'trl.rewards'}:{function}"


def fit_batch_to_groups(job: Job, key: str) -> None:
    """The tools need whole groups only over all of their GPUs, and the imported batch is one GPU's."""
    size = job.settings.get("train.batch_size")
    group = int(job.settings.get("grpo.num_generations", 8))
    if job.task == "grpo" and size and size % group:
        job.set("train.batch_size", size + -size % group)
        job.differs(key, f"the batch is rounded up to whole groups of {group} completions")
