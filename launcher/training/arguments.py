"""`trainer_args`: what passes through to transformers and trl, and what the launcher owns."""

import dataclasses
import math
import re
import typing
from collections.abc import Iterator
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from ftlaunch.config.peers.tools import hint_for
from ftlaunch.config.schema import TRAINER_NAMES, Config
from ftlaunch.config.unsupported import why_unsupported
from ftlaunch.findings import Finding, did_you_mean, error, nearest, warning
from ftlaunch.planning.plan import Plan

WARMUP_SHARE = 0.05
MOST_WARMUP_STEPS = 100
CHOICES = {
    "optim": [each.value for each in OptimizerNames],
    "lr_scheduler_type": [each.value for each in SchedulerType],
}
# Our key for each field that the launcher owns. A name that ends in `_` stands for all that begin with it.
OWNED = {
    "run.dir": "output_dir resume_from_checkpoint restore_callback_states_from_checkpoint ignore_data_skip",
    "train.batch_size": "gradient_accumulation_steps dataloader_drop_last",
    "train.micro_batch_size": "per_device_ auto_find_batch_size",
    "train.max_steps": "max_steps",
    "train.epochs": "num_train_epochs",
    "train.lr": "learning_rate",
    "train.seed": "seed data_seed shuffle_dataset train_sampling_strategy",
    "train.precision": "bf16 fp16 bf16_full_eval fp16_full_eval cast_lm_head_to_fp32",
    "train.gradient_checkpointing": "gradient_checkpointing gradient_checkpointing_ activation_",
    "train.fast": "packing packing_ padding_free pad_to_multiple_of",
    "train.eval_every": "eval_ do_eval",
    "train.keep_best": "load_best_model_at_end metric_for_best_model greater_is_better",
    "checkpoint.every_steps": "save_strategy save_steps save_only_model save_on_each_node enable_jit_checkpoint",
    "checkpoint.keep": "save_total_limit",
    "strategy": "fsdp fsdp_ deepspeed parallelism_config accelerator_config ddp_backend local_rank",
    "hardware.device": "use_cpu",
    "recovery.hang_seconds": "ddp_timeout",
    "track.to": "report_to trackio_ run_name logging_strategy logging_nan_inf_filter",
    "track.project": "project",
    "hub.repo (and the HF_TOKEN variable)": "push_to_hub hub_ log_completions_hub_repo",
    "model.*": "model_init_kwargs trust_remote_code",
    "data.max_length": "max_length max_seq_length truncation_mode",
    "data.prompt and data.response": "dataset_ completion_only_loss assistant_only_loss",
    "tokenizer.pad_token": "pad_token",
    "tokenizer.template_args": "chat_template_kwargs",
    "tokenizer.chat_template": "chat_template_path",
    "grpo.num_generations": "num_generations",
    "grpo.max_completion_length": "max_completion_length",
    "grpo.reward_weights": "reward_weights",
    "trainer_args.steps_per_generation": "generation_batch_size",
    "grpo.max_turns": "max_tool_calling_iterations",
    "grpo.tools": "tools",
    "grpo.environment": "environment_factory rollout_func",
    "generation.url": "vllm_mode vllm_server_ vllm_group_port",
    "generation.gpus": "vllm_tensor_parallel_size vllm_gpu_memory_utilization vllm_enable_sleep_mode",
    "generation.vllm_args": "vllm_max_model_length vllm_model_impl",
}
# Fields that have no counterpart here, by what ftlaunch does in their place.
NOT_OFFERED = {
    "held-out prompts are scored by their likeliest answer": "num_generations_eval",
    "the reference is computed in each step": "precompute_ref_",
}
# They steer the Trainer's own loop and loader, which never run.
WITHOUT_EFFECT = re.compile(
    r"dataloader_.*|logging_.*|log_on_each_node|log_completions|disable_tqdm|torch_empty_cache_steps|include_.*|do_.*"
    r"|prediction_loss_only|batch_eval_metrics|remove_unused_columns|label_names|length_column_name"
    r"|average_tokens_across_devices|skip_memory_metrics|use_transformers_.*|cache_implementation"
)


