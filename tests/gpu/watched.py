"""The built-in recipes, for a worker that records the types of its products and has tiles of a few tokens."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftlaunch.recipes.dpo import DpoRecipe as dpo
from ftlaunch.recipes.grpo import GrpoRecipe as grpo
from ftlaunch.recipes.kto import KtoRecipe as kto
from ftlaunch.recipes.orpo import OrpoRecipe as orpo
from ftlaunch.recipes.reward import RewardRecipe as reward
from ftlaunch.recipes.sft import SftRecipe as sft
from ftlaunch.training import memory_savings
from ftlaunch.training.step_runner import StepRunner

__all__ = ["dpo", "grpo", "kto", "orpo", "reward", "sft"]
PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm_", "aten::_grouped_mm"}


class ProductTypes(TorchDispatchMode):
    """Collects the types of all products but outer ones, such as the rotary angles'."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if operator._schema.name in PRODUCTS:
            left = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()][-2]
            self.found |= {left.dtype} if left.shape[-1] > 1 else set()
        return operator(*arguments, **options or {})


def watched_passes(runner, *arguments, passes=StepRunner._forward_backward, **options):
    with ProductTypes() as types:
        sums = passes(runner, *arguments, **options)
    runner.recipe.step_result.values |= {f"products/{dtype}": 1 for dtype in types.found}
    return sums


StepRunner._forward_backward = watched_passes
memory_savings.TILE_TOKENS = 16
