"""axolotl's keys."""

import re

from ftlaunch.config.peers import common
from ftlaunch.config.peers.axolotl_data import read_datasets
from ftlaunch.config.peers.common import EVALUATING, KERNELS, MEMORY, NO_EFFECT, PRECISION, SAVING, STRATEGY
from ftlaunch.config.peers.rules import Differs, Job, Noted, Read, Same, Stops, Table, Tool, listed
from ftlaunch.config.peers.trl import VLLM, read_grpo

HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab", "lm_eval")
ADAPTER_SETTINGS = {
    "lora_r": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_modules_to_save": "lora.modules_to_save",
    "peft_use_dora": "lora.use_dora",
    "peft_use_rslora": "lora.use_rslora",
}
ADAPTER_KEYS = (*ADAPTER_SETTINGS, "lora_target_modules", "lora_target_linear", "lora_target_parameters")


def _recipe(job: Job) -> None:
    task, adapter = "reward" if job["reward_model"] else job["rl"] or "sft", job["adapter"]
    if task not in ("sft", "dpo", "ipo", "kto", "orpo", "reward", "grpo"):
        job.stop("rl", f"ftlaunch has no recipe for {task}")
    if adapter not in (None, "", "lora", "qlora"):
        job.stop("adapter", f"ftlaunch has no adapter of the kind {adapter}", "use lora or qlora")
    bits = 8 if job["load_in_8bit"] else 4 if job["load_in_4bit"] or adapter == "qlora" else None
    theirs = ("rl", "reward_model", "adapter", "load_in_4bit", "load_in_8bit")
    common.set_recipe(job, "dpo" if task == "ipo" else task, bool(adapter), bits, *theirs)
    if task == "ipo":
        job.set("trainer_args.loss_type", ["ipo"], "rl")


def _adapter(job: Job) -> None:
    if not job["adapter"]:
        for key in filter(job.given.get, ADAPTER_KEYS):
            job.note(key, "it does nothing without an adapter")
        return
    for key, ours in ADAPTER_SETTINGS.items():
        if job[key] is not None:
            job.set(ours, job[key], key)
    if job["lora_target_linear"]:
        job.set("lora.target_modules", "all-linear", "lora_target_linear", "lora_target_modules")
        if any(re.search("embed|lm_head", name) for name in listed(job["lora_target_modules"])):
            job.differs("lora_target_modules", "beside all linear layers, the embedding and the head get no adapter")
    elif job["lora_target_modules"]:
        job.set("lora.target_modules", job["lora_target_modules"], "lora_target_modules")
    elif not job["lora_target_parameters"]:
        job.set("lora.target_modules", ["q_proj", "v_proj"], "lora_target_modules")
    if parameters := listed(job["lora_target_parameters"]):
        if all("experts" in name for name in parameters):
            job.set("lora.experts", True, "lora_target_parameters")
        else:
            job.stop("lora_target_parameters", "of bare weights, only a mixture's experts can be adapted")


def _unfrozen(job: Job) -> None:
    if not (patterns := listed(job["unfrozen_parameters"])):
        return
    if any(re.search(r"\[\d*:\d*\]$", pattern) for pattern in patterns):
        job.stop("unfrozen_parameters", "a weight is trained whole or not at all", "leave out the range")
    elif job["adapter"]:
        job.differs("unfrozen_parameters", "the adapter is on the text model, and no other weight is trained")
    else:
        # axolotl takes a dot for itself, and matches from a name's start.
        kept = "|".join(re.sub(r"(?<!\\)\.(?![*+])", r"\\.", pattern.removeprefix("^")) for pattern in patterns)
        job.set("train.freeze", [f"^(?!{kept}).*"], "unfrozen_parameters")


def _batch(job: Job) -> None:
    if job["batch_size"]:
        job.set("train.batch_size", job["batch_size"], "batch_size")
    else:
        packing = "" if job["rl"] or job["reward_model"] else "sample_packing"
        common.set_batch(job, "micro_batch_size", packing, "sequence_len")
    job.set("data.max_length", job["sequence_len"], "sequence_len", "excess_length_strategy")
    if job["excess_length_strategy"] != "truncate":
        job.differs("sequence_len", "a longer row is cut and counted, where axolotl would leave it out")


