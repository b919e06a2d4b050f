"""The keys of trl's command line, as in `trl sft --config FILE`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftlaunch.config.peers import common
from ftlaunch.config.peers.common import KERNELS, NO_EFFECT, PRECISION
from ftlaunch.config.peers.rules import Differs, Job, Noted, Read, Same, Stops, Table, Tool, listed

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "orpo": 1e-6, "grpo": 1e-6, "reward": 1e-4}
TELLING_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "max_completion_length", "reward_model_name_or_path"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
}
ADAPTER_SETTINGS = {
    "lora_r": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target_modules": "lora.target_modules",
    "lora_modules_to_save": "lora.modules_to_save",
    "use_dora": "lora.use_dora",
    "use_rslora": "lora.use_rslora",
}
DATASET_KEYS = ("dataset_config", "dataset_train_split", "dataset_text_field")
GRPO_SETTINGS = ("num_generations", "max_completion_length", "reward_weights")
GRPO_ARGUMENTS = (
    *("beta", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "num_iterations", "epsilon", "delta"),
    *("epsilon_high", "loss_type", "scale_rewards", "importance_sampling_level", "mask_truncated_completions"),
    *("multi_objective_aggregation", "generation_kwargs", "sapo_temperature_neg", "sapo_temperature_pos"),
)
GRPO_KEYS = (*GRPO_SETTINGS, *GRPO_ARGUMENTS, "reward_funcs", "reward_model_name_or_path")
PREFERENCE_ARGUMENTS = (
    *("loss_weights", "label_smoothing", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "use_weighting"),
    *("discopop_tau", "desirable_weight", "undesirable_weight", "center_rewards_coefficient", "disable_dropout"),
)


def task_of(given: Mapping[str, Any], file: Path) -> str:
    """trl takes it from the command, so the file only hints at it."""
    told = (task for task, keys in TELLING_KEYS.items() if given.keys() & keys)
    named = (word for word in re.findall(r"[a-z]+", file.stem.lower()) if word in LEARNING_RATES)
    return str(given.get("recipe") or next(told, None) or next(named, "dpo" if "beta" in given else "sft"))


def _defaults(given: Mapping[str, Any], file: Path) -> dict[str, Any]:
    task = task_of(given, file)
    own = {"recipe": task, "learning_rate": LEARNING_RATES.get(task), "lora_dropout": 0.05}
    return common.TRAINER_DEFAULTS | own | ({} if task == "grpo" else {"max_length": 1024})


def _recipe(job: Job) -> None:
    bits = 4 if job["load_in_4bit"] else 8 if job["load_in_8bit"] else None
    common.set_recipe(
        job, job["recipe"], bool(job["use_peft"]), bits, "recipe", "use_peft", "load_in_4bit", "load_in_8bit"
    )
    if "recipe" not in job.given:
        job.note(
            "the file", f"it does not name trl's command, and is taken for {job['recipe']}; --recipe overrules that"
        )


def _adapter(job: Job) -> None:
    for key, ours in ADAPTER_SETTINGS.items():
        if job["use_peft"] and job[key] is not None:
            job.set(ours, "all-linear" if job[key] == ["all-linear"] else job[key], key)
        elif job.given.get(key):
            job.note(key, "it does nothing without use_peft")
    if job["use_peft"] and not job["lora_target_modules"]:
        job.set("lora.target_modules", ["q_proj", "v_proj"], "lora_target_modules")


def _data(job: Job) -> None:
    entries, key = listed(job["datasets"]), "datasets" if job["datasets"] else "dataset_name"
    if not entries:
        entries = [{"path": job["dataset_name"], "name": job["dataset_config"], "split": job["dataset_train_split"]}]
    for name in {name for entry in entries for name in filter(entry.get, entry)} - {"path", "name", "split"}:
        job.stop(f"datasets.{name}", "a data set is named by path, name and split", "download the files that you want")
    if not all(entry.get("path") for entry in entries):
        job.stop(key, "no data is named", "add dataset_name")
    text = {"response": job["dataset_text_field"]}
    sources = [{"path": each.get("path"), "subset": each.get("name"), "split": each.get("split")} for each in entries]
    common.set_sources(job, [source | text for source in sources], key, *DATASET_KEYS)
    if job["eval_strategy"] in (None, False, "no") and not job["test_split_size"]:
        job.set("data.eval_size", 0, "eval_strategy")
    else:
        job.set("data.eval_size", job["test_split_size"] or 100, "test_split_size", "eval_strategy")
        job.differs("eval_strategy", "held-out rows come from the training split; data.eval_path takes a file")


def _learned(job: Job) -> None:
    if job["recipe"] != "sft":
        return
    if job["assistant_only_loss"] or job["completion_only_loss"]:
        job.set("data.train_on", "responses", "assistant_only_loss", "completion_only_loss")
        return
    job.set("data.train_on", "all", "assistant_only_loss", "completion_only_loss")
    if job["completion_only_loss"] is None:
        how = "prompts are learned too, as trl does with messages; for prompt and completion columns it would not"
        job.differs("completion_only_loss", f"{how}: then set data.train_on=responses")


def _objective(job: Job) -> None:
    given = {key: job[key] for key in GRPO_KEYS if job[key] is not None}
    if job["recipe"] == "grpo":
        read_grpo(job, {"max_completion_length": 512} | given)
        return
    for key, value in given.items():
        if key in ("beta", "loss_type") and job["recipe"] != "sft":
            is_list = (key, job["recipe"]) == ("loss_type", "dpo")
            job.set(f"trainer_args.{key}", listed(value) if is_list else value, key)
        elif key == "loss_type" and value in ("nll", "chunked_nll"):
            job.note(key, KERNELS.text)
        else:
            job.stop(key, f"{job['recipe']} has no such setting here", "remove it, or name the command with --recipe")


def read_grpo(job: Job, options: Mapping[str, Any], prefix: str = "") -> None:
    """`options` are fields of trl's `GRPOConfig`, which axolotl keeps in a section."""
    rewards = [*map(_reward, listed(options.get("reward_funcs"))), *listed(options.get("reward_model_name_or_path"))]
    job.set("grpo.rewards", rewards, f"{prefix}reward_funcs")
    for key, value in options.items():
        if key in GRPO_SETTINGS or key in GRPO_ARGUMENTS:
            job.set(f"{'grpo' if key in GRPO_SETTINGS else 'trainer_args'}.{key}", value, prefix + key)
        elif "vllm" in key:
            job.differs(prefix + key, VLLM.how)
        elif "completions" in key or "liger" in key:
            job.note(prefix + key, NO_EFFECT.text)
        elif value and key not in GRPO_KEYS:
            job.stop(prefix + key, "GRPO has no such setting here")


