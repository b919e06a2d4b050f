# @package _global_
# Reinforcement learning from rewards, on a LoRA adapter. The data needs prompts; a response column is the reference.
recipe: grpo
task: grpo
trainer: ftlaunch.recipes.grpo:GrpoRecipe
train:
  lr: 5.0e-5