def check_trainer_args(config: Config, kind: Any) -> Iterator[Finding]:
    """Checks `trainer_args` against `kind`, the recipe's TrainingArguments class."""
    fields = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    own = {theirs: f"train.{ours}" for ours, theirs in TRAINER_NAMES.items() if theirs not in config.trainer_args}
    given = ((own.get(name, f"trainer_args.{name}"), name, value) for name, value in config.all_trainer_args.items())
    problems = [problem for each in given if (problem := _problem(*each, fields))]
    yield from problems
    if config.all_trainer_args and not problems:
        if ignored := ", ".join(
            f"trainer_args.{name}" for name in filter(WITHOUT_EFFECT.fullmatch, config.all_trainer_args)
        ):
            yield warning("config", f"ftlaunch batches and logs by itself, so it ignores {ignored}", "leave that out")
        try:
            on_cpu = {"output_dir": ".", "use_cpu": True, "bf16": False, "tf32": None}
            engine = {"use_vllm": True} if config.uses_vllm and "use_vllm" in fields else {}
            Trainer.get_optimizer_cls_and_kwargs(kind(**config.all_trainer_args | on_cpu | engine))
        except (ValueError, TypeError, ImportError) as problem:
            yield error("config", f"trainer_args: {' '.join(str(problem).split())}", "correct or remove that setting")


def _is_among(name: str, words: str) -> bool:
    return any(name == word or (word.endswith("_") and name.startswith(word)) for word in words.split())


def _problem(key: str, name: str, value: Any, fields: dict[str, Any]) -> Finding | None:
    for ours, theirs in OWNED.items():
        if _is_among(name, theirs):
            return error("config", f"{key} is set by ftlaunch", f"use {ours} instead")
    for instead, theirs in NOT_OFFERED.items():
        if _is_among(name, theirs):
            return error("config", f"{key} is not supported: {instead}", "leave it out")
    if name not in fields:
        meant = nearest(name, fields)
        fix = f"did you mean trainer_args.{meant}?" if meant else "see the fields of transformers.TrainingArguments"
        hint = hint_for(name) or key  # It names the key itself where another recipe has that.
        return error("config", f"there is no setting {key}", fix if key in hint else hint)
    if name == "sync_ref_model" and value and "num_generations" not in fields:
        return error("config", f"{key} is supported only under GRPO", "leave it out")
    if reason := why_unsupported(name, value):
        return error("config", f"{key}={value} {reason}", "leave it out, or choose another value")
    if typing.get_origin(fields[name]) is typing.Literal and value not in (choices := typing.get_args(fields[name])):
        return error("config", f"{key} takes {' or '.join(choices)}, not {value!r}", f"set {key} to one of those")
    if (names := CHOICES.get(name)) and value not in names:
        fix = did_you_mean(str(value), names, f"choose from {', '.join(names)}", f"{key}={{}}")
        return error("config", f"{key}={value} is not known", fix)
    if name == "optim_args" and not isinstance(value, str | None):
        return error("config", f"{key} takes text, not {value!r}", "write it as 'name=value,name=value'")
    simple = [kind for kind in typing.get_args(fields[name]) or [fields[name]] if kind is not type(None)]
    accepted = {*simple, *([int] if float in simple else [])}
    if value is not None and set(simple) <= {int, float, bool} and type(value) not in accepted:
        return error("config", f"{key} takes {simple[0].__name__}, not {value!r}", f"set {key} to such a value")
    return None


def common_arguments(config: Config, plan: Plan, lr: float, total_steps: int, scratch: str) -> dict[str, Any]:
    defaults = {
        "warmup_steps": min(MOST_WARMUP_STEPS, math.floor(WARMUP_SHARE * total_steps)),
        # Otherwise DDP regroups its buckets after a process's first step. Among three ranks or more, that changes the
        # order of a gradient's sum, and the first step after a restart would round differently.
        "ddp_find_unused_parameters": plan.deterministic and plan.processes > 2,
        "ddp_broadcast_buffers": False,  # It would be a collective in every forward pass, and ranks differ in those.
    }
    owned = {
        "output_dir": scratch,
        "max_steps": total_steps,
        "learning_rate": lr,
        "seed": config.train.seed,
        "bf16": plan.precision == "bf16",
        "fp16": plan.precision == "fp16",
        "use_cpu": plan.device == "cpu",
        # accelerate takes GPUs to mean NCCL, and would gather in a form that gloo refuses.
        "ddp_backend": "gloo" if (plan.device, plan.backend) == ("cuda", "gloo") else None,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    warmup = config.all_trainer_args.get("warmup_steps", WARMUP_SHARE)
    if config.train.max_warmup is not None:
        owned["warmup_steps"] = min(config.train.max_warmup, math.floor(warmup * total_steps if warmup < 1 else warmup))
    betas = {name: float(value) for name, value in config.all_trainer_args.items() if name.startswith("adam_beta")}
    return defaults | config.all_trainer_args | betas | owned  # torch refuses a beta that is a whole number.


def shortened_schedule(warmup: float, total_steps: int, steps: int) -> dict[str, int]:
    """Returns the arguments for a schedule of the same shape in so many steps. `warmup` is steps, or a share."""
    share = warmup if warmup < 1 else min(1, warmup / total_steps)
    return {"max_steps": steps, "warmup_steps": round(share * steps)}
