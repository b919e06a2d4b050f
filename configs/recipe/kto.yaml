# @package _global_
# Kahneman-Tversky optimization of a LoRA adapter, on answers that are each marked good or bad.
recipe: kto
task: kto
trainer: ftlaunch.recipes.kto:KtoRecipe
train:
  lr: 5.0e-5
