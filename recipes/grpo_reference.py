"""trl's `sync_ref_model`: every so many steps, the reference model moves some way towards the trained one."""

import torch

from ftlaunch.model import internals, tensors
from ftlaunch.training.recipe import Recipe

KEY = "reference"
"""Each weight's reference lies with its optimizer state, and so is saved, sharded and restored as that is."""


class MovingReference:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.moved_after: int | None = None

    @torch.no_grad()
    def move_before(self, step: int) -> None:
        """Moves the reference, if that is due after the last step and not yet done."""
        recipe = self._recipe
        args = recipe.args
        done = step - 1
        if not args.sync_ref_model or not done or done % args.ref_model_sync_steps or done == self.moved_after:
            return
        self.moved_after = done
        for weight, reference in self._pairs():
            state = recipe.optimizer.state[weight]
            before = state.get(KEY, reference).to(weight.dtype)
            state[KEY] = torch.lerp(before, weight, args.ref_model_mixup_alpha)
            reference.copy_(state[KEY])

    @torch.no_grad()
    def restore(self) -> None:
        """Gives the reference model the weights that the checkpoint has for it."""
        for weight, reference in self._pairs() if self._recipe.args.sync_ref_model else ():
            if KEY in self._recipe.optimizer.state.get(weight, {}):
                reference.copy_(self._recipe.optimizer.state[weight][KEY])

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        model = self._recipe.model
        reference = self._recipe.trainer.ref_model
        internals.reshard(model)
        internals.reshard(reference)
        return [(weight, reference.get_parameter(name)) for name, weight in tensors.trainable(model).items()]
