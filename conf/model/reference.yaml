# The commands pass the source's schema.
_target_: batchloom.ReferenceTask
width: 128
layers: 1  # rounds of mixing each token or node with its neighbours
dropout: 0.3  # on ragged columns
lr: 0.005
lr_half_life: 200  # steps: the rate is lr / (1 + step / lr_half_life)
weight_decay: 0.01