def _chat_template(job: Job) -> None:
    name = str(job["chat_template"] or "tokenizer_default")
    if job["chat_template_jinja"] and name in ("jinja", "tokenizer_default"):
        job.set("tokenizer.chat_template", job["chat_template_jinja"], "chat_template_jinja")
    elif name in ("chatml", "alpaca"):
        job.set("tokenizer.chat_template", name, "chat_template")
    elif name == "tokenizer_default":
        job.set("tokenizer.chat_template", None, "chat_template")
    else:
        how = f"prompts get the model's own chat template, or a plain one if it has none, not axolotl's {name}"
        job.differs("chat_template", f"{how}; tokenizer.chat_template takes any other")


def _tokens(job: Job) -> None:
    special = dict(job["special_tokens"] or {})
    common.set_new_tokens(job, "tokens", listed(job["tokens"]))
    common.set_new_tokens(job, "special_tokens", listed(special.pop("additional_special_tokens", None)))
    if pad := special.pop("pad_token", None):
        job.set("tokenizer.pad_token", pad, "special_tokens")
    for name in filter(special.get, special):
        job.differs(f"special_tokens.{name}", common.OWN_SPECIAL_TOKEN)


def _plugins(job: Job) -> None:
    for plugin in listed(job["plugins"]):
        if plugin.removeprefix("axolotl.integrations.").partition(".")[0] in HARMLESS_PLUGINS:
            job.note("plugins", KERNELS.text)
        else:
            job.stop("plugins", f"ftlaunch has nothing like {plugin.rpartition('.')[2]}")


def _trackers(job: Job) -> None:
    switches = {"wandb": "wandb_project", "tensorboard": "use_tensorboard", "mlflow": "use_mlflow"}
    used = {name: key for name, key in switches.items() if job[key] or job[f"use_{name}"]}
    if used:
        job.set("track.to", list(used), *used.values())
    for key in filter(job.given.get, ("mlflow_experiment_name", "wandb_project")):
        job.set("track.project", job[key], key)


def _model_config(job: Job) -> None:
    for key in ("model_config", "overrides_of_model_config"):
        for name, value in dict(job[key] or {}).items():
            if name == "router_aux_loss_coef":
                job.set("train.router_aux_loss_coef", value, key)
            elif name == "output_router_logits":
                job.differs(key, "there is no load-balancing loss unless train.router_aux_loss_coef gives its weight")
            elif name != "use_cache":
                job.stop(f"{key}.{name}", "a model's config cannot be overruled", "edit it in a copy of the model")


def _processor(job: Job) -> None:
    if re.search("Voxtral|Audio|Whisper", str(job["processor_type"])):
        job.stop("processor_type", "ftlaunch does not train on audio")
    elif job["processor_type"]:
        job.note("processor_type", "the model's files say which classes load it")


def _grpo(job: Job) -> None:
    if job["rl"] == "grpo":
        read_grpo(job, dict(job["trl"] or {}), "trl.")
    elif (beta := dict(job["trl"] or {}).get("beta")) is not None:
        job.set("trainer_args.beta", beta, "trl")


def _minimum_lr(job: Job) -> None:
    if (ratio := job["cosine_min_lr_ratio"]) and job["lr_scheduler"] == "cosine":
        job.set("train.schedule", "cosine_with_min_lr", "lr_scheduler", "cosine_min_lr_ratio")
        job.set("trainer_args.lr_scheduler_kwargs", {"min_lr_rate": ratio}, "cosine_min_lr_ratio")
    elif ratio:
        job.note("cosine_min_lr_ratio", "it does nothing without the cosine schedule")


