# Select with: data/collate=folded. The sampler's batches, each in a few full lines, for a transformers causal model.
# For a model of your own: data/collate=pack data.collate.fold=true
defaults:
  - causal_lm
  - _self_

fold: true
