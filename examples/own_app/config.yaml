defaults:
  - data: tensor  # batchloom's groups: data, data/sampler, data/collate, data/source and trainer
  - override data/sampler: length_buckets
  - _self_

hydra:
  searchpath: [pkg://batchloom.conf]

epochs: 3
lr: 0.05
