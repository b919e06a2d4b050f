"""axolotl's keys."""

import re

from ftlaunch.config.peers import common, grpo
from ftlaunch.config.peers.arguments import argument, set_argument
from ftlaunch.config.peers.axolotl_data import NESTED_KEYS, read_datasets
from ftlaunch.config.peers.common import EVALUATING, KERNELS, MEMORY, NO_EFFECT, PRECISION, SAVING, STRATEGY
from ftlaunch.config.peers.job import Job, as_flag, listed
from ftlaunch.config.peers.rules import Differs, Noted, Read, Same, Stops, Table, Tool

TASKS = {"ipo": "dpo", "gdpo": "grpo"} | {task: task for task in ("sft", "dpo", "kto", "orpo", "reward", "grpo")}
USUAL_WARMUP = 0.03
LONGEST_USUAL_WARMUP = 100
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

TRAINER_ARGUMENTS = {
    **dict.fromkeys(("rl_beta", "orpo_alpha", "dpo_beta"), "beta"),
    **{f"dpo_{name}": name for name in ("loss_type", "loss_weights", "label_smoothing", "use_weighting")},
    **{f"kto_{name}": name for name in ("desirable_weight", "undesirable_weight")},
    "center_rewards_coefficient": "center_rewards_coefficient",
    "noisy_embedding_alpha": "neftune_noise_alpha",
}


def _recipe(job: Job) -> None:
    method = "reward" if job.flag("reward_model") else job["rl"] or "sft"
    adapter = job["adapter"]
    if method not in TASKS:
        job.stop("rl", f"ftlaunch has no recipe for {method}")
    if adapter not in (None, "", "lora", "qlora"):
        job.stop("adapter", f"ftlaunch has no adapter of the kind {adapter}", "use lora or qlora")
    bits = 8 if job.flag("load_in_8bit") else 4 if job.flag("load_in_4bit") or adapter == "qlora" else None
    if adapter and _starts_with_loftq(job):
        bits = 4
    theirs = ("rl", "reward_model", "adapter", "load_in_4bit", "load_in_8bit")
    common.set_recipe(job, TASKS.get(method, "sft"), bool(adapter), bits, *theirs)
    if method == "ipo":
        set_argument(job, "loss_type", "ipo", "rl")
    elif method == "gdpo":
        set_argument(job, "multi_objective_aggregation", "normalize_then_sum", "rl")
    if not adapter:
        job.without_effect("without an adapter", "peft")


def _starts_with_loftq(job: Job) -> bool:
    bits = job.section("peft").section("loftq_config").take("loftq_bits")
    if bits == 4:
        job.set("lora.init", "loftq", "peft")
        job.differs("peft", "the quantized weights stay in 4 bits, and the adapter's start is fitted to them")
    elif bits:
        job.stop("peft.loftq_config.loftq_bits", "LoftQ is for 4 bits here", "set it to 4")
    return bool(bits)


def _adapter(job: Job) -> None:
    if not job["adapter"]:
        job.without_effect("without an adapter", *ADAPTER_KEYS)
        return
    for key, ours in ADAPTER_SETTINGS.items():
        if job[key] is not None:
            job.set(ours, job[key], key)
    if job.flag("lora_target_linear"):
        job.set("lora.target_modules", "all-linear", "lora_target_linear", "lora_target_modules")
        if any(re.search("embed|lm_head", name) for name in listed(job["lora_target_modules"])):
            job.differs("lora_target_modules", "beside all linear layers, the embedding and the head get no adapter")
    elif job["lora_target_modules"]:
        job.set("lora.target_modules", job["lora_target_modules"], "lora_target_modules", "lora_target_linear")
    elif not job["lora_target_parameters"]:
        job.set("lora.target_modules", ["q_proj", "v_proj"], "lora_target_modules", "lora_target_linear")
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
        job.set("train.batch_size", int(job["batch_size"]), "batch_size", "micro_batch_size")
        job.without_effect("beside batch_size", "gradient_accumulation_steps")
        if job.flag("sample_packing"):
            job.differs("sample_packing", "batch_size counts rows here, not packed sequences")
    else:
        common.set_batch(job, "micro_batch_size", "sample_packing", "sequence_len")
    grpo.fit_batch_to_groups(job, "micro_batch_size")


def _warmup(job: Job) -> None:
    """axolotl rounds a fraction of the run down, and makes two steps of one."""
    theirs = ("warmup_steps", "warmup_ratio")
    total = int(job["max_steps"] or 0)
    is_usual = job["warmup_ratio"] is None
    ratio = USUAL_WARMUP if is_usual else min(float(job["warmup_ratio"]), 0.999)
    if job["warmup_steps"] is not None:
        steps = job["warmup_steps"]
    elif total > 0:
        steps = min(int(ratio * total), LONGEST_USUAL_WARMUP if is_usual else total)
    else:
        steps = ratio
        if is_usual:
            job.set("train.max_warmup", LONGEST_USUAL_WARMUP)
    job.set("train.warmup", 2 if steps == 1 else steps, *theirs)


