"""The keys that all three tools take from transformers' `TrainingArguments`, and what their readers share."""

import re
from pathlib import Path

from ftlaunch.config.peers.arguments import OF_EVERY_RECIPE, passed_on
from ftlaunch.config.peers.job import Job, as_flag, is_off, listed
from ftlaunch.config.peers.rules import Differs, Noted, Read, Same, Stops, Table, decided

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
STREAMING = Differs("the data is fetched and checked whole; data.limit takes a part")
OTHER_PARALLELISM = Differs("the plan has only FSDP and parallel.context, so it may find no fit", unless=(1,))


def model_named(key: str, adapter_key: str = "") -> Read:
    """Returns the rule for the model's key, and for the one that names an adapter to start from."""

    def read(job: Job) -> None:
        adapters = listed(job[adapter_key])
        if not (name := job[key]):
            job.stop(key, "no model is named", f"add {key}")
        elif method := OTHER_QUANTIZATION.search(str(name)):
            fix = "name the unquantized model, and load it in 4 bits"
            job.stop(key, f"weights that are quantized with {method[0].upper()} cannot be trained on", fix)
        elif len(adapters) > 1:
            job.stop(adapter_key, "a run starts from one adapter at most", "merge them, and name the merged model")
        elif adapters:
            job.set("model.name", adapters[0], key, adapter_key)
            job.differs(adapter_key, "it is merged into the base model that it names, and a new adapter is trained")
        else:
            job.set("model.name", name, key)

    return Read(read, "model.name")


def tokenizer_named(key: str, model_key: str) -> Read:
    def read(job: Job) -> None:
        if job[key] and job[key] != job[model_key]:
            job.set("tokenizer.name", job[key], key)
        else:
            job.without_effect("but name the model again", key)

    return Read(read, "tokenizer.name")


def set_recipe(job: Job, task: str, has_adapter: bool, bits: int | None, *theirs: str) -> None:
    job.task = task
    sft = "sft_full" if not has_adapter else "sft_qlora" if bits else "sft_lora"
    job.set("recipe", sft if task == "sft" else task, *theirs)
    if task != "sft" and not has_adapter:
        job.set("lora.enabled", False, *theirs)
    if bits and (task != "sft" or bits != 4 or not has_adapter):
        job.set("model.quantization", f"{bits}bit", *theirs)


def set_batch(job: Job, per_device: str, packing: str, length: str) -> None:
    """The arguments are the peer's keys for a GPU's batch, for packing, and for the length of a packed row."""
    theirs = (per_device, "gradient_accumulation_steps", packing)
    size = int(job[per_device]) * int(job["gradient_accumulation_steps"])
    job.note(
        per_device,
        "the imported batch is one GPU's, and counts over all processes: multiply it by the GPUs that you used",
    )
    if job.flag(packing) and job[length] and job.task == "sft":
        job.set("train.batch_tokens", size * int(job[length]), *theirs, length)
        job.differs(packing, "a step has about as many tokens as the packed batch had, but other rows")
    else:
        job.set("train.batch_size", size, *theirs)


def set_new_tokens(job: Job, key: str, tokens: list[str]) -> None:
    if tokens:
        earlier = job.settings.get("tokenizer.add_tokens", [])
        job.set("tokenizer.add_tokens", list(dict.fromkeys([*earlier, *tokens])), key)


def set_token_weights(job: Job, kind: str, key: str) -> None:
    if job.task == "sft":
        job.set("train.token_weights", kind, key)
    else:
        job.without_effect("outside SFT", key)


def set_router_loss(job: Job, weight: float, key: str) -> None:
    if job.task == "sft" or not weight:
        job.set("train.router_aux_loss_coef", weight, key)
    else:
        job.differs(key, "only SFT has a load-balancing loss")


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
    """As in transformers, a number of steps wins over a ratio."""
    steps = float(job["warmup_steps"] or 0)
    warmup = steps or min(float(job["warmup_ratio"] or 0), 0.999)
    job.set("train.warmup", warmup if warmup % 1 else int(warmup), "warmup_steps", "warmup_ratio")


def _max_steps(job: Job) -> None:
    if float(job["max_steps"] or 0) > 0:
        job.set("train.max_steps", job["max_steps"], "max_steps")
    else:
        job.without_effect("below 1", "max_steps")


def _run_folder(job: Job) -> None:
    if folder := job["output_dir"]:
        if Path(folder).is_dir() and any(Path(folder).iterdir()) and not Path(folder, "run.json").exists():
            folder = f"{str(folder).rstrip('/')}-ftlaunch"
            job.note("output_dir", "that folder holds earlier results, so the run gets one beside it")
        job.set("run.dir", folder, "output_dir")


def evaluation_strategy(job: Job) -> str | None:
    """Returns `steps` or `epoch`; `no` where evaluations are turned off, and None where the file does not say."""
    strategy = job["eval_strategy"] if "eval_strategy" in job else job["evaluation_strategy"]
    if strategy is None:
        return None
    if not is_off(strategy) and strategy not in ("steps", "epoch"):
        raise ValueError(f"{strategy!r} is not a strategy of evaluation")
    return "no" if is_off(strategy) else str(strategy)


