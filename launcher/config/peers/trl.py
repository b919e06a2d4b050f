"""The keys of trl's command line, as in `trl sft --config FILE`, and those that scripts around trl usually add."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftlaunch.config.peers import common, grpo
from ftlaunch.config.peers.arguments import GRPO_LOSSES, KTO_LOSSES, OF_RECIPE, OF_SOME_RECIPE, set_argument
from ftlaunch.config.peers.common import KERNELS, NO_EFFECT, PRECISION
from ftlaunch.config.peers.job import Job, listed
from ftlaunch.config.peers.rules import Differs, Noted, Read, Same, Stops, Table, Tool
from ftlaunch.config.peers.trl_data import DATA_KEYS, NESTED_KEYS, read_datasets

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "orpo": 1e-6, "grpo": 1e-6, "reward": 1e-4}
GRPO_KEYS = (*grpo.SETTINGS, *grpo.REWARD_KEYS)
OWN_KEYS = {task: set(arguments) for task, arguments in OF_RECIPE.items()}
"""For each command, those of its keys that some other command lacks."""
OWN_KEYS["grpo"] |= set(GRPO_KEYS)
OWN_KEYS["sft"] |= {"packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "loss_type"}
TASK_OF_LOSS = {
    **dict.fromkeys(("nll", "chunked_nll", "dft"), "sft"),
    **dict.fromkeys(KTO_LOSSES, "kto"),
    **dict.fromkeys(GRPO_LOSSES, "grpo"),
}
"""Any other loss is DPO's."""
ADAPTER_SETTINGS = {
    "lora_r": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target_modules": "lora.target_modules",
    "lora_modules_to_save": "lora.modules_to_save",
    "use_dora": "lora.use_dora",
    "use_rslora": "lora.use_rslora",
}


def _possible_tasks(given: Mapping[str, Any], file: Path) -> list[str]:
    """trl takes the task from its command. The file's keys rule some out, and its name or folder may choose one."""
    if "recipe" in given:
        return [str(given["recipe"])]
    keys = {key for key, value in given.items() if value} & set().union(*OWN_KEYS.values())
    tasks = [task for task in LEARNING_RATES if keys <= OWN_KEYS[task]] or list(LEARNING_RATES)
    if "loss_type" in keys:
        return [TASK_OF_LOSS.get(str(given["loss_type"]), "dpo")]
    for name in (file.stem, file.resolve().parent.name):
        if named := [task for task in tasks if task in re.findall(r"[a-z]+", name.lower())]:
            return named
    return tasks[:1]


def _defaults(given: Mapping[str, Any], file: Path) -> dict[str, Any]:
    task = _possible_tasks(given, file)[0]
    own = {"recipe": task, "learning_rate": LEARNING_RATES.get(task), "lora_dropout": 0.05}
    length = {"max_completion_length": 512} if task == "grpo" else {"max_length": 1024}
    return common.TRAINER_DEFAULTS | own | length


def _recipe(job: Job) -> None:
    bits = 4 if job.flag("load_in_4bit") else 8 if job.flag("load_in_8bit") else None
    theirs = ("recipe", "use_peft", "load_in_4bit", "load_in_8bit")
    common.set_recipe(job, job["recipe"], job.flag("use_peft"), bits, *theirs)
    tasks = _possible_tasks(job.given, job.file)
    if len(tasks) > 1:
        job.stop("the file", f"it may be for {' or '.join(tasks)}", "name trl's command with --recipe")
    elif "recipe" not in job.given:
        job.note("the file", f"it does not name trl's command, and is taken for {job.task}; --recipe overrules that")


def _adapter(job: Job) -> None:
    if not job.flag("use_peft"):
        job.without_effect("without use_peft", *ADAPTER_SETTINGS, "lora_target_parameters")
        return
    for key, ours in ADAPTER_SETTINGS.items():
        if key in job:
            job.set(ours, "all-linear" if job[key] == ["all-linear"] else job[key], key)
    if not job["lora_target_modules"]:
        job.set("lora.target_modules", ["q_proj", "v_proj"], "lora_target_modules")
    if parameters := listed(job["lora_target_parameters"]):
        if all("experts" in name for name in parameters):
            job.set("lora.experts", True, "lora_target_parameters")
            job.differs("lora_target_parameters", "the experts of every layer are adapted")
        else:
            job.stop("lora_target_parameters", "of bare weights, only a mixture's experts can be adapted")


def _length(job: Job) -> None:
    key = "max_seq_length" if "max_seq_length" in job else "max_length"
    if job.task == "grpo":
        job.set("data.max_length", job["max_prompt_length"], "max_prompt_length")
        job.without_effect("in grpo", "max_length", "max_seq_length")
        return
    job.set("data.max_length", job[key], "max_length", "max_seq_length")
    if "max_prompt_length" in job:
        job.differs("max_prompt_length", "only data.max_length limits a prompt, as in trl today")


def _batch(job: Job) -> None:
    length = "max_seq_length" if "max_seq_length" in job else "max_length"
    common.set_batch(job, "per_device_train_batch_size", "packing", length)
    grpo.fit_batch_to_groups(job, "per_device_train_batch_size")


