seed: 0
checkpoint_every: 500
ckpt_path: null
repeat: null
data:
  _target_: batchloom.SourceDataModule
  _convert_: all
  batch_size: null
  seed: null
  weights: null
  pin_memory: false
  on_device: false
  source:
    _target_: batchloom.TableSource
    path: /data/toy.csv
    portal: sequence
    numeric:
    - size
    categorical: null
    text:
    - words
    tokens: null
    number_lists: null
    group_by: null
    target: kind
    task: null
    val_path: null
    test_path: null
    split: random
    split_by: null
    val_fraction: 0.1
    test_fraction: 0.1
    split_seed: 0
    min_count: 2
    missing: null
    decimal_comma: null
    quoted: null
    encoding: utf-8
  sampler:
    _target_: batchloom.TokenBudget
    max_tokens: 24
    batch_size: null
    num_buckets: null
    round_to: null
    key: null
    costliest_first: false
model:
  _target_: batchloom.ReferenceTask
  width: 2
  layers: null
  dropout: null
  lr: 0.005
  lr_half_life: 200
  weight_decay: 0.01
trainer:
  _target_: lightning.Trainer
  _convert_: all
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: 2
  max_steps: 20
  accumulate_grad_batches: 1
  gradient_clip_val: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  fast_dev_run: false
  enable_progress_bar: false
  enable_model_summary: false
  logger: false
