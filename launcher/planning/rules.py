"""Combinations that are unsafe, each with its fix."""

from collections.abc import Iterator

from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.findings import Finding, error, warning
from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.planning.plan import PlannerInputs, Strategy


def requested_processes(inputs: PlannerInputs) -> int | None:
    """Per node; None leaves it to the planner."""
    wanted = inputs.config.hardware.processes
    return inputs.given_processes or (None if wanted == "auto" else wanted)


def check_settings(inputs: PlannerInputs) -> Iterator[Finding]:
    config = inputs.config
    machine = inputs.machine
    shape = inputs.shape
    precision = config.train.precision
    processes = requested_processes(inputs)
    if precision == "bf16" and machine.gpus and not supports_bf16(machine):
        message = f"{machine.gpus[0].name} has no native bf16; torch would emulate it, slowly and with more memory"
        yield error("precision", message, "use train.precision=auto")
    if precision == "bf16" and not machine.gpus and not supports_bf16(machine):
        yield warning("precision", "this CPU emulates bf16, several times slower than fp32", "use train.precision=auto")
    if precision == "fp16" and shape.overflows_in_fp16:
        yield error("precision", f"{shape.model_type} models overflow in fp16", "use train.precision=auto")
    elif precision == "fp16" and machine.device != "cuda":
        yield error("precision", "fp16 training needs a CUDA GPU for its loss scaling", "use train.precision=auto")
    if config.model.attention == "flash_attention_2" and ("flash_attn" not in machine.kernels or precision == "fp32"):
        message = "FlashAttention needs a working flash-attn package and 16-bit precision"
        yield error("kernel_mismatch", message, "use model.attention=auto")
    if processes and machine.gpus and processes > len(machine.gpus):
        key = "--nproc-per-node or --ntasks-per-node " if inputs.given_processes else "hardware.processes="
        message = f"{processes} processes cannot share {len(machine.gpus)} GPU(s)"
        yield error("device_mismatch", message, f"use {key}{len(machine.gpus)}")
    if inputs.given_processes and config.hardware.processes not in ("auto", inputs.given_processes):
        message = f"hardware.processes={config.hardware.processes}, but the launcher started {processes} on each node"
        yield error("config", message, "leave hardware.processes out")
    if shape.encoder_decoder and config.task_spec.decoder_only:
        yield error("config", f"{config.recipe} needs a decoder-only model", "use recipe=sft_lora or recipe=sft_full")
    can_offload = config.strategy in ("auto", "fsdp") and machine.device == "cuda"
    if config.hardware.offload is True and not can_offload:
        message = "hardware.offload=true is for FSDP on CUDA GPUs"
        yield error("strategy", message, "leave hardware.offload out")
    if shape.stored_quantization not in ("none", "mxfp4", config.model.quantization):
        kind = shape.stored_quantization
        fix = f"add model.quantization={kind}" if kind in ("4bit", "8bit") else "name the unquantized model"
        yield error("model", f"this model's files are already quantized ({kind})", fix)
    if config.train.weights == "bf16" and (why := why_not_bf16_weights(inputs)):
        yield error("precision", f"the trained weights cannot be in bf16: {why[0]}", why[1])
    if config.train.lr == "auto" and config.task_spec.generates:
        message = "train.lr=auto compares losses on the same examples, and this run samples its own"
        yield error("config", message, "compare whole runs, as in `--multirun train.lr=2e-5,5e-5,1e-4`")
    elif config.train.lr == "auto" and inputs.sizes.examples <= 2 * config.batch_size:
        message = f"train.lr=auto needs more than two batches of examples, and there are {inputs.sizes.examples}"
        yield error("config", message, "leave train.lr out")
    yield from _likely_mistakes(inputs.config)


