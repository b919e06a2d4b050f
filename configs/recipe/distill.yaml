# @package _global_
# A LoRA adapter learns the distribution of `distill.teacher`, on the rows' answers or on answers that it writes itself.
recipe: distill
task: distill
trainer: ftlaunch.recipes.distill:DistillRecipe
train:
  lr: 2.0e-4
