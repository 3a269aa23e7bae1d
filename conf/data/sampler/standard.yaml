# Select with: data/sampler=standard
_target_: batchloom.StandardBatches
batch_size: 64
drop_last: false
costliest_first: false
even_sizes: false  # true: no short batch, and none of one row
