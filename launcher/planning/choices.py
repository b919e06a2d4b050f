"""The choices that do not depend on memory. Each comes with its reason."""

from ftlaunch.data.batches import total_steps
from ftlaunch.hardware.builds import version_of
from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.hardware.machine import Machine
from ftlaunch.planning.plan import Plan, PlannerInputs, Precision
from ftlaunch.planning.speed import step_seconds

WITHOUT_PEERS = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
DRIVER_THAT_KNOWS_RTX_40 = (550, 40)
SECONDS_THAT_REPAY_COMPILING = 1200


def choose_precision(inputs: PlannerInputs) -> tuple[Precision, str]:
    wanted = inputs.config.train.precision
    machine = inputs.machine
    if wanted != "auto":
        return wanted, f"{wanted}, as train.precision asks."
    if supports_bf16(machine):
        return "bf16", "bf16, which this hardware computes natively."
    if machine.device != "cuda":
        return "fp32", f"fp32, because this {machine.device.upper()} has no native bf16."
    if inputs.shape.overflows_in_fp16:
        return "fp32", f"fp32: the GPU has no native bf16, and {inputs.shape.model_type} overflows in fp16."
    return "fp16", "fp16 with loss scaling, because the GPU only emulates bf16."


def choose_attention(inputs: PlannerInputs, precision: Precision) -> tuple[str, bool, str]:
    """The kernel, and whether examples are packed."""
    config = inputs.config
    machine = inputs.machine
    shape = inputs.shape
    kernel = config.model.attention
    if kernel == "auto" and not shape.supports_sdpa:
        if shape.supports_flash and "flash_attn" in machine.kernels and precision == "bf16":
            return "flash_attention_2", False, "FlashAttention, because SDPA cannot compute this model's attention."
        return "eager", False, "Eager attention, because SDPA cannot compute this model's attention."
    if kernel not in ("auto", "sdpa"):
        return kernel, False, f"{kernel} attention on padded rows, as model.attention asks."
    if shape.packable and config.train.fast:
        return "sdpa", True, "SDPA attention on packed examples: no padding is computed, and a shared prompt only once."
    why = "train.fast is off" if shape.packable else "this architecture cannot keep packed examples apart"
    return "sdpa", False, f"SDPA attention on padded rows, because {why}."


def choose_compile(inputs: PlannerInputs, plan: Plan) -> tuple[bool, str]:
    config = inputs.config
    if not config.train.fast or plan.strategy == "device_map":
        return False, "No torch.compile: it serves the fused kernels, which this plan has none of."
    if config.train.compile != "auto":
        return config.train.compile, f"torch.compile is {'on' if config.train.compile else 'off'}, as asked."
    if plan.device != "cuda" or inputs.machine.os != "linux":
        return False, "No torch.compile: unless asked for, it is used only on GPUs under Linux."
    if total_steps(config, inputs.sizes.examples) * step_seconds(inputs, plan) < SECONDS_THAT_REPAY_COMPILING:
        return False, "No torch.compile: the run is too short to repay it."
    return True, "torch.compile for the token-wise kernels, since the run is long enough to repay it."


def choose_backend(inputs: PlannerInputs) -> tuple[str, dict[str, str], str]:
    """How several processes talk, and the environment for it."""
    machine = inputs.machine
    if machine.device != "cuda" or not machine.torch.nccl:
        return "gloo", {}, "Processes talk over gloo, which goes through host memory."
    environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_DEBUG": "WARN"}
    if machine.peer_to_peer == "broken":
        reason = "NCCL with peer-to-peer off, because direct copies between these GPUs are corrupt."
        return "nccl", environment | {"NCCL_P2P_DISABLE": "1"}, reason
    if machine.peer_to_peer == "absent" and machine.nodes == 1:
        environment |= WITHOUT_PEERS
    return "nccl", environment, "Processes talk over NCCL."


def old_driver_environment(machine: Machine, processes: int) -> dict[str, str]:
    """Switches off the peer copies that old drivers claim for RTX 40 cards, as accelerate demands."""
    is_old = machine.driver and version_of(machine.driver) <= DRIVER_THAT_KNOWS_RTX_40
    # accelerate also counts cards that are hidden from the run.
    may_have_one = processes == 1 or any("RTX 40" in gpu.name for gpu in machine.gpus)
    return WITHOUT_PEERS if is_old and may_have_one else {}
