"""The last step of a reward model's pass: its head gives one score where a language model's gives logits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ftlaunch.compute.proving import sample_like
from ftlaunch.model.score_models import head_of


def scores_at(model: Any, forward: Callable[[], Any], places: Tensor, is_trial: bool) -> Tensor:
    """The head's scores at these places of the flattened rows. A new head is zero and would pass any trial."""

    def score(head: Any, arguments: tuple[Tensor, ...], _output: Tensor) -> Tensor:
        states = arguments[0].flatten(0, 1).index_select(0, places.to(arguments[0].device)).float()
        weight = sample_like(states, states.shape[1]) * states.shape[1] ** -0.5 if is_trial else head.weight.float()
        # As the head's output, the scores pass FSDP's hooks. Whichever position the model picks, it has them all.
        scores: Tensor = (states * weight).sum(1)
        return scores.expand(*arguments[0].shape[:2], -1)

    with head_of(model).register_forward_hook(score):
        scores: Tensor = forward().logits[0]
    return scores