def _objective(job: Job) -> None:
    if job.task == "grpo":
        grpo.read_grpo(job, job.values.get)
    for key in filter(job.__contains__, (*OF_SOME_RECIPE, *GRPO_KEYS)):
        if key == "loss_type" and job.task == "sft" and job[key] == "dft":
            common.set_token_weights(job, "dft", key)
        elif key == "loss_type" and job.task == "sft" and job[key] in ("nll", "chunked_nll"):
            job.note(key, KERNELS.text)
        elif key not in OWN_KEYS.get(job.task, ()) or job.task == "sft":
            job.stop(key, f"{job.task} has no such setting", "remove it, or name the command with --recipe")
        elif job.task != "grpo":
            set_argument(job, key, job.values[key], key)


def _router_loss(job: Job) -> None:
    if "router_aux_loss_coef" in job:
        common.set_router_loss(job, job["router_aux_loss_coef"], "router_aux_loss_coef")


def _loading(job: Job) -> None:
    arguments = job.section("model_init_kwargs")
    for name in filter(arguments.__contains__, ("revision", "trust_remote_code")):
        job.set(f"model.{name}", arguments.take(name), "model_init_kwargs")
    job.section("dataset_kwargs")  # The table of nested keys judges all that it holds.


TABLE: Table = {
    "recipe use_peft load_in_4bit load_in_8bit": Read(_recipe, "recipe"),
    "model_name_or_path": common.model_named("model_name_or_path"),
    "model_revision": Same("model.revision"),
    "tokenizer_name_or_path": common.tokenizer_named("tokenizer_name_or_path", "model_name_or_path"),
    "model_init_kwargs dataset_kwargs": Read(_loading, "model.name"),
    **{key: Read(_adapter, ours) for key, ours in ADAPTER_SETTINGS.items()},
    "lora_target_parameters": Read(_adapter, "lora.experts"),
    **{keys: Read(read_datasets, ours) for keys, ours in DATA_KEYS.items()},
    "max_length max_seq_length max_prompt_length": Read(_length, "data.max_length"),
    "chat_template_kwargs": Same("tokenizer.template_args"),
    "pad_token": Same("tokenizer.pad_token"),
    "eos_token": Same("tokenizer.eos_token"),
    **{key: Read(_objective, f"trainer_args.{key}") for key in OF_SOME_RECIPE},
    **{key: Read(_objective, f"grpo.{key}") for key in grpo.SETTINGS},
    " ".join(grpo.REWARD_KEYS): Read(_objective, "grpo.rewards"),
    "per_device_train_batch_size gradient_accumulation_steps packing": Read(_batch, "train.batch_size"),
    "optim": common.optimizer_named("optim"),
    "lr_scheduler_type": common.schedule_named("lr_scheduler_type"),
    "router_aux_loss_coef": Read(_router_loss, "train.router_aux_loss_coef"),
    **common.evaluation_with("early_stopping_patience"),
    "wandb_project": Same("track.project"),
    **grpo.UNREAD,
    # What ftlaunch does by itself
    "dtype torch_dtype bnb_4bit_quant_storage bnb_4bit_compute_dtype": PRECISION,
    "packing_strategy eval_packing precompute_ref_* use_flash_attention_2 use_logits_to_keep": KERNELS,
    "num_processes num_machines mixed_precision accelerate_config": common.STRATEGY,
    "lora_task_type ignore_bias_buffers is_encoder_decoder padding_value dataset_batch_size": NO_EFFECT,
    "preprocessing_num_workers overwrite_cache cache_dir": NO_EFFECT,
    "generate_during_eval": common.EVALUATING,
    "shuffle_dataset": Noted("rows are always shuffled"),
    # What will be different
    "env": Differs("variables are not set from a config: export them"),
    "dataset_streaming streaming": common.STREAMING,
    "truncation_mode": Differs("a long row loses its end", unless=("keep_start",)),
    "truncation_side": Differs("a long row loses its end", unless=("right",)),
    "auto_insert_empty_system_msg": Differs("no empty system message is added to a conversation that has none"),
    "bnb_4bit_quant_type": Differs(common.NF4, unless=("nf4",)),
    "use_bnb_nested_quant": Differs(common.NF4, unless=(True,)),
    "merge_adapter merge_adapters": Differs("an adapter is merged by `ftlaunch export`, after the run"),
    "benchmarks callbacks": Differs("the script's callbacks do not run; `ftlaunch eval` scores the result"),
    # What ftlaunch lacks
    "ref_model_*": Stops("a reference other than the starting model"),
    "rpo_alpha": Stops("that objective"),
    **common.TRAINER,
}
NESTED: Table = {
    **NESTED_KEYS,
    "model_init_kwargs.*dtype": PRECISION,
    "model_init_kwargs.attn_implementation model_init_kwargs.use_cache model_init_kwargs.use_kernels": KERNELS,
    "model_init_kwargs.device_map model_init_kwargs.low_cpu_mem_usage": common.STRATEGY,
    "dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token": Noted("trl no longer reads it"),
    "dataset_kwargs.skip_prepare_dataset": Stops("a script's own preparation of rows"),
}
TRL = Tool(
    name="trl",
    telling_keys=frozenset({"model_name_or_path", "dataset_name"}),
    defaults=_defaults,
    table=TABLE,
    nested_table=NESTED,
    meaningful_nulls=frozenset({"max_length"}),
)
