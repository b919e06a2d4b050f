# @package _global_
# GRPO in an environment with a tool, for a model that knows the form of a call: `ftlaunch example=agent model.name=...`.
recipe: grpo
data:
  eval_size: 48
grpo:
  environment: ftlaunch.examples.orders:OrderDesk
  rewards: [ftlaunch.examples.orders:right_status]
  max_turns: 2
  max_completion_length: 80
train:
  lr: 2.0e-4
  max_steps: 12
