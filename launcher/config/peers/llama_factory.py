"""LLaMA-Factory's keys."""

from pathlib import Path

from ftlaunch.config.peers import common
from ftlaunch.config.peers.arguments import set_argument
from ftlaunch.config.peers.common import EVALUATING, KERNELS, MEMORY, NO_EFFECT, PRECISION, STRATEGY
from ftlaunch.config.peers.job import Job, as_flag, is_off, listed
from ftlaunch.config.peers.llama_factory_data import NESTED_KEYS, read_datasets
from ftlaunch.config.peers.rules import Differs, Noted, Read, Same, Stops, Table, Tool

TASKS = {"sft": "sft", "pt": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
ADAPTER_SETTINGS = {
    "lora_rank": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target": "lora.target_modules",
    "additional_target": "lora.modules_to_save",
    "use_dora": "lora.use_dora",
    "use_rslora": "lora.use_rslora",
}
PREFERENCE_SETTINGS = {
    "dpo": {"pref_beta": "beta", "dpo_label_smoothing": "label_smoothing", "ld_alpha": "ld_alpha"},
    "kto": {"pref_beta": "beta", "kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"},
    "orpo": {"pref_beta": "beta"},
}
PREFERENCE_KEYS = {key for settings in PREFERENCE_SETTINGS.values() for key in settings}


def _recipe(job: Job) -> None:
    task = TASKS.get(job["stage"], "sft")
    kind = job["finetuning_type"]
    loss = job["pref_loss"]
    bits = None if is_off(job["quantization_bit"]) else job["quantization_bit"]
    if job["stage"] not in TASKS:
        job.stop("stage", f"ftlaunch has no recipe for {job['stage']}")
    if kind not in ("lora", "full"):
        job.stop("finetuning_type", f"there is no {kind} tuning", "use lora, or full and then our train.freeze")
    if bits and job["quantization_method"] not in ("bnb", "bitsandbytes"):
        job.stop("quantization_method", "only bitsandbytes quantizes weights here", "use bnb")
    if task == "dpo" and loss == "orpo":
        task = "orpo"
    elif task == "dpo" and loss in ("hinge", "ipo"):
        job.set("trainer_args.loss_type", [loss], "pref_loss")
    elif task == "dpo" and loss != "sigmoid":
        job.stop("pref_loss", f"ftlaunch lacks the loss {loss}", "use sigmoid, hinge, ipo or orpo")
    theirs = "stage", "finetuning_type", "pref_loss", "quantization_bit", "quantization_method"
    common.set_recipe(job, task, kind == "lora", bits, *theirs)
    for key in (key for key in sorted(PREFERENCE_KEYS) if job[key] is not None):
        if ours := PREFERENCE_SETTINGS.get(task, {}).get(key):
            set_argument(job, ours, job[key], key)
        else:
            job.note(key, "it does nothing in this stage")


def _adapter(job: Job) -> None:
    values = {key: job[key] for key in ADAPTER_SETTINGS}
    values["lora_alpha"] = job["lora_alpha"] or 2 * int(job["lora_rank"])
    values["lora_target"] = "all-linear" if listed(job["lora_target"]) == ["all"] else listed(job["lora_target"])
    values["additional_target"] = listed(job["additional_target"]) or None
    for key, ours in ADAPTER_SETTINGS.items():
        if job["finetuning_type"] == "lora" and values.get(key) is not None:
            job.set(ours, values[key], key)
        else:
            job.without_effect("without an adapter", key)


def _learned(job: Job) -> None:
    keys = ("train_on_prompt", "mask_history")
    if job["stage"] != "sft":
        job.without_effect("in this stage", *keys)
    elif any(map(job.flag, keys)):
        job.set("data.train_on", "all" if job.flag("train_on_prompt") else "last", *keys)


def _batch(job: Job) -> None:
    if job["packing"] is None:
        job.values["packing"] = job["stage"] == "pt"
    job.values["packing"] = job.flag("packing") or job.flag("neat_packing")
    common.set_batch(job, "per_device_train_batch_size", "packing", "cutoff_len")
    if job.flag("neat_packing"):
        job.note("neat_packing", "rows never attend to each other")


def _tokens(job: Job) -> None:
    for key in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        common.set_new_tokens(job, key, listed(job[key]))


def _tokenized_rows(job: Job) -> None:
    """LLaMA-Factory learns the rows in this folder in place of `dataset`, once it exists."""
    named = job["tokenized_path"]
    if named and any((folder / str(named)).is_dir() for folder in (Path(), job.file.parent)):
        why = "LLaMA-Factory would learn the rows in that folder, whatever dataset names"
        job.stop("tokenized_path", why, "remove it if dataset names the rows that the folder was made from")
    else:
        job.without_effect("here: ftlaunch keeps its own cache of tokens", "tokenized_path")


def _token_weights(job: Job) -> None:
    if job.flag("use_dft_loss"):
        common.set_token_weights(job, "dft", "use_dft_loss")
        job.without_effect("beside use_dft_loss", "use_eaft_loss")
    elif job.flag("use_eaft_loss"):
        common.set_token_weights(job, "eaft", "use_eaft_loss")


def _router_loss(job: Job) -> None:
    if "moe_aux_loss_coef" in job:
        common.set_router_loss(job, job["moe_aux_loss_coef"], "moe_aux_loss_coef")


DEFAULTS = common.TRAINER_DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_rank": 8,
    "lora_target": "all",
    "cutoff_len": 2048,
    "dataset_dir": "data",
    "mix_strategy": "concat",
    "val_size": 0,
    "pref_loss": "sigmoid",
    "quantization_method": "bnb",
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
    "enable_thinking": True,
    "image_max_pixels": 768 * 768,
    "image_min_pixels": 32 * 32,
}
TABLE: Table = {
    "stage finetuning_type pref_loss": Read(_recipe, "recipe"),
    "quantization_bit quantization_method": Read(_recipe, "model.quantization"),
    " ".join(sorted(PREFERENCE_KEYS)): Read(_recipe, "trainer_args"),
    "model_name_or_path adapter_name_or_path": common.model_named("model_name_or_path", "adapter_name_or_path"),
    "model_revision": Same("model.revision"),
    "train_from_scratch": Same("model.random_weights", as_flag),
    **{key: Read(_adapter, ours) for key, ours in ADAPTER_SETTINGS.items()},
    "dataset dataset_dir mix_strategy interleave_probs": Read(read_datasets, "data.path"),
    "eval_dataset": Read(read_datasets, "data.eval_path"),
    "val_size": Read(read_datasets, "data.eval_size"),
    "max_samples": Read(read_datasets, "data.limit"),
    "template enable_thinking preserve_thinking": Read(read_datasets, "tokenizer.chat_template"),
    "default_system": Read(read_datasets, "data.system"),
    "media_dir": Read(read_datasets, "data.image_dir"),
    "image_max_pixels image_min_pixels image_resolution": Read(read_datasets, "data.image_pixels"),
    "freeze_vision_tower freeze_multi_modal_projector train_mm_proj_only": Read(read_datasets, "train.vision"),
    "cutoff_len": Same("data.max_length"),
    "train_on_prompt mask_history": Read(_learned, "data.train_on"),
    "add_tokens add_special_tokens new_special_tokens": Read(_tokens, "tokenizer.add_tokens"),
    "per_device_train_batch_size gradient_accumulation_steps": Read(_batch, "train.batch_size"),
    "packing neat_packing": Read(_batch, "train.batch_tokens"),
    "optim": common.optimizer_named("optim"),
    "lr_scheduler_type": common.schedule_named("lr_scheduler_type"),
    "moe_aux_loss_coef": Read(_router_loss, "train.router_aux_loss_coef"),
    "use_dft_loss use_eaft_loss": Read(_token_weights, "train.token_weights"),
    **common.evaluation_with("early_stopping_steps"),
    # What ftlaunch does by itself
    "pure_bf16 upcast_*": PRECISION,
    "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": KERNELS,
    "disable_gradient_checkpointing use_reentrant_gc use_unsloth_gc": MEMORY,
    "quantization_device_map use_mca use_megatron_bridge *hyper_parallel* master_*": STRATEGY,
    "compute_accuracy eval_on_each_dataset eval_num_beams": EVALUATING,
    "tokenized_path": Read(_tokenized_rows, "data.path"),
    "preprocessing_* overwrite_cache cache_dir data_shared_file_system plot_loss": NO_EFFECT,
    "resize_vocab use_fast_tokenizer print_param_status create_new_adapter *profile* video_* audio_*": NO_EFFECT,
    "ignore_pad_token_for_loss buffer_size offload_folder use_kv_cache use_audio_in_video": NO_EFFECT,
    "visual_inputs": Noted("the model's files say whether it reads images"),
    "do_sample temperature top_p top_k num_beams max_length *_new_tokens *_penalty skip_special_tokens generation_*": (
        Noted("it is for writing answers, which `ftlaunch predict` does after the run")
    ),
    # What will be different
    "image_* crop_to_patches": Differs("the model's processor crops images", ours="tokenizer.processor_args"),
    "init_special_tokens": Differs("a new token starts from the mean of the others"),
    "double_quantization": Differs(common.NF4, unless=(True,)),
    "quantization_type": Differs(common.NF4, unless=("nf4",)),
    "disable_shuffling": Differs("rows are always shuffled"),
    "streaming": common.STREAMING,
    "tool_format": Differs("tools are written as the chat template writes them"),
    # What ftlaunch lacks
    "adapter_folder": Stops("adapters in a subfolder: name that folder itself"),
    "split_special_tokens new_special_tokens_config": Stops("that change to the tokenizer"),
    "eaft_alpha": Stops("another power of EAFT's entropy than 1", unless=(1,)),
    "export_*": Stops("this form of export: after a run, use `ftlaunch export`"),
    "infer_* vllm_* sglang_*": Stops("this form of inference: after a run, use `ftlaunch serve`"),
    "freeze_language_model": Stops("training a vision tower alone"),
    "freeze_* use_llama_pro": Stops("freezing by these keys: import it as full, and set train.freeze"),
    "pref_ftx pref_bco_weight simpo_gamma ppo_* reward_model* use_*_loss *ft_alpha": Stops("that objective"),
    "ref_model*": Stops("a reference other than the starting model"),
    "loraplus_* pissa_* oft_* module_dropout": Stops("that form of adapter"),
    "*galore* *apollo* *badam* use_adam_mini use_muon": Stops("that optimizer"),
    "rope_scaling shift_attn mixture_of_depths use_kt kt_*": Stops("that change to the model"),
    **common.TRAINER,
}
LLAMA_FACTORY = Tool(
    name="llama-factory",
    telling_keys=frozenset({"stage", "finetuning_type", "cutoff_len", "lora_target", "lora_rank", "dataset_dir"}),
    defaults=lambda *_: DEFAULTS,
    table=TABLE,
    nested_table=NESTED_KEYS,
    meaningful_nulls=frozenset({"enable_thinking"}),
)
