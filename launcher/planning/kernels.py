"""Every kernel that a run may use, with the rule that plans it. The estimates and the workers both read this table.

A rule only says that a kernel is worth trying. The worker uses it once it has proven itself on the loaded model.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ftlaunch.compute.limits import TRITON_RANKS
from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.model.shape import Site
from ftlaunch.planning.plan import Plan, PlannerInputs

NEED_ALL_LOGITS = ("label_smoothing_factor", "use_weighting")
"""Among `trainer_args`, of SFT and of DPO."""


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


def _fuses_at(site: Site) -> Callable[[PlannerInputs, Plan], bool]:
    return lambda inputs, plan: _fuses(inputs, plan) and site in inputs.shape.sites


def _fuses_layers_at(site: Site) -> Callable[[PlannerInputs, Plan], bool]:
    """For kernels that compute linear layers themselves, which they cannot do with DoRA."""

    def is_planned(inputs: PlannerInputs, plan: Plan) -> bool:
        lora = inputs.config.lora
        return _fuses_at(site)(inputs, plan) and not (lora.enabled and lora.use_dora)

    return is_planned


def _fuses_adapter(inputs: PlannerInputs, plan: Plan) -> bool:
    return inputs.config.lora.enabled and _fuses_layers_at("adapters")(inputs, plan)


def _fuses_experts(inputs: PlannerInputs, plan: Plan) -> bool:
    return _fuses_at("experts")(inputs, plan) and inputs.shape.expert_parameters > 0


def _fuses_head(inputs: PlannerInputs, plan: Plan) -> bool:
    config = inputs.config
    needs_all_logits = config.train.token_weights == "eaft" or any(map(config.trainer_args.get, NEED_ALL_LOGITS))
    needs_all_logits |= config.workload.needs_entropy
    is_other = inputs.shape.scaled_logits or inputs.shape.saves_head or config.task_spec.gives_scores
    return _fuses_at("head")(inputs, plan) and not (is_other or needs_all_logits)


def _compiles_frozen_layers(inputs: PlannerInputs, plan: Plan) -> bool:
    return plan.compile and plan.device == "cuda" and inputs.config.lora.enabled


def _fuses_residuals(inputs: PlannerInputs, plan: Plan) -> bool:
    return _compiles_frozen_layers(inputs, plan) and _fuses_at("residuals")(inputs, plan)


def _uses_triton_gates(inputs: PlannerInputs, plan: Plan) -> bool:
    """Triton uses tensor cores only on the GPUs that have bf16."""
    lora = inputs.config.lora
    is_able = supports_bf16(inputs.machine) and plan.precision != "fp32" and _compiles_frozen_layers(inputs, plan)
    suits = lora.r in TRITON_RANKS and not lora.dropout
    return is_able and suits and _fuses_layers_at("adapted_feed_forward")(inputs, plan)


def _has_flash(inputs: PlannerInputs, plan: Plan) -> bool:
    """torch has FlashAttention on Linux, for the GPUs that have bf16."""
    is_able = plan.device == "cuda" and inputs.machine.os == "linux" and supports_bf16(inputs.machine)
    return is_able and plan.packing and plan.precision != "fp32"


OWN = "the model's own code computes them"
HEAD = Kernel("a fused head", "whole_model:use_fused_head", _fuses_head, "all logits of the label tokens are kept")
LORA = Kernel("fused LoRA layers", "fused_lora:fuse_lora", _fuses_adapter, "peft computes them")
FEED_FORWARD = Kernel(
    "fused feed-forward blocks", "fused_feed_forward:fuse_feed_forward", _fuses_layers_at("feed_forward"), OWN
)
TRITON_GATES = Kernel(
    "adapters inside Triton's gates",
    "fused_feed_forward:use_triton_gates",
    _uses_triton_gates,
    "they are products apart",
)
SHARED_INPUTS = Kernel(
    "joined attention projections", "shared_inputs:share_inputs", _fuses_layers_at("attention_inputs"), OWN
)
EXPERTS = Kernel("fused experts", "fused_experts:fuse_experts", _fuses_experts, OWN)
NORMS = Kernel("fused norms", "fused_norms:fuse_norms", _fuses_at("norms"), OWN)
RESIDUALS = Kernel("fused residuals", "fused_residuals:fuse_residuals", _fuses_residuals, OWN)
ROTARY = Kernel("fused rotary embeddings", "fused_rotary:fuse_rotary", _fuses_at("rotary"), OWN)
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
    lambda inputs, plan: plan.packing and _fuses_head(inputs, plan) and "last_layer" in inputs.shape.sites,
    "it computes every token",
)
COMPILED = Kernel(
    "torch.compile", "whole_model:use_compiling", lambda _, plan: plan.compile, "the rest runs uncompiled"
)
KERNELS = (
    HEAD,
    LORA,
    FEED_FORWARD,
    TRITON_GATES,
    SHARED_INPUTS,
    EXPERTS,
    NORMS,
    RESIDUALS,
    ROTARY,
    BLOCKS,
    VARLEN,
    PACKING,
    LAST_LAYER,
    COMPILED,
)
"""In the order in which they are installed: the later proofs run through the earlier kernels."""


def kernels_of(inputs: PlannerInputs, plan: Plan) -> list[Kernel]:
    return [kernel for kernel in KERNELS if kernel.is_planned(inputs, plan)]
