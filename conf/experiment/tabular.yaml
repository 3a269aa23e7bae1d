# @package _global_
# Select with: experiment=tabular. Without data.source.path: the species of an animal caught in the Portal survey.
defaults:
  - override /data/source: table
  - override /data/sampler: standard
