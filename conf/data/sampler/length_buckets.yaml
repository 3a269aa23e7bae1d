# Select with: data/sampler=length_buckets. The rows of a batch have similar lengths.
_target_: batchloom.LengthBuckets
batch_size: 64
num_buckets: null  # null: at most 30, and fewer for small data
key: null  # null: the length of the first ragged column
drop_last: false
costliest_first: false
even_sizes: false  # true: no short batch, and none of one row
