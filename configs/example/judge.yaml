# @package _global_
# GRPO with a model as the judge, behind the OpenAI endpoint in JUDGE_URL: `ftlaunch example=judge data.path=tickets.csv`.
recipe: grpo
grpo:
  rewards: [ftlaunch.examples.judge:helpfulness]
  max_completion_length: 48
  reward_seconds: 120
train:
  max_steps: 20
