"""Recipes for the tests of layouts."""

import torch

from ftlaunch.model import tensors
from ftlaunch.parallel import whole_weights
from ftlaunch.recipes.sft import SftRecipe


class WatchedRecipe(SftRecipe):
    """Records the tokens that reach rank 0's embedding in a step, and the share of the weights that it holds."""

    def local_batch(self, step, rows):
        sharded = [weight for weight in self.model.parameters() if tensors.local(weight) is not weight]
        held = sum(weight.to_local().numel() for weight in sharded)
        self.step_result.values |= {"embedded": 0, "held": held / sum(map(torch.numel, sharded)) if sharded else 1}
        return super().local_batch(step, rows)

    def loss(self, model, values):
        def count(_embedding, inputs):
            self.step_result.values["embedded"] = self.step_result.values.get("embedded", 0) + inputs[0].numel()

        with self.scorer.model.get_input_embeddings().register_forward_pre_hook(count):
            return super().loss(model, values)


class SmallFilesRecipe(SftRecipe):
    """Makes a tiny model's result as many files as a large one's."""

    def local_batch(self, step, rows):
        whole_weights.FILE_BYTES = 2**17
        return super().local_batch(step, rows)


class OwnDealingRecipe(SftRecipe):
    def local_batch(self, step, rows):
        return self.items(self.context.train_rows, rows[self.context.rank :: self.context.world])


class DriftingReplicaRecipe(SftRecipe):
    """In the last rank's shard of one weight, a number changes."""

    def local_batch(self, step, rows):
        if step == 2 and self.context.rank == self.context.world - 1:
            tensors.local(self.model.model.layers[0].mlp.up_proj.weight).data[0, 0] += 1e-3
        return super().local_batch(step, rows)
