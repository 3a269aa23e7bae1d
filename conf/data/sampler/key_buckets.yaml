# Select with: data/sampler=key_buckets. The rows of a batch share one key, such as a node count.
_target_: batchloom.KeyBuckets
batch_size: 64
key: null  # null: the length of the first ragged column
drop_last: false
costliest_first: false
even_sizes: false  # true: no short batch, and none of one row
