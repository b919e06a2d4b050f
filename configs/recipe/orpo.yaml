# @package _global_
# Odds ratio preference optimization of a LoRA adapter: SFT and preferences at once, with no reference model.
recipe: orpo
task: orpo
trainer: ftlaunch.recipes.orpo:OrpoRecipe
train:
  lr: 1.0e-4