def _evaluation(job: Job) -> None:
    steps = job["eval_steps"]
    strategy = common.evaluation_strategy(job) or "epoch"
    if job["evals_per_epoch"]:
        fraction = 1 / (float(job["evals_per_epoch"]) * float(job["num_epochs"]))
        steps = fraction if fraction < 1 else steps
    if steps:
        strategy = "steps"
    common.set_evaluation(job, strategy, steps, "early_stopping_patience", "evals_per_epoch")
    if "train.patience" in job.settings:  # axolotl ends with the best model wherever it may stop early.
        job.set("train.keep_best", True, "early_stopping_patience")


def _tokens(job: Job) -> None:
    special = job.section("special_tokens")
    for name in ("bos_token", "eos_token", "pad_token"):
        if token := special.take(name):
            job.set(f"tokenizer.{name}", token, "special_tokens")
    common.set_new_tokens(job, "tokens", listed(job["tokens"]))
    common.set_new_tokens(job, "special_tokens", listed(special.take("additional_special_tokens")))


def _image_size(job: Job) -> None:
    if size := listed(job["image_size"]):
        job.set("data.image_size", size, "image_size")


def _eaft(job: Job) -> None:
    if not job.flag("use_eaft"):
        job.without_effect("without use_eaft", "eaft_alpha", "eaft_k")
    elif job["eaft_k"] not in (None, 20) or job["eaft_alpha"] not in (None, 1):
        job.stop("use_eaft", "EAFT takes the entropy of 20 tokens, to the power of 1", "remove eaft_k and eaft_alpha")
    else:
        common.set_token_weights(job, "eaft", "use_eaft")
        for key in filter(job.__contains__, ("eaft_alpha", "eaft_k")):
            job.note(key, "ftlaunch does the same")
        job.differs("use_eaft", "entropies are divided by 3, as in the paper, so gradients are clipped less often")


def _stored_quantization(job: Job) -> None:
    method = job["model_quantization_config"]
    if not method:
        job.without_effect("without model_quantization_config", "model_quantization_config_kwargs")
    elif method == "Mxfp4Config" and as_flag(job.section("model_quantization_config_kwargs").take("dequantize")):
        for key in ("model_quantization_config", "model_quantization_config_kwargs"):
            job.note(key, "weights that are stored in MXFP4 are always dequantized")
    else:
        job.stop("model_quantization_config", "ftlaunch lacks training on weights that bitsandbytes did not quantize")


def _plugins(job: Job) -> None:
    for plugin in listed(job["plugins"]):
        if plugin.removeprefix("axolotl.integrations.").partition(".")[0] in HARMLESS_PLUGINS:
            job.note("plugins", KERNELS.text)
        else:
            job.stop("plugins", f"ftlaunch has nothing like {plugin.rpartition('.')[2]}")


def _trackers(job: Job) -> None:
    used = [name for name in common.TRACKERS if job.flag(f"use_{name}") or (name == "wandb" and job["wandb_project"])]
    if "wandb" in used and job["wandb_mode"] in ("disabled", "offline"):
        used.remove("wandb")
        job.differs("wandb_mode", "nothing is logged to wandb until you set track.to")
    else:
        job.without_effect("here: wandb reads WANDB_MODE", "wandb_mode")
    if used:
        job.set("track.to", used, "wandb_project", *(f"use_{name}" for name in used))
    for key in filter(job.__contains__, ("mlflow_experiment_name", "wandb_project")):
        job.set("track.project", job[key], key)


def _hub(job: Job) -> None:
    """axolotl uploads only where a repository is named, and then always to a private one."""
    if job["hub_model_id"]:
        job.set("hub.repo", job["hub_model_id"], "hub_model_id")
        job.set("hub.private", True, "hub_model_id")
    job.without_effect("in axolotl, where hub_model_id asks for a private upload", "push_to_hub", "hub_private_repo")


def _model_config(job: Job) -> None:
    for key in ("model_config", "overrides_of_model_config"):
        if (weight := job.section(key).take("router_aux_loss_coef")) is not None:
            common.set_router_loss(job, weight, key)


def _other_config(job: Job) -> None:
    if job["base_model_config"] in (None, "", job["base_model"]):
        job.without_effect("but name the model again", "base_model_config")
    else:
        job.stop("base_model_config", "a model's config is the one in its own files", "copy it there")


