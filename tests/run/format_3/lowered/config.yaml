format: 3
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
  random_weights: false
  rope_scaling: {}
tokenizer:
  name: null
  bos_token: null
  eos_token: null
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
  preferred: null
  verdict: null
  system: null
  images: null
  image_dir: null
  split: null
  subset: null
  encoding: null
  files: []
  sample: null
  transform: null
  columns: {}
  prompt_with_input: null
  message_keys: {}
  roles: {}
  own_template: null
  tokenize: null
  long_rows: null
  sources: []
  eval_path: null
  eval_sources: []
  eval_size: 2.0
  max_length: null
  min_length: null
  limit: null
  image_urls: false
  on_bad_rows: stop
  train_on: responses
  train_on_separator: false
  image_pixels: []
  image_size: []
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
  init: zero
train:
  max_steps: 16
  epochs: null
  batch_size: 4
  batch_tokens: null
  micro_batch_size: auto
  lr: 1.0
  schedule: constant
  warmup: 6.0
  max_warmup: null
  optimizer: null
  weight_decay: null
  freeze: []
  vision: frozen
  router_aux_loss_coef: 0.0
  token_weights: equal
  seed: 0
  precision: fp32
  weights: auto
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
  tools: []
  environment: null
  max_turns: null
  resample: false
  reward_seconds: 30.0
  tool_seconds: 60.0
  outage_seconds: 900.0
  parallel_episodes: 64
distill:
  teacher: null
  on_policy: null
  beta: null
  temperature: 1.0
  max_new_tokens: 256
  quantization: none
generation:
  engine: auto
  vllm_command: null
  vllm_args: []
  gpus: auto
  url: null
trainer_args: {}
hardware:
  processes: auto
  profile: null
  price_per_hour: null
  device: cpu
  threads: auto
  offload: auto
  host_memory_gib: null
parallel:
  context: auto
  replicas: auto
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
  progress: null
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
kubernetes:
  image: null
  nodes: 1
  gpus: 1
  volume: null
  mount: null
  namespace: null
  env_from: null
  env: {}
  resources: {}
  shared_memory: 16Gi
  labels: {}
  pod: {}
  grace_seconds: auto
  max_failures: 20
track:
  to: []
  project: ftlaunch
notify:
  to: []
hub:
  repo: null
  private: true
eval:
  metric: []
  forgetting_path: null
  benchmarks: []
  benchmark_rows: null
  max_new_tokens: null
  batch_size: 16
