"""Applies the parts of a plan that trade time for memory. They may change between two passes."""

from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.limits import TILE_TOKENS
from ftlaunch.compute.scoring import Scorer
from ftlaunch.planning.plan import Plan


def use_memory_savings(scorer: Scorer, plan: Plan) -> None:
    """Makes the model's next passes follow the plan. No plan turns checkpointing off once one has turned it on."""
    scorer.tile_tokens = TILE_TOKENS if plan.tiled_feed_forward else 0
    scorer.wide_head = plan.wide_head
    if plan.gradient_checkpointing:
        enable_checkpointing(scorer.model, plan.activation_offload, plan.keeps_attention)