def _processor(job: Job) -> None:
    if re.search("Voxtral|Audio|Whisper", str(job["processor_type"])):
        job.stop("processor_type", "ftlaunch does not train on audio")
    elif job["processor_type"]:
        job.note("processor_type", "the model's files say which classes load it")


def _trl(job: Job) -> None:
    section = job.section("trl")
    if job.task == "grpo":
        grpo.read_grpo(job, section.take_whole, "trl.")
        if "chat_template_kwargs" in section:
            job.set("tokenizer.template_args", section.take_whole("chat_template_kwargs"), "trl.chat_template_kwargs")
        return
    for name in filter(section.__contains__, section.names()):
        value = section.take_whole(name)
        if name == "beta":
            set_argument(job, name, value, "trl.beta")
        else:
            job.note(f"trl.{name}", "it does nothing outside GRPO")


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
    "val_set_size": 0,
    "seed": 42,
}
TABLE: Table = {
    "rl reward_model adapter load_in_4bit load_in_8bit peft": Read(_recipe, "recipe"),
    "base_model lora_model_dir": common.model_named("base_model", "lora_model_dir"),
    "revision_of_model": Same("model.revision"),
    "reinit_weights": Same("model.random_weights", as_flag),
    "tokenizer_config": common.tokenizer_named("tokenizer_config", "base_model"),
    "base_model_config": Read(_other_config, "model.name"),
    "model_quantization_config model_quantization_config_kwargs": Read(_stored_quantization, "model.quantization"),
    **{key: Read(_adapter, ADAPTER_SETTINGS.get(key, "lora.target_modules")) for key in ADAPTER_KEYS},
    "unfrozen_parameters": Read(_unfrozen, "train.freeze"),
    "special_tokens tokens": Read(_tokens, "tokenizer.add_tokens"),
    "chat_template chat_template_jinja": Read(read_datasets, "tokenizer.chat_template"),
    "chat_template_kwargs": Same("tokenizer.template_args"),
    "datasets pretraining_dataset": Read(read_datasets, "data.path"),
    "test_datasets": Read(read_datasets, "data.eval_path"),
    "val_set_size": Read(read_datasets, "data.eval_size"),
    "default_system_message": Read(read_datasets, "data.system"),
    "train_on_inputs": Read(read_datasets, "data.train_on"),
    "excess_length_strategy": Read(read_datasets, "data.long_rows"),
    "sequence_len": Same("data.max_length"),
    "min_sample_len": Same("data.min_length"),
    "image_size": Read(_image_size, "data.image_size"),
    "trl": Read(_trl, "grpo.rewards"),
    "micro_batch_size gradient_accumulation_steps batch_size": Read(_batch, "train.batch_size"),
    "sample_packing": Read(_batch, "train.batch_tokens"),
    "num_epochs": Same("train.epochs"),
    "optimizer": common.optimizer_named("optimizer"),
    "lr_scheduler": common.schedule_named("lr_scheduler"),
    "warmup_ratio warmup_steps": Read(_warmup, "train.warmup"),
    "cosine_min_lr_ratio": Read(_minimum_lr, "trainer_args.lr_scheduler_kwargs"),
    "eval_steps evals_per_epoch eval_strategy evaluation_strategy": Read(_evaluation, "train.eval_every"),
    "load_best_model_at_end": Read(_evaluation, "train.keep_best"),
    "early_stopping_patience": Read(_evaluation, "train.patience"),
    "use_eaft eaft_alpha eaft_k": Read(_eaft, "train.token_weights"),
    **{key: argument(key, name) for key, name in TRAINER_ARGUMENTS.items()},
    "plugins": Read(_plugins, "train.fast"),
    "wandb_project wandb_mode use_wandb use_tensorboard use_mlflow": Read(_trackers, "track.to"),
    "mlflow_experiment_name": Read(_trackers, "track.project"),
    "hub_model_id push_to_hub hub_private_repo": Read(_hub, "hub.repo"),
    "model_config overrides_of_model_config": Read(_model_config, "model.name"),
    "processor_type": Read(_processor, "model.name"),
    "processor_kwargs": Same("tokenizer.processor_args"),
    # What ftlaunch does by itself
    "bfloat16 float16 float32 torch_dtype embeddings_skip_upcast fp32_norm* peft_autocast_adapter_dtype": PRECISION,
    "*_attention flash_* flex_attn_* sdpa_* *_kernel *_kernels use_*moe experts_implementation *_attn_impl": KERNELS,
    "*cross_entropy* tiled_mlp* batch_flattening pad_to_sequence_len dpo_padding_free precompute_ref_*": KERNELS,
    "selective_checkpointing layer_offloading gc_*steps qlora_sharded_model_loading lora_on_cpu *_cpu_offload": MEMORY,
    "dp_*_size device device_map world_size max_memory gpu_memory_limit deepcompile": STRATEGY,
    "saves_per_epoch auto_resume_from_checkpoints dynamic_checkpoint": SAVING,
    "eval_batch_size eval_sample_packing eval_sequence_len eval_table_size": EVALUATING,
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
    "max_packed_sequence_len axolotl_config_path": NO_EFFECT,
    "expert_backend moe_grouped_backend moe_dequant_* moe_bnb_fast dpo_use_logits_to_keep": KERNELS,
    # What will be different
    "merge_lora merge_method": Differs("an adapter is merged by `ftlaunch export`, after the run"),
    "*_parallel_size sequence_parallel_degree": common.OTHER_PARALLELISM,
    "expert_parallel_* heads_k_stride ring_attn_func": STRATEGY,
    "mlflow_* hf_mlflow_*": Differs("MLflow takes this from its MLFLOW_* variables"),
    "comet_* use_comet otel_* use_otel_metrics": common.OTHER_TRACKER,
    "tokenizer_use_mistral_common": Differs("prompts get the chat template in the model's files, not mistral-common's"),
    "bnb_config_kwargs": Differs(common.NF4, unless=({"bnb_4bit_use_double_quant": True},)),
    "dataset_exact_deduplication": Differs("rows that repeat are counted, and kept"),
    "shuffle_merged_datasets": Differs("rows are always shuffled", unless=(True,)),
    "curriculum_sampling shuffle_before_merging_datasets": Differs("rows are always shuffled"),
    "cosine_constant_lr_ratio lr_quadratic_warmup": Differs("the schedule has its plain form"),
    "image_resize_algorithm": Differs("images are scaled bilinearly", unless=("bilinear",)),
    "do_causal_lm_eval eval_causal_lm_metrics eval_max_new_tokens *bench_* lm_eval_*": Differs(
        "answers are scored by `ftlaunch eval`, after the run"
    ),
    "streaming": common.STREAMING,
    "pretrain_* pretraining_sample_concatenation": Differs("documents are kept apart, and none attends to another"),
    "rl_adapter_ref_model": Differs("the reference is always the model that the run starts from"),
    "max_prompt_len": Differs("only data.max_length limits a prompt"),
    "push_dataset_to_hub": Differs("the prepared data is not uploaded"),
    "vllm": grpo.VLLM,
    # What ftlaunch lacks
    "qat quantization use_onebitllms nvfp4_* dsv4_fp4_*": Stops("quantization-aware training"),
    "gptq gptq_*": Stops("training on weights that bitsandbytes did not quantize"),
    "llama4_linearized_experts": Stops("Llama 4 with its experts stored as separate layers"),
    "process_reward_model": Stops("process reward models"),
    "num_labels": Stops("classification heads", unless=(1,)),
    "ebft diffusion simpo_gamma cpo_alpha kd_* trainer_cls": Stops("that objective"),
    "relora* jagged_restart_* lisa_* llmcompressor loraplus_* lr_groups embedding_lr*": Stops("that training method"),
    "peft_* lora_*_pattern": Stops("that form of adapter"),
    "added_tokens_overrides shrink_embeddings use_pose pose_* scaling_softmax*": Stops("that change to the model"),
    "rope_scaling overrides_of_model_kwargs role_boundaries *nonexpert* dsv4_*": Stops("that change to the model"),
    "lr_div_factor adam_epsilon2 adam_beta3 dion_* qgalore_*": Stops("that optimizer"),
    "dpo_* rpo_alpha": Stops("that objective"),
    "dataset_shard_*": Stops("shards of a data set: slice its split"),
    **common.TRAINER,
}
NESTED: Table = {
    **NESTED_KEYS,
    **{" ".join(f"trl.{key}" for key in keys.split()): rule for keys, rule in grpo.UNREAD.items()},
    "special_tokens.unk_token": Noted("the tokenizer keeps its own, which is never learned"),
    "*model_config.use_cache": KERNELS,
    "*model_config.output_router_logits": Differs(
        "there is no load-balancing loss unless train.router_aux_loss_coef gives its weight"
    ),
    "*model_config.*": Stops("changes to a model's config: edit it in a copy of the model", unless=()),
    "peft.*": Stops("that form of adapter"),
}
AXOLOTL = Tool(
    name="axolotl",
    telling_keys=frozenset({"base_model"}),
    defaults=lambda *_: DEFAULTS,
    table=TABLE,
    nested_table=NESTED,
    ignores_unknown_keys=True,
)
