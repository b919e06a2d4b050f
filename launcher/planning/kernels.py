"""Every kernel that a run may use, with the rule that plans it. The estimates and the workers both read this table.

A rule only says that a kernel is worth trying. The worker uses it once it has proven itself on the loaded model.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.planning.plan import Plan, PlannerInputs


@dataclass(frozen=True)
class Kernel:
    name: str
    install: str
    """A function that takes the `Scorer`, and returns a verdict for each place where it tried the kernel."""
    is_planned: Callable[[PlannerInputs, Plan], bool]
    otherwise: str
    """What is done where the proof fails."""


def _fuses(inputs: PlannerInputs, plan: Plan) -> bool:
    return inputs.config.train.fast and plan.strategy != "device_map"  # There, accelerate owns each layer's `forward`.


def _fuses_adapter(inputs: PlannerInputs, plan: Plan) -> bool:
    return _fuses(inputs, plan) and inputs.config.lora.enabled and not inputs.config.lora.use_dora


def _fuses_feed_forward(inputs: PlannerInputs, plan: Plan) -> bool:
    is_dora = inputs.config.lora.enabled and inputs.config.lora.use_dora
    return _fuses(inputs, plan) and inputs.shape.separate_gate and not is_dora


def _fuses_head(inputs: PlannerInputs, plan: Plan) -> bool:
    has_token_rows = inputs.config.lora.enabled and bool(inputs.config.tokenizer.add_tokens)
    is_other = inputs.shape.scaled_logits or inputs.shape.saves_head or inputs.config.task_spec.gives_scores
    return _fuses(inputs, plan) and not (is_other or has_token_rows or inputs.config.workload.needs_entropy)


def _has_flash(inputs: PlannerInputs, plan: Plan) -> bool:
    """torch has FlashAttention on Linux, for the GPUs that have bf16."""
    is_able = plan.device == "cuda" and inputs.machine.os == "linux" and supports_bf16(inputs.machine)
    return is_able and plan.packing and plan.precision != "fp32"


OWN = "the model's own code computes them"
HEAD = Kernel("a fused head", "whole_model:use_fused_head", _fuses_head, "all logits of the label tokens are kept")
LORA = Kernel("fused LoRA layers", "fused_lora:fuse_lora", _fuses_adapter, "peft computes them")
FEED_FORWARD = Kernel("fused feed-forward blocks", "fused_feed_forward:fuse_feed_forward", _fuses_feed_forward, OWN)
NORMS = Kernel("fused norms", "fused_norms:fuse_norms", _fuses, OWN)
ROTARY = Kernel("fused rotary embeddings", "fused_rotary:fuse_rotary", _fuses, OWN)
BLOCKS = Kernel(
    "attention in blocks",
    "whole_model:use_blocks",
    lambda _, plan: plan.packing and plan.device == "cpu",
    "attention is padded",
)
VARLEN = Kernel("variable-length attention", "whole_model:use_varlen", _has_flash, "attention is padded")
PACKING = Kernel("packed examples", "whole_model:use_packing", lambda _, plan: plan.packing, "rows are padded")
LAST_LAYER = Kernel(
    "a last layer for label tokens only",
    "whole_model:use_trimming",
    lambda inputs, plan: plan.packing and _fuses_head(inputs, plan),
    "it computes every token",
)
COMPILED = Kernel(
    "torch.compile", "whole_model:use_compiling", lambda _, plan: plan.compile, "the rest runs uncompiled"
)
KERNELS = (HEAD, LORA, FEED_FORWARD, NORMS, ROTARY, BLOCKS, VARLEN, PACKING, LAST_LAYER, COMPILED)
"""In the order in which they are installed: the later proofs run through the earlier kernels."""


def kernels_of(inputs: PlannerInputs, plan: Plan) -> list[Kernel]:
    return [kernel for kernel in KERNELS if kernel.is_planned(inputs, plan)]