def set_evaluation(job: Job, strategy: str | None, steps: float | None, patience: str, *theirs: str) -> None:
    """Sets how often to evaluate, and what depends on that. It follows the data, which says if rows are held out."""
    theirs = ("eval_strategy", "evaluation_strategy", "eval_steps", *theirs)
    has_rows = job.settings.get("data.eval_size") or job.settings.get("data.eval_sources")
    is_periodic = has_rows and strategy in ("steps", "epoch")
    if not is_periodic:
        job.without_effect("with evaluations off" if has_rows else "without held-out rows", *theirs)
    elif strategy == "epoch":
        job.set("train.eval_every", "epoch", *theirs)
    else:
        every = float(steps or job["logging_steps"] or 500)
        job.set("train.eval_every", every if every < 1 else int(every), *theirs)
    wanted = {
        "load_best_model_at_end": ("train.keep_best", job.flag("load_best_model_at_end")),
        patience: ("train.patience", job[patience]),
    }
    for key, (ours, value) in wanted.items():
        if value and is_periodic:
            job.set(ours, value, key)
        elif value:
            job.differs(key, f"the run ends with its last step; {ours} needs held-out rows and train.eval_every")


def evaluation_with(patience: str) -> Table:
    """Returns the rules for transformers' keys of evaluation. `patience` is the tool's key for early stopping."""

    def read(job: Job) -> None:
        set_evaluation(job, evaluation_strategy(job), job["eval_steps"], patience)

    return {
        "eval_steps eval_strategy evaluation_strategy": Read(read, "train.eval_every"),
        "load_best_model_at_end": Read(read, "train.keep_best"),
        patience: Read(read, "train.patience"),
    }


def _trackers(job: Job) -> None:
    names = [name for name in listed(job["report_to"]) if not is_off(name)]
    known = [name for name in names if name in TRACKERS]
    if known or job["report_to"]:
        job.set("track.to", known, "report_to")
    if known != names:
        job.differs("report_to", OTHER_TRACKER.how)


def _hub(job: Job) -> None:
    keys = ("hub_model_id", "push_to_hub", "hub_private_repo")
    repository = job["hub_model_id"] or Path(job["output_dir"] or "").name
    if not job.flag("push_to_hub"):
        job.without_effect("while nothing is uploaded", *keys)
    elif not repository:
        job.differs("push_to_hub", "nothing is uploaded until you set hub.repo")
        job.without_effect("while nothing is uploaded", *keys)
    else:
        job.set("hub.repo", repository, *keys[:2])
        job.set("hub.private", job.flag("hub_private_repo"), "hub_private_repo")
        if not job.flag("hub_private_repo"):
            job.differs("push_to_hub", f"the result will be uploaded to {repository}, where everyone can see it")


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
    "save_total_limit": Same("checkpoint.keep", lambda count: max(1, int(count))),
    "report_to": Read(_trackers, "track.to"),
    "push_to_hub hub_model_id hub_private_repo": Read(_hub, "hub.repo"),
    **passed_on(*OF_EVERY_RECIPE),
    "bf16 fp16 tf32 *_full_eval fp16_opt_level half_precision_backend": PRECISION,
    "gradient_checkpointing* activation_* auto_find_batch_size torch_empty_cache_steps": MEMORY,
    "deepspeed fsdp fsdp_* ddp ddp_* local_rank accelerator_config parallelism_config": STRATEGY,
    "torch_compile* use_liger* liger_* attn_implementation use_cache pad_to_multiple_of padding_free": KERNELS,
    "use_cpu no_cuda": Same("hardware.device", lambda on_cpu: "cpu" if as_flag(on_cpu) else "auto"),
    "full_determinism": decided("whether kernels are deterministic", "train.deterministic"),
    "save_* overwrite_output_dir enable_jit_checkpoint ignore_data_skip restore_callback_states_*": SAVING,
    "resume_from_checkpoint": Differs("the run starts anew: another tool's checkpoints cannot be resumed"),
    "eval_delay eval_on_start eval_accumulation_steps eval_do_concat_batches eval_use_gather_object": EVALUATING,
    "do_eval per_device_eval_batch_size prediction_loss_only batch_eval_metrics": EVALUATING,
    "metric_for_best_model": Differs("the best evaluation is that of the lowest loss", unless=("loss", "eval_loss")),
    "greater_is_better": Differs("the best evaluation is that of the lowest loss"),
    "group_by_length sortish_sampler": Differs("batches are drawn at random, which costs nothing here"),
    "train_sampling_strategy": Differs("batches are drawn at random, which costs nothing here", unless=("random",)),
    "dataloader_drop_last": Differs("an epoch's last, shorter batch is trained on too"),
    "data_seed": Differs("train.seed also draws the order of the rows"),
    "*hub_token hf_token": Differs("a token is read from the HF_TOKEN variable, and is never stored"),
    "hub_strategy *hub_*revision hub_always_push": Differs("only the result is uploaded, to the main branch"),
    "optim_target_modules": Stops("that optimizer"),
    "run_name wandb_*": WANDB_VARIABLES,
    "project": Same("track.project"),
    "trackio_* use_trackio swanlab_* use_swanlab": OTHER_TRACKER,
    "ray_* use_ray": Differs("the run is on this machine; for several, use torchrun or `ftlaunch submit`"),
    "fp8 fp8_*": Differs("products are computed in 16 bits, not in fp8"),
    "do_train": Stops("jobs without training: use `ftlaunch eval` or `ftlaunch predict`", unless=(True,)),
    "do_predict predict_with_generate": Differs("answers are written by `ftlaunch predict`, after the run"),
    "logging_* log_* dataloader_* disable_tqdm include_* remove_unused_columns label_names debug": NO_EFFECT,
    "skip_memory_metrics low_cpu_mem_usage average_tokens_across_devices": NO_EFFECT,
    "dataset_num_proc length_column_name": NO_EFFECT,
}
