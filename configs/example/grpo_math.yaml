# @package _global_
# GRPO on a 3B model in 4 bits, for GSM8K and the like: `ftlaunch example=grpo_math data.path=train.jsonl`.
recipe: grpo
model:
  name: Qwen/Qwen2.5-3B-Instruct
  quantization: 4bit
data:
  system: "Reply in this form:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
  max_length: 512
grpo:
  rewards: [xml_count, soft_format, strict_format, integer_answer, correct_answer]
  reward_weights: [0.5, 0.5, 0.5, 0.5, 2.0]
  num_generations: 10
  max_completion_length: 250
