# focal.py
from ftlaunch.compute.scoring import padded_batch
from ftlaunch.recipes.sft import SftRecipe


class FocalRecipe(SftRecipe):
    def loss(self, model, examples):
        batch = padded_batch(
            [each.input_ids for each in examples], [each.labels for each in examples], self.args.device
        )
        log_probs = model(**batch, fused_lm_head=True).log_probs  # 0 where there is no label
        return -((1 - log_probs.exp()) ** 2 * log_probs).sum()
