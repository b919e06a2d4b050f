format: 1
recipe: sft_lora
task: sft
trainer: ftlaunch.recipes.sft:SftRecipe
strategy: auto
model:
  name: /tmp/stored-run/model
  revision: null
  quantization: none
  trust_remote_code: false
  attention: auto
tokenizer:
  pad_token: null
  add_tokens: []
  chat_template: null
  template_args: {}
data:
  path: /tmp/stored-run/rows.jsonl
  prompt: null
  response: null
  rejected: null
  system: null
  split: null
  subset: null
  encoding: null
  sources: []
  eval_path: null
  eval_size: 2.0
  max_length: null
  limit: null
  on_bad_rows: stop
lora:
  enabled: true
  r: 2
  alpha: 32.0
  dropout: 0.3
  target_modules: all-linear
  use_dora: false
  use_rslora: false
train:
  max_steps: 6
  epochs: null
  batch_size: 4
  micro_batch_size: auto
  lr: 0.01
  seed: 0
  precision: fp32
  gradient_checkpointing: auto
  fast: true
  eval_every: null
  keep_best: false
  patience: null
grpo:
  rewards: []
  reward_weights: []
  num_generations: 8
  max_completion_length: 256
  target_length: 50
  reward_seconds: 30.0
trainer_args: {}
hardware:
  processes: auto
  profile: null
  device: cpu
  threads: auto
  offload: auto
  host_memory_gib: null
checkpoint:
  every_steps: 2
  keep: 1
recovery:
  max_restarts: 5
  hang_seconds: auto
  node_wait_seconds: 300.0
  drill: disk_full@5
run:
  dir: /tmp/stored-run/dropout/run
slurm:
  partition: null
  account: null
  nodes: 1
  gpus: 1
  cpus: null
  time: 04:00:00
  memory: null
  extra: []
  setup: []
  signal_seconds: 180
  max_requeues: 20
track:
  to: []
  project: ftlaunch
hub:
  repo: null
  private: true
eval:
  metric: []
  forgetting_path: null
  max_new_tokens: null
  batch_size: 16