def _reward(name: str) -> str:
    module, _, function = name.rpartition(".")
    return f"{module or 'trl.rewards'}:{function}"


VLLM = Differs("completions are sampled without vLLM, unless you set trainer_args.use_vllm")
TABLE: Table = {
    "model_name_or_path": common.model_named("model_name_or_path"),
    "model_revision": Same("model.revision"),
    "recipe use_peft load_in_4bit load_in_8bit": Read(_recipe, "recipe"),
    **{key: Read(_adapter, ours) for key, ours in ADAPTER_SETTINGS.items()},
    "dataset_name datasets eval_strategy test_split_size": Read(_data, "data.path"),
    "dataset_config": Read(_data, "data.subset"),
    "dataset_train_split": Read(_data, "data.split"),
    "dataset_text_field": Read(_data, "data.response"),
    "max_length max_seq_length": Same("data.max_length"),
    "assistant_only_loss completion_only_loss": Read(_learned, "data.train_on"),
    "chat_template_path": Same("tokenizer.chat_template"),
    "chat_template_kwargs": Same("tokenizer.template_args"),
    "pad_token": Same("tokenizer.pad_token"),
    "per_device_train_batch_size gradient_accumulation_steps packing": Read(
        lambda job: common.set_batch(job, "per_device_train_batch_size", "packing", "max_length"), "train.batch_size"
    ),
    "optim": common.optimizer_named("optim"),
    "lr_scheduler_type": common.schedule_named("lr_scheduler_type"),
    "router_aux_loss_coef": Same("train.router_aux_loss_coef"),
    "eval_steps load_best_model_at_end": Read(common.evaluation_with(""), "train.eval_every"),
    **{key: Read(_objective, f"{'grpo' if key in GRPO_SETTINGS else 'trainer_args'}.{key}") for key in GRPO_KEYS[:-2]},
    "reward_funcs reward_model_name_or_path": Read(_objective, "grpo.rewards"),
    **common.passed_on(*PREFERENCE_ARGUMENTS),
    # What ftlaunch does by itself
    "dtype torch_dtype bnb_4bit_quant_storage": PRECISION,
    "packing_strategy eval_packing precompute_ref_* ds3_gather_for_generation": KERNELS,
    "num_processes num_machines mixed_precision accelerate_config": common.STRATEGY,
    "lora_task_type ignore_bias_buffers num_completions_to_print": NO_EFFECT,
    "dataset_test_split": common.EVALUATING,
    "shuffle_dataset": Noted("rows are always shuffled"),
    # What will be different
    "env": Differs("variables are not set from a config: export them"),
    "eos_token": Differs(common.OWN_SPECIAL_TOKEN),
    "dataset_streaming streaming": common.STREAMING,
    "truncation_mode max_prompt_length": Differs("a long row loses the middle of its prompt first"),
    "bnb_4bit_quant_type": Differs(common.NF4, unless=("nf4",)),
    "use_bnb_nested_quant": Differs(common.NF4, unless=(True,)),
    "generation_batch_size steps_per_generation": Differs("each step samples its own completions"),
    "use_vllm vllm_*": VLLM,
    # What ftlaunch lacks
    "sync_ref_model ref_model_*": Stops("a reference other than the starting model"),
    "lora_target_parameters": Stops("adapters on bare weights; for a mixture's experts, set lora.experts"),
    "model_init_kwargs dataset_kwargs": Stops("arguments of your own for loading"),
    **common.TRAINER,
}
TRL = Tool(name="trl", telling_keys=frozenset({"model_name_or_path", "dataset_name"}), defaults=_defaults, table=TABLE)
