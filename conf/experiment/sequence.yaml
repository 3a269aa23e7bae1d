# @package _global_
# Select with: experiment=sequence. Without data.source.path: the kind of a Portal plot, from a month's catches.
defaults:
  - override /data/source: portal_sequence
  - override /data/sampler: length_buckets
