"""The ways to hold fewer activations, in the order of what they cost."""

from dataclasses import replace

from ftlaunch.compute.limits import TILE_TOKENS
from ftlaunch.planning import kernels
from ftlaunch.planning.memory import GIB, host_gib, offloaded_activation_bytes
from ftlaunch.planning.plan import Plan, PlannerInputs
from ftlaunch.planning.saving import HOST_RUNTIME_GIB
from ftlaunch.planning.speed import attention_share, extra_passes

LEAST_ATTENTION_SHARE = 0.25
"""Of a layer's forward pass. Below it, keeping attention's output saves too little to be worth twice the memory."""
PINNED_SHARE = 0.8
"""Of the host's memory. The system cannot page out what is pinned."""


def with_each_saving(inputs: PlannerInputs, plan: Plan) -> list[Plan]:
    """Returns the plan with each set of savings that the settings and the machine allow, the fastest first."""
    wanted = inputs.config.train.gradient_checkpointing
    plans = [] if wanted is True else [plan]
    if wanted == "auto" and _can_tile(inputs, plan):
        plans.append(replace(plan, tiled_feed_forward=True))
    if wanted is False:
        return plans
    checkpointed = [with_checkpoints(inputs, plan)]
    if _can_keep_attention(inputs, plan):
        checkpointed.append(replace(checkpointed[0], keeps_attention=True))
    plans += checkpointed
    if plan.device == "cuda":
        plans += [replace(each, activation_offload=True) for each in checkpointed]
    return sorted(plans, key=lambda each: extra_passes(inputs, each))


def with_checkpoints(inputs: PlannerInputs, plan: Plan) -> Plan:
    """Turns on gradient checkpointing. Tiles then cost nothing: the block is computed again in any case."""
    is_tiled = plan.tiled_feed_forward or (_can_tile(inputs, plan) and inputs.sizes.longest > TILE_TOKENS)
    return replace(plan, gradient_checkpointing=True, tiled_feed_forward=is_tiled)


def host_has_room(inputs: PlannerInputs, plan: Plan, taken_gib: float) -> bool:
    """Says whether a node's host memory holds its workers' checkpoints, beside `taken_gib`."""
    workers = plan.processes // inputs.machine.nodes
    needed = workers * (offloaded_activation_bytes(inputs, plan) / GIB + HOST_RUNTIME_GIB) + taken_gib
    return not plan.activation_offload or needed <= PINNED_SHARE * host_gib(inputs)


def _can_tile(inputs: PlannerInputs, plan: Plan) -> bool:
    return plan.device == "cuda" and kernels.FEED_FORWARD.is_planned(inputs, plan)


def _can_keep_attention(inputs: PlannerInputs, plan: Plan) -> bool:
    """Attention with dropout draws random numbers, which a recomputation without it would leave to other layers."""
    is_able = plan.device == "cuda" and plan.packing and not inputs.shape.dropout
    return is_able and attention_share(inputs) >= LEAST_ATTENTION_SHARE
