"""trl's entropy bonus and its mask of the tokens of highest entropy, each over the global batch."""

import math
from typing import Any

import torch

from ftlaunch.recipes.grpo_loss import Batch
from ftlaunch.training.recipe import Recipe


class EntropyTerms:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._is_needed = recipe.context.config.workload.needs_entropy
        if self._is_needed:
            recipe.scorer.extras.add("whole_entropy")
        self._before = {1: (recipe.args.entropy_coef, math.inf)}
        """By step: the coefficient, and the entropy of the step before. A step may be begun twice."""
        self._scale = 0.0

    def prepare(self, step: int, batch: Batch) -> dict[str, float]:
        """Looks at the entropies of the whole batch, marks the highest in it, and returns figures for the step."""
        if not self._is_needed:
            return {}
        recipe = self._recipe
        args = recipe.args
        recipe.trainer.log_probs(recipe.model, batch, recipe.plan.micro_batch_size)
        entropies = recipe.trainer.last_entropies
        is_learned = (batch["completion_mask"] * batch["tool_mask"]).bool()
        everyones = torch.cat(recipe.context.all_gather(entropies[is_learned].cpu()))
        lowest = -math.inf
        if args.top_entropy_quantile < 1 and len(everyones):
            lowest = float(everyones.quantile(1 - args.top_entropy_quantile))
        batch["high_entropy"] = is_learned & (entropies >= lowest)
        chosen = everyones[everyones >= lowest]

        coefficient, last_entropy = self._before[step]
        is_applied = not args.use_adaptive_entropy or last_entropy <= args.entropy_target
        self._scale = is_applied * coefficient * recipe.context.config.batch_size / max(1, len(chosen))
        entropy = float(chosen.sum()) / max(1, len(chosen))
        self._before = {step: (coefficient, last_entropy), step + 1: (self._adapted(coefficient, entropy), entropy)}
        return {"entropy_coef": coefficient} if coefficient or args.use_adaptive_entropy else {}

    def bonus(self, batch: Batch) -> Any:
        """Returns the last micro-batch's part of the bonus, times the episodes in the global batch."""
        if not self._scale:
            return 0.0
        return self._scale * (self._recipe.trainer.last_entropies * batch["high_entropy"]).sum()

    def state_dict(self) -> dict[str, Any]:
        following = self._recipe.state.global_step + 1
        return {"entropy": [following, *self._before[following]]} if self._is_needed and following > 1 else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "entropy" in state:
            step, coefficient, entropy = state["entropy"]
            self._before = {step: (coefficient, entropy)}

    def _adapted(self, coefficient: float, entropy: float) -> float:
        args = self._recipe.args
        if not args.use_adaptive_entropy:
            return coefficient
        if entropy <= args.entropy_target:
            return float(min(coefficient + args.entropy_coef_delta, args.entropy_coef_max))
        return float(max(coefficient - args.entropy_coef_delta, args.entropy_coef_min))
