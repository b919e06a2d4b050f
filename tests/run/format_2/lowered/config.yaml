format: 2
recipe: sft_full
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
  processor_args: {}
data:
  path: /tmp/stored-run/pairs.jsonl
  prompt: null
  response: null
  rejected: null
  system: null
  images: null
  split: null
  subset: null
  encoding: null
  sources: []
  eval_path: null
  eval_size: 2.0
  max_length: null
  limit: null
  image_urls: false
  on_bad_rows: stop
  train_on: responses
lora:
  enabled: false
  r: 2
  alpha: 32.0
  dropout: 0.0
  target_modules: all-linear
  modules_to_save: []
  experts: false
  use_dora: false
  use_rslora: false
train:
  max_steps: 16
  epochs: null
  batch_size: 4
  batch_tokens: null
  micro_batch_size: auto
  lr: 1.0
  schedule: constant
  warmup: 6.0
  optimizer: null
  weight_decay: null
  freeze: []
  vision: frozen
  router_aux_loss_coef: 0.0
  seed: 0
  precision: fp32
  gradient_checkpointing: auto
  fast: true
  compile: auto
  deterministic: auto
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
  price_per_hour: null
  device: cpu
  threads: auto
  offload: auto
  host_memory_gib: null
checkpoint:
  every_steps: 2
  keep: 1
  mirror: null
recovery:
  max_restarts: 5
  hang_seconds: auto
  node_wait_seconds: 300.0
  on_divergence: lower_lr
  restart_command: false
  drill: null
run:
  dir: /tmp/stored-run/lowered
  checks: refuse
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
  signal_seconds: auto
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