DEFAULTS = {
    "sequence_len": 512,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "warmup_ratio": 0.03,
    "val_set_size": 0,
    "seed": 42,
    "push_to_hub": True,
    "hub_private_repo": True,
}
TABLE: Table = {
    "base_model": common.model_named("base_model"),
    "revision_of_model": Same("model.revision"),
    "rl reward_model adapter load_in_4bit load_in_8bit": Read(_recipe, "recipe"),
    **{key: Read(_adapter, ADAPTER_SETTINGS.get(key, "lora.target_modules")) for key in ADAPTER_KEYS},
    "unfrozen_parameters": Read(_unfrozen, "train.freeze"),
    "chat_template chat_template_jinja": Read(_chat_template, "tokenizer.chat_template"),
    "chat_template_kwargs": Same("tokenizer.template_args"),
    "datasets pretraining_dataset test_datasets": Read(read_datasets, "data.path"),
    "val_set_size": Read(read_datasets, "data.eval_size"),
    "default_system_message": Same("data.system"),
    "train_on_inputs": Same("data.train_on", lambda on_inputs: "all" if on_inputs else "responses"),
    "special_tokens tokens": Read(_tokens, "tokenizer.add_tokens"),
    "sequence_len excess_length_strategy": Read(_batch, "data.max_length"),
    "micro_batch_size gradient_accumulation_steps batch_size": Read(_batch, "train.batch_size"),
    "sample_packing": Read(_batch, "train.batch_tokens"),
    "num_epochs": Same("train.epochs"),
    "optimizer": common.optimizer_named("optimizer"),
    "lr_scheduler": common.schedule_named("lr_scheduler"),
    "cosine_min_lr_ratio": Read(_minimum_lr, "trainer_args.lr_scheduler_kwargs"),
    "eval_steps load_best_model_at_end early_stopping_patience": Read(
        common.evaluation_with("early_stopping_patience"), "train.eval_every"
    ),
    "rl_beta orpo_alpha dpo_beta": Same("trainer_args.beta"),
    "dpo_loss_type": Same("trainer_args.loss_type", listed),
    "dpo_loss_weights": Same("trainer_args.loss_weights"),
    "dpo_label_smoothing": Same("trainer_args.label_smoothing"),
    "dpo_use_weighting": Same("trainer_args.use_weighting"),
    "kto_desirable_weight": Same("trainer_args.desirable_weight"),
    "kto_undesirable_weight": Same("trainer_args.undesirable_weight"),
    "center_rewards_coefficient": Same("trainer_args.center_rewards_coefficient"),
    "trl": Read(_grpo, "grpo.rewards"),
    "plugins": Read(_plugins, "train.fast"),
    "wandb_project use_wandb use_tensorboard use_mlflow mlflow_experiment_name": Read(_trackers, "track.to"),
    "model_config overrides_of_model_config": Read(_model_config, "model.name"),
    "processor_type": Read(_processor, "model.name"),
    "processor_kwargs": Same("tokenizer.processor_args"),
    # What ftlaunch does by itself
    "bfloat16 float16 float32 torch_dtype embeddings_skip_upcast fp32_norm* peft_autocast_adapter_dtype": PRECISION,
    "*_attention flash_* flex_attn_* sdpa_* *_kernel *_kernels use_*moe experts_implementation *_attn_impl": KERNELS,
    "*cross_entropy* tiled_mlp* batch_flattening pad_to_sequence_len dpo_padding_free precompute_ref_*": KERNELS,
    "selective_checkpointing layer_offloading gc_*steps qlora_sharded_model_loading lora_on_cpu": MEMORY,
    "dp_*_size device device_map world_size max_memory gpu_memory_limit deepcompile": STRATEGY,
    "saves_per_epoch auto_resume_from_checkpoints dynamic_checkpoint": SAVING,
    "evals_per_epoch eval_batch_size eval_sample_packing eval_sequence_len eval_table_size": EVALUATING,
    "model_type type_of_model tokenizer_type cls_model_config is_*_derived_model lora_fan_in_fan_out": Noted(
        "the model's files say which classes load it"
    ),
    "quantize_moe_experts": Noted("4 bits always cover a mixture's experts"),
    "freeze_mm_modules": Noted("a vision tower is frozen unless you ask", "train.vision"),
    "loss_watchdog_*": Noted("the loss is always watched for divergence", "recovery.on_divergence"),
    "eot_tokens": Noted("the token that ends a turn is found in the chat template"),
    "resize_token_embeddings_to_32x mean_resizing_embeddings fix_untrained_tokens peft_ensure_weight_tying": Noted(
        "the embedding grows when it must, and new or untrained tokens are learned"
    ),
    "strict dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset": NO_EFFECT,
    "sample_packing_* multipack_* streaming_* hf_use_auth_token torchdistx_path experimental_skip_*": NO_EFFECT,
    "tokenizer_use_fast tokenizer_legacy tokenizer_save_* profiler_* gradio_* generat*_samples generation_*": NO_EFFECT,
    "num_dataset_shards_to_save *preprocess* total_*_tokens num_generation_samples resources_per_worker": NO_EFFECT,
    "expert_backend moe_grouped_backend moe_dequant_* moe_bnb_fast dpo_use_logits_to_keep": KERNELS,
    # What will be different
    "merge_lora merge_method": Differs("an adapter is merged by `ftlaunch export`, after the run"),
    "*_parallel_size sequence_parallel_degree": common.OTHER_PARALLELISM,
    "expert_parallel_* heads_k_stride ring_attn_func": STRATEGY,
    "wandb_*": common.WANDB_VARIABLES,
    "mlflow_* hf_mlflow_*": Differs("MLflow takes this from its MLFLOW_* variables"),
    "comet_* use_comet otel_* use_otel_metrics": common.OTHER_TRACKER,
    "tokenizer_use_mistral_common": Differs("prompts get the chat template in the model's files, not mistral-common's"),
    "bnb_config_kwargs": Differs(common.NF4, unless=({"bnb_4bit_use_double_quant": True},)),
    "dataset_exact_deduplication": Differs("rows that repeat are counted, and kept"),
    "shuffle_merged_datasets": Differs("rows are always shuffled", unless=(True,)),
    "curriculum_sampling shuffle_before_merging_datasets": Differs("rows are always shuffled"),
    "cosine_constant_lr_ratio lr_quadratic_warmup": Differs("the schedule has its plain form"),
    "image_size image_resize_algorithm": common.IMAGE_SIZE,
    "do_causal_lm_eval eval_causal_lm_metrics eval_max_new_tokens *bench_* lm_eval_*": Differs(
        "answers are scored by `ftlaunch eval`, after the run"
    ),
    "streaming": common.STREAMING,
    "pretrain_* pretraining_sample_concatenation": Differs("documents are kept apart, and none attends to another"),
    "max_prompt_len": Differs("only data.max_length limits a prompt"),
    "push_dataset_to_hub": Differs("the prepared data is not uploaded"),
    "vllm": VLLM,
    # What ftlaunch lacks
    "lora_model_dir": Stops("training another tool's adapter further: merge it, and name the merged model"),
    "tokenizer_config base_model_config": Stops("a tokenizer or config from another model's files"),
    "qat quantization use_onebitllms nvfp4_* dsv4_fp4_*": Stops("quantization-aware training"),
    "gptq gptq_* model_quantization_config*": Stops("training on weights that bitsandbytes did not quantize"),
    "llama4_linearized_experts": Stops("Llama 4 with its experts stored as separate layers"),
    "process_reward_model": Stops("process reward models"),
    "num_labels": Stops("classification heads", unless=(1,)),
    "use_eaft eaft_* ebft diffusion simpo_gamma cpo_alpha kd_* trainer_cls": Stops("that objective"),
    "relora* jagged_restart_* lisa_* llmcompressor loraplus_* lr_groups embedding_lr*": Stops("that training method"),
    "peft peft_* lora_*_pattern": Stops("that form of adapter"),
    "reinit_weights": Stops("training from random weights"),
    "min_sample_len": Stops("a lower limit on a row's length"),
    "added_tokens_overrides shrink_embeddings use_pose pose_* scaling_softmax*": Stops("that change to the model"),
    "rope_scaling overrides_of_model_kwargs role_boundaries *nonexpert* dsv4_*": Stops("that change to the model"),
    "optim_target_modules lr_div_factor adam_epsilon2 adam_beta3 dion_* qgalore_*": Stops("that optimizer"),
    "dpo_* rpo_alpha noisy_embedding_alpha": Stops("that objective"),
    "dataset_shard_*": Stops("shards of a data set: slice its split"),
    **common.TRAINER,
}
AXOLOTL = Tool(
    name="axolotl",
    telling_keys=frozenset({"base_model"}),
    defaults=lambda *_: DEFAULTS,
    table=TABLE,
    ignores_unknown_keys=True,
)
