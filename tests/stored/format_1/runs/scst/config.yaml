module: SCSTPolicy
seed_everything: 0
val_every: 2
save_every: 50
model:
  num_samples: 3
  baseline: leave_one_out
  aggregate: mean
  normalize_advantages: false
  rewards:
  - reward: length
    target: 2
  - reward: required_words
    words:
    - good
  mix: sum
  no_stop_score: null
  reference: null
  kl_coef: 0.1
  kl_target: null
  kl_horizon: 10000
  temperature: 1.0
  val_greedy: false
  recompute_logprobs: null
  shard_reference: true
  prompt_template: null
  system_prompt: null
  chat: null
  max_prompt_tokens: null
  truncate: null
  max_new_tokens: 4
  stop: null
  stop_after: null
  rollout_batch_size: 128
  sharded_generation: false
  compile_decoding: false
  pretrained: t5
  lora: null
  quantize: null
  lr: 0.02
  optimizer: adamw
  optimizer_args: null
  schedule: constant
  warmup_steps: 0
  max_grad_norm: 1.0
  micro_batch_size: null
  micro_batch_tokens: null
  gradient_checkpointing: false
  trust_remote_code: false
data:
  first_words: null
  references: null
  path: demonstrations.jsonl
  val_path: null
  test_path: null
  batch_size: 4
  val_size: 2
  test_size: 0
  num_train: null
  split_seed: 0
  shuffle: true
  columns: null
  convert: null
  skip_bad_rows: false
  file_options: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lit_rlhf.callbacks.BanditRewardWeights
    init_args:
      mode: bandit_weighted
      every: 1
      val_limit: 200
      gamma: 0.5
      payoff: quantile
      reward: null
  - class_path: lit_rlhf.callbacks.Thermostat
    init_args:
      threshold: 1.0
      increment: 0.1
      max_temperature: 2.0
  - class_path: lit_rlhf.callbacks.RevertToBest
    init_args:
      tolerance: 0.15
      margin: 100.0
      lookback: 1
      warmup_steps: 0
      warmup_seconds: 0.0
      every: null
      every_seconds: null
      lr_factor: 1.0
      max_reverts: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
save_minutes: null
keep_every: null
log_samples: 16
write_report: false
