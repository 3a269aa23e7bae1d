# @package _global_
# Select with: experiment=graph. Synthetic graphs, batched by node count.
defaults:
  - override /data/source: graphs
  - override /data/sampler: key_buckets
  - override /data/collate: graphs
