# @package _global_
# A reward model from preference pairs: a LoRA adapter and a head that scores an answer. `grpo.rewards` takes it.
recipe: reward
task: reward
trainer: ftlaunch.recipes.reward:RewardRecipe
train:
  lr: 1.0e-4
