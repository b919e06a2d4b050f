"""The keys that all three tools take from transformers' `TrainingArguments`, and what their readers share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftlaunch.config.peers.rules import Differs, Job, Noted, Read, Same, Stops, Table, decided, listed

OPTIMIZERS = re.compile(r"(paged_)?(adamw(_bnb)?|lion|ademamix|rmsprop(_bnb)?)(_8bit|_32bit)?|adafactor|sgd|adagrad")
SCHEDULES = re.compile(
    r"linear|cosine(_with_restarts|_with_min_lr|_warmup_with_min_lr)?|polynomial|constant(_with_warmup)?"
    r"|inverse_sqrt|warmup_stable_decay"
)
OTHER_QUANTIZATION = re.compile(r"(?<![a-z])(gptq|awq|aqlm|nvfp4|mxfp4|gguf)(?![a-z])", re.IGNORECASE)
TRACKERS = ("tensorboard", "wandb", "mlflow")

PRECISION = decided("the precision", "train.precision")
STRATEGY = decided("how devices share the work", "strategy")
KERNELS = decided("the kernels", "train.fast")
MEMORY = decided("how to save memory", "train.gradient_checkpointing")
SAVING = Noted("checkpoints follow the clock, and the same command resumes from them", "checkpoint.every_steps")
EVALUATING = Noted("held-out rows are scored before and after, in batches that fit", "train.eval_every")
NO_EFFECT = Noted("ftlaunch loads, caches and logs in its own way")
OTHER_TRACKER = Differs("only TensorBoard, wandb and MLflow are logged to", ours="track.to")
WANDB_VARIABLES = Differs("wandb takes this from its WANDB_* variables, and names a run after its folder")
NF4 = "4 bits are NF4, with double quantization"
OWN_SPECIAL_TOKEN = "the model keeps its own; an answer ends as the chat template ends it"
IMAGE_SIZE = Differs("the model's processor sizes images", ours="tokenizer.processor_args")
STREAMING = Differs("the data is fetched and checked whole; data.limit takes a part")
OTHER_PARALLELISM = Differs("there is only data parallelism and FSDP, so the plan may find no fit", unless=(1,))


def model_named(key: str) -> Read:
    def read(job: Job) -> None:
        if not (name := job[key]):
            job.stop(key, "no model is named", f"add {key}")
        elif method := OTHER_QUANTIZATION.search(str(name)):
            fix = "name the unquantized model, and load it in 4 bits"
            job.stop(key, f"weights that are quantized with {method[0].upper()} cannot be trained on", fix)
        else:
            job.set("model.name", name, key)

    return Read(read, "model.name")


def set_recipe(job: Job, task: str, has_adapter: bool, bits: int | None, *theirs: str) -> None:
    sft = "sft_full" if not has_adapter else "sft_qlora" if bits else "sft_lora"
    job.set("recipe", sft if task == "sft" else task, *theirs)
    if task != "sft" and not has_adapter:
        job.set("lora.enabled", False, *theirs)
    if bits and (task != "sft" or bits != 4 or not has_adapter):
        job.set("model.quantization", f"{bits}bit", *theirs)


def set_batch(job: Job, per_device: str, packing: str = "", length: str = "") -> None:
    theirs = per_device, "gradient_accumulation_steps"
    size = int(job[per_device]) * int(job["gradient_accumulation_steps"])
    job.note(
        per_device,
        "the imported batch is one GPU's, and counts over all processes: multiply it by the GPUs that you used",
    )
    if job[packing] and job[length]:
        job.set("train.batch_tokens", size * int(job[length]), *theirs, packing, length)
        job.differs(packing, "a step has about as many tokens as the packed batch had, but other rows")
    else:
        job.set("train.batch_size", size, *theirs)


def set_sources(job: Job, sources: list[dict[str, Any]], *theirs: str) -> None:
    sources = [{name: value for name, value in each.items() if value is not None} for each in sources]
    if len(sources) > 1:
        job.set("data.sources", sources, *theirs)
    for name, value in sources[0].items() if len(sources) == 1 else ():
        if name != "weight":
            job.set(f"data.{name}", value, *theirs)


def set_new_tokens(job: Job, key: str, tokens: list[str]) -> None:
    if tokens:
        earlier = job.settings.get("tokenizer.add_tokens", [])
        origins = job.origins.get("tokenizer.add_tokens", ())
        job.set("tokenizer.add_tokens", list(dict.fromkeys([*earlier, *tokens])), *origins, key)


def optimizer_named(key: str) -> Read:
    def read(job: Job) -> None:
        name = str(job[key] or "adamw")
        if name in ("adamw_torch_8bit", "adamw_torch_4bit"):
            job.set("train.optimizer", "adamw_8bit", key)
            job.differs(key, "AdamW's state is kept in bitsandbytes' 8 bits, in place of torchao's")
        elif re.fullmatch(r"adamw_(hf|torch(_\w*fused)?|apex_fused)", name):
            job.set("train.optimizer", "adamw", key)
        elif OPTIMIZERS.fullmatch(name):
            job.set("train.optimizer", name, key)
        else:
            job.stop(key, f"ftlaunch lacks the optimizer {name}", "choose adamw_torch")

    return Read(read, "train.optimizer")


def schedule_named(key: str) -> Read:
    def read(job: Job) -> None:
        if SCHEDULES.fullmatch(str(job[key])):
            job.set("train.schedule", job[key], key)
        else:
            job.stop(key, f"ftlaunch lacks the schedule {job[key]}", "choose cosine or linear")

    return Read(read, "train.schedule")


def _warmup(job: Job) -> None:
    """As in the tools, a number of steps wins over a ratio."""
    key = "warmup_steps" if job["warmup_steps"] or job["warmup_ratio"] is None else "warmup_ratio"
    job.set("train.warmup", min(float(job[key]), 0.999) if key == "warmup_ratio" else job[key] or 0, key)


def _max_steps(job: Job) -> None:
    if float(job["max_steps"] or 0) > 0:
        job.set("train.max_steps", job["max_steps"], "max_steps")


def _run_folder(job: Job) -> None:
    if folder := job.given.get("output_dir"):
        if Path(folder).is_dir() and any(Path(folder).iterdir()) and not Path(folder, "run.json").exists():
            folder = f"{str(folder).rstrip('/')}-ftlaunch"
            job.note("output_dir", "that folder holds earlier results, so the run gets one beside it")
        job.set("run.dir", folder, "output_dir")


def evaluation_with(patience: str) -> Callable[[Job], None]:
    """To be read after the data, which says whether any rows are held out."""

    def read(job: Job) -> None:
        has_rows = job.settings.get("data.eval_size") or job.settings.get("data.eval_path")
        is_periodic = has_rows and float(job["eval_steps"] or 0) >= 1
        if is_periodic:
            job.set("train.eval_every", job["eval_steps"], "eval_steps")
        elif job["eval_steps"]:
            job.note("eval_steps", EVALUATING.text)
        for key, ours in (("load_best_model_at_end", "train.keep_best"), (patience, "train.patience")):
            if job[key] and is_periodic:
                job.set(ours, job[key], key)
            elif job[key]:
                job.differs(key, f"the run ends with its last step; {ours} needs held-out rows and train.eval_every")

    return read


def _trackers(job: Job) -> None:
    names = [name for name in listed(job["report_to"]) if name != "none"]
    known = [name for name in names if name in TRACKERS]
    if known or job["report_to"]:
        job.set("track.to", known, "report_to")
    if known != names:
        job.differs("report_to", OTHER_TRACKER.how)


def _hub(job: Job) -> None:
    if job["hub_model_id"] and job["push_to_hub"]:
        job.set("hub.repo", job["hub_model_id"], "hub_model_id")
        job.set("hub.private", bool(job["hub_private_repo"]), "hub_private_repo")
    elif job.given.get("push_to_hub"):
        job.differs("push_to_hub", "nothing is uploaded until you set hub.repo")
    elif job["hub_model_id"]:
        job.note("hub_model_id", "it does nothing without push_to_hub")


def passed_on(*keys: str) -> Table:
    return {key: Same(f"trainer_args.{key}") for key in keys}


TRAINER_DEFAULTS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "lr_scheduler_type": "linear",
    "seed": 42,
}
TRAINER: Table = {
    "learning_rate": Same("train.lr"),
    "num_train_epochs": Same("train.epochs"),
    "max_steps": Read(_max_steps, "train.max_steps"),
    "warmup_steps warmup_ratio": Read(_warmup, "train.warmup"),
    "weight_decay": Same("train.weight_decay"),
    "seed": Same("train.seed"),
    "output_dir": Read(_run_folder, "run.dir"),
    "trust_remote_code": Same("model.trust_remote_code"),
    "save_total_limit": Same("checkpoint.keep"),
    "report_to": Read(_trackers, "track.to"),
    "push_to_hub hub_model_id hub_private_repo": Read(_hub, "hub.repo"),
    **passed_on("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "optim_args", "lr_scheduler_kwargs"),
    **passed_on("label_smoothing_factor", "neftune_noise_alpha"),
    "bf16 fp16 tf32 *_full_eval": PRECISION,
    "gradient_checkpointing* activation_* auto_find_batch_size torch_empty_cache_steps": MEMORY,
    "deepspeed fsdp fsdp_* ddp ddp_* local_rank accelerator_config parallelism_config": STRATEGY,
    "torch_compile* use_liger* liger_* attn_implementation use_cache pad_to_multiple_of padding_free": KERNELS,
    "use_cpu": Same("hardware.device", lambda on_cpu: "cpu" if on_cpu else "auto"),
    "full_determinism": decided("whether kernels are deterministic", "train.deterministic"),
    "save_* overwrite_output_dir enable_jit_checkpoint ignore_data_skip restore_callback_states_*": SAVING,
    "resume_from_checkpoint": Differs("the run starts anew: another tool's checkpoints cannot be resumed"),
    "eval_strategy evaluation_strategy eval_delay eval_on_start eval_accumulation_steps do_eval": EVALUATING,
    "per_device_eval_batch_size prediction_loss_only batch_eval_metrics": EVALUATING,
    "metric_for_best_model": Differs("the best evaluation is that of the lowest loss", unless=("loss", "eval_loss")),
    "greater_is_better": Differs("the best evaluation is that of the lowest loss"),
    "group_by_length": Differs("batches are drawn at random, which costs nothing here"),
    "train_sampling_strategy": Differs("batches are drawn at random, which costs nothing here", unless=("random",)),
    "dataloader_drop_last": Differs("an epoch's last, shorter batch is trained on too"),
    "data_seed": Differs("train.seed also draws the order of the rows"),
    "*hub_token": Differs("a token is read from the HF_TOKEN variable, and is never stored"),
    "hub_strategy hub_revision hub_always_push": Differs("only the result is uploaded, to the main branch"),
    "run_name": WANDB_VARIABLES,
    "project": Same("track.project"),
    "trackio_* use_trackio swanlab_* use_swanlab": OTHER_TRACKER,
    "ray_* use_ray": Differs("the run is on this machine; for several, use torchrun or `ftlaunch submit`"),
    "fp8 fp8_*": Differs("products are computed in 16 bits, not in fp8"),
    "do_train": Stops("jobs without training: use `ftlaunch eval` or `ftlaunch predict`", unless=(True,)),
    "do_predict predict_with_generate": Differs("answers are written by `ftlaunch predict`, after the run"),
    "logging_* log_* dataloader_* disable_tqdm include_* remove_unused_columns label_names debug": NO_EFFECT,
    "skip_memory_metrics low_cpu_mem_usage average_tokens_across_devices dataset_num_proc": NO_EFFECT,
}