def why_not_bf16_weights(inputs: PlannerInputs) -> tuple[str, str] | None:
    """Returns what rules out `train.weights=bf16`, and its fix."""
    config = inputs.config
    precision = config.train.precision
    if config.lora.enabled:
        return "an adapter is small, and always in fp32", "leave train.weights out"
    if precision != "bf16" and not (precision == "auto" and supports_bf16(inputs.machine)):
        return "the run does not compute in bf16", "use hardware with bf16 and train.precision=auto"
    if config.all_trainer_args.get("optim", "adamw_torch") not in ("adamw_torch", "adamw_torch_fused"):
        return "only plain AdamW rounds its updates stochastically", "leave train.optimizer out"
    return None


def usual_lr(config: Config) -> float:
    return 4e-4 if config.lora.enabled else 2e-5


def highest_safe_lr(config: Config) -> float:
    return 1e-2 if config.lora.enabled else 1e-3


def _likely_mistakes(config: Config) -> Iterator[Finding]:
    if config.train.lr != "auto" and config.train.lr > highest_safe_lr(config):
        message = f"train.lr={config.train.lr:g} is so high that training usually ruins the model"
        yield warning("config", message, f"start from train.lr={usual_lr(config):g}")
    if not config.lora.enabled and config.lora != LoraSettings(enabled=False):
        yield warning("config", "all weights are trained, so the lora.* settings do nothing", "use recipe=sft_lora")


def check_strategy(inputs: PlannerInputs, strategy: Strategy, processes: int) -> Iterator[Finding]:
    config = inputs.config
    machine = inputs.machine
    if strategy in ("single", "device_map") and processes > 1:
        message = f"strategy={strategy} runs in one process, but there are {processes}"
        yield error("device_mismatch" if strategy == "device_map" else "strategy", message, "use strategy=auto")
    if config.workload.has_only_full_batches and config.batch_size % processes:
        size = config.workload.group_size
        fitting = next(batch for batch in range(config.batch_size, 10**9, size) if batch % processes == 0)
        message = f"GRPO cannot share {config.batch_size} completions evenly between {processes} processes"
        yield error("config", message, f"use train.batch_size={fitting}")
    if strategy == "device_map":
        if machine.device != "cuda":
            yield error("strategy", "strategy=device_map spreads a model over CUDA GPUs", "use strategy=auto")
        if machine.peer_to_peer == "broken":
            message = "device_map copies activations between GPUs, and on this machine such copies are corrupt"
            yield error("strategy", message, "use strategy=auto, or turn off IOMMU and ACS in the BIOS")
    if strategy == "fsdp":
        yield from _check_fsdp(inputs, processes)


def _check_fsdp(inputs: PlannerInputs, processes: int) -> Iterator[Finding]:
    config = inputs.config
    machine = inputs.machine
    if machine.os != "linux" or (machine.gpus and not machine.torch.nccl):
        yield error("strategy", f"FSDP needs Linux and NCCL, and this is {machine.os}", "use strategy=auto")
    elif processes < 2:
        yield error("strategy", "FSDP needs at least two processes", "use strategy=auto or hardware.processes=2")
    if config.model.quantization == "8bit":
        yield error("strategy", "FSDP cannot shard 8bit weights", "use strategy=ddp, or model.quantization=4bit")
    optimizer = str(config.all_trainer_args.get("optim", ""))
    is_sharded = not config.lora.enabled
    if is_sharded and any(word in optimizer for word in ("8bit", "paged", "bnb", "adafactor")):
        yield error("strategy", "this optimizer cannot work on FSDP's shards", "leave train.optimizer out")
    if config.train.vision != "frozen":
        message = "FSDP cannot train a vision tower or its projector: ranks without images would give them no gradient"
        yield error("strategy", message, "use strategy=ddp, or leave train.vision out")
    if config.lora.init == "loftq":
        yield error("strategy", "LoftQ needs whole weight matrices, and FSDP shards them", "use strategy=ddp")
    if config.lora.enabled and config.lora.use_dora:
        yield error("strategy", "DoRA needs whole weight matrices, and FSDP shards them", "use strategy=ddp")
